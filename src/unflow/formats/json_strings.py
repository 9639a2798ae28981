"""Strings of bytes in JSON, as TensorFlow Serving's REST API writes them."""

import binascii
from functools import partial
from typing import Any

from unflow.errors import InputError

from_base64 = partial(binascii.a2b_base64, strict_mode=True)
# Abseil's decoder, which TensorFlow Serving uses, skips white space and takes a dot as padding.
_PLAIN_BASE64 = str.maketrans(".", "=", " \t\n\v\f\r")


def is_b64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def to_bytes(value: Any) -> bytes:
    """The bytes of a JSON string or of a `{"b64": ...}` object."""
    try:
        if type(value) is str:
            return value.encode(errors="surrogateescape")  # Gives back bytes that were not UTF-8.
        if is_b64(value):
            text = value["b64"].translate(_PLAIN_BASE64)
            return from_base64(text if "=" in text else text + "=" * (-len(text) % 4))
    except ValueError:
        raise InputError(f"not valid {'Unicode' if type(value) is str else 'base64'}") from None
    raise InputError('an object among its values must be {"b64": "..."}')
