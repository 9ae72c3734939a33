import csv
import io

import pytest

from llmenv.common.errors import InputError
from llmenv.common.files.tables import open_table
from llmenv.common.files.text import MAX_RECORD, open_text


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file").write_text(content)
        with open_text(tmp_path / "file") as text:
            table = open_table(text, ["name"], lambda cells: ["name", "note"] if cells[0] == "ann" else None)
            return [(line, str(row) if isinstance(row, InputError) else row) for line, row in table.rows]

    return read


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("above", [[], [["Name", " NOTE "]], [["Export, May; 2024"], [], ["name", "note"]]])
def test_separator_title_and_header_make_no_difference(read, separator, above):
    notes = {"ann": "plain", "bo": 'a, b; "c"\n\nd', "cy": "x" * 200_000}
    content = io.StringIO()
    csv.writer(content, delimiter=separator).writerows([*above, *notes.items(), ["", ""]])
    assert [row for _, row in read(content.getvalue())] == [{"name": k, "note": v} for k, v in notes.items()]


def test_a_bad_row_costs_only_itself(read):
    rows = read('name,note\na,"open\nb,1\nc,1,2\nd,' + "x" * MAX_RECORD + "\nname,note\ne\n")
    assert [line for line, row in rows if isinstance(row, str)] == [2, 4, 5]
    assert [row for _, row in rows if isinstance(row, dict)] == [
        {"name": "b", "note": "1"},
        {"name": "e", "note": ""},
    ]


def test_json_lines_give_each_fault_its_line(read):
    rows = dict(read('{"Name": 1}\n\n{"name": \n[1]\n' + "[" * 100_000 + '\n{"name": null}'))
    assert (rows[1], rows[6]) == ({"name": 1}, {"name": None})
    assert "bad JSON" in rows[3]
    assert "not a JSON object" in rows[4]
    assert "nested too deeply" in rows[5]


def test_a_json_array_is_refused_with_the_remedy(read):
    with pytest.raises(InputError, match="one object a line"):
        read('[\n  {"name": 1}\n]')
