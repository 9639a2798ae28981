import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import check, strings

ops = tf.raw_ops
TEXTS = st.lists(st.text("ab ,\t\0éZ", max_size=12).map(str.encode), max_size=5).map(strings)
AWKWARD = strings(
    [b"", b" ", b"a", b"a ", b" a  b\tc\n", b",,a,", b"aaa", b"a, b, ", b"\xff,\0", b"a," * 3000]
)


def all_splits(x):
    return [
        *(
            ops.StringSplit(input=x, delimiter=d, skip_empty=s)
            for d in ("", ",", ", é")
            for s in (True, False)
        ),
        *(
            ops.StringSplitV2(input=x, sep=s, maxsplit=m)
            for s in ("", ",", ", ", "aa")
            for m in (-1, 0, 1, 2)
        ),
    ]


def test_splits_agree_on_awkward_strings():
    check(all_splits, AWKWARD)


@given(TEXTS)
def test_splits_agree(x):
    check(all_splits, x, shapes=[[None]])


@pytest.mark.parametrize("separator", [b"", b","])
def test_a_separator_may_be_fed(separator):
    check(
        lambda x, s: [ops.StringSplit(input=x, delimiter=s), ops.StringSplitV2(input=x, sep=s)],
        AWKWARD,
        separator,
    )


def test_only_vectors_are_split():
    check(lambda x: ops.StringSplitV2(input=x, sep=""), strings([[b"a"]]), shapes=[None], fails=True)


def test_a_chain_of_string_ops_agrees():
    def build(x):
        words = ops.StringSplitV2(input=tf.strings.regex_replace(tf.strings.lower(x), "[,.]", ""), sep="")[1]
        return words, tf.strings.to_hash_bucket_fast(tf.strings.upper(words), 1000)

    check(build, strings([b"The cat, the Hat.", b"", b"...", b"END"]))


def test_case_changes_in_ascii_or_in_unicode():
    texts = strings([b"", b"@AZ[`az{", "ΟΔΟΣ İßǅﬁÉ".encode(), b"A\xffb\xe2\x82", b"a\0B"])
    changes = ops.StringLower, ops.StringUpper
    check(lambda x: [f(input=x, encoding=e) for f in changes for e in ("", "utf-8")], texts)


def test_an_unknown_encoding_is_refused():
    check(lambda x: ops.StringLower(input=x, encoding="latin-1"), b"A", fails=True)


@given(TEXTS)
def test_join_repeats_scalars(x):
    check(
        lambda x, s: [tf.strings.join([s, x, x], "-"), tf.strings.join([s, s]), tf.strings.join([x])], x, b"s"
    )


def test_join_does_not_broadcast():
    check(lambda x, y: tf.strings.join([x, y]), strings([b"a"]), strings([b"a", b"b"]), fails=True)


@pytest.mark.parametrize("shape", [(2, 3, 2), (2, 0, 2)])
def test_reduce_join_follows_the_order_of_its_axes(shape):
    def build(x):
        choices = [], 0, -1, [0, 2], [2, 0], [1, 2, 0]
        return [
            ops.ReduceJoin(inputs=x, reduction_indices=np.int32(axes), keep_dims=keep, separator="-")
            for axes in choices
            for keep in (True, False)
        ]

    check(build, np.arange(np.prod(shape)).reshape(shape).astype("S").astype(object))


@pytest.mark.parametrize("axes", [[0, 0], [2]])
def test_reduce_join_refuses_bad_axes(axes):
    check(
        lambda x, a: ops.ReduceJoin(inputs=x, reduction_indices=a),
        strings([[b"a"]]),
        np.int32(axes),
        fails=True,
    )


@pytest.mark.parametrize("ids", [[2, 0, 2], [[0, 1], [0, 0], [3, 0]], [0, 4, 0], [0, -1, 0], [0, 1]])
def test_segment_join_agrees(ids):
    x = strings([[b"", b"a"], [b"b", b""], [b"c", b"d"]])
    check(lambda x, ids: tf.strings.unsorted_segment_join(x, ids, 4, "-"), x, np.int64(ids), fails=...)


def ngrams(x, splits, widths=(2,), pad=0, short=False, separator="|"):
    return ops.StringNGrams(
        data=x,
        data_splits=splits,
        separator=separator,
        ngram_widths=widths,
        left_pad="<",
        right_pad=">>",
        pad_width=pad,
        preserve_short_sequences=short,
    )


@given(
    st.lists(st.integers(0, 5), max_size=4),
    st.lists(st.integers(1, 6), max_size=3),
    st.sampled_from(["", "--"]),
)
def test_ngrams_agree(lengths, widths, separator):
    def build(x, splits):
        pads = [0, 1, 2, 9] + [-1] * bool(widths)
        return [ngrams(x, splits, widths, pad, short, separator) for pad in pads for short in (True, False)]

    words = strings([b"w" * (index % 3) + b"%d" % index * (index != 3) for index in range(sum(lengths))])
    check(build, words, np.cumsum([0, *lengths], dtype=np.int32 if separator else np.int64))


@pytest.mark.parametrize("splits", [[1, 2], [0, 1], [0, 3, 2]])
def test_ngrams_refuse_bad_splits(splits):
    check(ngrams, strings([b"a", b"b"]), np.int64(splits), fails=True)
