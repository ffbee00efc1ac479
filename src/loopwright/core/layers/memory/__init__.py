"""Conversations: what a model agent starts from, and what becomes of its turns.

Between calls, they are in a `Memory`, which is an append-only log. During a call, they are in a
tree of forks, so that a branch or an attempt can be kept or dropped. In reading order:

| file | holds |
|---|---|
| `memory.py` | `Memory`, as users see it |
| `log.py` | the log behind it: the kinds of change, and the conversations that they add up to |
| `forks.py` | the conversations of a call in progress, and how branches and attempts join them |
| `conversation.py` | one model agent's handle on those, and which conversation it gets |
| `session.py` | a call's use of a memory: lock it, read it, write to it, unlock it |
| `writer.py` | adding a call's turns to the log just once, however often a run is resumed |
| `unchecked.py` | what may stay of the turns that were made beneath a guard |
| `saved.py`, `legacy.py` | a memory as JSON, and what only earlier releases wrote |

A *turn* is a model's reply, with the messages that led to it and the results of its tools. A log
that is kept in a store is `core/journal/stored_log.py`.
"""
