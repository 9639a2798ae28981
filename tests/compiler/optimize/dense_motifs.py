"""The motifs that the dense rewrites match, and near misses, each with its random choices."""

import math
import random

from oracle import tf

SIZES = [1, 1, 2, 3, 3, 4, 4, 5, 8, 8, 9, 16]
SMOOTH, EXACT = [], []
"""Motifs for floats, which may round; and for whole numbers, where a jump in a function does no harm."""


class Draw(random.Random):
    """A motif's choices. It makes the same ones for an example as for the graph, whose sizes are unknown."""

    def __init__(self, seed, values, shapes):
        super().__init__(seed)
        self.shape, self.rank, self.dtype = shapes[-1], len(shapes[-1]), values[-1].dtype
        self.peers = [x for x, shape in zip(values, shapes) if (shape, x.dtype) == (self.shape, self.dtype)]
        self.shown = []

    def pick(self, *choices):
        return self.choice(choices)

    def mostly(self, usual, *misses):
        return usual if self.random() < 0.8 else self.choice(misses)

    def show(self, x):
        """Now and then, a step on the way is an output too."""
        self.shown += self.mostly([], [], [x])
        return x

    def either_way(self, op, x, y):
        return self.show(op(x, y) if self.pick(True, False) else op(y, x))

    def number(self, value):
        return tf.constant(value, self.dtype, self.mostly([], [1], [1] * self.rank, [1] * (self.rank + 1)))

    def array(self, *shape):
        """Never near zero, so that it can divide."""
        values = [self.choice([-2, -1, 1, 2]) for _ in range(math.prod(shape))]
        return tf.constant(values, self.dtype, shape)

    def weights(self, *shape):
        """Now and then they are all powers of two, so that their products are exact."""
        if self.random() < 0.1:
            return self.array(*shape) / 2 ** round(math.log2(math.prod(shape[:-1]) or 1) / 2 + 1)
        sizes = [self.uniform(0.4, 0.8) / math.sqrt(math.prod(shape[:-1])) for _ in range(math.prod(shape))]
        return self.array(*shape) * tf.constant(sizes, self.dtype, shape)

    def operand(self, shape=None):
        """A constant that broadcasts against `shape`, most often along its last axis."""
        shape = [1, *(shape or self.shape)[1:]]
        some = [self.pick(1, size) for size in shape[self.randrange(len(shape)) :]]
        return self.array(*self.pick(shape[-1:], shape[-1:], [], some))

    def other(self):
        return self.pick(*self.peers, self.operand())

    def axis(self):
        return self.randrange(self.rank)

    def axes(self):
        return self.sample(range(1, self.rank), self.randint(1, self.rank - 1))

    def widths(self):
        inner = [[self.randrange(3), self.randrange(3)] for _ in self.shape[2:]]
        return [self.mostly([0, 0], [0, 0], [0, 1]), *inner, self.mostly([0, 0], [0, 0], [1, 0])]


def motif(*families):
    def register(function):
        for family in families:
            family.append(function)
        return function

    return register


@motif(SMOOTH)
def scale_and_shift(d, x, shape=None):
    for _ in range(d.randrange(4)):
        op = d.pick(tf.add, tf.add, tf.multiply, tf.multiply, tf.subtract, tf.divide)
        constant = d.operand(shape)
        x = d.show(op(x, constant)) if op is tf.divide else d.either_way(op, x, constant)
    return x


@motif(SMOOTH)
def activation(d, x):
    low, high, slope = d.number(d.pick(0, 0, -1, 2)), d.number(d.pick(6, 1, 0, -2)), d.operand()
    top = d.pick(6.0, 6.0, 2.0)
    return d.pick(
        tf.nn.relu,
        tf.nn.relu,
        d.pick(tf.tanh, tf.nn.elu, tf.nn.softplus, tf.nn.leaky_relu, tf.nn.softmax, tf.nn.log_softmax),
        lambda x: d.either_way(tf.minimum, d.either_way(tf.maximum, x, low), high),
        lambda x: d.either_way(tf.maximum, d.either_way(tf.minimum, x, high), low),
        lambda x: d.either_way(tf.multiply, x, d.show(tf.sigmoid(d.mostly(x, d.other())))),
        lambda x: tf.clip_by_value(x + d.number(3), d.mostly(0.0, 1.0), top) / d.mostly(top, 3.0),
        lambda x: d.either_way(tf.multiply, tf.nn.relu6(x + d.mostly(3.0, slope)), d.number(1 / 6)),
        lambda x: tf.where(d.pick(x > 0, x >= 0, x < 0), *d.sample([x, d.show(x * slope)], 2)),
        lambda x: x ** d.number(d.randrange(4)) * 0.25 * d.pick(4.0, 2.0),
    )(x)


@motif(SMOOTH)
def function(d, x):
    if d.pick(True, False):
        return d.pick(tf.math.log, tf.sqrt, tf.math.rsqrt, lambda x: x**1.5)(abs(x) + 0.5)
    return d.pick(tf.exp, tf.sin, tf.cos, tf.math.erf, tf.math.erfc, tf.sigmoid, tf.negative)(x)


@motif(SMOOTH)
def gelu(d, x):
    inner = d.mostly(x, d.other())
    cubic = d.mostly(0.044715, 0.05) * x ** d.mostly(3, 2)
    gate = d.pick(
        lambda: d.mostly(1, 2) + d.show(tf.math.erf(inner / d.number(d.mostly(math.sqrt(2), 1.4)))),
        lambda: tf.math.erfc(inner * d.number(d.mostly(-1, 1) * math.sqrt(0.5))),
        lambda: 1 + tf.tanh(math.sqrt(2 / math.pi) * (inner + cubic)),
    )()
    first, second, third = d.sample([x, gate, d.mostly(d.number(0.5), d.operand())], 3)
    return d.show(first * second) * third


@motif(SMOOTH)
def norm(d, x):
    axes, keep = d.pick([-1], [-1], list(range(1, d.rank)), d.axes()), d.mostly(True, True, False)
    mean = d.show(tf.reduce_mean(x, axes, keep))
    centred, axes = d.show(x - mean), d.mostly(axes, d.axes())
    variance = d.pick(
        lambda: tf.reduce_mean(tf.math.squared_difference(x, mean), axes, keep),
        lambda: tf.reduce_mean(tf.square(d.mostly(centred, x)), axes, keep),
        lambda: tf.nn.relu(tf.reduce_mean(x * x, axes, keep) - mean * mean),
    )()
    spread = d.either_way(tf.add, variance, d.mostly(d.number(0.5), abs(d.operand())))
    y = d.pick(
        lambda: d.mostly(centred, x, x + mean) / tf.sqrt(spread),
        lambda: centred * tf.math.rsqrt(spread),
        lambda: tf.nn.batch_normalization(x, mean, variance, d.operand(), d.operand(), 0.5),
    )()
    return scale_and_shift(d, y)


@motif(SMOOTH)
def dense(d, x):
    x, depth, width = scale_and_shift(d, x), d.shape[-1], d.pick(0, *SIZES, 12, 40)
    w = d.weights(depth, width)
    y = d.pick(lambda: x @ w, lambda: tf.tensordot(x, w, 1), lambda: x @ w[None])()
    shape = [*d.shape[:-1], width]
    if width % 4 == 0 and d.pick(True, False):
        shape[-1:] = d.pick([2, width // 2], [width, 1], [width // 4, 4])
        y = tf.reshape(d.show(y), tf.concat([tf.shape(x)[:-1], shape[-2:]], 0))
    return scale_and_shift(d, y, shape)


@motif(SMOOTH)
def convolution(d, x):
    x = d.show(d.pick(x, x, tf.pad(x, d.widths(), constant_values=d.mostly(0, 1))))
    depth, count, padding = d.shape[-1], d.rank - 2, d.pick("SAME", "VALID")
    window = d.pick([1] * count, [d.randint(1, 3) for _ in range(count)])
    steps = d.pick([2] * count, [d.randint(1, 3) for _ in range(count)])
    # With a stride beyond the window, TensorFlow's 3-D kernels disagree.
    strides = steps if count < 3 else list(map(min, steps, window))
    options = {"padding": padding} | d.pick({}, {"strides": strides}, {"dilations": steps})
    width, groups = d.choice(SIZES), d.mostly(1, 2)
    if count == 2 and d.mostly(False, True):
        width = depth * groups
        y = tf.nn.depthwise_conv2d(x, d.weights(*window, depth, groups), [1, *[steps[0]] * 2, 1], padding)
    else:
        y = tf.nn.convolution(x, d.weights(*window, depth // groups, width), **options)
    return scale_and_shift(d, d.show(y), [1, width])


@motif(SMOOTH)
def by_blocks(d, x):
    count = d.mostly(d.rank - 2, 1)
    blocks, margins = [d.randint(1, 3) for _ in range(count)], d.widths()[1 : 1 + count]
    paddings, crops = tf.required_space_to_batch_paddings(tf.shape(x)[1 : 1 + count], blocks, margins)
    w = d.weights(*(d.randint(1, 2) for _ in d.shape[2:]), d.shape[-1], 4)
    y = tf.nn.convolution(tf.space_to_batch(x, blocks, paddings), w, padding=d.mostly("VALID", "SAME"))
    return tf.batch_to_space(d.mostly(y, y + d.array(4)), d.mostly(blocks, blocks[::-1]), crops)


@motif(SMOOTH)
def pool(d, x):
    x = d.mostly(tf.nn.relu(scale_and_shift(d, x + d.other())), x)
    x = d.show(d.pick(x, tf.pad(x, d.widths(), constant_values=d.mostly(0, 1))))
    window = d.randint(1, 3)
    strides = d.randint(1, window)
    return d.mostly(tf.nn.max_pool, tf.nn.avg_pool)(x, window, strides, d.mostly("VALID", "SAME"))


@motif(SMOOTH)
def subsample(d, x):
    x = activation(d, d.either_way(tf.add, x, d.other()))
    strides = [1, d.randint(1, 3), 2, 1]
    return d.mostly(
        tf.nn.conv2d(x, d.weights(1, 1, d.shape[-1], 8), strides, "SAME"),
        d.pick(tf.nn.max_pool2d, tf.nn.avg_pool2d)(x, 1, strides, "VALID"),
    )


@motif(SMOOTH)
def attention(d, x):
    heads, depth = d.pick(1, 2, 3), d.pick(1, 2, 8)

    def project(x, heads, depth):
        y = x @ d.weights(d.shape[-1], heads * depth)
        return tf.transpose(tf.reshape(y, [tf.shape(x)[0], tf.shape(x)[1], heads, depth]), [0, 2, 1, 3])

    memory = d.pick(x, x, x[:, 1:], x[:, :1], x[:1])
    key, value = project(memory, d.mostly(heads, 1), depth), project(memory, heads, d.pick(depth, 3))
    scores = d.show(tf.matmul(project(x, heads, depth), key, transpose_b=True))
    scores = d.pick(scores, scores / d.number(2), scores * d.number(-0.5), scores * d.array(heads, 1, 1) / 4)
    masks = memory[:, None, None, :, 0], x[:, None, :, :1], d.array(heads, 1, 1), d.array(d.shape[1], 1)
    scores = d.pick(scores, d.either_way(tf.add, scores, d.pick(*masks)))
    y = tf.transpose(d.show(tf.nn.softmax(scores, d.mostly(-1, 2))) @ value, [0, 2, 1, 3])
    return d.pick(y, tf.reshape(y, [tf.shape(x)[0], tf.shape(x)[1], y.shape[2] * y.shape[3]]))


@motif(SMOOTH)
def history(d, x):
    query = d.pick(x[:, :1], tf.reduce_mean(x, 1, True), x[:, :1] * 2)
    keys = d.pick(x, x, x[:, 1:], tf.tanh(x))
    tiled = tf.tile(query, [1, tf.shape(keys)[1], 1])
    odd = d.mostly(2 * keys, keys * keys, keys + 1, keys * d.operand())
    parts = d.sample([tiled, keys, tiled - keys, tiled * keys, odd], d.randint(2, 5))
    blocks = [d.weights(d.shape[-1], 4) * d.mostly(0.5, 1e-6) for _ in parts]
    return d.show(tf.concat(parts, 2)) @ tf.concat(blocks, 0)


@motif(SMOOTH)
def tokens(d, x):
    """Its ids rest on sizes alone, so no rounding changes them."""
    count, depth = d.pick(1, 5, 7), d.pick(16, 16, 4)
    ids = tf.reshape(tf.range(tf.size(x)) * 3, tf.shape(x)) % 7
    if d.pick(True, False):
        hot = tf.one_hot(ids - 1, count, d.mostly(1.0, 2.0), d.mostly(0.0, 1.0), d.mostly(-1, 1))
        return tf.cast(hot, d.dtype) @ d.array(count, 4) + d.array(4)
    rows = d.show(tf.gather(d.array(7, depth), ids))
    rows = d.mostly(rows, tf.pad(rows, [[0, 0], [d.randrange(3), d.randrange(2)], [0, 0]]))
    y = tf.nn.conv1d(rows, d.weights(d.randint(1, 4), depth, 5), d.mostly(1, 2), d.pick("SAME", "VALID"))
    return d.pick(y, y + d.array(5))


@motif(SMOOTH)
def gradient(d, x):
    other = d.pick(d.operand(), tf.reduce_mean(x, d.axes(), True), x[:1], x[..., :1])
    with tf.GradientTape() as tape:
        tape.watch([x, other])
        y = d.pick(tf.add, tf.multiply, tf.subtract)(x, other)
        y = tf.square(d.pick(tf.reduce_sum, tf.reduce_mean)(y, d.axes(), d.pick(True, False)))
    by_x, by_other = tape.gradient(y, [x, other])
    return by_x + by_other / 16


@motif(SMOOTH, EXACT)
def select(d, x):
    at, axis = d.randint(-1, 2), d.mostly(1, d.rank - 1)
    where = d.pick(at, slice(at, at + 1), slice(at, None, d.pick(1, 2, -1)))
    if d.pick(True, False):
        return x[(slice(None),) * axis + (where,)]
    return tf.gather(x, d.pick(at, [at, 0]), axis=axis)


@motif(SMOOTH, EXACT)
def move(d, x):
    axis, shape = d.randrange(1, d.rank), tf.shape(x)
    return d.pick(
        lambda: tf.transpose(x, [0, *d.sample(range(1, d.rank), d.rank - 1)]),
        lambda: tf.expand_dims(x, axis + d.randrange(2)),
        lambda: tf.reshape(x, tf.concat([shape[:axis], [math.prod(d.shape[axis:])]], 0)),
        lambda: tf.reverse(x, [d.axis()]),
        lambda: tf.tile(x, [1, *(d.pick(1, 2) for _ in d.shape[1:])]),
        lambda: tf.pad(x, d.widths(), constant_values=d.pick(0, 1)),
        lambda: tf.concat([d.show(tf.concat([x, d.choice(d.peers)], axis)), x], d.mostly(axis, -1)),
    )()


@motif(SMOOTH, EXACT)
def reduce(d, x):
    x = d.pick(x, d.show(x + d.operand()))
    x = d.pick(x, d.show(tf.maximum(x, 0)))
    op = d.pick(tf.reduce_max, tf.reduce_max, tf.reduce_min, tf.reduce_sum)
    return d.mostly(op(x, d.axes(), d.pick(True, False)), tf.cumsum(x, d.axis(), d.pick(True, False)))


@motif(SMOOTH, EXACT)
def identities(d, x):
    filled = tf.fill(tf.shape(x), tf.constant(d.randrange(3), d.dtype))
    spread = tf.broadcast_to(d.pick(d.operand(), x[..., :1], x[:1]), tf.shape(x))
    y = d.pick(d.number(0), d.number(1), filled, filled[..., None], filled[:, :1], spread, d.other())
    op = d.pick(tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum)
    return d.either_way(op, d.mostly(x, spread), y)


@motif(SMOOTH)
def control_flow(d, x):
    """Its blocks use a value from outside."""
    first, second, steps = d.array(d.shape[-1]), d.array(), d.randrange(3)
    outer = d.show(x @ d.weights(d.shape[-1], d.shape[-1]))
    if d.pick(True, False):
        return tf.cond(tf.shape(x)[0] > 1, lambda: outer * first, lambda: outer + second)
    return tf.while_loop(lambda at, y: at < steps, lambda at, y: (at + 1, outer * first - y), (0, outer))[1]


@motif(EXACT)
def bounded(d, x):
    for _ in range(d.randint(1, 3)):
        y = d.pick(d.number(d.randint(1, 4)), d.operand())
        op = d.pick(tf.math.floormod, tf.math.floordiv, tf.maximum, tf.minimum, tf.add, tf.multiply)
        x = d.show(d.mostly(op, tf.truncatediv, tf.truncatemod)(d.mostly(x, abs(x), tf.sign(x)), y))
    return d.mostly(x, tf.minimum(x, tf.maximum(x, d.other())), tf.maximum(tf.minimum(d.other(), x), x))


@motif(EXACT)
def choose(d, x):
    def test():
        op = d.pick(tf.less, tf.less_equal, tf.equal, tf.not_equal)
        found = d.either_way(op, x, d.mostly(d.number(d.randint(-1, 4)), d.other()))
        return d.mostly(found, ~found)

    x = d.pick(x, bounded(d, x))
    first, second = test(), d.mostly(test(), d.pick(tf.reduce_all, tf.reduce_any)(test(), d.axis(), True))
    condition = d.pick(first, first & second, first | second, first & first, first | d.pick(True, False))
    return tf.where(condition, *d.sample([x, d.mostly(d.number(d.randrange(3)), d.other())], 2))


@motif(EXACT)
def casts(d, x):
    x = tf.cast(x, tf.int32)
    for _ in range(d.randint(1, 3)):
        x = d.show(tf.cast(x, d.pick(tf.bool, tf.int8, tf.uint8, tf.int16, tf.uint16, tf.int32, tf.int64)))
    return tf.cast(x, d.pick(tf.int32, tf.int64, tf.float32, tf.float64))


@motif(EXACT)
def search(d, x):
    return d.pick(
        lambda: d.pick(tf.argmax, tf.argmin)(x, d.randrange(1, d.rank)),
        lambda: d.choice(tf.math.top_k(x, d.randint(1, 3))),
        lambda: tf.gather(d.array(4, 3), tf.cast(x, tf.int32) % 4),
        lambda: tf.gather_nd(d.array(4, 3, 2), tf.cast(x[..., : d.randint(1, 2)], tf.int32) % 3),
        lambda: tf.reduce_prod(tf.clip_by_value(x, -1, 1), d.axes()),
        lambda: tf.raw_ops.Bucketize(input=x, boundaries=sorted(d.choices(range(-2, 3), k=d.randrange(5)))),
    )()
