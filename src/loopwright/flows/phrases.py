"""Whether a reply means a break signal, or only uses its words.

Ending a loop on a rejection publishes bad work, while missing an approval costs one more cycle. So
`read` asks two things, and takes any doubt for feedback:

1. Does a sentence state the signal, of the whole work and with no condition?
2. Does the rest object? An objection asks for a change, or says that the work has a fault now.
   A negative word is not enough, since approvals are full of them: "the error is gone".
"""

from __future__ import annotations

import re
from typing import Literal

from . import vocabulary as words

Reading = Literal["meant", "feedback", "doubtful"]

# These are everyday words as well, so they need more support than a word chosen as a signal.
_EVERYDAY = ("done", "stop", "pass")
_NEAR = 300  # characters of a sentence that are read on each side, so that long replies stay quick
_USES = 50  # how many of a signal's last uses are read, for the same reason

# Where words, clauses and sentences end. Chinese and Japanese put no spaces between words.
_LETTER = r"[^\W_\u3040-\u30ff\u3400-\u9fff]"
_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)?")
_SENTENCE_END = re.compile(
    r"[.!?\u2026](?=[\s*_\"')\]]|$)|[\n\u3002\uff01\uff1f]|,(?= ?\"\w+\":)|</?\w+>"
)
_CLAUSE_END = re.compile(
    r"[,;:=(\]|\u2013\u2014\u2192\u21d2\u3001\uff0c\uff1a\uff1b\u2705\u2714\U0001f300-\U0001f6ff]"
    rf"| -{{1,3}}>? |\bso\b|(?=\band\b|{words.CONTRAST})"
)
_CODE = re.compile(r"```(?!json)\w*\n.*?```", re.DOTALL)
# A server with no parser for a model's reasoning leaves it at the start of the reply.
_THOUGHT = re.compile(r"\A\s*<(think|thinking)>.*?</\1>", re.DOTALL)

# The signal's own sentence.
_CROSSES = "\u2610\u2717\u2718\u274c\u274e\u26d4\U0001f44e\U0001f6ab"
_CROSSED_OUT = re.compile(rf"(?:\[ \]|~~|[{_CROSSES}])[\W_]*$")
_ASKED = re.compile(r"""[ *_`"')\]]*[?\uff1f](?!\W*(?:yes|true)\b)""")
_DENIED = re.compile(
    r"[\W_]+(?:not (?:yet|quite|really)\b|(?:no|nope|not|false|0)[ *_`]*(?:$|[.,;!}\"'\r\n]))"
    rf"|[ :=*_`|-]*[{_CROSSES}]"
)
_ADVICE = re.compile(r" +(?!iterat|revis)\w+ing\b(?! (?:here|now))")  # "Stop repeating yourself"
_NEGATED = re.compile(f"{words.NOT}|{words.NEARLY}")
_HEDGED = re.compile(f"{words.NEARLY}|{words.HEDGE}|{words.CONDITION}")
_QUESTION = re.compile(r"(?:is|are|can|should) (?:it|this|that|we|you|i)\b")
_PROVISO = re.compile(
    rf"(?:only |but |and )*(?:{words.CONDITION}|then |before \w+ing|(?:not|far)$)"
)
_STATED = re.compile(rf"(?:^(?:and)?|{words.STATES}) ?(?:{words.FILLER} ?)*$")
_NARROW = re.compile(r"(?:the|your|i'm|i am)\b")
_LINKED = re.compile(
    rf"(?:because|since|as|now that) |{words.LINK}(?!.* is )|with .*{words.OPTIONAL}|\d"
)

# The rest of the reply. Most of these read what `_remarks` returns: a clause on each line.
_OPTIONAL_LIST = re.compile(
    rf"^(?=.*{words.OPTIONAL})(?:[#*].*|.*:\W?\W?)\n+(?: *(?:[-*\u2022]|\d+[.)]) .*\n?)+", re.M
)
_OPTIONAL = re.compile(rf"(?!.*(?:\b(?:is|are) {words.WRONG}|\bmust\b)).*{words.OPTIONAL}")
_NONE_FOUND = re.compile(
    rf"(?:\b\w+ )?(?:{words.FAULT}|{words.EDITS})(?: \w+)?[\"*]* ?[:=?|\n][\s*:-]{{0,9}}"
    r"(?:none\b|null\b|false\b|n/a|no(?! \w)\b|0(?![.,]?\d)|\[\]|\"\")"  # "Issues: none"
    rf"|\bno [\w ,-]{{1,60}}? or (?:\w+ )?{words.FAULT}"  # "no typos, gaps or errors"
    r"|(?<![\w.,])0 \w+|\w-free\b"
)
_SUBJECT = re.compile(rf"( {words.DESCRIBES})(?! is ).*|^(?:if|when) .*? (?:is|are) \w+", re.M)
_ALL_CLEAR = re.compile(
    rf"(?:needs? |requires? )?(?:{words.NOT}|{words.NONE}) "  # "I can't see any problems"
    rf"(?:(?!{words.CHANGE}|{words.MENDED}|{words.ACCEPTABLE}|{words.FULFILS}|the |my )[\w']+ )"
    rf"{{0,4}}(?:{words.FAULT}|{words.FAILS}|{words.EDITS}).*|{words.ALL_CLEAR}.*"
    rf"|^(?!.*\b(?:is|are|still)\b).*{words.EARLIER}.*(?:(?:\nand .*)?\nbut\b)?"  # "it was vague"
    rf"|^(?!.*(?:{words.NOT}|{words.NEARLY}|\b(?:be|only)\b)).*{words.MENDED}.*",  # "it is fixed"
    re.M,
)
_REFUSAL = rf"(?<!was ){words.NOT}(?<!wasn't) (?:yet |quite |be )?{words.ACCEPTABLE}"
_OBJECTION = re.compile(
    rf"^(?:{words.OPENER} )*{words.CHANGE} |{words.DEMAND}"
    rf"|{words.HAS} (?:[\w']+ ){{0,3}}{words.FAULT}|{words.FAULT} remains?\b|{words.FAILS}"
    rf"|{_REFUSAL}|{words.NOT} (?:been |for )?(?:{words.MENDED}|{words.FULFILS})"
    r"|(?:\b(?:is|are|does|do) not|n't|\bfail|\breject)$",
    re.M,
)
# "Two typos in line 3" has no tense, so praise beside it may show that it is past.
_FRAGMENT = re.compile(rf"^(?:{words.COUNT} )*{words.FAULT}(?!.* (?:is|are|was|were) )", re.M)
_BLOCK = re.compile(
    rf"{words.BLOCKS}|^(?:fail|reject|revise|wait|correction|oops|todo)(?:ed)?$", re.M
)
_BUT = re.compile(rf"^{words.CONTRAST}.*|\bthough$", re.M)
_NEGATIVE = re.compile(rf"{words.SOUR}|{words.FAULT}", re.M)
_PRAISE = re.compile(rf"(?:{words.NOT}|\b(?:be|more|less) ).*|({words.PRAISE})")
# Advice runs up to its reason, which may well name a fault. To fix something is to find fault.
_SUGGESTION = re.compile(
    rf"(?:^[\W\d]{{0,9}}(?:{words.OPENER},? )?(?!{words.REPAIR})(?:{words.CHANGE}|{words.ADVISE})"
    rf"|\b(?:consider|could|might|should)(?! {words.REPAIR})) (?!is ).*?(?={words.REASON}|, the|$)"
    r"|^.* would (?:help|be (?:good|useful|helpful|nice))"
)


def read(reply: str, signal: str) -> Reading:
    """Say how a reply uses a signal, which is given in lower case."""
    reply = _said(reply)
    text = reply.casefold()
    if _WORD.search(prose := _CODE.sub("\n", text)):  # a shell's loop ends in "done" too
        text = prose
    # An element that holds only the signal is a label and its value.
    text = re.sub(rf"<(\w+)>\s*({re.escape(signal)})\s*</\1>", r"\n\1: \2\n", text)
    # Capitals, symbols or a second word mark a signal off from the everyday use of its words.
    is_marked = signal.upper() in reply or not signal.isalpha()
    reading: Reading = "feedback"
    for found in reversed(list(_whole_words(signal).finditer(text))[-_USES:]):
        before = text[max(found.start() - _NEAR, 0) : found.start()]
        use = _read_sentence(before, signal, text[found.end() : found.end() + _NEAR], is_marked)
        if use == "meant":
            return _read_the_rest(text[: found.start()], signal, text[found.end() :], is_marked)
        if use == "doubtful":
            reading = use
    if reading == "feedback":
        return reading
    remarks = _remarks(text)  # a reply that objects in any case leaves no doubt to warn of
    return "feedback" if _OBJECTION.search(remarks) or _FRAGMENT.search(remarks) else "doubtful"


def denies(reply: str, signal: str) -> bool:
    """Say whether a reply says no to the signal, as "Not done yet" and "Done: no" do."""
    text = _said(reply).casefold()
    for found in _whole_words(signal).finditer(text):
        before = text[max(found.start() - _NEAR, 0) : found.start()]
        lead = _clauses(_SENTENCE_END.split(before)[-1])[-1]
        if _NEGATED.search(lead) or _DENIED.match(text[found.end() : found.end() + _NEAR]):
            return True
    return False


def finds_fault(reply: str) -> bool:
    """Say whether a reply calls the work wrong, which is more than advice."""
    text = re.sub(r"[;:\u2014]", "\n", _without_asides(_said(reply).casefold()))
    rest = (_SUGGESTION.sub("", sentence) for sentence in _SENTENCE_END.split(text))
    return bool(re.search(f"{_REFUSAL}|{words.WRONG}", _remarks("\n".join(rest))))


def is_taken_back(before: str, signal: str, after: str) -> bool:
    """Say whether a signal is crossed out, asked, denied, or the start of some advice."""
    if _CROSSED_OUT.search(before.removesuffix(signal)[-_NEAR:]):
        return True
    is_advice = signal == "stop" and _ADVICE.match(after)
    return bool(is_advice or _ASKED.match(after) or _DENIED.match(after))


def ends_in_a_letter(signal: str) -> bool:
    """Whether no letter may follow the signal. One may follow "APPROVED:" or a bare symbol."""
    return any(map(str.isalnum, signal)) and signal[-1] not in ":.!,;\u3002\uff01\uff1a"


def _read_sentence(before: str, signal: str, after: str, is_marked: bool) -> Reading:
    """Say whether one use of the signal states it."""
    opening = _SENTENCE_END.split(re.sub(r":\s+\**$", ": ", before))[-1]  # a colon joins lines
    closing = _SENTENCE_END.split(after)[0]
    *earlier, lead = _clauses(opening)  # `lead` and `tail` share the signal's clause
    tail, *later = _clauses(closing)
    if is_taken_back(before, signal, after) or _NEGATED.search(lead):
        return "feedback"
    if _ASKED.match(after, len(closing)) or (_QUESTION.match(lead) and after[:1] != "?"):
        return "feedback"
    if _HEDGED.search(f"{lead} {tail}") or any(map(_PROVISO.match, earlier + later)):
        return "feedback"
    if re.match(r"\W*with (?:an?|some|one|more) ", opening):  # "With a new title, it's done"
        return "feedback"
    if re.search(f"{words.WELL}$", lead):  # "Well done" opens as many rejections as approvals
        return "meant" if _ALL_CLEAR.search(_words(after)) else "doubtful"
    # A new sentence may follow a symbol at once. A word takes only such endings as "here".
    if tail and not _LINKED.match(tail) and (signal[-1].isalnum() or re.match(words.HAS, tail)):
        return "feedback" if tail.startswith("with ") else "doubtful"
    if re.search(words.PART, f"{lead} {tail}") and not re.search(words.VERDICT, lead):
        return "doubtful"
    # "Title: done" and "Swap them and it's done" mean only as much as what comes first.
    label = " ".join(earlier).strip()
    is_item = not lead and label.count(" ") < 3 and opening.rstrip(" *_`\"'").endswith((":", "|"))
    leans_on_label = label and (is_item or lead.startswith("and"))
    if leans_on_label and not re.search(words.VERDICT, label) and not _praise(_remarks(opening)):
        return "doubtful"
    if _STATED.search(lead):
        is_alarm = signal == "stop" and not lead
        is_narrow = _NARROW.match(lead)  # "The table is done", "I'm done"
        runs_on = signal in _EVERYDAY and re.search(r"[\w:]", closing)  # "Done: two of five"
        if not is_alarm and (is_marked or not (is_narrow or runs_on)):
            return "meant"
    elif not is_marked or re.search(f"{words.GOVERNS}$", lead):
        return "doubtful"  # only a marked signal can be tacked on: "The tests are green TERMINATE"
    # What follows may object in words that no list could hold, so it has to praise.
    sequel = _remarks(after)
    agrees = not sequel or _praise(sequel) or re.fullmatch(f"{words.LINK}.*", sequel)
    return "meant" if agrees else "doubtful"


def _read_the_rest(before: str, signal: str, after: str, is_marked: bool) -> Reading:
    """Say whether the reply round a stated signal bears it out."""
    ends_its_line = not _words(after.partition("\n")[0])
    is_labelled = ends_its_line and _words(before[-_NEAR:]).endswith(("verdict", "decision"))
    review = "" if is_labelled else _remarks(before)  # the verdict has weighed what came before
    sequel = _remarks(after)
    if _BLOCK.search(f"{review}\n{sequel}") or denies(after, signal):
        return "feedback"
    # A long review is bound to name some fault. Only a clear verdict and much praise outweigh one.
    objections = _objections(sequel) + len(_FRAGMENT.findall(sequel)) + _buts(sequel)
    if objections and not (is_labelled and _praise(sequel) > 2 * objections):
        return "feedback"
    line = _words(before.rpartition("\n")[2])
    is_chosen = signal not in _EVERYDAY or is_marked or line.endswith("verdict") or is_labelled
    is_verdict = is_chosen and (not line or re.search(f"{words.VERDICT}$", line))
    objections = _objections(review)
    if objections and not (is_verdict and _praise(review) > 2 * objections):
        return "feedback"
    if _FRAGMENT.search(review) and not _praise(review):
        return "feedback"
    # Beside an everyday word, anything negative is cause for doubt unless there is praise too.
    is_sour = any(_NEGATIVE.search(part) and not _praise(part) for part in (review, sequel))
    return "doubtful" if not is_chosen and (is_sour or _buts(review)) else "meant"


def _remarks(text: str) -> str:
    """Return a text's clauses, one to a line, with "fine" for a fault that is no objection.

    Such a fault is absent, mended or optional. One that is only the subject is left out, as in
    "It explains what can go wrong".
    """
    sentences = _SENTENCE_END.split(_without_asides(text))
    kept = ("fine" if _OPTIONAL.match(each) else each for each in sentences)
    clauses = "\n".join(clause for each in kept for clause in _clauses(each) if clause)
    # Some patterns read to the end of a line, so a long line would take quadratic time.
    clauses = re.sub(rf"(.{{{_NEAR}}}\S*) ?", "\\1\n", clauses)
    return _ALL_CLEAR.sub("fine", _SUBJECT.sub(r"\1", clauses))


def _without_asides(text: str) -> str:
    return _NONE_FOUND.sub(" fine ", _OPTIONAL_LIST.sub("fine\n", text.replace("_", " ")))


def _objections(remarks: str) -> int:
    return len(_OBJECTION.findall(remarks))


def _buts(remarks: str) -> int:
    """Count each "but" that leads to anything other than praise."""
    return sum(not _praise(clause) for clause in _BUT.findall(remarks))


def _praise(remarks: str) -> int:
    """Count the words of praise, other than those that are denied or wished for."""
    return sum(map(bool, _PRAISE.findall(remarks)))


def _said(reply: str) -> str:
    """Return a reply without its reasoning, which weighs both verdicts and states neither."""
    return _THOUGHT.sub("", reply).replace("\u2019", "'")


def _whole_words(signal: str) -> re.Pattern[str]:
    pattern = re.escape(signal.replace("\u2019", "'"))
    if re.match(_LETTER, signal[0]):
        pattern = rf"(?<!{_LETTER})(?<!{_LETTER}[-_/]){pattern}"
    if re.match(_LETTER, signal[-1]):
        pattern = rf"{pattern}(?![-_'/.]?{_LETTER}|\()"
    return re.compile(pattern)


def _clauses(sentence: str) -> list[str]:
    return [_words(clause) for clause in _CLAUSE_END.split(sentence)]


def _words(text: str) -> str:
    """Return the words of a text, without its punctuation, Markdown and emoji."""
    return " ".join(_WORD.findall(text))
