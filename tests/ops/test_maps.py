import numpy as np
import pytest
from oracle import check, floats, tf
from tensorflow.python.ops import map_ops as maps


@pytest.mark.parametrize("keys", [np.int32([3, 4, 3, 5]), np.array([b"a", b"b", b"a", b""], object)])
def test_a_map_is_a_value(keys):
    def build(keys, values):
        def insert(at, held):
            return at + 1, maps.tensor_map_insert(held, keys[at], values[: at + 1])

        _, full = tf.while_loop(lambda at, _: at < 3, insert, [0, maps.empty_tensor_map()])
        less = maps.tensor_map_erase(full, keys[1], tf.float32)
        return (
            [(maps.tensor_map_size(each), maps.tensor_map_has_key(each, keys[1])) for each in (full, less)],
            maps.tensor_map_lookup(less, keys[0], tf.float32),
            maps.tensor_map_stack_keys(less, keys.dtype),
        )

    check(build, keys, floats(4))


@pytest.mark.parametrize("use", [maps.tensor_map_lookup, maps.tensor_map_erase])
def test_a_missing_key_is_an_error(use):
    def build(key):
        result = use(maps.tensor_map_insert(maps.empty_tensor_map(), 1, 2.0), key, tf.float32)
        return maps.tensor_map_size(result) if result.dtype == tf.variant else result

    check(build, np.int32(2), fails=True)
