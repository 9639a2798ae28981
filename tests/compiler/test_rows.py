"""Where unflow joins rows, each gets the answer that TensorFlow gives it alone."""

import logging
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import tf_keras
from oracle import tf

import unflow
from unflow.model.arrow.caller import caller_for
from unflow.model.arrow.joined import RowRunner
from unflow.model.arrow.numbers import Dialect
from unflow.ops.framework.registry import CUSTOM_OPS

v1, columns = tf.compat.v1, tf.compat.v1.feature_column
RNG = np.random.default_rng(0)
TABLE, W = RNG.normal(size=(20, 3)).astype("f4"), RNG.normal(size=(3, 3)).astype("f4")
TEXTS = ["a b c", "d", "", "b b", "e f g", "a", "c d e f g", "h i"]
LISTS = [[1, 2, 3], [4], [], [2, 2], [5, 6, 7], [1], [3, 4, 5, 6, 7], [8, 9]]
INPUTS = {
    "text": (lambda: v1.placeholder(tf.string, [None]), TEXTS),
    "full": (lambda: v1.placeholder(tf.string, [None]), [text or "z" for text in TEXTS]),
    "line": (
        lambda: v1.placeholder(tf.string, [None]),
        ["1,2", "3,4,5", "6,7", "8,9", "1", "2,3", "4,5", "6,7"],
    ),
    "x": (lambda: v1.placeholder(tf.float32, [None, 4, 3]), RNG.normal(size=(8, 4, 3)).astype("f4").tolist()),
    "n": (lambda: v1.placeholder(tf.int32, [None]), [3, 1, 2, 3, 1, 2, 4, 2]),
    "example": (
        lambda: v1.placeholder(tf.string, [None]),
        [
            tf.train.Example(features={"feature": {"a": {"int64_list": {"value": row}}}}).SerializeToString()
            for row in LISTS
        ],
    ),
    "sparse": (lambda: v1.sparse_placeholder(tf.int64, [None, None]), LISTS),
    "ragged": (lambda: v1.ragged.placeholder(tf.int64, 1, []), LISTS),
}


def ids(words):
    return tf.strings.to_hash_bucket_fast(words, 20)


def padded(text):
    return tf.sparse.to_dense(v1.string_split(text), "")


def embedded(text):
    return tf.gather(TABLE, ids(padded(text)))


def is_word(text):
    return tf.not_equal(padded(text), "")


def attended(text, masked=True):
    scores = tf.reduce_sum(embedded(text) @ W, 2)
    weights = tf.nn.softmax(tf.where(is_word(text), scores, -1e9) if masked else scores)
    return (weights[:, None] @ embedded(text))[:, 0]


def masked_mean(text):
    mask = tf.cast(is_word(text), tf.float32)[..., None]
    return tf.reduce_sum(embedded(text) * mask, 1) / tf.reduce_sum(mask, 1)


def words(text):
    return tf.strings.split(text)


def fields(line):
    return tf.reshape(tf.strings.to_number(v1.string_split(line, ",").values), [-1, 2])


def recurrent(x, lengths):
    outputs, state = v1.nn.dynamic_rnn(tf_keras.layers.GRUCell(2), x, lengths, dtype=tf.float32)
    return tf.reduce_sum(outputs, 1) + state


def feature_columns(text, n):
    word = columns.categorical_column_with_hash_bucket("word", 20)
    number = columns.categorical_column_with_identity("number", 9)
    features = {"word": v1.string_split(text), "number": n[:, None]}
    dense = [
        columns.embedding_column(word, 3, max_norm=1.0),
        columns.indicator_column(columns.crossed_column(["word", number], 7)),
        columns.embedding_column(number, 2, "sqrtn"),
    ]
    return columns.input_layer(features, dense) + columns.linear_model(features, [word, number])


def from_examples(example):
    spec = {"a": tf.io.VarLenFeature(tf.int64), "b": tf.io.FixedLenFeature([], tf.int64, 3)}
    parsed = tf.io.parse_example(example, spec)
    sequence = {"a": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)}
    dense = tf.reduce_sum(tf.io.parse_example(example, sequence)["a"], 1)
    return tf.sparse.reduce_sum(parsed["a"], 1) + parsed["b"] + dense


def through_unique(n):
    distinct, numbers = tf.unique(n)
    return tf.gather(tf.tanh(tf.gather(TABLE, distinct)), numbers)


def through_shards(n):
    return tf.nn.embedding_lookup([tf.constant(TABLE[at::2], tf.float64) for at in range(2)], n)


def steps(n):
    return tf.while_loop(lambda i, y: i < tf.reduce_max(n), lambda i, y: (i + 1, y * 2), (0, n))[1]


def rows(x):
    return tf.shape(x)[0]


# These run as one call.
JOINED = {
    "ragged concat": lambda text: ids(
        tf.concat([words(text), words(text + " z")], 1).to_tensor(shape=[None, 6])
    ),
    "dense": lambda x: tf.nn.softmax(tf.reshape(tf.reshape(x, [-1, 3]) @ W, [rows(x), -1])),
    "squeezed": lambda n: tf.squeeze(n[:, None] * 2),
    "attention": lambda x: tf.nn.softmax(tf.matmul(x @ W, x, transpose_b=True)) @ x,
    "time first": lambda x: tf.reduce_sum(
        tf.reshape(tf.tanh(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 3])), [4, -1, 3]), 0
    ),
    "picked in rows": lambda x, n: tf.gather(x, n - 1, batch_dims=1),
    "picked by coordinates": lambda x, n: tf.gather_nd(x, tf.stack([tf.range(rows(n)), n - 1], 1)),
    "reversed in rows": lambda x, n: tf.reverse_sequence(x, n, 1),
    "asserted": lambda n: tf.tuple([n + 1], control_inputs=[tf.debugging.assert_less(tf.reduce_max(n), 9)])[
        0
    ],
    "recurrent": recurrent,
    "scanned over time": lambda x: tf.scan(lambda a, b: tf.tanh(a @ W + b), tf.transpose(x, [1, 0, 2]))[-1],
    "mapped": lambda x: tf.map_fn(lambda row: tf.sort(row - tf.reduce_mean(row), 0), x),
    "feature columns": feature_columns,
    "unique": through_unique,
    "examples": from_examples,
    "characters": lambda full: tf.reduce_sum(tf.strings.unicode_decode(full, "UTF-8"), 1),
    "sparse product": lambda sparse: tf.sparse.sparse_dense_matmul(
        tf.cast(tf.sparse.reset_shape(sparse, tf.stack([sparse.dense_shape[0], 20])), tf.float32), TABLE
    ),
    "dropped out": lambda x: x + 0 * tf.random.uniform(tf.shape(x)),
    "unmasked cell": lambda x: tf_keras.layers.SimpleRNN(2, return_sequences=True)(x),
    "masked cell": lambda x: tf_keras.layers.LSTM(2)(x, mask=x[..., 0] > 0),
    "shards": through_shards,
    "masked attention": lambda full: attended(full),
    "masked mean": lambda full: masked_mean(full),
    "masked maximum": lambda full: tf.reduce_max(tf.where(is_word(full)[..., None], embedded(full), -9.0), 1),
    "first word": lambda full: embedded(full)[:, 0],
    "cut and padded": lambda text: tf.pad(
        (y := ids(words(text)).to_tensor()[:, :4]), [[0, 0], [0, 4 - tf.shape(y)[1]]]
    ),
    "ragged mean": lambda full: tf.reduce_mean(tf.gather(TABLE, ids(words(full))), 1),
    "sparse pieces": lambda text: tf.nn.safe_embedding_lookup_sparse(TABLE, ids(words(text)).to_sparse()),
    "ragged pieces": lambda text: tf.nn.safe_embedding_lookup_sparse(TABLE, ids(words(text))),
    "counted pieces": lambda text: tf_keras.layers.CategoryEncoding(len(TABLE), "count")(ids(words(text))),
    "n-grams": lambda text: tf.reduce_sum(ids(tf.strings.ngrams(words(text), 2)), 1),
    "sparse sum": lambda sparse: tf.sparse.reduce_sum(sparse, 1),
    "sparse look-up": lambda sparse: tf.nn.safe_embedding_lookup_sparse(TABLE, sparse),
    "ragged sum": lambda ragged: tf.reduce_sum(tf.gather(TABLE, ragged), 1),
    "ragged slice": lambda ragged: tf.reduce_sum(ragged[:, :2], 1),
    "ragged to dense": lambda ragged: ragged.to_tensor(shape=[None, 3]),
}
# Here a guard parts the rows, and those that are alike go together.
GROUPED = {
    "fields": fields,
    "fields by count": lambda full: tf.reduce_sum(tf.reshape(ids(words(full).values), [rows(full), -1]), 1),
    "mean of padding": lambda full: tf.reduce_mean(embedded(full), 1),
    "sum of padding": lambda text: tf.reduce_sum(embedded(text), 1),
    "maximum of padding": lambda full: tf.reduce_max(embedded(full), 1),
    "unmasked attention": lambda full: attended(full, masked=False),
    "attention to nothing": lambda text: attended(text),
    "last word": lambda full: embedded(full)[:, -1],
    "second word": lambda full: embedded(full)[:, 1],
    "padding returned": lambda text: ids(padded(text)),
    "width returned": lambda sparse: tf.fill(sparse.dense_shape[:1], sparse.dense_shape[1]),
    "recurrent over padding": lambda full: recurrent(embedded(full), None),
    "by the largest": lambda n: n / tf.reduce_max(n),
    "as many steps as the largest": steps,
    "branch on any": lambda n: tf.cond(tf.reduce_any(n > 3), lambda: n * 2, lambda: n),
    "asserted of some": lambda n: tf.tuple([n + 1], control_inputs=[tf.Assert(tf.reduce_any(n > 1), [n])])[0],
    "into the next row": lambda x, n: tf.gather(tf.reshape(x, [-1]), tf.range(rows(n)) * 12 + n * 3),
    "last segment empty": lambda sparse: tf.math.segment_sum(sparse.values, sparse.indices[:, 0]),
}
# These rows can never be joined.
ALONE = {
    "centred": lambda x: x - tf.reduce_mean(x, 0),
    "softmax": lambda x: tf.nn.softmax(x, 0),
    "running sum": lambda n: tf.cumsum(n),
    "reversed": lambda n: n[::-1],
    "sorted": lambda n: tf.sort(n),
    "their number": lambda n: tf.cast(n, tf.float32) / tf.cast(rows(n), tf.float32),
    "times their number": lambda n: n * rows(n),
    "by a maximum of their own": lambda x: x / tf.reduce_max(x),
    "their place": lambda n: n + tf.range(rows(n)),
    "compared": lambda x: tf.reduce_sum(tf.matmul(x[:, 0], x[:, 1], transpose_b=True), 1),
    "regrouped": lambda x: tf.transpose(tf.reshape(x, [12, -1])),
    "with the first": lambda x: x + x[0],
    "numbers of unique": lambda n: tf.unique(n)[1],
    "counts of unique": lambda n: tf.gather((found := tf.unique_with_counts(n)).count, found.idx),
    "scanned over rows": lambda n: tf.scan(lambda a, b: a + b, n),
    "mapped with the rest": lambda n: tf.map_fn(lambda one: one + tf.reduce_sum(n), n),
    "tiled": lambda n: tf.reduce_sum(tf.reshape(tf.tile(n, [2]), [-1, 2]), 1),
}


def feed(name, value):
    if name == "sparse":
        return v1.SparseTensorValue(
            np.int64([[0, at] for at in range(len(value))]).reshape(-1, 2), value, [1, len(value)]
        )
    return v1.ragged.constant_value([value], np.int64, 1) if name == "ragged" else [value]


def exported(build, path):
    """The model, its table, and TensorFlow's answer for each row alone, or None where that fails."""
    names = build.__code__.co_varnames[: build.__code__.co_argcount]
    kinds = ["n" if name == "lengths" else name for name in names]
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = {kind: INPUTS[kind][0]() for kind in kinds}
        y = build(*inputs.values())
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), inputs, {"y": y})
        answers = []
        for row in range(8):
            try:
                answers.append(
                    session.run(y, {x: feed(kind, INPUTS[kind][1][row]) for kind, x in inputs.items()})
                )
            except tf.errors.InvalidArgumentError:
                answers.append(None)
    return unflow.load(path), pa.table({kind: INPUTS[kind][1] for kind in kinds}), answers


def calls_for(build, path):
    """Checks each row's answer or error, and returns the rows of each call."""
    model, table, answers = exported(build, path)
    caller = caller_for(model.loaded, "serving_default", None)
    prepared = caller.prepare(table, caller.bind(table.column_names, {}), Dialect())
    pieces = list(RowRunner(caller, prepared).pieces(np.arange(8)))
    assert sorted(row for piece in pieces for row in piece.rows) == list(range(8))
    for together, outputs in pieces:
        for at, row in enumerate(together):
            assert isinstance(outputs, unflow.Error) == (answers[row] is None), (row, outputs)
            if answers[row] is not None:
                got = outputs["y"] if len(together) == 1 else outputs["y"][at : at + 1]
                want = answers[row][None] if not np.ndim(answers[row]) else answers[row]
                np.testing.assert_allclose(got, want, 1e-5, 1e-5, err_msg=f"row {row}")
                assert got.shape == want.shape
    return [piece.rows.tolist() for piece in pieces]


@pytest.mark.parametrize("name", JOINED)
def test_independent_rows_run_as_one_call(name, tmp_path):
    assert calls_for(JOINED[name], tmp_path / "m") == [list(range(8))]


@pytest.mark.parametrize("name", GROUPED)
def test_a_guard_parts_the_rows_that_would_affect_one_another(name, tmp_path, caplog):
    assert 1 < len(calls_for(GROUPED[name], tmp_path / "m")) < 8
    assert "one at a time" not in caplog.text


@pytest.mark.parametrize("name", ALONE)
def test_rows_that_affect_one_another_run_alone_and_that_is_said_once(name, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "unflow"):
        assert len(calls_for(ALONE[name], tmp_path / "m")) == 8
    assert caplog.text.count("one at a time") == 1


@pytest.mark.parametrize(("by_rows", "calls"), [(False, 8), (True, 2)])
def test_a_custom_op_gets_joined_rows_only_if_it_says_that_it_can(by_rows, calls, tmp_path, monkeypatch):
    monkeypatch.setitem(CUSTOM_OPS, "Tanh", None)  # So that it is taken out again.
    unflow.op("Tanh", by_rows=by_rows)(lambda x: np.tanh(x))
    assert (
        len(calls_for(lambda x: tf.tanh(x @ W) @ W, tmp_path / "m")) == calls
    )  # The first row shows its type.


def test_a_caller_with_a_batch_of_its_own_does_not_import_the_proof(tmp_path):
    exported(lambda n: n + 1, tmp_path / "m")
    code = "import sys, unflow; unflow.load(sys.argv[1]).predict({'n': [1, 2]}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "m"], text=True).split()
    assert "unflow.model.entry" in modules and "unflow.compiler.rows" not in modules


def test_a_table_keeps_the_shapes_of_one_call(tmp_path):
    model, table, answers = exported(
        lambda full: tf.cumsum(ids(padded(full)), 1, reverse=True), tmp_path / "m"
    )
    got = model.predict(table)["y"]
    assert got.shape == (8, 5)
    for row, [want] in zip(got, answers):
        np.testing.assert_array_equal(row[: len(want)], want)


def test_a_dict_is_the_callers_own_batch_and_a_table_is_not(tmp_path):
    model, table, _ = exported(lambda n: tf.cumsum(n), tmp_path / "m")
    assert model.predict({"n": [1, 2, 3]})["y"].tolist() == [1, 3, 6]
    assert model.predict(table)["y"].tolist() == INPUTS["n"][1]


def test_an_output_without_rows_is_that_of_the_whole_table(tmp_path):
    model, table, _ = exported(lambda n: tf.reduce_sum(n), tmp_path / "sum")
    assert model.predict(table)["y"] == 18
    model, table, _ = exported(lambda n: tf.unique(n)[0], tmp_path / "unique")
    assert model.predict(table)["y"].tolist() == [3, 1, 2, 4]


def test_an_output_of_all_rows_entries_holds_them_in_turn(tmp_path):
    model, table, answers = exported(lambda text: ids(words(text).values), tmp_path / "m")
    assert model.predict(table)["y"].tolist() == np.concatenate(answers).tolist()


def test_a_ragged_output_of_rows_that_ran_apart_is_put_together(tmp_path):
    model, table, answers = exported(lambda n: tf.ragged.range(n * 4 // tf.reduce_max(n) + n), tmp_path / "m")
    got = model.predict(table)["y"]
    assert got.values.tolist() == [value for answer in answers for value in answer.values]
    assert np.diff(got.row_splits).tolist() == [len(answer.values) for answer in answers]


def test_a_table_names_its_first_bad_row(tmp_path):
    model, table, _ = exported(fields, tmp_path / "m")
    with pytest.raises(unflow.Error, match=r"row 1: node 'Reshape'"):
        model.predict(table)
