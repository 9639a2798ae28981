"""safetensors and npz files. The members of an npz file may be given bare, and are then archived here."""

import re
import zipfile
from random import Random

from fuzz.mutation import INTEGERS, mutate_bytes
from fuzz.packing import SCRATCH, unpack
from fuzz.targets.checkpoints import read_all
from unflow import read_checkpoint

_WORDS = [*(b"%d" % number for number in INTEGERS), b"1.5", b"true", b"True", b"null", b"[]", b"{}", b'"a"']
_TYPES = b"<U2 <U0 |S0 |S3 |V2 |V0 >f8 |b1 |O <M8[s] <c8 <f16 2i4 i4,i4 BOOL BF16 F8_E4M3 I64".split()


def run(data: bytes) -> None:
    path = SCRATCH / ("weights.npz" if data.startswith((b"PK", b"\x93")) else "weights.safetensors")
    if data.startswith(b"\x93"):
        content, comment = unpack(data, 2)
        member = zipfile.ZipInfo("a.npy")
        member.comment = comment[:1000]
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, content)
    else:
        path.write_bytes(data)
    read_all(read_checkpoint(path))


def mutate(data: bytes, rng: Random) -> bytes:
    """Replace a number or a type in a header, and keep the header's length true."""
    pattern, words = rng.choice([(rb"(?<=[ \[(,:])\d+", _WORDS), (rb"[<|][a-zA-Z]\d+|[A-Z]+\d\d?", _TYPES)])
    found = list(re.finditer(pattern, data))
    if not found or data.startswith(b"PK"):
        return mutate_bytes(data, rng)
    old, new = rng.choice(found), rng.choice(words)
    changed = bytearray(data[: old.start()] + new + data[old.end() :])
    at = 8 if data.startswith(b"\x93") else 0
    length = int.from_bytes(data[at : at + 2], "little")
    if old.start() < length + 8:
        changed[at : at + 2] = ((length + len(changed) - len(data)) & 0xFFFF).to_bytes(2, "little")
    return bytes(changed)
