import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from oracle import check, strings, tf

SCHEMA = text_format.Parse(
    """file { name: "order.proto" package: "shop"
      enum_type { name: "Size" value { name: "SMALL" number: 4 } value { name: "LARGE" number: 9 } }
      message_type { name: "Order"
        field { name: "price" number: 1 type: TYPE_FLOAT label: LABEL_OPTIONAL default_value: "1.5" }
        field { name: "ids" number: 2 type: TYPE_SINT64 label: LABEL_REPEATED options { packed: true } }
        field { name: "note" number: 3 type: TYPE_STRING label: LABEL_OPTIONAL default_value: "none" }
        field { name: "tags" number: 4 type: TYPE_BYTES label: LABEL_REPEATED }
        field { name: "parts" number: 5 type: TYPE_MESSAGE type_name: "Order" label: LABEL_REPEATED }
        field { name: "size" number: 6 type: TYPE_ENUM type_name: "Size" label: LABEL_OPTIONAL }
        field { name: "paid" number: 7 type: TYPE_BOOL label: LABEL_OPTIONAL }
        field { name: "count" number: 8 type: TYPE_FIXED32 label: LABEL_OPTIONAL }
        field { name: "stamp" number: 9 type: TYPE_UINT64 label: LABEL_OPTIONAL }
        field { name: "change" number: 10 type: TYPE_INT32 label: LABEL_REPEATED }
        field { name: "gift" number: 11 type: TYPE_MESSAGE type_name: "Order" label: LABEL_OPTIONAL }
        field { name: "sizes" number: 12 type: TYPE_ENUM type_name: "Size" label: LABEL_REPEATED }
    } }""",
    descriptor_pb2.FileDescriptorSet(),
)
FIELDS = {
    "tags": tf.string, "price": tf.float32, "ids": tf.int64, "note": tf.string, "parts": tf.string,
    "size": tf.int32, "paid": tf.bool, "count": tf.uint32, "stamp": tf.uint64, "change": tf.int32,
    "gift": tf.string, "sizes": tf.int32,
}  # fmt: skip
POOL = descriptor_pool.DescriptorPool()
POOL.Add(SCHEMA.file[0])
Order = message_factory.GetMessageClass(POOL.FindMessageTypeByName("shop.Order"))
FULL = Order(
    price=2, ids=[-1, 2**40], note="é", tags=[b"a\0", b""], parts=[{"price": 3}, {}], size=9, paid=True,
    count=2**32 - 1, stamp=2**64 - 1, change=[-5], gift={"ids": [1]}, sizes=[9, 4],
).SerializeToString()  # fmt: skip
LATER = Order(price=7, ids=[3], gift={"paid": True}).SerializeToString()


def decoding(fields):
    source = b"bytes://" + SCHEMA.SerializeToString()
    return lambda x: tuple(tf.io.decode_proto(x, "shop.Order", list(fields), list(fields.values()), source))


@pytest.mark.parametrize("messages", [[[FULL, b""], [LATER, FULL + LATER]], b"", [b""]])
def test_fields_are_padded_with_their_defaults(messages):
    check(decoding(FIELDS), strings(messages))


@pytest.mark.parametrize("name", ["price", "change", "count", "size", "stamp"])
@pytest.mark.parametrize("dtype", [tf.float64, tf.int32, tf.int64, tf.uint64])
def test_a_field_may_be_read_as_some_wider_types(name, dtype):
    check(decoding({name: dtype}), strings([FULL, b""]), shapes=[[None]], modes=["rewritten"], fails=...)


@pytest.mark.parametrize("fields, message", [(FIELDS, FULL[:7]), ({"colour": tf.int32}, FULL)])
def test_a_broken_message_and_an_unknown_field_are_errors(fields, message):
    check(decoding(fields), strings([message]), fails=True)
