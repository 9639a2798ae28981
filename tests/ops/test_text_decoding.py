"""Substrings, Unicode, CSV and the other ways to read bytes, against TensorFlow."""

import gzip
import zlib

import cramjam
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import check, load_graph, strings

import unflow
from unflow.ops import decoding

raw = tf.raw_ops
PIECES = [
    b"a",
    b" ",
    b"\t",
    b"\0",
    b"\xff",
    b"\x80",
    b"\xe2\x82",
    b"\xed\xa0\x80",
    *map(str.encode, "é€😊\ufffd"),
]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map(b"".join)
vectors = st.lists(texts, max_size=4).map(strings)
policies = st.sampled_from(["replace", "ignore", "strict"])
outputs = st.sampled_from(["UTF-8", "UTF-16-BE", "UTF-32-BE"])


@given(vectors, st.booleans())
def test_lengths_stripping_and_base64_match(x, pad):
    def build(x):
        encoded = tf.io.encode_base64(x, pad)
        lengths = [tf.strings.length(x, unit=unit) for unit in ("BYTE", "UTF8_CHAR")]
        return lengths, tf.strings.strip(x), encoded, tf.io.decode_base64(encoded)

    check(build, x)


@pytest.mark.parametrize("unit", ["BYTE", "UTF8_CHAR"])
@given(texts, st.integers(-5, 5), st.integers(-2, 5) | st.just(2**31 - 1))
def test_substr_cuts_or_refuses_a_position_outside(unit, text, position, length):
    if unit == "BYTE":  # TensorFlow cannot report an error that quotes bad bytes.
        text = text.decode(errors="replace").encode()
    inputs = strings([text, b"abcdef"]), np.int32(position), np.int32(length)
    check(lambda *x: tf.strings.substr(*x, unit=unit), *inputs, fails=...)


@pytest.mark.parametrize("unit", ["BYTE", "UTF8_CHAR"])
@pytest.mark.parametrize(
    ("texts", "positions"), [((0,), (0,)), ((), (0,)), ((2,), (0, 1)), ((0, 1, 1), (0, 1, 1))]
)
def test_substr_takes_an_empty_batch_of_positions(unit, texts, positions):
    inputs = np.full(texts, b"abc", object), np.zeros(positions, np.int32), np.ones(positions, np.int32)
    check(lambda *x: tf.strings.substr(*x, unit=unit), *inputs)


@pytest.mark.parametrize("unit", ["BYTE", "UTF8_CHAR"])
def test_substr_broadcasts_strings_against_positions(unit):
    x = strings([["añb".encode()], [b"wxyz"]])
    check(lambda *x: tf.strings.substr(*x, unit=unit), x, [0, -2, 3], [2, 9, 1])


@given(st.text("Ab0-_=+ ", max_size=8))
def test_base64_takes_only_the_web_safe_alphabet(text):
    check(tf.io.decode_base64, text.encode(), fails=...)


@given(vectors, st.sampled_from(["UTF-8", "latin1", "US-ASCII"]), outputs, policies, st.booleans())
def test_decoding_and_transcoding_treat_bad_bytes_alike(x, encoding, output, errors, controls):
    options = {"input_encoding": encoding, "errors": errors, "replace_control_characters": controls}
    check(lambda x: raw.UnicodeTranscode(input=x, output_encoding=output, **options), x, fails=...)
    ops = raw.UnicodeDecode, raw.UnicodeDecodeWithOffsets
    check(lambda x: [op(input=x, replacement_char=63, **options) for op in ops], x, fails=...)


@pytest.mark.parametrize(
    ("encoding", "codec", "text"),
    [
        ("UTF-16", "utf-16", "a😊b"),
        ("UTF-16", "utf-16-be", "a😊b"),
        ("UTF-32-LE", "utf-32-le", "a😊b"),
        ("Shift-JIS", "shift_jis", "a日本ｱb"),
        ("gb18030", "gb18030", "中a😊文"),
        ("windows-1252", "cp1252", "€é"),
    ],
)
def test_other_encodings_decode_with_their_offsets(encoding, codec, text):
    x = strings([b"", text.encode(codec)])
    check(lambda x: raw.UnicodeDecodeWithOffsets(input=x, input_encoding=encoding), x)


@given(st.lists(st.sampled_from([0, 65, 0xE9, 0xD800, 0xFFFE, 0x1F60A, -1, 0x110000])), outputs, policies)
def test_encoding_replaces_what_is_no_code_point(points, encoding, errors):
    def build(values, splits):
        return raw.UnicodeEncode(
            input_values=values, input_splits=splits, output_encoding=encoding, errors=errors
        )

    check(build, np.int32(points), np.int64([0, 0, len(points) // 2, len(points)]), fails=...)


def test_scripts_have_icus_numbers():
    letters = np.int32([*range(-1, 0x800), *map(ord, "あア中한😊𐐀𑼄"), 0xD800, 0x10FFFF, 0x110000])
    check(tf.strings.unicode_script, letters)
    check(tf.strings.unicode_script, np.arange(0x20000, dtype=np.int32), modes=["eager"])
    check(tf.strings.unicode_script, np.int32([]))


@pytest.mark.parametrize("summarize", [-1, 1, 3])
def test_formatting_summarises_tensors(summarize):
    inputs = [
        np.arange(56).reshape(2, 7, 4),
        np.float32([1 / 3, 0.1, 1e10, np.nan, -np.inf]),
        np.float64(1 / 3),
        strings([b"a\"'\n\x01\xff"]),
        np.bool_([True, False]),
        np.complex64([1, 2]),
        np.zeros((2, 0)),
    ]
    check(lambda *x: tf.strings.format("<{}>" * len(x), list(x), summarize=summarize), *inputs)


FIELDS = ["", "1", " -2 ", "2.5", "NA", '""', '"3"', '"a,""b"', 'a"b', '"a"b"', '"', "\n4", "5\r", "1e400"]


@given(
    st.lists(st.lists(st.sampled_from(FIELDS), min_size=2, max_size=3).map(",".join), max_size=2),
    st.lists(
        st.sampled_from([[7], [0.1], ["x"], np.float64([-np.inf]), np.int64([])]), min_size=2, max_size=2
    ),
    st.booleans(),
    st.sampled_from([None, [0, 1], [0, 2]]),
)
def test_csv_parses_or_refuses_odd_records(records, defaults, quoting, selected):
    def build(x):
        return tf.io.decode_csv(x, defaults, use_quote_delim=quoting, na_value="NA", select_cols=selected)

    check(build, strings([record.encode() for record in records]), fails=...)


def test_csv_fills_missing_fields_from_defaults_that_are_fed():
    records = strings([[b'1;a;"b;""c";;0.5'], [b";;NA;3;"]])
    defaults = np.int32([-1]), strings([b"none"]), b"", np.int64(2**62 + 1), np.float32([0.1])
    check(lambda x, *defaults: tf.io.decode_csv(x, defaults, ";", na_value="NA"), records, *defaults)


@given(
    st.lists(st.binary(min_size=8, max_size=8) | st.binary(max_size=9), max_size=3).map(strings),
    st.sampled_from([tf.uint8, tf.int16, tf.int64, tf.float32]),
    st.booleans(),
    st.sampled_from([None, 0, 6, 8, 16]),
)
def test_raw_bytes_become_numbers(x, dtype, little_endian, length):
    check(lambda x: tf.io.decode_raw(x, dtype, little_endian, length), x, fails=...)


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("", b"plain"),
        ("ZLIB", zlib.compress(b"abc" * 999)),
        ("GZIP", gzip.compress(b"one", mtime=0) + gzip.compress(b"two", mtime=0)),
        ("GZIP", gzip.compress(bytes(range(99)), mtime=0)[:50]),
        ("ZLIB", b"not compressed"),
    ],
    ids=["plain", "zlib", "two members", "cut short", "damaged"],
)
def test_compressed_strings_inflate(kind, data):
    check(lambda x: tf.io.decode_compressed(x, kind), strings([data, b""]), fails=...)


@pytest.mark.parametrize("size", [5, 300, 70000])
def test_zstandard_frames_expand_unless_damaged(size):
    frame = bytes(cramjam.zstd.compress(b"a" * size))
    check(lambda x: tf.io.decode_compressed(x, "ZSTD"), frame)
    check(lambda x: tf.io.decode_compressed(x, "ZSTD"), frame[:-2], fails=True)


def test_inflating_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr(decoding, "LARGEST_DECODED", 1000)
    with tf.Graph().as_default() as graph:
        y = tf.io.decode_compressed(tf.compat.v1.placeholder(tf.string, [None], "x"), "ZLIB")
    with pytest.raises(unflow.Error, match="more than 1,000 bytes"):
        load_graph(graph).run([y.name], {"x:0": strings([zlib.compress(bytes(600))] * 2)})


@pytest.mark.parametrize(
    "x",
    [np.float32([[1, 2]]), np.int64(3), np.bool_([True]), np.zeros((0, 2)), strings([b"a", b""])],
    ids=repr,
)
def test_tensors_serialize_to_the_same_bytes_and_back(x):
    check(lambda x: [tf.io.serialize_tensor(x), tf.io.parse_tensor(tf.io.serialize_tensor(x), x.dtype)], x)


@pytest.mark.parametrize("data", [b"junk", tf.make_tensor_proto([1]).SerializeToString()])
def test_parsing_refuses_junk_and_other_dtypes(data):
    check(lambda x: tf.io.parse_tensor(x, tf.float32), data, fails=True)


def test_json_examples_become_binary_ones():
    example = b'{"features": {"feature": {"a": {"int64List": {"value": ["1", 2]}}}}}'
    features = {"a": tf.io.FixedLenFeature([2], tf.int64, [0, 0])}
    check(lambda x: tf.io.parse_example(tf.io.decode_json_example(x), features), strings([example, b"{}"]))
    check(tf.io.decode_json_example, b"{]", fails=True)
