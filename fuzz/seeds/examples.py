from collections.abc import Iterator
from pathlib import Path

from unflow import proto

_FEATURES = {
    "i": {"int64_list": {"value": [1, -300]}},
    "floats": {"float_list": {"value": [0.5, 2]}},
    "some_long_words": {"bytes_list": {"value": [b"", b"word"]}},
}
_FIRST_FOR_SEQUENCES, _PARSERS = 4, 7


def make(folder: Path) -> Iterator[bytes]:
    lists = {key: {"feature": [feature] * 2} for key, feature in _FEATURES.items()}
    for choice in [*range(_PARSERS), *range(19 * _PARSERS, 20 * _PARSERS)]:
        steps = {"feature_list": lists} if choice % _PARSERS >= _FIRST_FOR_SEQUENCES else None
        message = proto.SequenceExample(context={"feature": _FEATURES}, feature_lists=steps)
        yield bytes([choice]) + message.SerializeToString(deterministic=True)
