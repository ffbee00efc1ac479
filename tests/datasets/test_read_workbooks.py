import datetime

import pytest

from loopwright import ConfigError
from loopwright.datasets import read_rows
from tests.support.workbook import write_workbook

TABLE = [["ID", "Question"], ["007", "Why,\nthen?"], [8, ""]]
ROWS = [{"id": "007", "question": "Why,\nthen?"}, {"id": "8", "question": ""}]


@pytest.fixture
def read(tmp_path):
    def read(sheets, hidden=(), more="", **options):
        path = write_workbook(tmp_path / "cases.xlsx", sheets, hidden, more)
        return list(read_rows(path, **options))

    return read


def test_every_cell_is_text(read):
    values = [3.0, 0.1 + 0.2, 123456789012345, True, datetime.date(2026, 3, 1), "#N/A"]
    [row] = read({"Cases": [["one", "two", "three", "four", "five", "six"], values]})
    assert list(row.values()) == ["3", "0.3", "123456789012345", "TRUE", "2026-03-01", "#N/A"]


def test_a_table_is_found_beneath_a_title_and_away_from_the_corner(read):
    rows = [[], ["", "March cases"], [], *(["", *row] for row in TABLE)]
    assert read({"Cases": rows}) == read({"Cases": rows}, header=4) == ROWS


def test_a_list_with_no_header_keeps_its_first_row(read):
    sheets = {"Cases": [[], ["Why is it so?"], ["Who said that?"]]}
    with pytest.raises(ConfigError, match=r"line 2: .* could be the header or the first row"):
        read(sheets)
    assert read(sheets, header=False) == [{"text": "Why is it so?"}, {"text": "Who said that?"}]


def test_one_of_several_sheets_must_be_named(read):
    sheets = {"Empty": [], "Notes": [["Read me"]], "Cases": TABLE}
    with pytest.raises(ConfigError, match="has the sheets 'Notes', 'Cases'"):
        read(sheets)
    with pytest.raises(ConfigError, match="'Cases'"):
        read(sheets, sheet="Casse")
    assert read(sheets, sheet="Cases") == read(sheets, hidden=["Notes"]) == ROWS
    assert read(sheets, sheet="Empty") == []


def test_a_stray_cell_in_the_far_corner_is_refused(read):
    with pytest.raises(ConfigError, match="Cell limit"):
        read({"Cases": TABLE}, more='<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>')


def test_a_file_that_is_no_workbook_is_refused(tmp_path):
    (tmp_path / "cases.xlsx").write_text("id,question\n")
    with pytest.raises(ConfigError, match="cannot be read as a workbook"):
        list(read_rows(tmp_path / "cases.xlsx"))
