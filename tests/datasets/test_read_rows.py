import csv
import io
import json
import random
import tracemalloc

import pytest

from loopwright import ConfigError
from loopwright.datasets import read_rows, run_rows

ROWS = [
    {"id": "007", "question": "What is 2, plus 2?", "answer": "4.0"},
    {"id": "8", "question": 'Café "Zoë"\n\nsecond; line', "answer": ""},
    {"id": "9", "question": "a|b\tc", "answer": "TRUE"},
]


def table(delimiter=",", rows=ROWS, **settings):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **settings)
    writer.writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


CLEAN = table()
HEADER, BODY = CLEAN.split("\n", 1)
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="cases.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(tmp_path / name, **options))

    return read


FORMS = {
    "clean": CLEAN,
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": table("\t").encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "semicolons": table(";"),
    "tabs": table("\t"),
    "bars": table("|"),
    "excel's hint": "sep=;\n" + table(";"),
    "all quoted": table(";", quoting=csv.QUOTE_ALL),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "empty rows": f"\n,,\n{HEADER}\n\n , ,\n{BODY},,\n\n",
    "headers": f" ID ,Question,ANSWER\u00a0\n{BODY}",
    "title": f"Test cases\n{CLEAN}",
    "padded title": f"Test cases,,\n,,\nMarch 2026,,\n{CLEAN}",
    "title with a comma": f"Cases, March\n\n{CLEAN}",
    "title with another delimiter": "Cases, as of March\n" + table(";"),
    "comments": f"# exported: today\n{CLEAN}",
    "empty last columns": f"{HEADER},,\n{BODY}",
    "header repeated": CLEAN + HEADER,
    "json lines": LINES,
    "json lines, loosely": "\n" + LINES.replace("\n", "\r\n\r\n"),
    "json, wrapped": json.dumps({"count": 3, "data": ROWS}),
    "json array": json.dumps(ROWS),
    "json array, indented": json.dumps(ROWS, indent=2).encode("utf-16"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_gives_the_same_rows_however_it_was_saved(read, form):
    assert read(FORMS[form], "cases.txt") == ROWS


def test_a_table_typed_with_spaces_after_its_commas(read):
    assert read('id, question\n1, "Red, or blue?"\n') == [{"id": "1", "question": "Red, or blue?"}]


def test_a_column_is_found_as_the_file_spells_it(read):
    [row] = read("Right  Answer,id\n4,1\n")
    assert (row["Right  Answer"], row.get("right answer"), "ID" in row) == ("4", "4", True)
    assert row.get("other") is None
    with pytest.raises(KeyError, match="Other"):
        row["Other"]


@pytest.mark.parametrize("cell", ['"Red, or blue?"', "Red, or blue?"])
def test_one_column_keeps_its_commas(read, cell):
    rows = read(f"# from the survey\nquestion\n{cell}\nWhy?\nquestion\n")
    assert [row["question"] for row in rows] == ["Red, or blue?", "Why?", "question"]


def test_a_data_frames_unnamed_index_is_kept(read):
    assert read(",question\n0,Why\n1,How\n")[1] == {"column 1": "1", "question": "How"}


@pytest.mark.parametrize("write", [lambda rows: table(rows=rows), json.dumps])
def test_very_long_cells(read, write):
    rows = [{"id": "1", "text": "word, " * 200_000}, {"id": "2", "text": "line\n" * 2000}]
    assert read(write(rows), "cases.txt") == rows


@pytest.mark.parametrize(
    ("content", "name"), [("", "a.csv"), ("id,q\n", "a.csv"), ("[]", "a.json")]
)
def test_a_file_with_no_rows(read, content, name):
    assert read(content, name) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,q\n1,a\n2,b, c\n", "line 3: the header in line 1 has 2 columns, and this row has 3"),
        ("id,q\n1,a, b\n2,c, d\n", "line 2: the header in line 1 has 2 columns"),
        ("id,q\n1,two\nlines\n", "line 3: the header in line 1 has 2 columns, and this row has 1"),
        ('id,q\n1,"a\nb"\n2,"open\n3,c\n', "line 4: a quotation mark is never closed"),
        ('id,q\n1,"No" she said\n', "line 2: a quotation mark closes before its cell ends"),
        ("id,Q,q \n1,2,3\n", "line 1: 2 columns are named 'q'"),
        ("id;price,net\n1;2,5\n", "line 1: the columns could be separated by ',' or by ';'"),
        ("Cases\n\nquestion\nWhy?\n", "line 1 could be the header, or a title .* in line 3"),
        ("Place\nParis, France\nRome, Italy\n", "line 1 could be the header, or a title"),
        ("Summarise the report\nWrite a slogan\n", "line 1: .* the header or the first row"),
        ("1,Late order\n2,Cracked lid\n", "the header or the first row"),
        ("q1,Late,5\nq2,Lid,7\n", "the header or the first row"),
        ("late,bad\nlid,good\nlost,bad\n", "the header or the first row"),
        ("Why?\nWho wrote Emma?\n", "the header or the first row"),
        ("Hello\nWho wrote Emma?\n", "the header or the first row"),
        ("Summarise\nWrite a slogan\n", "the header or the first row"),
        ("ann@example.com,Ann\nbo@example.com,Bo\n", "the header or the first row"),
        ("Who,,Facts\nname,city,age\nAnn,Oslo,31\n", "line 1 could be the header, or a title"),
        ("Ann,Oslo\nBo,Rome\nCy,New York\n", "the header or the first row"),
        ("dog,hund\ncat,katt\n", "the header or the first row"),
        ("name,weight,height\n,kg,(cm)\nAnn,70,180\n", "line 2: this looks like a line of units"),
        ("report_a.pdf\nreport_b.pdf\n", "the header or the first row"),
        ("It is late,shipping\nIt was cracked,damage\n", "the header or the first row"),
        ("id,q\n1,a\n2,b\n\nSource: survey,\n", "line 5: this looks like a note"),
        ("apple\npear\nplum\n", "the header or the first row"),
        ("text,,\nlate,Ann,Oslo\nlid,Bo,Rome\n", "line 1 could be the header, or a title"),
        ("name,note\nAnn,late,again\nBo,lid,off\n", "line 1 could be the header, or a title"),
        ("Report,March\n\nask,say\nWhy?,No\n", "line 1 could be the header, or a title"),
        ("id,q,a\n1,late,ship\n2,bill\n", "line 3: .* 3 columns, and this row has 2"),
        ("id,q,sum\n1,late,5\n2,lid,7\nTotal,,12\n", "line 4: this looks like a line of totals"),
        ('id,q\n1,"open\n2,fine\n3,is 15"\n', "line 2: a quotation mark joins lines 2 to 4"),
        ('{"q": {"0": "a", "1": "b"}}', "one object, which could be a row or hold the rows in 'q'"),
        ('{"messages": [{"role": "user"}]}', "one object, which could be a row"),
        ('{"a": 1}\n// note\n', "line 2: JSON has no comments"),
        ("```csv\nquestion\nWhy?\n```\n", "line 1: this is a Markdown fence"),
        ("id,q\n1,café\n".encode("cp1252"), "not valid UTF-8 text .line 2, byte 0xe9.*cp1252"),
        (b"id,q\n1,a\0b\n", "line 2, a NUL"),
        ("id,q\n1,a\n".encode("utf-16")[:-1], "not valid UTF-16"),
        ('{"a": 1}\n{"a": 2,}\n{"a": 3}\n', "line 2: this row is not valid JSON"),
        ('{"a": 1}\n{"a": "cut', "line 2: this row is not valid JSON"),
        ('{"a": 1}\n"text"\n', "line 2: each row must be a JSON object"),
        ('[{"a": 1},\n{"a": 2}', "line 2: the file ends before the array is closed"),
        ('[{"a": 1}\n{"a": 2}]', "line 2: a comma is missing"),
        ('{"a":' * 300_000, "line 1: this row is nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_or_broken_names_its_cause_and_line(read, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert read("q\ncafé\n".encode("cp1252"), encoding="cp1252") == [{"q": "café"}]
    assert read("id;price,net\n1;2,5\n", delimiter=";") == [{"id": "1", "price,net": "2,5"}]
    assert read("Cases\n\nquestion\nWhy?\n", header=3) == [{"question": "Why?"}]
    assert len(read("Cases\n\nquestion\nWhy?\n", header=1)) == 2


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("Why, then?\n\"No\" he said\n", {"header": False}, ["Why, then?", '"No" he said']),
        ("1,Late\n2,Lid\n", {"header": False}, ["1|Late", "2|Lid"]),
        ("apple\npear\n", {"header": 1}, ["pear"]),
        ("sql\nuse a;use b\nuse c;use d\n", {}, ["use a;use b", "use c;use d"]),
        ("question\nHello,world\nYes,please\n", {}, ["Hello,world", "Yes,please"]),
        ("# of tickets\n12\n15\n", {}, ["12", "15"]),
        ("When,How was your order?\n2026-03-01,Late\n", {}, ["2026-03-01|Late"]),
        ("q,a\nSum of 2 and 3,5\n", {}, ["Sum of 2 and 3|5"]),
        ('id\tq\n1\t"Late" is mild\n2\tok\n', {}, ['1|"Late" is mild', "2|ok"]),
        ('id\tq\n1\t"open\n2\tis 15"\n', {}, ['1|"open', '2|is 15"']),
        ('id,q\n1,"open\n2,is 15"\n', {"quotes": False}, ['1|"open', '2|is 15"']),
        ('id,q\n1,"open\n2,is 15"\n', {"quotes": True}, ["1|open\n2,is 15"]),
        ('id,q\n1,"Hello\nAnn,my lid"\n', {}, ["1|Hello\nAnn,my lid"]),
        ('["a", "b"]', {}, ["a", "b"]),
        ('{"q": "a", "n": "1"}', {}, ["a|1"]),
    ],
)  # fmt: skip
def test_no_row_is_lost(read, content, options, expected):
    assert ["|".join(row.values()) for row in read(content, **options)] == expected


def test_a_quoted_cell_of_a_tsv_file_may_be_longer_than_the_lines_that_are_sampled(read):
    rows = [{"id": "1", "text": "line\n" * 2000}]
    assert read(table("\t", rows)) == rows


def test_one_line_of_json_lines_is_a_row(read):
    assert read('{"data": [{"a": 1}]}', "cases.jsonl") == [{"data": [{"a": 1}]}]


@pytest.mark.anyio
@pytest.mark.parametrize("content", ["Fruit\nApple\nPear\n", "Stock\nFruit,From\nFig,A\nPear,B\n"])
async def test_a_named_column_shows_where_the_header_is(read, tmp_path, content):
    with pytest.raises(ConfigError, match="could be the header"):
        read(content)
    assert (await run_rows(len, read_rows(tmp_path / "cases.csv"), message="fruit")).completed == 2


@pytest.mark.parametrize(
    ("start", "piece"), [("id,q\n1,", "x"), ('id,q\n1,"', "x" * 99 + "\n"), ('\n{"q": "', "x")]
)
def test_a_row_past_the_limit_is_refused(read, start, piece):
    with pytest.raises(ConfigError, match="line 2: this row is longer than 10,000,000 characters"):
        read(start + piece * (10_200_000 // len(piece)))


def test_a_wrong_path_is_refused_at_once(read, tmp_path):
    with pytest.raises(FileNotFoundError):
        read_rows(tmp_path / "missing.csv")
    with pytest.raises(ConfigError, match="Save it as CSV"):
        read(b"PAR1", "cases.parquet")


def test_any_table_that_the_csv_module_writes_is_read_back(read):
    chance = random.Random(1)
    pieces = ["a", "Word", "12", " ", ",", ";", "\t", "|", '"', "\n", "é", "?"]
    for _ in range(300):
        names = ["id", "question", "answer", "note"][: chance.randint(2, 4)]
        rows = [
            {name: "".join(chance.choices(pieces, k=chance.randint(0, 6))) for name in names}
            | {"id": str(number)}
            for number in range(chance.randint(1, 5))
        ]
        assert read(table(chance.choice(",;\t"), rows)) == rows


@pytest.mark.parametrize("write", [lambda rows: table(rows=rows), json.dumps])
def test_a_file_is_read_lazily_and_can_be_read_again(tmp_path, write):
    path = tmp_path / "cases.txt"
    path.write_text(write([{"id": str(n), "text": "x" * 500} for n in range(8000)]))
    rows = read_rows(path)
    tracemalloc.start()
    count = sum(1 for _ in rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == sum(1 for _ in rows) == 8000
    assert peak < path.stat().st_size / 2
