"""Conversations: what a model agent starts from, and what becomes of its turns.

Between calls, they are in a `Memory`, which is an append-only log. During a call, they are in a
tree of forks, so that a branch or an attempt can be kept or dropped.

Take `await Retry(agent).call("Refund me", memory=memory)`, whose first attempt fails:

1. The call's `Session` locks the memory, and reads its conversations into the root fork.
2. The attempt gets a fork beneath that. The agent opens its `Conversation` there, by its name.
3. A tool runs. The agent *reports* the turn past the forks, and the session writes it to the log
   at once: if the process dies now, the next call still knows of the refund.
4. The attempt fails, and its fork is dropped. The second one ends well, and its fork is kept.
5. The session offers the log what has reached the root. Its `TurnWriter` takes back the first
   attempt's turn, and adds what is missing. Then the memory is unlocked.

In reading order:

| file | holds |
|---|---|
| `memory.py` | `Memory`, as users see it |
| `log.py` | the log behind it: the kinds of change, and the conversations that they add up to |
| `forks.py` | the conversations of a call in progress, and how branches and attempts join them |
| `own_writes.py` | which of a fork's turns are one call's, where user code has other tasks |
| `conversation.py` | one model agent's handle on those, and which conversation it gets |
| `session.py` | a call's use of a memory: lock it, read it, write to it, unlock it |
| `writer.py` | adding a call's turns to the log just once, however often a run is resumed |
| `unchecked.py` | what may stay of the turns that were made beneath a guard |
| `saved.py`, `legacy.py` | a memory as JSON, and what only earlier releases wrote |

The words:

- A *turn* is a model's reply, with the messages that led to it and the results of its tools.
- A conversation's *home* is its `Memory`. Without one, a bare object stands in, so that work which
  starts afresh, such as an item of a map, has conversations that no other work can name.
- Its *owner* is the first agent to speak under its name. `llm/owners.py` keeps others out.
- A *writer* is one call's part in one conversation. It has the same id in every resume.

A log that is kept in a store is `core/journal/stored_log.py`.
"""
