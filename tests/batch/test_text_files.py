"""CSV, TSV and JSON Lines as people save them."""

import csv
import json

import pytest
from batch.models import ROWS, as_csv, assert_ranked, many_rows, ranker, toolbox

from unflow.batch.readers import rows as blocks

HEADER = "city,item,price,count\n"


def with_blank_rows(blank):
    header, first, rest = as_csv().split("\n", 2)
    return "\n".join([blank, header, blank, first, blank, rest + blank, ""])


FORMS = {
    "clean": as_csv(),
    "byte-order mark": "\ufeff" + as_csv(),
    "CRLF": as_csv(end="\r\n"),
    "CR": as_csv(end="\r", quoting=csv.QUOTE_NONNUMERIC),
    "no last line end": as_csv()[:-1],
    "tabs": as_csv(delimiter="\t"),
    "bars": as_csv(delimiter="|"),
    "semicolons": as_csv(delimiter=";"),
    "semicolons and decimal commas": as_csv(delimiter=";", decimal=","),
    "tabs and decimal commas": as_csv(delimiter="\t", decimal=","),
    "quoted decimal commas": as_csv(decimal=","),
    "all quoted": "\ufeff" + as_csv(quoting=csv.QUOTE_ALL),
    "empty lines": with_blank_rows(""),
    "rows of delimiters": with_blank_rows(",,,,"),
    "lines of spaces": with_blank_rows("  "),
    "title": 'Prices by city\n"Exported today, 9:00",,,,\n\n' + as_csv(),
    "title that is a column's name": "Price\n" + as_csv(),
    "Excel's hint": "sep=;\r\n" + as_csv(delimiter=";", decimal=",", end="\r\n"),
    "capitals": as_csv(header=["ID", "City", "ITEM", "Price", "COUNT"]),
    "spaces in the header": as_csv(header=[" id", "city ", " item ", "price\xa0", " count"]),
    "spaces after commas": "\n".join(
        ", ".join(
            json.dumps(cell, ensure_ascii=False).replace('\\"', '""').replace("\\n", "\n") for cell in row
        )
        for row in [list(ROWS), *zip(*ROWS.values())]
    ),
    "reordered": as_csv(dict(reversed(ROWS.items()))),
    "extra columns": as_csv({"": range(6), **ROWS, "note": ["x"] * 6}),
    "whole numbers as floats": as_csv({**ROWS, "count": [f"{count}.0" for count in ROWS["count"]]}),
    "signs and spaces": as_csv(
        {**ROWS, "price": [f" {x:+} ".replace("-", "\N{MINUS SIGN}") for x in ROWS["price"]]}
    ),
    "thousands": as_csv({**ROWS, "price": [f"{price:,}" for price in ROWS["price"]]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_gives_the_clean_files_result(predict, form):
    got = predict(ranker(), predict.file("rows.csv", FORMS[form]), "--keep", "id,city")
    assert_ranked(got)
    assert (got["id"], got["city"]) == (ROWS["id"], ROWS["city"])


@pytest.mark.parametrize("size", [61, 64, 97])
def test_rows_and_their_numbers_survive_the_edges_of_blocks(predict, monkeypatch, size):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    rows = {name: values * 5 for name, values in ROWS.items()}
    assert_ranked(predict(ranker(), predict.file("a.csv", as_csv(rows, end="\r\n"))), rows)
    bad = predict.file("b.csv", as_csv(rows, end="\r\n") + "\r\nz,z,z,z,1")
    assert "b.csv, row 33, column 'price'" in predict.fails(ranker(), bad)


def test_skipped_rows_are_counted(predict):
    predict(ranker(), predict.file("rows.csv", "Title\n" + with_blank_rows("")))
    assert "6 rows scored; 5 blank or title rows skipped" in predict.said


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_until_it_is_named(predict, encoding):
    rows = {**ROWS, "city": ["Zürich"] * 6}
    file = predict.file("rows.csv", as_csv(rows).encode(encoding))
    assert "--encoding" in predict.fails(ranker(), file)
    assert_ranked(predict(ranker(), file, "--encoding", encoding), rows)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a,b,,1", ", column 'price': the number is missing"),
        ("a,b,NaN,1", ", column 'price': the number is missing"),
        ("a,b,1,NA", ", column 'count': the number is missing"),
        ("a,b,12 kg,1", ", column 'price': '12 kg' is not a number"),
        ("a,b,1e99,1", ", column 'price': 1e+99 does not fit float32"),
        ("a,b,1e999,1", ", column 'price': '1e999' does not fit float32"),
        ("a,b,1,2.5", ", column 'count': '2.5' does not fit int64"),
        ("a,b,1,9223372036854775808", ", column 'count': '9223372036854775808' does not fit"),
        ("a,b,1,1.23457E+15", ", column 'count': '1.23457E+15' has lost its last digits"),
        ('a,b,"1,234",1', ", column 'price': '1,234' is ambiguous"),
        ("a,b,1", ", column 'count': it has 3 cells, and the header has 4"),
        ("a,b,1,5,1", ": it has 5 cells, and the header has 4"),
        ('"a" b,b,1,1', ": text follows a closing quote"),
        ('a,"b,1,1', ": a quote is opened and never closed"),
        ('a,"b,1,1\na,"b",1,1', ": a quote is opened and not closed"),
        (HEADER.strip(), ": it repeats the header"),
    ],
)
def test_a_bad_row_is_named_by_file_row_and_column(predict, line, message):
    file = predict.file("rows.csv", f"Title\n{HEADER}a,b,1.5,1\n\n{line}\na,b,1,1\n")
    assert f"rows.csv, row 5{message}" in predict.fails(ranker(), file)


def test_a_point_that_may_part_thousands_is_refused_until_the_mark_is_given(predict):
    file = predict.file("rows.csv", "city;item;price;count\na;b;1.234;1\n")
    assert "row 2, column 'price': '1.234' is ambiguous" in predict.fails(ranker(), file)
    got = predict(ranker(), file, "--decimal", ".")
    assert_ranked(got, {"city": ["a"], "item": ["b"], "price": [1.234], "count": [1]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("city,item,prise,count\n", "there is no column 'price'. Is 'prise' meant?"),
        (
            "city,item,Price,PRICE,count\n",
            "'price' could be any of 'Price' (column 3) and 'PRICE' (column 4)",
        ),
        ("city,item,price,price,count\n", "'price' could be any of"),
        ("a,b,1,1\n", "there is no column"),
    ],
)
def test_a_header_that_does_not_settle_the_columns_is_refused(predict, text, message):
    assert f"rows.csv: {message}" in predict.fails(ranker(), predict.file("rows.csv", text))


def test_a_last_row_of_totals_is_not_taken_for_data(predict):
    file = predict.file("rows.csv", HEADER + "a,b,1,1\nTotal,,1,1\n\n")
    assert "row 3, column 'city': it looks like a row of totals" in predict.fails(ranker(), file)
    assert predict(ranker(), predict.file("rows.csv", HEADER + "Total,7,1,1\n"))["next"] == [2]


def test_an_empty_file_is_refused_alone_and_told_of_among_others(predict, caplog):
    assert "a.csv is empty" in predict.fails(ranker(), predict.file("a.csv", ""))
    assert_ranked(predict(ranker(), "a.csv", predict.file("b.csv", as_csv())))
    assert "a.csv is empty" in caplog.text


def test_a_row_of_delimiters_is_ambiguous_where_every_column_is_a_string_input(predict):
    arguments = [toolbox(), "rows.csv", "--signature", "two"]
    predict.file("rows.csv", "a,b\n\nx,y\n,\nx,\n")
    assert "row 4: it is blank, or a row of empty strings" in predict.fails(*arguments)
    predict.file("rows.csv", 'a,b\n\nx,y\n"",\nx,\n')
    assert predict(*arguments)["joined"] == ["xy", "", "x"]


def test_a_single_column_keeps_commas_and_quoted_empty_strings(predict):
    file = predict.file("rows.csv", 'text\nhello, you\n""\n\n5" nail\n')
    assert predict(toolbox(), file, "--signature", "text")["same"] == ["hello, you", "", '5" nail']


def test_quotes_can_be_ordinary_characters(predict):
    file = predict.file("rows.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"open\n')
    assert predict(toolbox(), file, "--signature", "text", "--no-quotes")["same"] == [
        '"Hi" she said',
        '"open',
    ]


def test_missing_numbers_take_a_stand_in_on_request(predict):
    got = predict(ranker(), predict.file("rows.csv", HEADER + "a,b,,NA\na,b,2,3\n"), "--missing", "7")
    assert_ranked(got, {"city": ["a"] * 2, "item": ["b"] * 2, "price": [7, 2], "count": [7, 3]})


def test_truth_values_are_read_in_any_case(predict):
    file = predict.file("rows.csv", "flag\nTRUE\n false\n1\n0.0\n")
    assert predict(toolbox(), file, "--signature", "flag")["y"] == [False, True, False, True]


def test_rejects_take_every_failing_row_and_the_rest_are_scored(predict):
    rows = many_rows(9000)
    lines = as_csv(rows).encode().splitlines()
    bad = {3: b"x,y,z,oops,1", 4: b"caf\xe9", 5000: b'x,"y"y,z,1,1', 8000: b"x,\xff,z,1,1", 9000: b"x,y,z,1,"}
    file = predict.file("rows.csv", b"\n".join(bad.get(row, line) for row, line in enumerate(lines, 1)))
    got = predict(ranker(), file, "--rejects", "bad.csv")
    assert_ranked(
        got, {key: [x for row, x in enumerate(each, 2) if row not in bad] for key, each in rows.items()}
    )
    with open("bad.csv") as stream:
        rejects = list(csv.DictReader(stream))
    assert [int(each["row"]) for each in rejects] == list(bad)
    assert [each["column"] for each in rejects] == ["price", "city", "", "city", "count"]
    assert json.loads(rejects[0]["data"])["price"] == "oops"
    assert "5 rejected, see bad.csv" in predict.said


def records(change=lambda number, record: record, **options):
    rows = [dict(zip(ROWS, row)) for row in zip(*ROWS.values())]
    return "".join(json.dumps(change(at, row), **options) + "\n" for at, row in enumerate(rows))


JSON_FORMS = {
    "clean": records(),
    "Windows": "\ufeff" + records(ensure_ascii=False).replace("\n", "\r\n"),
    "blank lines": "\n" + records().replace("\n", "\n \n"),
    "no last line end": records()[:-1],
    "capitals on some": records(lambda at, row: {key.upper() if at % 2 else key: row[key] for key in row}),
    "numbers as text on some": records(
        lambda at, row: {**row, "count": str(row["count"])} if at % 2 else row
    ),
    "extra keys": records(lambda at, row: {"x": [{}, 1, "a"][at % 3], **row}),
    "null for empty": records(lambda at, row: {**row, "city": row["city"] or None}),
}


@pytest.mark.parametrize("form", JSON_FORMS)
def test_a_form_of_json_lines_gives_the_clean_files_result(predict, form):
    got = predict(ranker(), predict.file("rows.jsonl", JSON_FORMS[form]), "--keep", "id")
    assert_ranked(got)
    assert got["id"] == ROWS["id"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"city": "a", "item": "b", "count": 1}', ", column 'price': the row has no such key"),
        ('{"item": "b", "price": 1, "count": 1}', ", column 'city': the row has no such key"),
        ('{"city": "a", "item": "b", "price": null, "count": 1}', ", column 'price': the number is missing"),
        ('{"city": "a", "item": "b", "price": "x", "count": 1}', ", column 'price': 'x' is not a number"),
        ('{"city": "a", "item": "b", "price": [1, 2], "count": 1}', ", column 'price': it has 2 values"),
        ('{"city": 1.5, "item": "b", "price": 1, "count": 1}', ", column 'city': 1.5 is not a string"),
        ('{"city": "a", "item": "b", "price": 1, "count": 1.5}', ", column 'count': '1.5' does not fit"),
        ('{"city": "a", "item": "b", "price": NaN, "count": 1}', ", column 'price': the number is missing"),
        ('{"city": "a", "city": "b"}', ": the key 'city' comes twice"),
        ('{"city": "\\ud800"}', ": it holds half a character"),
        ('{"city": "a"', ": it is not JSON"),
        ("[1]", ": it is not an object"),
    ],
)
def test_a_bad_line_of_json_is_named_by_file_row_and_column(predict, line, message):
    file = predict.file("rows.jsonl", f"{records()}{line}\n{records()}")
    assert f"rows.jsonl, row 7{message}" in predict.fails(ranker(), file)


def test_a_json_document_is_told_from_json_lines(predict):
    assert "is not JSON Lines" in predict.fails(ranker(), predict.file("rows.json", '[\n {"city": "a"}\n]'))
