"""Whether a reply means a break signal, or only uses its words.

Ending a loop on a rejection publishes bad work, while missing an approval costs one more cycle. So
a signal counts only in forms that are known to state it, and only if nothing round it objects:

1. It stands alone in its clause ("Good. Done."), or is said of the work ("we're done here").
2. Its sentence does not negate it, ask it, or make it depend on something.
3. Nothing before it asks for a change, and nothing after it objects.

The word lists are English, with the commonest words of a few other languages. In any language, a
signal that ends the reply as a sentence of its own counts.
"""

from __future__ import annotations

import re
from typing import Literal

Reading = Literal["meant", "feedback", "doubtful"]

# These two are everyday words as well, so they need more support than a word chosen as a signal.
_EVERYDAY = ("done", "stop")
_NEAR = 300  # characters of a sentence that are read on each side, so that long replies stay quick


def _any(words: str) -> str:
    """Return a pattern for any of these words. An underscore stands for a space."""
    return rf"(?<!\w)(?:{'|'.join(words.split()).replace('_', ' ')})(?!\w)"


# Where words, clauses and sentences end. Chinese and Japanese put no spaces between words.
_LETTER = r"[^\W_\u3040-\u30ff\u3400-\u9fff]"
_SENTENCE_END = re.compile(r"[.!?\u2026]+(?=[\s*_\"')\]]|$)|[\n\u3002\uff01\uff1f]")
_CLAUSE_END = re.compile(
    r"[,;:=(\u2013\u2014\u2192\u21d2\u3001\uff0c\uff1a\uff1b]| -+>? |" + _any("and so but")
)
_CHEER = re.compile(r"[\u2705\u2714\U0001f389\U0001f44d\U0001f680]")  # ends the clause before it
_CODE = re.compile(r"```.*?```", re.DOTALL)
# A server with no parser for a model's reasoning leaves it at the start of the reply.
_THOUGHT = re.compile(r"\A\s*<(think|thinking)>.*?</\1>", re.DOTALL)
_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)?")

# Rule 1: the words that may stand before and after the signal in its clause.
_FILLER = _any(
    r"now all already finally fully completely definitely officially hereby really truly indeed "
    r"also therefore thus just simply safely overall otherwise yes yep ok(?:ay)? good great "
    r"perfect excellent nice job work x \d+"
)
_STATES = _any(
    r"is are am \w+'(?:s|re|m) looks? seems? feels? (?:has|have)_been c'est ist sind est[áa]? è "
    r"(?:consider|call|declare|mark|deem)(?:ing|ed)?(?:_\w+){0,3} say we i it this that everything "
    r"(?:can|may)_(?:now_)?be_(?:considered|called|marked(?:_as)?)"
)
_PROPOSES = _any(
    r"(?:we|you|i|loop|cycle)_(?:can|may|should|will) (?:we|i)'ll let's let_us "
    r"(?:time|safe|fine|ok|okay|ready|free|happy|enough)_to"
)
_LEAD = re.compile(rf"(?:^|{_STATES}|{_PROPOSES}) ?(?:{_FILLER} ?)*$")
_PRAISE = re.compile(_any("well nicely beautifully") + "$")
_TAIL = re.compile(
    "(?:"
    + _any(
        r"here now there then already indeed thanks thank_you (?:to|by|from|for)_me as_(?:it_)?is "
        r"as_(?:written|it_stands) at_(?:this_point|last) in_my_(?:view|opinion) i_think overall "
        r"for_(?:release|publication|publishing|merge|merging|production|use|delivery|sending) "
        r"(?:with|without)_(?:no_|any_)?(?:further_)?(?:changes|edits|reservations?|comments) "
        r"(?:with_)?(?:this|the)_(?:one|draft|version|loop|cycle|iteration) "
        r"(?:revising|iterating|editing)_(?:here|now) (?:great|good|nice)_(?:work|job) 了 です"
    )
    + " ?)*"
)
_WITH_CHANGES = re.compile(r"with (?!no |th)")
_PART = re.compile(
    _any(
        r"intro(?:duction)? opening title heading body middle ending section paragraph chapter "
        r"step part item line point outline half first second review(?:ing)? reading \d+"
    )
)
_VERDICT = re.compile(
    _any(
        r"verdict status result answer decision assessment evaluation judge?ment outcome overall "
        r"signal action response reply recommendation conclusion rating state critic "
        r"therefore thus hence"
    )
)

# Rule 2.
_NOT = (
    _any(
        r"not no never cannot \w+n't hardly nicht keine? pas non n[ãa]o niet nie не нет ещ[её] "
        r"todavía encore noch ancora"
    )
    + "|[不没未]|まだ|ません"
)
_NEGATION = re.compile(
    _NOT
    + "|"
    + _any(
        r"almost nearly half(?:way)? partly partially mostly barely far_from nowhere close_to "
        r"nothing neither nor doubt wish hope claims? claimed says unsure maybe perhaps "
        r"too_\w+_to premature"
    )
)
_CONDITION = re.compile(
    _any(
        r"if once when(?:ever)? after(?:wards)? until unless before provided assuming pending "
        r"subject_to as_(?:soon|long)_as whether then_(?:we|it|you|i) would_be will_be "
        r"\w+'ll_be wenn sobald dann si cuando quand если"
    )
)
_CROSSES = "\u2610\u2717\u2718\u274c\u274e\u26d4\U0001f44e\U0001f6ab"
_CROSSED_OUT = re.compile(rf"(?:\[ \]|~~|[{_CROSSES}])[\W_]*$")
_ASKED = re.compile(r"""[ *_`"')\]]*[?\uff1f](?!\W*(?:yes|true)\b)""")
_INVERTED = re.compile(r"(?:is|are|can|should) (?:it|this|that|we|you|i)\b")  # with no "?"
_DENIED = re.compile(
    r"[\W_]+(?:not (?:yet|quite|really)\b|(?:no|nope|not|false|0)[ *_`]*(?:$|[.,;!}\"'\r\n]))"
    rf"|[ :=*_`|-]*[{_CROSSES}]"
)
_CONFIRMED = re.compile(r"\W*(?:yes|true)\b")
_ADVICE = re.compile(r" +\w+ing\b(?! (?:here|now))")  # as in "Stop repeating yourself"

# Rule 3.
_CHANGE = (
    r"add fix cut remove delete drop rewrite revise rework redo change correct_the shorten tighten "
    r"expand trim replace clarify explain include cite improve make use avoid move reduce simplify "
    r"check_(?:the|your) update mention provide give try start rethink reconsider consider_\w+ing "
    r"address resolve ensure split put write rename handle go_back finish keep_(?:going|working)"
)
_ORDER = re.compile(
    r"(?:^|[.!?:;,\n]|\b(?:please|just|now|but|first|to))[\W\d_]*" + _any(_CHANGE) + r"(?!:)"
)
_DEMAND = re.compile(
    _any(
        r"needs? must requires? remains? (?:is|are)_(?:still_)?(?:missing|wrong|incorrect|broken) "
        r"lacks? rejected not_(?:yet|ready|good_enough|acceptable) to_do fails? failing "
        r"(?:is|are|'s)_too bitte veuillez por_favor"
    )
    + "|请|ください|\\[ \\]"
)
_FAULT = (
    r"problems? issues? errors? mistakes? typos? bugs? flaws? faults? concerns? gaps? wrong "
    r"incorrect inaccurate missing unclear confusing weak vague broken bad poor false incomplete "
    r"misleading invented worse fail\w* reject\w* contradict\w* lack\w* need\w* requir\w* "
    r"remain\w* changes? edits? revisions? fix(?:es)? corrections? improvements? objections?"
)
# Only "no" just before one of these clears it: "I cannot accept the omission" still objects.
_DEFECT = r"unsupported unverified inconsisten\w+ inaccurac\w+ ambigu\w+ omissions? discrepanc\w+"
_OBJECTION = re.compile(
    _any(
        rf"{_FAULT} {_DEFECT} but however though although except yet still too only apart_from "
        r"aside_from other_than unfortunately should must could next instead please todo "
        r"aber mais pero sauf но"
    )
    + f"|{_NOT}|但"
)
# Faults that are mentioned only to say that there are none, or that they do not matter.
_NONE = _any(r"no nothing none zero without never not \w+n't cannot free_of")
_ANY_FAULT = _any(
    rf"{_FAULT} {_CHANGE} notes? comments? feedback suggestions? complaints? more further else"
)
_ALL_CLEAR = re.compile(
    rf"(?:needs? |requires? )?{_NONE}(?: (?!but|yet|ready|done)[\w']+){{0,5}} {_ANY_FAULT}"
    rf"(?: (?:is |are )?{_ANY_FAULT})*"
    rf"|{_any(_FAULT)}(?: (?!not|must|should|be|to)\w+){{0,5}} "
    + _any("fixed addressed resolved corrected gone met applied")
    + rf"|{_any(_FAULT)}\W+(?:none\b|\[\])"
    + rf"|\bno {_any(_DEFECT)}"
    + rf'|"{_ANY_FAULT}": ?(?:""|null\b|\[\])'
    + rf"|\bthank(?:s| you) for (?:the|your|these|those) {_any('changes edits fix(?:es)?')}"
    # A fault that is told of as past: "fixes the error", "no longer fails", "was not ready".
    + rf"|{_any('fixe[sd] resolve[sd] addresse[sd] correct(?:s|ed)')} (?:the|all|every|both)"
    + rf"(?: (?!but|not)[\w'-]+){{0,3}} {_any(_FAULT)}"
    + r"|\b(?:was|were)(?: not|n't) (?:ready|good enough)\b"
    + r"|\brequirements?\b|\bas required\b|\b(?:the|this|your) revision (?!needs)"
    + r"|\bnot too \w+|无需|没有问题|ありません"
    + "|"
    + _any(r"keine_\w+ нет pas_de_\w+ no_hay_\w+")
)
_OPTIONAL = re.compile(
    _any(r"optional(?:ly)? if_you_(?:like|want|wish) not_(?:required|necessary|blocking) nit")
    + "|non-blocking"
    + r"|\b(?:let me know|feel free to \w+) if\b"  # an assistant's closing offer
)
_APPROVAL = re.compile(
    _any(
        r"good great excellent perfect fine nice solid strong well clear(?:ly)? accurate correct "
        r"concise complete ready ship publish\w* approved? accept\w* satisf\w* pass\w* meets? "
        r"covers? works? thanks thank love happy lgtm yes true ok(?:ay)? better addresse[sd] "
        r"check(?:s|ed)?_out gut bien parfait perfekt perfecto отлично"
    )
    + "|很好"
)

# What `finds_fault` looks for, and the counts of a test runner or a linter that it passes over.
_NONE_COUNTED = re.compile(r"(?<![\w.,])0 \w+|\w+\"?[:=] ?0(?![.,]?\d)|\w+-free\b")
_REFUSAL = re.compile(
    r"(?:\bnot|n't|\bcannot) (?:yet |quite |be )?"
    + _any("ready good_enough accept(?:able|ed)? approved? correct true right accurate")
)
_WRONG = re.compile(
    _any(
        r"reject(?:ed|s)? unacceptable wrong incorrect inaccurate false untrue invented misleading "
        r"broken fail(?:s|ed|ing)? contradicts? mistakes? errors?(?!_handling|_messages?) bugs?"
    )
)


def read(reply: str, signal: str) -> Reading:
    """Say how a reply uses a signal, which is given in lower case."""
    reply = _said(reply)
    text = reply.casefold()
    if _WORD.search(prose := _CODE.sub("\n", text)):  # a shell's loop ends in "done" too
        text = prose
    # An element that holds only the signal is a label and its value.
    text = re.sub(rf"<(\w+)>\s*({re.escape(signal)})\s*</\1>", r"\n\1: \2\n", text)
    is_chosen = signal not in _EVERYDAY or (signal == "done" and "DONE" in reply)
    reading: Reading = "feedback"
    for found in reversed(list(_whole_words(signal).finditer(text))):
        before = text[max(found.start() - _NEAR, 0) : found.start()]
        use = _read_sentence(before, signal, text[found.end() : found.end() + _NEAR], is_chosen)
        if use == "meant":
            return _read_the_rest(text[: found.start()], text[found.end() :], is_chosen)
        if use == "doubtful":
            reading = use
    return "feedback" if reading == "feedback" or _objects(text) else "doubtful"


def denies(reply: str, signal: str) -> bool:
    """Say whether a reply says no to the signal, as "Not done yet" and "Done: no" do."""
    text = _said(reply).casefold()
    for found in _whole_words(signal).finditer(text):
        before = text[max(found.start() - _NEAR, 0) : found.start()]
        clause = _CLAUSE_END.split(_SENTENCE_END.split(before)[-1])[-1]
        if _NEGATION.search(clause) or _DENIED.match(text[found.end() : found.end() + _NEAR]):
            return True
    return False


def finds_fault(reply: str) -> bool:
    """Say whether a reply calls the work wrong, which is more than advice."""
    text = _NONE_COUNTED.sub("", _said(reply).casefold())
    return bool(_REFUSAL.search(text) or _WRONG.search(_without_all_clears(text)))


def is_taken_back(before: str, signal: str, after: str) -> bool:
    """Say whether a signal is crossed out, asked, denied, or the start of some advice."""
    if _CROSSED_OUT.search(before.removesuffix(signal)):
        return True
    is_advice = signal == "stop" and _ADVICE.match(after)
    return bool(is_advice or _ASKED.match(after) or _DENIED.match(after))


def ends_in_a_letter(signal: str) -> bool:
    """Whether no letter may follow the signal. One may follow "APPROVED:" or a bare symbol."""
    return any(map(str.isalnum, signal)) and signal[-1] not in ":.!,;\u3002\uff01\uff1a"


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


def _read_sentence(before: str, signal: str, after: str, is_chosen: bool) -> Reading:
    """Apply rules 1 and 2 to one use of the signal."""
    if is_taken_back(before, signal, after):
        return "feedback"
    opening = _SENTENCE_END.split(before)[-1]
    closing = _SENTENCE_END.split(after, maxsplit=1)[0]
    *clauses, lead = map(_words, _CLAUSE_END.split(opening))
    tail = _words(_CLAUSE_END.split(_CHEER.sub(",", closing), maxsplit=1)[0])
    if _NEGATION.search(lead) or _CONDITION.search(f"{opening} {closing}"):
        return "feedback"
    rest = after[len(closing) :]
    is_question = rest.startswith("?") or _INVERTED.match(lead)
    if (is_question and not _CONFIRMED.match(rest)) or _WITH_CHANGES.match(tail):
        return "feedback"
    if ends_in_a_letter(signal) and not _TAIL.fullmatch(tail):
        return "doubtful"
    if _PRAISE.search(lead):  # "Well done" opens as many rejections as approvals
        return "meant" if _ALL_CLEAR.search(after) else "doubtful"
    if not lead and opening.rstrip(" *_`\"'").endswith(":") and _is_one_item(clauses[-1]):
        return "doubtful"
    if lead and not _VERDICT.search(lead) and _PART.search(lead) and not lead.isdigit():
        return "doubtful"
    return "meant" if (is_chosen and signal != "done") or _LEAD.search(lead) else "doubtful"


def _read_the_rest(before: str, after: str, is_chosen: bool) -> Reading:
    """Apply rule 3."""
    if _asks_for_change(_without_all_clears(before)) or _objects(after):
        return "feedback"
    # "Stop! The numbers are invented" objects in words that no list could hold.
    rest = _words(after)
    is_supported = _APPROVAL.search(rest) or _ALL_CLEAR.search(after) or _OPTIONAL.search(after)
    if is_chosen or is_supported or _TAIL.fullmatch(rest) or rest == "anything else":
        return "meant"
    return "doubtful"


def _is_one_item(label: str) -> bool:
    """Whether the words before a colon name an item of a checklist, as in "Title: done"."""
    if _VERDICT.search(label) or _APPROVAL.search(label) or _ALL_CLEAR.search(label):
        return False
    return 1 <= len(label.split()) <= 3


def _asks_for_change(text: str) -> bool:
    return bool(_ORDER.search(text) or _DEMAND.search(text))


def _objects(text: str) -> bool:
    text = _without_all_clears(text)
    return bool(_OBJECTION.search(text) or _CONDITION.match(_words(text))) or _asks_for_change(text)


def _without_all_clears(text: str) -> str:
    sentences = (each for each in _SENTENCE_END.split(text) if not _OPTIONAL.search(each))
    return _ALL_CLEAR.sub(" ", "\n".join(sentences))


def _words(text: str) -> str:
    """Return the words of a text, without its punctuation, Markdown and emoji."""
    return " ".join(_WORD.findall(text))
