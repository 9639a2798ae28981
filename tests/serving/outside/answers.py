"""Reads what tensorflow_answers.py wrote, in an environment that has NumPy and no TensorFlow."""

import json
from typing import NamedTuple

import numpy as np

DTYPES = {1: np.float32, 2: np.float64, 3: np.int32, 7: object, 9: np.int64, 10: bool}


class Call(NamedTuple):
    inputs: dict
    outputs: dict


def array_of(tensor):
    values = [each.encode("latin-1") if isinstance(each, str) else each for each in tensor["values"]]
    return np.array(values, DTYPES[tensor["dtype"]]).reshape(tensor["shape"])


def read_calls(path):
    with open(path) as stream:
        calls = [
            Call(*({name: array_of(each) for name, each in call[side].items()} for side in Call._fields))
            for call in json.load(stream)
        ]
    assert any(x.dtype == object for x in calls[0].inputs.values()), "the check must cover strings"
    return calls


def assert_same(got, wanted, name):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
    if wanted.dtype != object:
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=name)
        return
    for text, expected in zip(got.flat, wanted.flat):
        text = text.encode() if isinstance(text, str) else text
        if text != expected:  # An embedding that the model has printed, to six decimals, with commas between.
            assert_same(np.array(text.split(b","), float), np.array(expected.split(b","), float), name)
