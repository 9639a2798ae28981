"""Regular expressions, in RE2's syntax."""

from __future__ import annotations

import functools
import re
import string as ascii_sets
from collections.abc import Callable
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
_RANGE = re.compile(rb"(\\[dsw]|\[:punct:\])|(%s)(?:-(%s))?" % (_MEMBER, _MEMBER))
_CLASS = re.compile(rb"\[(?!\^)((?:%s)+)\]|\\[dsw]" % _RANGE.pattern)
_LITERAL = re.compile(rb"%s|[\w !\"#%%&',/:;<=>@`~-]" % _ESCAPED)
_NAMED_CLASSES = {
    rb"\d": ascii_sets.digits.encode(),
    rb"\s": b"\t\n\f\r ",
    rb"\w": (ascii_sets.ascii_letters + ascii_sets.digits + "_").encode(),
    b"[:punct:]": ascii_sets.punctuation.encode(),
}
_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
"""What RE2 matches as one character past ASCII. It is stricter when it steps over one."""
_VALID_CHARACTER = re.compile(
    rb"(?!\xe0[\x80-\x9f]|\xf0[\x80-\x8f]|\xf4[\x90-\xbf])(?:%s)" % _CHARACTER.pattern
)


def class_members(pattern: bytes) -> bytes | None:
    """The bytes that a pattern matches, if it is plainly one ASCII character or one class of them."""
    if _LITERAL.fullmatch(pattern):
        return pattern[-1:]
    match = _CLASS.fullmatch(pattern)
    if match is None:
        return None
    ranges = [
        _NAMED_CLASSES.get(name) or range(low[-1], (high or low)[-1] + 1)
        for name, low, high in _RANGE.findall(match[1] or pattern)
    ]
    return bytes(sorted(set().union(*ranges))) if all(ranges) else None


def _simple_pattern(pattern: bytes) -> re.Pattern[bytes] | None:
    """A literal text, a class or a run of one, for Python's engine: quicker to call, and linear on these."""
    if re.fullmatch(rb"(?:%s){1,64}" % _LITERAL.pattern, pattern):
        return re.compile(pattern)
    one, repeat = (pattern[:-1], b"+") if pattern.endswith(b"+") else (pattern, b"")
    if members := class_members(one):
        return re.compile(b"[%s]%s" % (re.escape(members), repeat))
    if one.startswith(b"[^") and (members := class_members(b"[" + one[2:])):
        return re.compile(rb"(?:[^%s\x80-\xff]|%s)%s" % (re.escape(members), _CHARACTER.pattern, repeat))
    return None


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


def _template(rewrite: bytes) -> tuple[list[bytes | int], bool]:
    """Texts and group numbers up to the first invalid escape, and whether that is all."""
    parts: list[bytes | int] = []
    for piece in re.findall(rb"[^\\]+|\\.?", rewrite, re.DOTALL):
        if piece[:1] != b"\\" or piece == b"\\\\":
            parts.append(piece.removeprefix(b"\\"))
        elif piece[1:].isdigit():
            parts.append(int(piece[1:]))
        else:
            return parts, False
    return parts, True


def _replace(regex: Any, parts: list[bytes | int], everywhere: bool, text: bytes) -> bytes:
    """RE2's own replacement, which its Python module lacks: no empty match follows another match."""
    pieces, copied, position, last_end = [], 0, 0, -1
    while position <= len(text) and (match := regex.search(text, position)):
        start, position = match.span()
        if position == last_end:
            character = _VALID_CHARACTER.match(text, position)
            position = character.end() if character else position + 1
            continue
        pieces.append(text[copied:start])
        pieces += [part if isinstance(part, bytes) else match[part] or b"" for part in parts]
        copied = last_end = position
        if not everywhere:
            break
    return b"".join([*pieces, text[copied:]]) if pieces else text


@functools.lru_cache(128)
def _replacer(pattern: bytes, rewrite: bytes, everywhere: bool) -> Callable[[bytes], bytes]:
    if b"\\" not in rewrite and (simple := _simple_pattern(pattern)):
        return functools.partial(simple.sub, rewrite, count=0 if everywhere else 1)
    regex, (parts, is_valid) = _compiled(pattern), _template(rewrite)
    groups = [int(digit) for digit in re.findall(rb"\\(.)", rewrite, re.DOTALL) if digit.isdigit()]
    if max(groups, default=0) > regex.groups or not (is_valid or everywhere):
        return bytes  # RE2 gives up, and TensorFlow does not notice.
    return functools.partial(_replace, regex, parts, everywhere)


@host(like_first)
def regex_replace(x: Array, pattern: Array, rewrite: Array, *, everywhere: bool) -> Array:
    replace = _replacer(_scalar(pattern, "pattern"), _scalar(rewrite, "rewrite"), everywhere)
    return string_tensor(map(replace, x.ravel().tolist()), x.shape)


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
