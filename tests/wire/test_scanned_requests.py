"""A scan either declines a request, or gives exactly the arrays that were sent."""

import numpy as np
import pytest

from unflow import dtypes, proto
from unflow.proto import serving as pb
from unflow.signatures import TensorSpec
from unflow.wire.scanned_requests import Reader

KINDS = [(proto.PredictRequest, proto.ArrayProto), (pb.PredictRequest, proto.TensorProto)]
ARRAYS = {
    "float": np.float32([[1.5, -np.inf], [0, 3]]),
    "double": np.float64([1e300, -2]),
    "int": np.int32([[-(2**31), 2**31 - 1, 0], [-1, 128, 1]]),
    "long": np.int64([-(2**63), 2**63 - 1]),
    "名": np.array([[b"", b"\xff\0"], [b"a" * 128, b"b" * 20_000]], object),
    "same as double": np.float64([7, 8]),
}


def reader_of(arrays):
    return Reader({name: TensorSpec(name, dtypes.to_datatype(x.dtype), None) for name, x in arrays.items()})


def serialized(message, arrays, typed_fields=True):
    request = message()
    for name, array in arrays.items():
        proto.from_array(array, request.inputs[name], typed_fields=typed_fields)
    return request.SerializeToString()


def check(reader, kind, bodies, expected):
    *arrays, [buffer] = reader.fill([reader.scan(body, kind, dict) for body in bodies])
    for got, want in zip(arrays, expected.values(), strict=True):
        if want.dtype.hasobject:
            texts = [buffer[x >> 32 :][: x & 0xFFFFFFFF].tobytes() for x in got.ravel()]
            got = np.array(texts, object).reshape(got.shape)
        assert got.flags.aligned and got.flags.c_contiguous
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("message", "kind"), KINDS)
class TestBothProtocols:
    def test_values_of_each_type_and_shape_arrive(self, message, kind):
        arrays = ARRAYS | {"flags": np.array([True, False, True]), "scalar": np.array(3, np.float32)}
        check(reader_of(arrays), kind, [serialized(message, arrays)], arrays)

    def test_requests_are_joined_in_order_however_each_is_written(self, message, kind):
        last = {name: x[1:] for name, x in reversed(ARRAYS.items())}
        bodies = [serialized(message, ARRAYS), serialized(message, last, typed_fields=False)]
        check(
            reader_of(ARRAYS), kind, bodies, {name: np.concatenate([x, x[1:]]) for name, x in ARRAYS.items()}
        )

    @pytest.mark.parametrize(
        "changes",
        [{"long": None}, {"more": np.int32([1])}, {"long": np.int32([1, 2])}, {"long": np.int64([])}],
    )
    def test_other_inputs_are_declined(self, message, kind, changes):
        arrays = {name: x for name, x in (ARRAYS | changes).items() if x is not None}
        assert reader_of(ARRAYS).scan(serialized(message, arrays), kind, dict) is None

    def test_an_input_that_comes_twice_is_declined(self, message, kind):
        one = {"long": ARRAYS["long"]}
        assert (
            reader_of(one | {"other": ARRAYS["long"]}).scan(serialized(message, one) * 2, kind, dict) is None
        )
