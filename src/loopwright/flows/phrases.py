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
    r"[.!?\u2026](?=[\s*_\"')\]]|$)|[\n\u0964\u3002\uff01\uff1f]|,(?= ?\"\w+\":)"
    r"|</?\w+(?: \w+=\"[^\"<]*\")*>"
)
_CLAUSE_END = re.compile(
    r"[,;:=(\]|\u2013\u2014\u2192\u21d2~\u3001\uff0c\uff1a\uff1b\u2705\u2713\u2714\U0001f300-\U0001f6ff]"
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
    r"(?: \(y\w*/no?\))?[\W_]+"
    r"(?:not (?:yet|quite|really)\b|(?:no?|nope|not|false|0)[ *_`]*(?:$|[.,;!}\"'\r\n]))"
    rf"|[ :=*_`|-]*[{_CROSSES}]"
)
# "Stop repeating yourself", "Stop and think"
_ADVICE = re.compile(
    r" +(?!iterat|revis)\w+ing\b(?! (?:here|now))| +and (?!ship|publish|send|submit)"
)
_NUMBERED = re.compile(r"\w (?:\(\w\)|\d|one|two|three) (?:is|can be \w+) $")  # "Act one is done"
_QUOTED = re.compile(r"""\.?["'`][,;] +[a-z]""")  # in the middle of a sentence about it
_NEGATED = re.compile(f"{words.NOT}|{words.NEARLY}")
_HEDGED = re.compile(f"{words.NEARLY}|{words.HEDGE}|{words.CONDITION}")
_QUESTION = re.compile(r"(?:is|are|can|should) (?:it|this|that|we|you|i)\b")
_PROVISO = re.compile(
    rf"(?:only |but |and )*(?:{words.CONDITION}|then |before \w+ing|(?:not|far)$)"
)
_STATED = re.compile(rf"(?:^(?:and)?|{words.STATES}) ?(?:{words.FILLER} ?)*$")
_NARROW = re.compile(r"(?:the|your|i'm|i am)\b")
_LINKED = re.compile(
    rf"(?:because|since|as|now that) |{words.LINK}(?!.* is )|with .*{words.OPTIONAL}|\d+ \d"
)

# The rest of the reply. Most of these read what `_remarks` returns: a clause on each line.
_OPTIONAL_LIST = re.compile(
    rf"^(?=.*{words.OPTIONAL})(?:[#*].*|.*:\W?\W?)\n+(?: *(?:[-*\u2022]|\d+[.)]) .*\n?)+", re.M
)
_OPTIONAL = re.compile(rf"(?!.*(?:\b(?:is|are) {words.WRONG}|\bmust\b)).*{words.OPTIONAL}")
_NONE_FOUND = re.compile(
    rf"(?:\b\w+ )?(?:{words.FAULT}|{words.EDITS})(?: \w+)?[\"*]* ?[:=?|\n][\s*:-]{{0,9}}"
    r"(?:none\b|nothing\b|null\b|false\b|n/a|no(?! \w)\b|0(?![.,]?\d)|\[\]|\"\")"  # "Issues: none"
    rf"|\bno [\w ,-]{{1,60}}? or (?:\w+ )?{words.FAULT}"  # "no typos, gaps or errors"
    r"|\b(?:neither|none of|nothing (?:is|in|from)|no longer) [^.,;\n]{1,80}"
    r"|\[x\] .*"  # a ticked item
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
_ORDER = re.compile(rf"^(?:{words.OPENER} )*{words.CHANGE} ", re.M)
_OBJECTION = re.compile(
    rf"{_ORDER.pattern}|{words.DEMAND}"
    rf"|{words.HAS} (?:[\w']+ ){{0,3}}{words.FAULT}|{words.FAULT} remains?\b|{words.FAILS}"
    rf"|{_REFUSAL}|{words.NOT} (?:been |for )?(?:{words.MENDED}|{words.FULFILS})"
    r"|(?:\b(?:can)?not|n't|\bfail|\breject)$",
    re.M,
)
# "Two typos in line 3" has no tense, so praise beside it may show that it is past.
_FRAGMENT = re.compile(rf"^(?:{words.COUNT} )*{words.FAULT}(?!.* (?:is|are|was|were) )", re.M)
_BLOCK = re.compile(
    rf"{words.BLOCKS}|^(?:fail|reject|revise|wait|correction|oops|todo|pending)(?:ed)?$", re.M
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
    if re.search(f"(?<!as ){words.WELL}$", lead):  # "Well done" opens many a rejection
        return "meant" if _ALL_CLEAR.search(_words(after)) else "doubtful"
    # A new sentence may follow a symbol at once. A word takes only such endings as "here".
    if tail and not _LINKED.match(tail) and (signal[-1].isalnum() or re.match(words.HAS, tail)):
        return "feedback" if tail.startswith("with ") else "doubtful"
    is_of_a_part = re.search(words.PART, f"{lead} {tail}") or _NUMBERED.search(opening)
    if is_of_a_part and not re.search(words.VERDICT, lead):
        return "doubtful"
    if _QUOTED.match(after) or _leans_on_its_opening(before, opening, after):
        return "doubtful"
    if _STATED.search(lead):
        is_alarm = signal == "stop" and not lead
        # "The table is done" and "I'm done" may be about a part, and "Done: 2 of 5" a count.
        is_narrow = _NARROW.match(lead) and not re.match(r",? and ", closing)
        is_count = signal in _EVERYDAY and re.match(r"\W*(?!100%)\d|:\s*\n", after)
        if not is_alarm and (is_marked or not (is_narrow or is_count)):
            return "meant"
    elif re.search(rf"(?:{words.GOVERNS}|\d)$", lead):
        return "doubtful"
    elif not is_marked:  # "The tests are green TERMINATE" is clear, and "Good to go / done"
        return "meant" if not _words(after) and _praise(_remarks(before)) else "doubtful"
    # What follows may object in words that no list could hold, so it has to praise.
    sequel = _remarks(after)
    agrees = not sequel or _praise(sequel) or re.fullmatch(f"{words.LINK}.*", sequel)
    return "meant" if agrees else "doubtful"


def _leans_on_its_opening(before: str, opening: str, after: str) -> bool:
    """Say whether a signal means only as much as its sentence's opening, which praises nothing.

    That is so for an item of a list, "Title: done", and for a promise, "Cut it and we're done".
    """
    *earlier, lead = _clauses(opening)
    label = " ".join(earlier).strip()
    if not label or re.search(words.VERDICT, label) or _praise(_remarks(opening)):
        return False
    if lead:
        return lead.startswith("and") and not re.search(words.REPORTS, label)
    is_label = opening.rstrip(" *_`\"'").endswith((":", "|")) and label.count(" ") < 3
    has_other_items = bool(_words(after)) or before.count(":") != 1
    return is_label and (has_other_items or bool(re.search(words.PART, label)))


def _read_the_rest(before: str, signal: str, after: str, is_marked: bool) -> Reading:
    """Say whether the reply round a stated signal bears it out."""
    ends_its_line = not _words(after.partition("\n")[0])
    is_labelled = ends_its_line and _words(before[-_NEAR:]).endswith(("verdict", "decision"))
    if is_labelled:  # the verdict has weighed what came before
        before = ""
    review = _remarks(before)
    sequel = _remarks(after)
    has_open_item = "[ ]" in before or "[ ]" in after
    if has_open_item or _BLOCK.search(f"{review}\n{sequel}") or denies(after, signal):
        return "feedback"
    # The reasons for a verdict are bound to name some fault, which their praise outweighs.
    objections = _objections(sequel)
    doubts = objections + len(_FRAGMENT.findall(sequel)) + _buts(sequel)
    has_proviso = _buts(_remarks(_SENTENCE_END.split(after)[0]))  # in the signal's own sentence
    if (objections and not is_labelled) or has_proviso or (doubts and doubts >= _praise(sequel)):
        return "feedback"
    line = _words(before.rpartition("\n")[2])
    is_chosen = signal not in _EVERYDAY or is_marked or line.endswith("verdict") or is_labelled
    is_verdict = is_chosen and (not line or re.search(f"{words.VERDICT}$", line))
    praise = _praise(review)
    faults = _objections(review) + len(_FRAGMENT.findall(review))
    # A review weighs faults on its way to a verdict, so a single one counts only if it comes last.
    last = _last_clause(before, review)
    objects = _ORDER.search(review) or _OBJECTION.search(last) or _FRAGMENT.search(last)
    if (objects or faults > max(praise, 1)) and not (is_verdict and praise > 2 * faults):
        return "feedback"
    is_sour_before = re.search(words.LACKS, last) and not praise
    is_sour_after = _NEGATIVE.search(sequel) and not _praise(sequel)
    return "doubtful" if not is_chosen and (is_sour_before or is_sour_after) else "meant"


def _last_clause(before: str, review: str) -> str:
    """Return the remark just before the signal's own clause."""
    has_lead = bool(_clauses(_SENTENCE_END.split(before)[-1])[-1])
    clauses = review.split("\n")
    return "".join(clauses[-2:-1] if has_lead else clauses[-1:])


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
