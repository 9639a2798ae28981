import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same, check, load_graph, strings

import unflow

ops, io = tf.raw_ops, tf.io
DTYPES = {"s": tf.string, "f": tf.float32, "i": tf.int64}
ELEMENTS = {"s": st.binary(max_size=5), "f": st.floats(width=32), "i": st.integers(-(2**63), 2**63 - 1)}
DEFAULTS = {"s": b"none", "f": -0.5, "i": -7}


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(kind, values, packed=True):
    """None is a Feature without any list."""
    if values is None:
        return b""
    if kind == "s":
        return field(1, b"".join(field(1, value) for value in values))
    items = [struct.pack("<f", value) if kind == "f" else varint(value) for value in values]
    tag = b"\x0d" if kind == "f" else b"\x08"
    content = field(1, b"".join(items)) if packed and items else b"".join(tag + item for item in items)
    return field(2 if kind == "f" else 3, content)


def entries(number, pairs):
    return field(number, b"".join(field(1, field(1, key.encode()) + field(2, value)) for key, value in pairs))


def example(**features):
    return entries(1, [(key, feature(key[0], values)) for key, values in features.items()])


def features_of(kind, sizes):
    lists = st.sampled_from(sizes).flatmap(
        lambda size: st.none() if size is None else st.lists(ELEMENTS[kind], min_size=size, max_size=size)
    )
    return st.builds(feature, st.just(kind), lists, st.booleans())


def maps(number, value_of):
    """Concatenated maps, with keys that repeat, are missing or are not asked for."""
    entry = st.one_of(
        st.tuples(st.just(f"{kind}_{use}"), value) for kind in DTYPES for use, value in value_of(kind).items()
    )
    return st.lists(st.lists(entry, max_size=12).map(lambda pairs: entries(number, pairs)), max_size=3).map(
        b"".join
    )


def uses(kind, fixed=(2, None)):
    any_size = features_of(kind, [None, 0, 1, 3])
    sized = {"fixed": features_of(kind, fixed), "padded": features_of(kind, [None, 0, 2, 4])}
    return sized | dict.fromkeys(["sparse", "ragged", "a_key_that_nobody_wants"], any_size)


def specs(padded=True, ragged=True):
    found = {}
    for kind, dtype in DTYPES.items():
        found[f"{kind}_fixed"] = io.FixedLenFeature([1, 2], dtype, [[DEFAULTS[kind]] * 2])
        found[f"{kind}_sparse"] = io.VarLenFeature(dtype)
        if padded:
            found[f"{kind}_padded"] = io.FixedLenSequenceFeature([2], dtype, True, DEFAULTS[kind])
        if ragged:
            found[f"{kind}_ragged"] = io.RaggedFeature(
                dtype, row_splits_dtype=tf.int32 if kind == "s" else tf.int64
            )
    return found


@given(st.lists(maps(1, uses), max_size=4))
def test_a_batch_of_examples_is_parsed(messages):
    check(lambda x: io.parse_example(x, specs()), strings(messages))


@given(maps(1, uses))
def test_one_example_is_parsed(message):
    check(lambda x: io.parse_single_example(x, specs()), message, shapes=[[]])


def test_the_last_duplicate_wins_but_an_empty_one_not_always():
    keys = "i_fixed", "i_sparse", "i_padded", "i_ragged"
    messages = [example(**dict.fromkeys(keys, values)) for values in ([1, 2], [3, 4], None)]

    def build(x):
        return io.parse_example(x, specs()), io.parse_single_example(x[1], specs())

    check(build, strings([b"".join(messages[:2]), b"".join(messages)]), shapes=[[None]])


@given(maps(1, uses), maps(1, uses))
def test_the_older_ops_parse_alike(first, second):
    attrs = {
        "sparse_keys": ["s_sparse", "i_sparse"],
        "sparse_types": [tf.string, tf.int64],
        "dense_keys": ["f_fixed", "s_padded"],
        "dense_shapes": [[2], [None, 2]],
    }

    def build(batch, one):
        defaults = {"dense_defaults": [tf.constant([1.0, 2.0]), tf.constant("pad")]}
        return [
            ops.ParseExample(serialized=batch, names=["a", "b"], **attrs, **defaults),
            ops.ParseSingleExample(serialized=one, num_sparse=2, **attrs, **defaults),
        ]

    check(build, strings([first, second]), first, shapes=[[None], []])


def test_a_default_may_be_fed():
    def build(x, default):
        return io.parse_example(x, {"s": io.FixedLenFeature([], tf.string, default)})

    check(build, strings([example(s=[b"a"]), b""]), b"fed")


def test_long_lists_and_many_features_are_parsed():
    many = {f"i_feature_{index}_name": [index] for index in range(100)}
    wanted = {key: io.FixedLenFeature([], tf.int64) for key in many} | specs()
    message = example(**many, i_sparse=[1] * 9000, f_ragged=[0.5] * 9000, s_sparse=[b""] * 9000)
    check(lambda x: io.parse_example(x, wanted), strings([message, example(**many)]), shapes=[[None]])


@pytest.mark.parametrize(
    "message, complaint",
    [
        (b"", "'i' of example 1 is required"),
        (example(i=None), "is required"),
        (example(i=[]), "has 0 values"),
        (example(i=[1, 2]), "has 2 values"),
        (entries(1, [("i", feature("f", [1]))]), "type float32"),
        (example(i=[1], f=[1, 2, 3]), "no multiple of 2"),
        (b"not an example", "not a valid message"),
    ],
)
def test_a_bad_example_is_named(message, complaint):
    wanted = {"i": io.FixedLenFeature([], tf.int64), "f": io.FixedLenSequenceFeature([2], tf.float32, True)}
    batch = strings([example(i=[1]), message])
    with pytest.raises(tf.errors.InvalidArgumentError):
        io.parse_example(batch, wanted)
    with pytest.raises(unflow.Error, match=complaint):
        parser(lambda x: io.parse_example(x, wanted))[1](batch)


def parser(build):
    """TensorFlow's function and ours."""
    with tf.Graph().as_default() as graph:
        fetches = tf.nest.flatten(
            build(tf.compat.v1.placeholder(tf.string, [None], "x")), expand_composites=True
        )
    names, model, session = [x.name for x in fetches], load_graph(graph), tf.compat.v1.Session(graph=graph)
    return lambda x: session.run(names, {"x:0": x}), lambda x: model.run(names, {"x:0": x})


def damaged(message, count):
    random = np.random.default_rng(0)
    yield from (message[:end] for end in range(len(message)))
    for _ in range(count):
        changed = bytearray(message)
        changed[random.integers(len(message))] = random.choice([0, 1, 2, 8, 10, 13, 18, 26, 127, 128, 255])
        yield bytes(changed)


def test_damaged_examples_are_read_or_refused_as_tensorflow_does():
    theirs, ours = parser(lambda x: io.parse_example(x, specs()))
    unpacked = [("i_ragged", feature("i", [1, 300], False)), ("f_sparse", feature("f", [1], False))]
    message = (
        example(s_sparse=[b"a", b"bc"], f_fixed=[1, 2], i_sparse=[-1, 5]) + b"\x28\x01" + entries(1, unpacked)
    )
    for each in damaged(message, 1000):
        try:
            want = theirs(strings([each]))
        except (tf.errors.InvalidArgumentError, UnicodeDecodeError):  # Its message quotes the bytes.
            with pytest.raises(unflow.Error):
                ours(strings([each]))
        else:
            for got, expected in zip(ours(strings([each])), want, strict=True):
                assert_same(got, expected)


def list_uses(kind):
    def steps(sizes):
        return st.lists(features_of(kind, sizes), max_size=3).map(
            lambda items: b"".join(field(1, x) for x in items)
        )

    return {"fixed": steps([2]), "sparse": steps([None, 0, 1, 3]), "ragged": steps([None, 0, 1, 3])}


SEQUENCES = st.tuples(maps(1, lambda kind: uses(kind, [2])), maps(2, list_uses)).map(b"".join)


def list_specs():
    fixed = {f"{kind}_fixed": io.FixedLenSequenceFeature([2], dtype, True) for kind, dtype in DTYPES.items()}
    return specs(padded=False) | fixed


@given(st.lists(SEQUENCES, min_size=1, max_size=3))
def test_sequence_examples_are_parsed(messages):
    def build(batch, one):
        wanted = specs(padded=False), list_specs()
        return io.parse_sequence_example(batch, *wanted), io.parse_single_sequence_example(one, *wanted)

    check(build, strings(messages), messages[0], shapes=[[None], []])


@given(SEQUENCES, SEQUENCES)
def test_the_older_sequence_ops_parse_alike(first, second):
    def build(batch, one):
        attrs = {
            "feature_list_dense_missing_assumed_empty": ["s_fixed"],
            "context_sparse_keys": ["s_sparse"],
            "context_sparse_types": [tf.string],
            "context_dense_keys": ["i_fixed"],
            "context_dense_shapes": [[2]],
            "context_dense_defaults": [tf.constant([1, 2], tf.int64)],
            "feature_list_sparse_keys": ["f_sparse"],
            "feature_list_sparse_types": [tf.float32],
            "feature_list_dense_keys": ["s_fixed"],
            "feature_list_dense_types": [tf.string],
            "feature_list_dense_shapes": [[2]],
        }
        counts = {
            f"N{part}_{kind}": 1 for part in ("context", "feature_list") for kind in ("sparse", "dense")
        }
        return [
            ops.ParseSequenceExample(serialized=batch, debug_name=["a", "b"], **attrs, **counts),
            ops.ParseSingleSequenceExample(serialized=one, debug_name="a", **attrs),
        ]

    check(build, strings([first, second]), first, shapes=[[None], []])


@pytest.mark.parametrize(
    "message",
    [
        b"",
        entries(2, [("i", field(1, feature("i", [1, 2])))]),
        entries(2, [("i", field(1, feature("f", [1])))]),
        entries(2, [("i", field(1, b""))]),
        entries(2, [("i", b"\x0a\x7f")]),
        entries(2, [("i", b"")]) + example(f=None),
    ],
)
def test_bad_sequence_examples_are_refused(message):
    wanted = {"f": io.FixedLenFeature([], tf.float32, 0.0)}, {"i": io.FixedLenSequenceFeature([], tf.int64)}
    check(lambda x: io.parse_sequence_example(x, *wanted), strings([message]), shapes=[[None]], fails=True)


@pytest.mark.parametrize(
    ("dtype", "step"),
    [(tf.string, b"\n\0\n\0\n\0"), (tf.int64, b"\x1a\x05\n\x01\x07\n\0")],
    ids=["three lists", "two packed runs"],
)
def test_a_step_in_which_tensorflow_loses_its_place_is_refused(dtype, step):
    with tf.Graph().as_default() as graph:
        serialized = tf.compat.v1.placeholder(tf.string, [None], "x")
        parsed = io.parse_sequence_example(serialized, None, {"k": io.VarLenFeature(dtype)})[1]["k"]
    with pytest.raises(unflow.Error, match="'k'"):
        load_graph(graph).run([parsed.dense_shape.name], {"x": [entries(2, [("k", field(1, step))])]})
