import json
from collections.abc import Iterator
from pathlib import Path

from fuzz.echo import INPUTS

_JSON, _CSV, _RAGGED = (bytes([choice]) for choice in range(3))


def make(folder: Path) -> Iterator[bytes]:
    row = {name: array.tolist()[0] for name, array in INPUTS.items()}
    whole = json.dumps(row, default=bytes.decode).encode()
    without_shared = json.dumps({name: value for name, value in row.items() if name != "words"}).encode()
    for form in (b"%s\n%s\n", b"%s%s", b"[%s, %s]", b'{"instances": [%s, %s]}'):
        yield _JSON + form % (whole, whole)
    yield _JSON + b"[%s, %s, %s]" % (whole, without_shared, without_shared)
    tables = [
        b"0.5,-2\r\n1e3,nan\r\n",
        b"7\n-8\n",
        b'a,"b,""c"""\n\xff, \n',
        b"true\n0",
        b"\xef\xbb\xbf1, 255",
    ]
    yield from (_CSV + bytes([number]) + table for number, table in enumerate(tables))
    yield _RAGGED + b"[[[[1, 2], [3, 4]], []], [], [[[5, 6]]]]"
    yield _RAGGED + b"[[], [[]]]"
