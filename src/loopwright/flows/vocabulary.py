"""The words by which `phrases.py` reads a reply, as patterns over text in lower case.

They are English, with the commonest words of a few other languages.
"""

from __future__ import annotations


def _any(words: str, unspaced: str = "") -> str:
    """Return a pattern for any of these whole words. An underscore stands for a space.

    `unspaced` has those of Chinese and Japanese, which match inside a run of letters too.
    """
    whole = "|".join(words.split()).replace("_", " ")
    return "(?:" + "|".join([rf"\b(?:{whole})\b", *unspaced.split()]) + ")"


# These may stand between a verb and the signal: "it is now finally done".
FILLER = _any(
    r"now all already (?!on)\w+ly hereby indeed also therefore thus hence just overall yes yep "
    r"ok(?:ay)? good great perfect excellent nice job work an? clear solid strong easy as_well us "
    r"boxed text x ^\d+ 100"
)
# These state or propose the signal: "we're done", "time to stop".
STATES = _any(
    r"is are am \w+'(?:s|re|m) looks? seems? feels? (?:has|have)_been c'est ist sind est[áa]? è "
    r"(?:consider|call|declare|mark|deem|give|rate|grade)(?:ing|ed)?(?:_\w+){0,3} say earns? gets "
    r"as saying donc ergo así_que quindi então deserves recommend vote we i it this that "
    r"everything (?:we|you|i|loop|cycle)_(?:can|may) (?:we|i)(?:'ll|'d|_will|_would|_should) let's "
    r"let_us "
    r"(?:time|place|point|moment|safe|fine|ok|okay|good|ready|free|happy|glad|pleased|enough|inclined|vote|is)_to"
)
# These may follow it in its clause: "done here", "approved for release".
LINK = _any(
    r"with_it this_time here now needed and_dusted there then already indeed overall again thanks? "
    r"as at_(?:this|last) for after without in_my on_(?:all|every|my|this|that) i_think great good "
    r"nice 了 です (?:to|by|from|for)_m[ey] with_(?:no|this) "
    r"(?:this|it|revising|iterating|editing)(?=$|_here|_now) "
    r"(?:with_)?(?:this|the|your)_(?:\w+_)?(?:one|draft|version|revision|loop|cycle|work|answer|result|paper|manuscript|submission|translation|solution|changes?|patch|pr|task)"
)
# These name less than the whole work.
PART = _any(
    r"intro(?:duction)? opening title heading headline body middle ending section paragraph step "
    r"part item line outline half first second rest review(?:ing)? reading tone style grammar "
    r"spelling format(?:ting)? structure"
)
VERDICT = _any(
    r"verdict status result answer decision assessment evaluation judge?ment outcome overall final "
    r"grade signal action response reply recommendation conclusion rating state critic say next "
    r"message output code_review therefore thus hence"
)
# These make the signal a thing that is spoken of: "short of APPROVED".
GOVERNS = _any(
    r"an? the my of for to from on off or than with be being was were get it may might could will "
    r"must should say reply write against about towards? then"
)
# These make a clause a report: "That did it, and we're done", unlike "Cut it, and we're done".
REPORTS = _any(r"is are was were has have did \w+'(?:s|re|ve) you_\w+ed it_\w+s")
NOT = _any(
    r"not no never cannot \w+n't hardly nicht keine? pas non n[ãa]o niet nie не нет",
    "[不没未] まだ ません",
)
NEARLY = _any(
    r"almost nearly half(?:way)? part(?:ial)?ly mostly barely far_from nowhere close_to nothing "
    r"neither nor doubt wish unsure less_than too_\w+_to premature"
)
HEDGE = _any(
    r"where before_(?:i|we|it|this|you) hope\w* claim\w* says said thinks "
    r"you_(?:think|mark|call|declare|consider)\w* maybe perhaps provisional\w* conditional\w* "
    r"tentative\w* rather_than tempt\w+ refuse unable withh\w+ retract\w* previously some only "
    r"for_(?:now|today) would_(?:be|have) (?:will|\w+'ll)_be"
)
# These say how something is done, unlike "finally" or "really".
WELL = _any(
    r"well (?!(?:final|total|complete|definite|official|real|tru|ful|absolute|certain|clear"
    r"|genuine|actual|basical|essential|safe|happi|confident|glad|entire|honest)ly)\w+ly"
)
CONDITION = _any(
    r"were_it_not had_you but_for "
    r"(?:if|when(?:ever)?)(?!_ready|_you(?:'re_ready|_like|_want|_wish)) once(?!_again) until "
    r"unless provided assuming pending subject_to contingent on_(?:the_|one_)?condition "
    r"as_(?:soon|long)_as afterwards "
    r"after(?!_(?:\w+_){0,2}(?:review\w*|\w*reading|checking|consideration|latest|fix(?:es)?$)) "
    r"whether wenn sobald dann si cuando quand если"
)

# The words from here on are sought in the rest of a reply, and not in the signal's clause.
REPAIR = _any("fix correct(?=_th|_it|_your) remove delete replace resolve address rewrite redo")
CHANGE = _any(
    r"discard scrap attempt(?=_th|_part) add cut drop revise rework change shorten tighten expand "
    r"trim clarify explain include cite improve make use(?!_of|_this|_it) avoid move reduce "
    r"simplify check_(?:the|your) update mention provide give try start rethink reconsider ensure "
    r"split put write rename handle go_back finish swap keep_(?:going|working) continue polish "
    r"convert translate restore define describe resubmit"
)
CHANGE = f"(?:{CHANGE}|{REPAIR})"
OPENER = _any(r"please just now first next then also but \d+")
# These open advice, as the words of `CHANGE` do.
ADVISE = _any(
    r"don't do_not watch beware be_careful warn list cover discuss show highlight keep log catch "
    r"(?:double.)?check(?!_fail) proofread"
)
REASON = _any("but because since as which it this there the_(?:wrong|incorrect|broken)")
WRONG = _any(
    r"wrong incorrect inaccurate false untrue invented fabricated misleading broken unacceptable "
    r"reject(?:ed|s)?(?!_with) fail(?:s|ed|ing)? contradicts? mistakes? bugs? "
    r"errors?(?!_handl|_messages?|_paths?|_cases?)"
)
FLAWED = _any(
    r"different(?=_question|_problem|_task) missing absent unclear confusing weak vague bad poor "
    r"incomplete worse flawed unsupported unverified untested inconsistent ambiguous awkward "
    r"invalid(?!_input) unsafe outdated off(?!_by_one|_as|_on|_to) too_\w+ problems? issues? "
    r"typos? flaws? faults? concerns? gaps? omissions? blockers? objections? inconsistenc\w+ "
    r"inaccurac\w+ discrepanc\w+ weakness\w* vulnerab\w+ hallucinat\w+"
)
FAULT = f"(?:{WRONG}|{FLAWED})"
# These are negative, and yet no objection by themselves.
SOUR = _any(r"\w+n't not never ha(?:s|ve)_no ^only hmm actually repeats \w+error")
LACKS = _any(r"does(?:n't|_not) has_no still")
HAS = _any(r"is are \w+'s has have contains remains? seems see found still")
COUNT = _any(r"\d+ one two three several some major critical")
FAILS = _any(
    r"fails crashes breaks_(?:on|when|the_\w+$) leaks hangs lacks(?!_nothing) omits ignores misses "
    r"forgot contradicts exceeds_the broke throws(?=_an?|$) left_out"
)
# These are an all-clear after "no".
EDITS = _any(
    r"chang(?:es?|ing) edits? revisions? fix(?:es)? corrections? improve\w+ objections? notes? "
    r"comments? feedback suggestions? complaints? reservations? defects? regressions? more further "
    r"else needs? needed required hurt matter detract"
)
NONE = _any("nothing none zero without free_of")
ALL_CLEAR = _any(
    r"nothing_(?:to|i|that|left) found_none wouldn't_\w+_(?:anything|a_word) "
    r"(?:couldn't|could_not|can't|cannot)_(?:\w+_){1,3}(?:better|more) keine pas_de no_hay",
    "无需 没有问题 ありません",
)
EARLIER = _any(
    r"(?:earlier|previous|prior|last|first|original|old)_(?:draft|version|attempt|round|one|time) "
    r"previously originally initially used_to i_(?:was|had)"
)
MENDED = _any(
    r"fixe[sd] addresse[sd] resolve[sd] solved correct(?:s|ed) removed gone handled applied "
    r"answered supplied added repaired restored eliminated dealt_with taken_care_of unfounded "
    r"withdrawn disappeared"
)
DEMAND = _any(
    r"needs?(?=_\w)(?!_to_(?:check|verify|know)) must(?!_be) (?:ha(?:s|ve)_to|requires)(?=_\w) "
    r"(?:could|can|would)_you "
    r"(?<!as_it_)should(?=_\w)(?!_(?:work|do|help|\w+_(?:fine|good|ready|enough|safe|proud))) "
    r"bitte veuillez por_favor",
    "请 ください",
)
# These object so plainly that no praise outweighs them.
BLOCKS = _any(
    r"you_(?:must|need|have_to) must_be_\w+ed needs_(?:more_)?(?:work|revision|fixing|changes) "
    r"(?:changes|revisions?)_(?:are_)?(?:requested|required|needed) required_changes blockers? "
    r"disregard to_do just_kidding scratch_that on_second_thoughts? one_more_thing"
)
ACCEPTABLE = _any(r"ready good_enough accept(?:able|ed)? approved? correct true right accurate")
# These are an objection after "not".
FULFILS = _any(
    r"works? match meet met compile handle mention cover answer address follow explain enough "
    r"clear complete publish\w* publication"
)
CONTRAST = _any(
    r"whereas but however although (?<!as_)though(?=_\w) except yet apart_from aside_from "
    r"other_than modulo unfortunately minus aber mais pero sauf но",
    "但",
)
OPTIONAL = _any(
    r"might_be_nice optional(?:ly)? nit(?:pick)?s? non.?blocking "
    r"(?:not|\w+n't)_(?:a_)?(?:required|necessary|block\w+) if_\w+_(?:like|want|wish)(?:e?d)? "
    r"up_to_you harmless cosmetic (?:of|only|just|purely|personal)_(?:taste|preference) "
    r"(?:minor|small)_(?:suggestion|note|thought)s? quibbles? next_time (?:in|for)_(?:the_)?future "
    r"follow.up let_me_know feel_free (?<!before_)anything_else"
)
# These turn from the work to its subject: "it shows why the test fails".
DESCRIBES = _any(
    r"what who why how when(?:ever)? whether if where everything instead_of rather_than correctly "
    r"as_it rightly verified confirmed avoids prevents common typical"
)
PRAISE = _any(
    r"good great excellent perfect\w* fine nice\w* solid strong\w* well clear\w* clean\w* crisp "
    r"accurate\w* correct(?:ly)? right valid sound complete\w* thorough comprehensive concise "
    r"tight faithful\w* fluent natural\w* smooth\w* coherent consistent engaging compelling vivid "
    r"lovely beautiful\w* brilliant fantastic wonderful outstanding impressive effective\w* "
    r"helpful polished professional readable easy appropriate\w* sufficient enough better best "
    r"improved ready ship publish\w* approved? accept\w* satisf\w* pass(?:es|ed)? meets? met "
    r"match\w* covers? covered works? flows lands fits holds? held follows captures answers "
    r"delivers handles nail\w+ within verified check(?:s|ed)?_out spot_on exactly supports? suits "
    r"send as_(?:it_)?is everything now thanks? love\w* enjoy\w* happy congrat\w+ lgtm yes true "
    r"indeed pleased adequate superb terrific splendid elegant\w* flawless\w* airtight rigorous "
    r"robust precise\w* convincing persuasive charming grace\w* neat\w* tidy succinct "
    r"proper(?:ly)? justified confirm(?:s|ed) agrees? preserve[sd] intact improvement worth "
    r"full_marks top_marks bravo as_(?:requested|asked|specified|expected|intended|required) "
    r"(?:lines?|adds?)_up (?:come|comes|came)_together ok(?:ay)? go_ahead gut bien parfait perfekt "
    r"perfecto отлично",
    "很好",
)
