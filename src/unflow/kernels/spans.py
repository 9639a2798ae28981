"""Packed strings: one buffer of bytes, and for each string an int64 span, `start << 32 | length`.

Spans may overlap and come in any order, so they can be moved about like any integers. Zero is the
empty string.
"""

from __future__ import annotations

from typing import Any

from unflow.kernels.jit import subroutine

LARGEST_BUFFER = 2**31 - 1
LENGTH_MASK = 2**32 - 1


@subroutine
def span(start: Any, length: Any) -> Any:
    return (start << 32) | length


@subroutine
def start_of(span: Any) -> Any:
    return span >> 32


@subroutine
def length_of(span: Any) -> Any:
    return span & LENGTH_MASK
