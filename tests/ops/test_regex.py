import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import check, strings

from unflow.ops.regex import class_members

ops = tf.raw_ops
KERAS_PUNCTUATION = r'[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']'
TEXTS = strings(
    [
        b"",
        b"abba ab",
        b"a\n\vb  12<br />",
        "é€a😀".encode(),
        b"\xffa\xe2\x82,\xc0\x80\xe0\x80\x80\xed\xa0\x80\xf4\xbf\xbf\xbf\xf5\x80\x80\x80",
        bytes(range(128)),
    ]
)


def replacements(x, pattern, rewrites):
    return [
        ops.StaticRegexReplace(input=x, pattern=pattern, rewrite=rewrite, replace_global=everywhere)
        for rewrite in rewrites
        for everywhere in (True, False)
    ]


@pytest.mark.parametrize(
    "patterns",
    [
        [
            KERAS_PUNCTUATION,
            "[[:punct:]]",
            r"\s",
            r"\d",
            "a",
            r"\.",
            "[a-c1]",
            "[a-]",
            "[]a]",
            "[^a]",
            r"[\daa]",
            "[é]",
        ],
        [
            r"\s+",
            "[ab]+",
            "b+",
            r"\+",
            r"\\+",
            "<br />",
            r"a\-b",
            "ab+",
            r"[^\w\s]",
            "[^a-z ]+",
            r"[\d[:punct:]]",
        ],
        ["", "a*", "b*?", "^", "$", r"\b", ".", "(a)|(b)", "(?i)A(B*)", r"\pL+", "(?m)^.", "|a"],
    ],
    ids=["classes", "runs and literals", "general"],
)
def test_replacements_agree(patterns):
    rewrites = "", "<->", r"[\0\\]", r"\2\1", r"x\qy", "x\\"
    check(lambda x: [replacements(x, pattern, rewrites) for pattern in patterns], TEXTS, shapes=[[None]])


@given(
    st.lists(
        st.sampled_from([*"az09-^][ ,é:", r"\-", r"\]", r"\\", r"\d", r"\w", r"\n", "[:punct:]"]), max_size=5
    )
)
def test_any_class_is_read_as_re2_reads_it(members):
    check(lambda x: replacements(x, f"[{''.join(members)}]", ["_"]), TEXTS, shapes=[[None]], fails=...)


def test_keras_punctuation_needs_no_regex_engine():
    assert class_members(KERAS_PUNCTUATION.encode()) == rb"""!"#$%&'()*+,-./:;<=>?@[\]^_`{|}~"""


def test_full_matches_agree():
    patterns = "", ".*", "(?s).*", "ab", "[ab ]+", ".{4}"
    check(
        lambda x: [ops.StaticRegexFullMatch(input=x, pattern=each) for each in patterns], TEXTS.reshape(2, 3)
    )


@pytest.mark.parametrize("pattern", [b"a(b+)", b"(", b"(?=a)", b"[b-a]"])
def test_a_pattern_may_be_fed_and_must_be_valid(pattern):
    def build(x, pattern, rewrite):
        return ops.RegexReplace(input=x, pattern=pattern, rewrite=rewrite), ops.RegexFullMatch(
            input=x, pattern=pattern
        )

    check(build, TEXTS, pattern, rb"\1", fails=pattern != b"a(b+)")
