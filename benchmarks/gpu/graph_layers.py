"""The layers of `architectures` as the nodes of a frozen graph, in the ops that exported models use.

A tensor is its name. Batch norms are not folded, and layer norm, GELU and attention are spelt out.
"""

import functools

import numpy as np
from architectures import Weights

from unflow import proto

_FLOAT, _INT32 = (proto.from_array(np.zeros((), dtype)).dtype for dtype in (np.float32, np.int32))


def _attribute(value):
    match value:
        case dict():
            return value
        case bool():
            return {"b": value}
        case int():
            return {"i": value}
        case float():
            return {"f": value}
        case str():
            return {"s": value.encode()}
    return {"list": {"i": value}}


class GraphLayers:
    def __init__(self):
        self.graph, self._weights = proto.GraphDef(), Weights()
        self.add, self.relu, self.relu6, self.sigmoid, self._times, self._minus = (
            functools.partial(self._op, op) for op in ("AddV2", "Relu", "Relu6", "Sigmoid", "Mul", "Sub")
        )

    def _op(self, op, *inputs, **attrs):
        """An input that is no name becomes a constant: int32, or float32."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        attrs = {key: proto.AttrValue(**_attribute(value)) for key, value in attrs.items()}
        return self.graph.node.add(name=f"{op}_{len(self.graph.node)}", op=op, input=names, attr=attrs).name

    def _constant(self, x):
        tensor = proto.from_array(np.asarray(x, np.int32 if np.asarray(x).dtype.kind == "i" else np.float32))
        return self._op("Const", value={"tensor": tensor}, dtype={"type": tensor.dtype})

    def placeholder(self, like):
        """Its batch is open, and so is the length of a sequence of tokens."""
        sizes = [-1, -1] if like.dtype == np.int32 else [-1, *like.shape[1:]]
        shape = {"shape": {"dim": [{"size": size} for size in sizes]}}
        return self._op("Placeholder", dtype={"type": proto.from_array(like[:0]).dtype}, shape=shape)

    def image(self, x):
        return x

    channels_last = image

    def _padded(self, x, padding):
        return self._op("Pad", x, [[0, 0], [padding] * 2, [padding] * 2, [0, 0]]) if padding else x

    def _windows(self, op, w, stride):
        def layer(x):
            if stride == 1:
                return self._op(op, x, w, strides=[1] * 4, padding="SAME")
            return self._op(
                op, self._padded(x, len(w) // 2), w, strides=[1, stride, stride, 1], padding="VALID"
            )

        return layer

    def conv(self, before, after, size, stride):
        return self._windows("Conv2D", self._weights.kernel(size, size, before, after), stride)

    def depthwise(self, channels, size, stride):
        w = self._weights.kernel(size, size, channels)[..., None]
        return self._windows("DepthwiseConv2dNative", w, stride)

    def _size(self, x, axis):
        return self._op("StridedSlice", self._op("Shape", x), [axis], [axis + 1], [1], shrink_axis_mask=1)

    def upsampling_conv(self, before, after):
        w = self._weights.kernel(2, 2, after, before)

        def layer(x):
            sides = (self._times(self._size(x, axis), 2) for axis in (1, 2))
            shape = self._op("Pack", self._size(x, 0), *sides, after, N=4)
            return self._op("Conv2DBackpropInput", shape, w, x, strides=[1, 2, 2, 1], padding="SAME")

        return layer

    def batch_norm(self, channels):
        statistics = self._weights.statistics(channels)
        return lambda x: self._op("FusedBatchNormV3", x, *statistics, epsilon=1e-3, is_training=False)

    def max_pool(self, size, stride, padding):
        """It follows a ReLU, so zeros serve as padding."""
        geometry = {"ksize": [1, size, size, 1], "strides": [1, stride, stride, 1], "padding": "VALID"}
        return lambda x: self._op("MaxPool", self._padded(x, padding), **geometry)

    def mean_of_pixels(self, x):
        return self._op("Mean", x, [1, 2])

    def dense(self, before, after):
        w, bias = self._weights.kernel(before, after), self._weights.normal(after)
        return lambda x: self._op("BiasAdd", self._op("BatchMatMulV2", x, w), bias)

    def embedding(self, rows, width):
        table = self._weights.normal(rows, width)
        return lambda ids: self._op("GatherV2", table, ids, 0)

    def add_positions(self, longest, width):
        look_up = self.embedding(longest, width)
        return lambda x: self.add(x, look_up(self._op("Range", 0, self._size(x, 1), 1)))

    def layer_norm(self, width):
        scale, offset = (self._weights.normal(width, mean=mean) for mean in (1, 0))

        def layer(x):
            mean = self._op("Mean", x, [-1], keep_dims=True)
            variance = self._op("Mean", self._op("SquaredDifference", x, mean), [-1], keep_dims=True)
            factor = self._times(self._op("Rsqrt", self.add(variance, 1e-12)), scale)
            return self.add(self._times(x, factor), self._minus(offset, self._times(mean, factor)))

        return layer

    def gelu(self, x):
        return self._times(
            self._times(0.5, x), self.add(1.0, self._op("Erf", self._op("RealDiv", x, 2**0.5)))
        )

    def _as_floats(self, mask, *new_axes):
        floats = self._op("Cast", mask, SrcT={"type": _INT32}, DstT={"type": _FLOAT})
        return functools.reduce(functools.partial(self._op, "ExpandDims"), new_axes, floats)

    def attention(self, width, heads):
        def reshaped(x, *last):
            return self._op("Reshape", x, self._op("Pack", self._size(x, 0), -1, *last, N=2 + len(last)))

        def swapped(x):
            return self._op("Transpose", x, [0, 2, 1, 3])

        def attend(query, key, value, mask):
            query, key, value = (swapped(reshaped(x, heads, width // heads)) for x in (query, key, value))
            scores = self._op(
                "RealDiv", self._op("BatchMatMulV2", query, key, adj_y=True), (width / heads) ** 0.5
            )
            scores = self.add(scores, self._times(self._minus(1.0, self._as_floats(mask, 1, 1)), -10_000.0))
            return reshaped(swapped(self._op("BatchMatMulV2", self._op("Softmax", scores), value)), width)

        return attend

    def unit_mean(self, x, mask):
        mask = self._as_floats(mask, -1)
        mean = self._op("RealDiv", self._op("Sum", self._times(x, mask), 1), self._op("Sum", mask, 1))
        squares = self._op("Maximum", self.row_sum(self._op("Square", mean)), 1e-12)
        return self._times(mean, self._op("Rsqrt", squares))

    def columns(self, x, count):
        unpacked = self._op("Unpack", x, num=count, axis=1)
        return [f"{unpacked}:{at}" for at in range(count)]

    def concat(self, parts):
        return self._op("ConcatV2", *parts, -1, N=len(parts))

    def row_sum(self, x):
        return self._op("Sum", x, 1, keep_dims=True)

    def pairwise_products(self, count, width):
        def products(x):
            x = self._op("Reshape", x, [-1, count, width])
            of_sum, of_each = (
                self._op("Square", self._op("Sum", x, 1)),
                self._op("Sum", self._op("Square", x), 1),
            )
            return self._times(0.5, self._minus(of_sum, of_each))

        return products
