"""A server's prediction log, as `unflow verify --log` reads it. The input has the records of one file.

Its first byte is the number of bytes that a crash took off the file's end.
"""

import os
from random import Random

from fuzz.mutation import mutate_message
from fuzz.packing import SCRATCH, pack, unpack
from unflow.formats import prediction_logs, write_records
from unflow.model.requests.reading import read_requests
from unflow.proto import serving

RECORDS = 2
_PREFIX = SCRATCH / "log"
_PATH = prediction_logs.new_path(str(_PREFIX), "model", 1)


def run(data: bytes) -> None:
    lost, records = sum(data[:1]), unpack(data[1:], RECORDS)
    with open(_PATH, "wb") as stream:
        write_records(stream, records)
    whole = [(each.signature, list(each.inputs)) for each in read_requests(_PREFIX)]
    os.truncate(_PATH, max(0, os.path.getsize(_PATH) - lost))
    notes: list[str] = []
    left = [(each.signature, list(each.inputs)) for each in read_requests(_PREFIX, notes.append)]
    assert left == whole[: len(left)] and (lost or (left == whole and not notes))


def mutate(data: bytes, rng: Random) -> bytes:
    records, at = unpack(data[1:], RECORDS), rng.randrange(RECORDS)
    records[at] = mutate_message(serving.PredictionLog, records[at], rng)
    return data[:1] + pack(*records)
