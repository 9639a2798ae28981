"""Small random changes to bytes, and to protobuf messages."""

import collections
import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

INTEGERS = [0, 1, -1, 2, -2, 3, 7, 65, 255, 256, 1 << 20, 2**31 - 1, -(2**31), 1 << 40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, math.inf, math.nan]
_PIECES = [b"\x00", b"\x01", b"\x7f", b"\x80", b"\xff", b"\xff\xff\xff\xff\x07", b"\xff" * 9 + b"\x01"]
_DECORATIONS = ["^{}", "{}:1", "{}:7", "{}:output", "{}:z:0", "{}:", "../{}", "/{}", "{}\0", ""]
_JSON_TOKEN = rb'"[^"]*"|[-+.\w]+|\[[^\[\]]*\]|\{[^{}]*\}'
_JSON_VALUES = [
    *(b"%d" % number for number in INTEGERS),
    *b"1e999 -0.0 1.5 NaN -Infinity true null [] [[]] {}".split(),
    *b'"" "\\ud800" "\\u0000" {"b64":"YQ"} {"b64":1}'.split(),
    b"9" * 5000,
    b"[" * 40 + b"1" + b"]" * 40,
    b"[" * 2000 + b"]" * 2000,
]


def mutate_bytes(data: bytes, rng: Random) -> bytes:
    at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
    piece = rng.choice([rng.choice(_PIECES), rng.randbytes(1), data[other : other + rng.randint(1, 16)]])
    match rng.randrange(8):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + piece + data[at:]
        case 2:
            return data[:at] + data[at + len(piece) :]
    return data[:at] + piece + data[at + len(piece) :]


def mutate_message(
    kind: type[Message], data: bytes, rng: Random, words: Mapping[str, Sequence[str]] | None = None
) -> bytes:
    """Change one field at any depth. `words` has further values for the text fields that it names."""
    try:
        root = kind.FromString(data)
    except DecodeError:
        return mutate_bytes(data, rng)
    places = list(_places(root))
    present: dict[FieldDescriptor, list[Any]] = collections.defaultdict(list)
    for message, field in places:
        present[field] += _values(message, field)
    if not places or rng.random() < 0.15:
        message = rng.choice(places)[0] if places else root
        field = rng.choice(message.DESCRIPTOR.fields)
    else:  # By kind of field first, or the common ones would get all the changes.
        field = rng.choice(list(present))
        message = rng.choice([message for message, each in places if each is field])
    texts = [value for each in present if each.type == each.TYPE_STRING for value in present[each]]
    with contextlib.suppress(ValueError):  # A number does not fit the field.
        value = _value(field, present[field], (words or {}).get(field.name) or texts or [""], rng)
        _change(message, field, value, rng)
    return root.SerializeToString(deterministic=True)


def _is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _values(message: Message, field: FieldDescriptor) -> list[Any]:
    held = getattr(message, field.name)
    if _is_map(field):
        return [held[key] for key in sorted(held)]
    return list(held) if field.is_repeated else [held]


def _places(message: Message) -> Iterator[tuple[Message, FieldDescriptor]]:
    for field, _ in message.ListFields():
        yield message, field
        for value in _values(message, field) if field.message_type else ():
            if isinstance(value, Message):
                yield from _places(value)


def _value(field: FieldDescriptor, peers: list[Any], texts: Sequence[str], rng: Random) -> Any:
    """Another value for the field, or None to remove one."""
    if rng.random() < 0.2:
        return None
    if peers and (field.message_type or rng.random() < 0.4):
        return rng.choice(peers)
    if field.message_type:
        return None
    if field.enum_type:
        return rng.choice([*field.enum_type.values_by_number, 99])
    if field.type == field.TYPE_STRING:
        return rng.choice(["{}"] * 20 + _DECORATIONS).format(rng.choice(texts))
    if field.type == field.TYPE_BYTES:
        return mutate_bytes(rng.choice(peers or [b""]), rng)
    if field.type == field.TYPE_BOOL:
        return rng.random() < 0.5
    return rng.choice(FLOATS if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE) else INTEGERS)


def _change(message: Message, field: FieldDescriptor, value: Any, rng: Random) -> None:
    held = getattr(message, field.name)
    if field.is_repeated and not _is_map(field):
        at = rng.randrange(len(held) + 1)
        if value is not None:
            held.insert(at, _copy(value))
        if value is None or rng.random() < 0.7:
            del held[at + (value is not None) : at + (value is not None) + 1]
        return
    if field.is_repeated and not held:
        return
    key = rng.choice(sorted(held)) if field.is_repeated else None
    if value is None:
        held.pop(key) if field.is_repeated else message.ClearField(field.name)
    elif isinstance(value, Message):
        (held[key] if field.is_repeated else held).CopyFrom(_copy(value))
    elif field.is_repeated:
        held[key] = value
    else:
        setattr(message, field.name, value)


def _copy(value: Any) -> Any:
    """A message may be put inside itself."""
    return type(value).FromString(value.SerializeToString()) if isinstance(value, Message) else value


def mutate_json(data: bytes, rng: Random) -> bytes:
    """Replace a value by an extreme one, or by another from the same text."""
    tokens = [
        found
        for at in range(3)
        if (found := re.compile(_JSON_TOKEN).search(data, rng.randrange(len(data) + 1)))
    ]
    if not tokens:
        return mutate_bytes(data, rng)
    old = tokens[0]
    return data[: old.start()] + rng.choice([rng.choice(_JSON_VALUES), tokens[-1][0]]) + data[old.end() :]
