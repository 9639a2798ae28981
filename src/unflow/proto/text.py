"""Protobuf's text format."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from unflow.errors import Error
from unflow.proto.schemas import POOL

M = TypeVar("M", bound=Message)

_MAX_QUOTE = 300


def parse_text(text: str, kind: type[M]) -> M:
    """Parse a message in text format, expanded `Any` values included."""
    from google.protobuf import text_format

    try:
        return text_format.Parse(text, kind(), descriptor_pool=POOL)
    except RecursionError:
        raise Error("its messages are nested too deeply") from None
    except (text_format.ParseError, DecodeError, ValueError) as error:
        # The parser quotes the whole line, which can hold a tensor.
        reason = str(error)
        if len(reason) > _MAX_QUOTE:
            reason = f"{reason[: _MAX_QUOTE // 2]} ... {reason[-_MAX_QUOTE // 2 :]}"
        raise Error(reason) from None
