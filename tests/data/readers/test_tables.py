import csv
import datetime
import io
import zipfile

import openpyxl
import pytest

from anytune import InputError
from anytune.data.readers.rows import BadRow
from tests.data.readers.saved import book_bytes, fields_of, read, workbook, write


def cells_of(path, **keys):
    return [list(row.values()) for row in fields_of(path, **keys)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('prompt,completion\na,"b\nc,d\ne,f\n', "line 2: a quote .* down to line 4"),
        ('prompt,completion\na,"b\nc,d\ne,"f, g"\n', "line 2: a quote .* down to line 4"),
        ('prompt\tcompletion\n"x\ny"\tz\na\t"b\nc\td"\n', "line 4: a quote .* down to line 5"),
        ("prompt,Prompt ,completion\na,b,c\n", "line 1: .*same name twice: 'prompt', 'Prompt'"),
        ("How do I reset my card?,Open the app\nAnd then?,Wait\n", "line 1: there seems to be no header"),
        ("cats,1\ndogs,0\n", "no header"),
    ],
)
def test_an_ambiguous_table_says_why(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path / "a.csv", content))


@pytest.mark.parametrize(
    ("line", "cause"),
    [("Hi, you,Hello", "more cells than the header's 2"), ("Hi", "only 1 of"), ('"Hi" he said,b', "not closed")],
)
def test_a_bad_row_has_the_line_where_it_starts(tmp_path, line, cause):
    (_, bad, last), _ = read(write(tmp_path / "a.csv", f'prompt,completion\n"a\nb",c\n{line}\ny,z\n'))
    assert (type(bad), bad.origin.number, last.origin.number) == (BadRow, 4, 5)
    assert cause in bad.reason


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            "Answers\n\nprompt,completion\na,b\n",
            "line 3 is the header. What stands above it was passed over: 'Answers'",
        ),
        ("prompt,completion\na,b\nprompt,completion\n", "line 3 repeats the header"),
        (",prompt,completion\n0,a,b\n1,c,d\n", "column with no name"),
        ('prompt,completion\na,"b\nc,d\ne,5"\n', "3 lines that each look like a row"),
    ],
)
def test_what_was_decided_is_remarked_on(tmp_path, content, words):
    (remark,) = read(write(tmp_path / "a.csv", content))[1]
    assert words in remark


def test_quotes_in_a_file_that_does_not_quote_are_text(tmp_path):
    rows = [['"Hi" he said', '5" wide'], ['"Open', "b"], ['"Whole"', 'shut"']]
    content = "prompt\tcompletion\n" + "".join("\t".join(row) + "\n" for row in rows)
    assert cells_of(write(tmp_path / "a.tsv", content)) == rows


def test_a_lone_column_keeps_its_commas(tmp_path):
    assert cells_of(write(tmp_path / "a.csv", "text\nOne, two\nThree, four\n")) == [["One, two"], ["Three, four"]]


def test_unknown_names_are_a_header_too(tmp_path):
    path = write(tmp_path / "a.csv", "Tickets\nSubject line;Kind\nHi, you;text\nBye, then;other\n")
    assert fields_of(path) == [
        {"subject_line": "Hi, you", "kind": "text"},
        {"subject_line": "Bye, then", "kind": "other"},
    ]


@pytest.mark.parametrize(
    "content", ["text,kind\nhello,a\nprompt,response\n", "line,kind\nhello,a\n\nWhere is my card?,text\n"]
)
def test_values_that_are_known_names_do_not_make_a_header(tmp_path, content):
    rows, remarks = read(write(tmp_path / "a.csv", content))
    assert (len(rows), rows[0].fields["kind"], remarks) == (2, "a", [])


def test_a_huge_cell_is_read_and_the_limit_of_csv_is_left_alone(tmp_path):
    before, cell = csv.field_size_limit(), "a, b\n" * 300_000
    assert cells_of(write(tmp_path / "a.csv", f'prompt,completion\nx,"{cell}"\n')) == [["x", cell]]
    assert csv.field_size_limit() == before


MOMENT = datetime.datetime(2024, 3, 5, 14, 7, 9)
SHOWN = [
    (42.0, "General", "42"),
    (0.1 + 0.2, "General", "0.3"),
    (42, "0000", "0042"),
    (2.5, "0.00", "2.50"),
    (2.5, "0", "3"),
    (0.125, "0.0%", "12.5%"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
    (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
    (1500, "0.00E+00", "1500"),
    (True, "General", "TRUE"),
    (MOMENT.date(), "mm-dd-yy", "2024-03-05"),
    (MOMENT, "dd/mm/yyyy hh:mm", "05/03/2024 14:07"),
    (MOMENT, "dddd, mmm d", "Tuesday, Mar 5"),
    (MOMENT.time(), "h:mm:ss AM/PM", "2:07:09 PM"),
    (datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
    ("a_x000D_\nb", "@", "a\nb"),
]


def test_excel_cells_are_the_text_that_was_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text"])
    for number, (value, number_format, _) in enumerate(SHOWN, start=2):
        book.active.cell(number, 1, value).number_format = number_format
    assert cells_of(write(tmp_path / "a.xlsx", book_bytes(book))) == [[text] for _, _, text in SHOWN]


def test_a_formula_without_a_result_is_not_an_empty_cell(tmp_path):
    book = openpyxl.Workbook()
    for cells in (["prompt", "completion"], ["a"], ["b", "=1+1"], ["c", "#REF!"]):
        book.active.append(cells)
    book.active["B2"].number_format = "0.00"
    (empty, formula, _), _ = read(write(tmp_path / "a.xlsx", book_bytes(book)))
    assert empty.fields == {"prompt": "a", "completion": ""}
    assert (formula.origin.number, "formula has no saved result" in formula.reason) == (3, True)


def test_error_cells_are_their_text(tmp_path):
    book, errors = openpyxl.Workbook(), ["#N/A", "#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"]
    book.active.append(["text"])
    for number, error in enumerate(errors, start=2):
        cell = book.active.cell(number, 1, error)
        cell.number_format = "dd/mm/yyyy" if number % 2 else "0.00"
        assert cell.data_type == "e"
    # Excel saves an error as the result of a formula.
    stored = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(book_bytes(book))) as plain, zipfile.ZipFile(stored, "w") as archive:
        for name in plain.namelist():
            archive.writestr(name, plain.read(name).replace(b"<v>#", b"<f>NA()</f><v>#"))
    rows, remarks = read(write(tmp_path / "a.xlsx", stored.getvalue()))
    assert ([row.fields["text"] for row in rows], remarks) == (errors, [])


def test_a_column_with_no_name_is_kept_unless_it_is_an_index(tmp_path):
    rows, _ = read(write(tmp_path / "a.csv", ",prompt,,completion\n0,a,A passage,b\nRead this,c,,d\n"))
    assert [row.fields for row in rows] == [
        {"prompt": "a", "column 3": "A passage", "completion": "b"},
        {"column 1": "Read this", "prompt": "c", "completion": "d"},
    ]


def test_subset_names_a_sheet(tmp_path):
    path = write(tmp_path / "a.xlsx", workbook(Cats=[["text"], ["cat"]], Dogs=[["text"], ["dog"]]))
    (row,), _ = read(path, subset="dogs")
    assert (row.fields, str(row.origin)) == ({"text": "dog"}, f"{path}, sheet 'Dogs', row 2")
    with pytest.raises(InputError, match=r"several sheets with data: 'Cats', 'Dogs'.*--subset"):
        read(path)
    with pytest.raises(InputError, match=r"no sheet 'Dog'.*Did you mean 'Dogs'"):
        read(path, subset="Dog")


def test_sheets_may_be_splits(tmp_path):
    path = write(tmp_path / "a.xlsx", workbook(Test=[["text"], ["held"]], Train=[["text"], ["seen"]]))
    assert (cells_of(path), cells_of(path, held_out=True, subset="Train")) == ([["seen"]], [["held"]])
    assert "sheet 'Train' was read, and not 'Test'" in read(path)[1][0]
