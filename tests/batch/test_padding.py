"""`--pad`. The model returns what it is given, and Keras's `pad_sequences` says what that should be."""

import json

import keras
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from serving.models import exported

IDS = [[1, 2], [], [3], [4, 5, 6]]


@exported
def fixed_lengths(tf):
    def same(dtype, *shape):
        x = tf.placeholder(dtype, [None, *shape])
        return {"x": x}, {"y": tf.identity(x)}

    records = tf.placeholder(tf.string, [None])
    feature = tf.io.parse_example(records, {"x": tf.io.FixedLenFeature([3], tf.int64)})["x"]
    return {
        "serving_default": same(tf.int32, 3),
        "words": same(tf.string, 2),
        "grid": same(tf.float32, 2, 2),
        "column": same(tf.int32, 2, 1),
        "open": same(tf.int32, None),
        "examples": ({"records": records}, {"y": feature}),
    }


def lines(rows):
    return "".join(json.dumps({"x": row}) + "\n" for row in rows)


@pytest.mark.parametrize("signature", ["serving_default", "examples"])
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--pad"], {"padding": "post"}),
        (["--pad", "-1", "--pad-start"], {"padding": "pre", "value": -1}),
        (["--pad", "--pad", "x=9"], {"padding": "post", "value": 9}),
    ],
)
def test_short_lists_are_filled_up_in_each_format(predict, signature, flags, options):
    pq.write_table(pa.table({"x": [row or None for row in IDS]}), "rows.parquet")
    for source in (
        ["rows.parquet"],
        [predict.file("rows.jsonl", lines(IDS))],
        [predict.file("arrays.csv", 'id,x\na,"[1, 2]"\nb,\nc,3\nd,"[4,5,6]"\n')],
        [predict.file("bars.csv", "id,x\na,1|2\nb,\nc,3\nd,4|5|6\n"), "--list-separator=|"],
    ):
        got = predict(fixed_lengths(), *source, "--signature", signature, *flags)
        assert got["y"] == keras.utils.pad_sequences(IDS, 3, **options).tolist(), source


def test_a_row_is_padded_alike_whatever_the_other_rows_hold(predict):
    assert predict(fixed_lengths(), predict.file("a.csv", "id,x\na,3\nb,\n"), "--pad")["y"] == [
        [3, 0, 0],
        [0, 0, 0],
    ]


@pytest.mark.parametrize(
    ("signature", "flag", "rows", "wanted"),
    [
        ("words", "--pad=7", [["a"], []], [["a", ""], ["", ""]]),
        ("words", "--pad=x=<pad>", [["a"]], [["a", "<pad>"]]),
        ("grid", "--pad=0.5", [[[1]], [[], [2, 3]]], [[[1, 0.5], [0.5, 0.5]], [[0.5, 0.5], [2, 3]]]),
        ("grid", "--pad", [[]], [[[0, 0], [0, 0]]]),
        ("column", "--pad", [[1]], [[[1], [0]]]),
    ],
)
def test_strings_and_nested_lists_are_filled_up(predict, signature, flag, rows, wanted):
    file = predict.file("rows.jsonl", lines(rows))
    assert predict(fixed_lengths(), file, "--signature", signature, flag)["y"] == wanted


@pytest.mark.parametrize(
    ("row", "flags", "words"),
    [
        ([1], [], "it has 1 values, and the model takes 3"),
        ([1, 2, 3, 4], ["--pad"], "it has 4 values, and the model takes 3"),
        ([1, None], ["--pad"], "missing"),
        ([1], ["--pad=1.5"], "--pad, for 'x'"),
        ([1], ["--pad=z=1"], "'z' is not a list of a declared length"),
        ([1], ["--pad", "--signature=open"], "declares no length"),
        ([1], ["--pad-start"], "needs --pad"),
    ],
)
def test_nothing_is_cut_off_or_padded_unasked(predict, row, flags, words):
    assert words in predict.fails(fixed_lengths(), predict.file("rows.jsonl", lines([row])), *flags)
