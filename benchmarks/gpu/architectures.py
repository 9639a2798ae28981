"""Five architectures, each written once over layers that `graph_layers` and `torch_layers` both supply.

Both draw the same random weights, so the two forms give the same answers, and neither needs TensorFlow.
An architecture takes the layers and a `Scale`. It returns the model, as a function of its inputs.
"""

import itertools
from typing import NamedTuple

import numpy as np


class Scale(NamedTuple):
    pixels: int
    mask_pixels: int
    tokens: int
    words: int
    ids: int
    repeats: int | None
    """The most times that a block is repeated."""


FULL = Scale(pixels=224, mask_pixels=256, tokens=128, words=30_522, ids=50_000, repeats=None)
SMALL = Scale(pixels=32, mask_pixels=16, tokens=16, words=1000, ids=1000, repeats=1)
NUMBERS, FIELDS = 13, 26


class Weights:
    """Seeded weights in TensorFlow's layouts, of sizes that keep the activations near one."""

    def __init__(self):
        self._rng = np.random.default_rng(0)

    def normal(self, *shape, deviation=0.1, mean=0.0):
        return self._rng.standard_normal(shape, np.float32) * np.float32(deviation) + np.float32(mean)

    def kernel(self, *shape):
        return self.normal(*shape, deviation=np.prod(shape[:-1]) ** -0.5)

    def statistics(self, channels):
        """A batch norm's scale, offset, mean and variance."""
        return [self.normal(channels, mean=mean) for mean in (1, 0, 0, 1)]


def chain(*layers):
    def run(x):
        for layer in layers:
            x = layer(x)
        return x

    return run


def residual(net, branch, shortcut=None):
    return lambda x: net.add(branch(x), shortcut(x) if shortcut else x)


def normed(net, before, after, size=1, stride=1, *, depthwise=False):
    conv = net.depthwise(before, size, stride) if depthwise else net.conv(before, after, size, stride)
    return chain(conv, net.batch_norm(after))


def resnet50(net, scale):
    layers, before = [net.image, normed(net, 3, 64, 7, 2), net.relu, net.max_pool(3, 2, 1)], 64
    for width, count, first_stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for stride in [first_stride, *[1] * (count - 1)][: scale.repeats]:
            branch = chain(
                *(normed(net, before, width, 1, stride), net.relu),
                *(normed(net, width, width, 3), net.relu),
                normed(net, width, 4 * width),
            )
            shortcut = None if before == 4 * width else normed(net, before, 4 * width, 1, stride)
            layers += [residual(net, branch, shortcut), net.relu]
            before = 4 * width
    return chain(*layers, net.mean_of_pixels, net.dense(before, 1000))


def mobilenet_v2(net, scale):
    layers, before = [net.image, normed(net, 3, 32, 3, 2), net.relu6], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for number, (after, count, first_stride) in enumerate(stages):
        for stride in [first_stride, *[1] * (count - 1)][: scale.repeats]:
            wide = 6 * before if number else before
            branch = chain(
                *((normed(net, before, wide), net.relu6) if number else ()),
                *(normed(net, wide, wide, 3, stride, depthwise=True), net.relu6),
                normed(net, wide, after),
            )
            layers.append(residual(net, branch) if (stride, before) == (1, after) else branch)
            before = after
    return chain(*layers, normed(net, before, 1280), net.relu6, net.mean_of_pixels, net.dense(1280, 1000))


def minilm(net, scale, width=384, heads=12, depth=6):
    """all-MiniLM-L6-v2: BERT with a mask, mean pooling and a norm."""

    def encoder():
        query, key, value, joined = (net.dense(width, width) for _ in range(4))
        feed_forward = residual(
            net, chain(net.dense(width, 4 * width), net.gelu, net.dense(4 * width, width))
        )
        attend, rest = (
            net.attention(width, heads),
            chain(net.layer_norm(width), feed_forward, net.layer_norm(width)),
        )
        return lambda x, mask: rest(net.add(x, joined(attend(query(x), key(x), value(x), mask))))

    words = chain(net.embedding(scale.words, width), net.add_positions(512, width), net.layer_norm(width))
    encoders = [encoder() for _ in range(scale.repeats or depth)]

    def embed(ids, mask):
        x = words(ids)
        for layer in encoders:
            x = layer(x, mask)
        return net.unit_mean(x, mask)

    return embed


def unet(net, scale, width=16):
    def block(before, after):
        return chain(normed(net, before, after, 3), net.relu, normed(net, after, after, 3), net.relu)

    def level(before, own):
        down = block(before, own)
        if own == 8 * width:
            return down
        below = chain(net.max_pool(2, 2, 0), level(own, 2 * own), net.upsampling_conv(2 * own, own))
        up = block(2 * own, own)

        def run(x):
            skip = down(x)
            return up(net.concat([below(skip), skip]))

        return run

    return chain(net.image, level(3, width), net.conv(width, 1, 1, 1), net.sigmoid, net.channels_last)


def deepfm(net, scale, width=16):
    """Criteo's shape. It takes ids, since PyTorch cannot hash strings."""
    wide, deep = ([net.embedding(scale.ids, size) for _ in range(FIELDS)] for size in (1, width))
    sizes = NUMBERS + FIELDS * width, 256, 128, 64
    tower = chain(*(chain(net.dense(*pair), net.relu) for pair in itertools.pairwise(sizes)))
    pairs, head = net.pairwise_products(FIELDS, width), net.dense(1 + width + sizes[-1], 1)

    def score(numbers, ids):
        columns = net.columns(ids, FIELDS)
        linear, fields = (
            net.concat([table(x) for table, x in zip(tables, columns)]) for tables in (wide, deep)
        )
        hidden = tower(net.concat([numbers, fields]))
        return net.sigmoid(head(net.concat([net.row_sum(linear), pairs(fields), hidden])))

    return score


ARCHITECTURES = {each.__name__: each for each in (resnet50, mobilenet_v2, minilm, unet, deepfm)}


def request(name, scale, rows, seed):
    """An architecture's inputs, in order."""
    rng = np.random.default_rng(seed)
    if name == "minilm":
        lengths = rng.integers(scale.tokens // 2, scale.tokens + 1, (rows, 1))
        mask = (np.arange(scale.tokens) < lengths).astype(np.int32)
        return [rng.integers(scale.words, size=mask.shape, dtype=np.int32) * mask, mask]
    if name == "deepfm":
        return [
            rng.standard_normal((rows, NUMBERS), np.float32),
            rng.integers(scale.ids, size=(rows, FIELDS)),
        ]
    side = scale.mask_pixels if name == "unet" else scale.pixels
    return [rng.standard_normal((rows, side, side, 3), np.float32)]
