import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework import tensor_pb2

import unflow
from unflow import dtypes, proto
from unflow.proto import ArrayProto, TensorProto, from_array, to_array

EAS_TYPES = (
    "float32 float64 int8 int16 int32 int64 uint8 uint16 bool string float16 bfloat16 complex64 complex128"
)
TYPES = f"{EAS_TYPES} uint32 uint64 float8_e5m2 float8_e4m3fn int4 uint4".split()
SHAPES = [(), (0, 3), (2, 3), (5, 20), (3, 400)]


def sample(type_name, shape):
    dtype = np.dtype(tf.as_dtype(type_name).as_numpy_dtype)
    rng = np.random.default_rng(0)
    size = int(np.prod(shape))
    if type_name == "string":
        values = np.array([rng.bytes(length) + b"\0" for length in rng.integers(0, 200, size)], object)
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, size, dtype, endpoint=True)
        values[:2] = [limits.min, limits.max][:size]
    elif dtype.kind == "c":
        values = (rng.normal(size=size) + 1j * rng.normal(size=size)).astype(dtype)
    else:
        values = rng.integers(-8, 8, size)
        values = (values if "int" in type_name else values / 4).astype(dtype)
    return values.reshape(shape)


def read_by_tensorflow(message):
    """By the C++ reader, which is the one that serves."""
    datatype = tf.as_dtype(message.dtype)
    tensor = tf.io.parse_tensor(message.SerializeToString(), datatype)
    return np.array(tensor.numpy(), dtypes.from_datatype(message.dtype))


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tolist() == expected.tolist()


def tensor(datatype, shape, **fields):
    return TensorProto(dtype=datatype, tensor_shape={"dim": [{"size": size} for size in shape]}, **fields)


@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize("typed_fields", [False, True])
def test_tensorflow_reads_what_we_write_and_so_do_we(type_name, typed_fields):
    for shape in SHAPES:
        array = sample(type_name, shape)
        message = from_array(array, typed_fields=typed_fields)
        assert not (typed_fields and message.tensor_content)
        assert_same(read_by_tensorflow(message), array)
        assert_same(to_array(message), array)


@pytest.mark.parametrize("type_name", f"{EAS_TYPES} uint32 uint64".split())
def test_we_read_what_tensorflow_writes(type_name):
    for shape in SHAPES:
        array = sample(type_name, shape)
        by_python = tf.make_tensor_proto(array, type_name)
        by_kernel = tf.io.serialize_tensor(tf.constant(array, type_name)).numpy()
        assert_same(to_array(by_python), array)
        assert_same(to_array(TensorProto.FromString(by_kernel)), array)


@pytest.mark.parametrize("largest", [0, 127, 128, 2**14, 2**31, 2**56, 2**63 - 1, -1])
def test_integers_are_written_in_their_shortest_form(largest):
    values = [0, largest] * 200
    expected = tensor_pb2.TensorProto(dtype=9, tensor_shape={"dim": [{"size": 400}]}, int64_val=values)
    assert from_array(np.int64(values), typed_fields=True).SerializeToString() == expected.SerializeToString()


@pytest.mark.parametrize(
    "message",
    [
        tensor(proto.DT_FLOAT, [2, 3], float_val=[1, 2]),
        tensor(proto.DT_FLOAT, [20, 30], float_val=[7]),
        tensor(proto.DT_FLOAT, [2], float_val=[1, 2, 3]),
        tensor(proto.DT_FLOAT, [2], int_val=[1, 2]),
        tensor(proto.DT_FLOAT, [1], float_val=[1], tensor_content=np.float32(2).tobytes()),
        tensor(proto.DT_STRING, [3]),
        tensor(proto.DT_STRING, [300], string_val=[b"a", b"b\0"]),
        tensor(proto.DT_INT8, [2], int_val=[200, -200]),
        tensor(proto.DT_UINT8, [2], int_val=[300, -1]),
        tensor(proto.DT_HALF, [3], half_val=[0x3C00, 0xC000]),
        tensor(proto.DT_COMPLEX64, [3], scomplex_val=[1, 2, 3, 4]),
        tensor(proto.DT_BOOL, [3], bool_val=[False, True]),
        TensorProto(dtype=proto.DT_INT64, int64_val=[5]),
    ],
)
def test_odd_counts_and_values_are_read_as_tensorflow_reads_them(message):
    assert_same(to_array(message), read_by_tensorflow(message))


def test_a_huge_constant_takes_no_memory():
    array = to_array(tensor(proto.DT_FLOAT, [100_000, 100_000], float_val=[0.5]))
    assert (array.shape, array.strides, array[-1, -1]) == ((100_000, 100_000), (0, 0), 0.5)


@pytest.mark.parametrize("type_name", ["float32", "float64"])
def test_many_floats_are_found_among_other_fields(type_name):
    """Protobuf 5 and 6 have them read from the serialized message. CI runs this file with version 5 too."""
    values = sample(type_name, (3, 400))
    message = from_array(values, typed_fields=True)
    message.version_number = -1
    message.float_val.extend([7] * (type_name == "float64"))
    message.int_val.append(7)
    unknown_fixed32 = bytes.fromhex("c53e 01020304")
    message = TensorProto.FromString(unknown_fixed32 + message.SerializeToString())
    np.testing.assert_array_equal(to_array(message), values, strict=True)


def test_the_caller_can_lower_the_limit_on_filling():
    with pytest.raises(unflow.Error, match="limit is 100"):
        to_array(tensor(proto.DT_FLOAT, [26]), max_filled_bytes=100)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (tensor(proto.DT_FLOAT, [2**20, 2**20], float_val=[1]), "limit"),
        (tensor(proto.DT_FLOAT, [2**30], float_val=[1, 2]), "limit"),
        (tensor(proto.DT_STRING, [2**20], string_val=[b"a" * 2**20]), "limit"),
        (tensor(proto.DT_FLOAT, [0, 2**62, 2**62]), "too large"),
        (tensor(proto.DT_FLOAT, [-1, -1], float_val=[1]), "negative"),
        (tensor(proto.DT_FLOAT, [1] * 65), "65 axes"),
        (tensor(proto.DT_FLOAT, [2], tensor_content=b"1234"), "takes 8 bytes"),
        (tensor(proto.DT_STRING, [2**40], tensor_content=b"\x01a"), "lengths"),
        (tensor(proto.DT_STRING, [1], tensor_content=b"\x05a"), "lengths"),
        (tensor(proto.DT_STRING, [1], tensor_content=b"\xff" * 11), "lengths"),
        (tensor(proto.DT_COMPLEX64, [1], scomplex_val=[1]), "takes two"),
        (tensor(99, [1]), "number 99"),
        (TensorProto(), "no dtype"),
        (TensorProto(dtype=proto.DT_FLOAT, tensor_shape={"unknown_rank": True}), "unknown"),
        (ArrayProto(dtype=proto.DT_FLOAT, array_shape={"dim": [3]}, float_val=[1]), "3 values.*has 1"),
        (ArrayProto(dtype=proto.DT_FLOAT, float_val=[1, 2]), "1 values.*has 2"),
        (ArrayProto(dtype=proto.DT_VARIANT), "DT_VARIANT"),
    ],
)
def test_a_bad_message_is_refused_with_its_cause(message, cause):
    with pytest.raises(unflow.Error, match=cause):
        to_array(message)


@pytest.mark.parametrize("type_name", EAS_TYPES.split())
def test_an_eas_array_survives_the_wire(type_name):
    for shape in SHAPES:
        array = sample(type_name, shape)
        assert_same(to_array(ArrayProto.FromString(from_array(array, ArrayProto).SerializeToString())), array)


@pytest.mark.parametrize(
    ("array", "fields"),
    [
        (np.float16([1.5, -2]), {"dtype": 19, "float_val": [1.5, -2]}),
        (np.complex64([1 + 2j, 3]), {"dtype": 8, "float_val": [1, 2, 3, 0]}),
        (np.uint16([65535, 1]), {"dtype": 17, "int_val": [65535, 1]}),
        (np.array(["é", "b"]), {"dtype": 7, "string_val": [b"\xc3\xa9", b"b"]}),
        ([b"a\0", "b"], {"dtype": 7, "string_val": [b"a\0", b"b"]}),
        (np.array([1, 2], ">f4"), {"dtype": 1, "float_val": [1, 2]}),
    ],
)
def test_an_eas_array_uses_the_protocols_fields(array, fields):
    assert from_array(array, ArrayProto) == ArrayProto(array_shape={"dim": [2]}, **fields)


def test_an_eas_scalar_has_a_shape():
    assert from_array(np.float32(1), ArrayProto).HasField("array_shape")


def test_a_map_entry_is_overwritten_in_place():
    response = proto.PredictResponse()
    from_array(np.int32([1, 2, 3]), response.outputs["y"])
    from_array(np.float32([[1, 2], [3, 4]]).T, response.outputs["y"])
    assert response.outputs["y"] == ArrayProto(dtype=1, array_shape={"dim": [2, 2]}, float_val=[1, 3, 2, 4])


def test_a_quantised_type_can_be_named():
    message = from_array(np.int8([-3]), datatype=proto.DT_QINT8, typed_fields=True)
    assert message == tensor(proto.DT_QINT8, [1], int_val=[-3])
    assert_same(to_array(message), np.int8([-3]))


def test_variants_are_arrays_of_their_messages():
    message = tensor(proto.DT_VARIANT, [], variant_val=[{"type_name": "tensorflow::TensorList"}])
    assert to_array(message).item().type_name == "tensorflow::TensorList"
    assert from_array(to_array(message), datatype=proto.DT_VARIANT).variant_val == message.variant_val


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (np.uint64([1]), {"kind": ArrayProto}, "DT_UINT64"),
        (np.array([b"a", None], object), {}, "string_val"),
        (np.float32([1]), {"datatype": proto.DT_QINT8}, "DT_QINT8"),
        (np.broadcast_to(np.float32(0), 2**29), {}, "2 GiB"),
        (np.broadcast_to(np.int8(-1), 2**29), {"kind": ArrayProto}, "2 GiB"),
        ([[1], [1, 2]], {}, "not an array"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(array, options, cause):
    with pytest.raises(unflow.Error, match=cause):
        from_array(array, **options)
