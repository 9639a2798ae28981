"""Regular expressions, in RE2's syntax."""

from __future__ import annotations

import functools
import re
import string as ascii_sets
from typing import Any

import numpy as np

from unflow.core import prims as p
from unflow.core.host import host, like_first
from unflow.core.prims.text import replace_bytes
from unflow.core.values import Tensor, Type, is_staged, type_of
from unflow.dtypes import Array, bool_, boxed
from unflow.errors import Error
from unflow.ops.registry import op
from unflow.ops.strings import string_tensor

_ESCAPED = rb"\\[!-/:-@\[-`{-~]"
_MEMBER = rb"(?:%s|[^\\\[\]\-\x80-\xff])" % _ESCAPED
_RANGE = re.compile(rb"(%s)(?:-(%s))?" % (_MEMBER, _MEMBER))
_CLASS = re.compile(rb"\[(?!\^)((?:%s)++)\]" % _RANGE.pattern)
_LITERAL = re.compile(rb"%s|[\w !\"#%%&',/:;<=>@`~-]" % _ESCAPED)


def class_members(pattern: bytes) -> bytes | None:
    """The bytes that a pattern matches, if it is plainly one ASCII character or one class of them."""
    if _LITERAL.fullmatch(pattern):
        return pattern[-1:]
    if pattern == b"[[:punct:]]":
        return ascii_sets.punctuation.encode()
    match = _CLASS.fullmatch(pattern)
    if match is None:
        return None
    ranges = [range(low[-1], (high or low)[-1] + 1) for low, high in _RANGE.findall(match[1])]
    return bytes(sorted(set().union(*ranges))) if all(ranges) else None


@functools.lru_cache(128)
def _compiled(pattern: bytes) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise Error(f"the pattern {pattern!r} is not valid: {error}") from None


def _scalar(x: Array, name: str) -> bytes:
    if x.ndim:
        raise Error(f"the {name} must be a scalar, not of shape {list(x.shape)}")
    return x.item()


@op
@host(lambda x, pattern: Type(bool_, type_of(x).shape))
def RegexFullMatch(x: Array, pattern: Array) -> Array:
    matches = map(_compiled(_scalar(pattern, "pattern")).fullmatch, x.ravel().tolist())
    return np.fromiter(map(bool, matches), bool_, x.size).reshape(x.shape)


@op
def StaticRegexFullMatch(x: Tensor, *, pattern: bytes) -> Tensor:
    return RegexFullMatch(x, boxed(pattern))


@host(like_first)
def regex_replace(x: Array, pattern: Array, rewrite: Array, *, everywhere: bool) -> Array:
    regex, template = _compiled(_scalar(pattern, "pattern")), _scalar(rewrite, "rewrite")
    return string_tensor((regex.sub(template, item, 0 if everywhere else 1) for item in x.flat), x.shape)


@op
def RegexReplace(x: Tensor, pattern: Tensor, rewrite: Tensor, *, replace_global: bool = True) -> Tensor:
    if replace_global and not is_staged(pattern) and not is_staged(rewrite):
        members, template = class_members(_scalar(pattern, "pattern")), _scalar(rewrite, "rewrite")
        if members and b"\\" not in template:
            return p.unpack(*replace_bytes(*p.pack(x), members=members, rewrite=template))
    return regex_replace(x, pattern, rewrite, everywhere=replace_global)


@op
def StaticRegexReplace(x: Tensor, *, pattern: bytes, rewrite: bytes, replace_global: bool = True) -> Tensor:
    return RegexReplace(x, boxed(pattern), boxed(rewrite), replace_global=replace_global)
