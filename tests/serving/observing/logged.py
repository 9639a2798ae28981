"""Reads the prediction log of a server that is running."""

import contextlib

from serving import harness

import unflow
from unflow.formats import prediction_logs, read_records
from unflow.proto import serving as pb


def records(prefix):
    found = []
    for file in prediction_logs.find(str(prefix)):
        with contextlib.suppress(unflow.FileError):  # It is being written.
            found += map(pb.PredictionLog.FromString, read_records(file.path))
    return found


def logged(prefix, count):
    harness.until(lambda: len(records(prefix)) >= count)
    found = records(prefix)
    assert len(found) == count
    return found
