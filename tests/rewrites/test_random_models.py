"""Seeded models made of what the rewrites of columns and loops match, and of near misses.

HYPOTHESIS_PROFILE=thorough runs many more seeds.
"""

import collections
import contextlib
import gc
import os

import keras
import numpy as np
import pytest
import tf_keras
from oracle import _SESSION, assert_same, load_graph, primitives_of, strings, tf
from tf_keras.src.layers.rnn import legacy_cells

import unflow

v1 = tf.compat.v1
fc = v1.feature_column
SEEDS = 300 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 8
WORDS = strings([b"a", b"b", b"c", b"", b"", b"zebra", b"a\0", b"\xff", b"7"])
Request = collections.namedtuple("Request", "rows steps rough")
"""A rough request has ids out of range and numbers that are not finite."""
REQUESTS = [
    Request(*each)
    for each in [(3, 4, 0), (1, 1, 0), (0, 2, 0), (2, 0, 0), (19, 3, 0), (1, 5, 0), (2, 2, 1), (4, 3, 1)]
]


class Draft:
    """A graph being built: its random choices, and how to fill each of its placeholders."""

    def __init__(self, seed):
        self.rng, self.fillers, self.extras = np.random.default_rng(seed), {}, []
        self.fixed = self.pick({}, {}, {}, {"rows": 1}, {"rows": 3}, {"steps": 3})

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def mostly(self, usual, *odd):
        return usual if self.chance(0.85) else self.pick(*odd)

    def chance(self, share=0.5):
        return bool(self.rng.random() < share)

    def weights(self, *shape):
        """Sixteenths, whose sums are exact in any order."""
        return np.float32(self.rng.integers(-9, 10, shape) / 16)

    def initializer(self, shape, dtype=None, **_):
        return tf.constant(self.weights(*shape))

    def variable(self, getter, *args, **kwargs):
        return getter(*args, **kwargs | {"initializer": self.initializer})

    def shown(self, x):
        """Now and then an intermediate is an output too."""
        self.extras += [x] * self.chance(0.08)
        return x

    def feed(self, dtype, shape, filler):
        x = v1.placeholder(dtype, [size if type(size) is int else self.fixed.get(size) for size in shape])
        self.fillers[x] = filler
        return x

    def dense(self, usual, shape, rough=()):
        """`shape` may name the request's "rows" and "steps"."""
        usual = np.asarray(usual)

        def filler(request):
            pool = np.append(np.tile(usual, 3), np.array(rough if request.rough else (), usual.dtype))
            return self.rng.choice(pool, [request._asdict().get(size, size) for size in shape])

        return self.feed(usual.dtype, shape, filler)

    def ids(self, *shape, low=-1, dtype=np.int64):
        return self.dense(np.arange(low, 7, dtype=dtype), shape, [-3, 7, 99])

    def numbers(self, *shape):
        return self.dense(np.float32([-1, -0.5, 0, 0, 0.25, 0.5, 1, 2]), shape, [np.nan])

    def lines(self):
        def filler(request):
            counts = self.rng.integers(0, request.steps + 1, request.rows)
            return strings([b" ".join(self.rng.choice(WORDS, count)) for count in counts])

        return self.feed(tf.string, ["rows"], filler)

    def examples(self, pools):
        """Each feature has as many values as the others in its example."""

        def example(count):
            message = tf.train.Example()
            for name, (kind, pool) in pools.items() if count else ():
                getattr(message.features.feature[name], kind).value.extend(self.rng.choice(pool, count))
            return message.SerializeToString()

        def filler(request):
            return strings(list(map(example, self.rng.integers(0, request.steps + 1, request.rows))))

        return self.feed(tf.string, ["rows"], filler)


# Feature columns


def lists_of_features(d):
    """Sparse words, ids and weights that have their entries in the same places."""
    origin = d.pick("examples", "examples", "lines", "dense")
    if origin == "examples":
        pools = {"words": ("bytes_list", WORDS), "ids": ("int64_list", range(-1, 7))}
        pools["weights"] = "float_list", [-1, 0, 0.5, 1, 2]
        kinds = {"words": tf.string, "ids": tf.int64, "weights": tf.float32}
        return tf.io.parse_example(d.examples(pools), {k: tf.io.VarLenFeature(t) for k, t in kinds.items()})
    if origin == "lines":
        words = v1.string_split(d.lines(), " ", skip_empty=d.chance())
        ids = tf.strings.to_hash_bucket_fast(words.values, 8) - 1
        weights = tf.cast(tf.strings.length(words.values), tf.float32) - d.pick(0, 1, 2)
        return {"words": words, "ids": words.with_values(ids), "weights": words.with_values(weights)}
    shape = d.pick(("rows",), ("rows", 1), ("rows", 3), ("rows", "steps"))
    return {"words": d.dense(WORDS, shape), "ids": d.ids(*shape), "weights": d.numbers(*shape)}


def categorical(d, group, sequence=False):
    def make(kind, name, *args, **kwargs):
        return getattr(fc, f"{'sequence_' * sequence}categorical_column_with_{kind}")(
            f"{name}{group}", *args, **kwargs
        )

    unknown = d.pick({}, {}, {"num_oov_buckets": 2}, {"default_value": 1})
    return d.pick(
        lambda: make("hash_bucket", "words", d.pick(2, 7, 7)),
        lambda: make("hash_bucket", "ids", d.pick(5, 7), tf.int64),
        lambda: make("vocabulary_list", "words", d.pick(["a", "b"], ["b", "", "zebra", "a"]), **unknown),
        lambda: make("vocabulary_list", "ids", d.pick([3, 0, 5], [-1, 2, 3]), **unknown),
        lambda: make("identity", "ids", d.pick(7, 7, 9), d.pick(None, 0, 3)),
    )()


def feature_columns(d):
    features = {f"x{at}": d.numbers("rows", 1 + at // 3) for at in range(4)}
    for group in range(2):
        features |= {f"{name}{group}": x for name, x in lists_of_features(d).items()}

    def bucketized():
        at = d.pick(0, 1, 2, 3)
        edges = d.pick([0], [-0.5, 0.5], [0, 0.25, 1])
        return fc.bucketized_column(fc.numeric_column(f"x{at}", (1 + at // 3,)), edges)

    def column():
        group = d.pick(0, 1)
        listed = fc.categorical_column_with_vocabulary_list(f"words{group}", ["a", "c"])
        keys = [d.pick(listed, f"words{group}", f"ids{group}"), d.pick(bucketized(), f"words{1 - group}")]
        return d.pick(
            *[categorical(d, group)] * 3,
            fc.weighted_categorical_column(categorical(d, group), f"weights{group}"),
            bucketized(),
            fc.crossed_column(keys, d.pick(7, 11), d.pick(None, 5)),
        )

    def how():
        found = {"combiner": d.pick("sum", "mean", "sqrtn"), "max_norm": d.mostly(None, 0.5)}
        return found | {"initializer": d.initializer, "use_safe_embedding_lookup": d.chance(0.95)}

    def embedded(each):
        return (
            fc.embedding_column(each, d.pick(1, 3, 3, 17), **how())
            if d.chance(0.75)
            else fc.indicator_column(each)
        )

    def shared(name):
        pair = [fc.categorical_column_with_hash_bucket(f"words{group}", 7) for group in range(2)]
        return fc.shared_embedding_columns(pair, 2, shared_embedding_collection_name=name, **how())

    def head():
        columns = list({each.name: each for each in (column() for _ in range(d.pick(1, 2, 5)))}.values())
        shards = d.pick(None, None, v1.fixed_size_partitioner(2), v1.fixed_size_partitioner(3))
        with v1.variable_scope(None, "head", partitioner=shards, custom_getter=d.variable) as scope:
            if d.chance(0.35):
                return fc.linear_model(features, columns, d.pick(1, 2), d.pick("sum", "sum", "mean", "sqrtn"))
            return fc.input_layer(
                features, [*map(embedded, columns), *(shared(scope.name) if d.chance(0.3) else ())]
            )

    def sequence():
        with v1.variable_scope(None, "steps"):
            features = {f"{name}0": x for name, x in lists_of_features(d).items()}
            layer = tf_keras.experimental.SequenceFeatures(embedded(categorical(d, 0, sequence=True)))
            return layer(features)

    return [d.pick(head, head, head, head, sequence)() for _ in range(d.pick(1, 2))]


def sparse_ids(d):
    """Ids and weights, from each kind of origin that a bag reaches back to."""
    found = lists_of_features(d)
    ids, weights = found["ids"], found["weights"]
    if not isinstance(ids, tf.SparseTensor):
        ids, weights = (x[:, None] if x.shape.rank == 1 else x for x in (ids, weights))
        kept = d.pick(ids >= 0, ids > 2, weights > 0, tf.not_equal(ids, 0), tf.ones_like(ids, tf.bool))
        places, shape = tf.where(kept), tf.shape(ids, tf.int64)
        grid = tf.stack(tf.meshgrid(tf.range(shape[0]), tf.range(shape[1]), indexing="ij"), 2)
        grid = tf.ensure_shape(tf.reshape(grid, [shape[0], shape[1], 2]), [None, ids.shape[1], 2])
        indices = d.pick(places, places, tf.gather_nd(grid, places), tf.boolean_mask(grid, kept))
        ids, weights = (tf.SparseTensor(indices, tf.gather_nd(x, places), shape) for x in (ids, weights))
    rows, width = tf.unstack(ids.dense_shape)
    for _ in range(d.pick(0, 0, 1, 2)):
        kept = d.pick(ids.values > 0, ids.values < 5, weights.values > 0, ids.indices[:, -1] < 2)
        shape = d.pick([rows, width, 1], [rows, 1, width], [width, rows], [rows * width, 1], [1, -1], [-1, 2])
        change = d.pick(
            lambda x, kept=kept: tf.sparse.retain(x, kept),
            lambda x, shape=shape: tf.sparse.reshape(x, shape),
            lambda x: tf.SparseTensor(x.indices[::-1], x.values[::-1], x.dense_shape),
            lambda x: tf.SparseTensor(x.indices, x.values, x.dense_shape + 1),
            lambda x: tf.sparse.fill_empty_rows(x, 2)[0],
        )
        ids, weights = d.shown(change(ids)), change(weights)
    values = d.pick(*[ids.values] * 3, tf.cast(ids.values, tf.int32), ids.values % 7, tf.abs(ids.values))
    return ids.with_values(values), weights


def look_ups(d):
    sources, width = [sparse_ids(d) for _ in range(d.pick(1, 2))], d.pick(1, 2, 9)
    tables = [
        [tf.constant(d.weights(height, width)) for height in d.pick([7], [7], [4, 3], [3, 2, 2], [3, 4])]
        for _ in range(2)
    ]

    def bag():
        (ids, weights), table = d.pick(*sources), d.pick(*tables)
        how = {"combiner": d.pick("sum", "sum", "mean", "sqrtn"), "partition_strategy": d.pick("mod", "div")}
        how |= {"max_norm": d.pick(*[None] * 5, 0.5), "allow_fast_lookup": d.chance(0.3)}
        weights = d.pick(None, weights)
        if d.chance(0.65):
            return v1.nn.safe_embedding_lookup_sparse(
                table, ids, weights, default_id=d.pick(None, None, 0, 3), **how
            )
        if d.chance(0.3):
            return tf.reduce_sum(tf.one_hot(tf.sparse.to_dense(ids, d.pick(-1, -1, 0)), d.pick(4, 7)), 1)
        if ids.shape.rank == 2 and d.chance(0.8):
            ids, empty = map(d.shown, tf.sparse.fill_empty_rows(ids, d.pick(0, 5, 5, 7)))
            weights = weights and tf.sparse.fill_empty_rows(weights, d.pick(1.0, 0.0, -2.0))[0]
            rows = v1.nn.embedding_lookup_sparse(table, ids, weights, **how)
            rows = d.pick(rows, rows, rows + 1, tf.exp(rows))
            return tf.where(empty[:, None], *d.pick((0.0, rows), (0.0, rows), (1.0, rows), (rows, 0.0)))
        return v1.nn.embedding_lookup_sparse(table, ids, weights, **how)

    bags = [d.shown(bag()) for _ in range(d.pick(1, 2, 4))]
    bags += bags[: d.pick(0, 0, 1)]
    if len({(x.shape.rank, x.shape[-1]) for x in bags}) > 1:
        return bags
    if d.chance():
        return d.pick(tf.concat, tf.stack)(bags, d.pick(0, 1, -1))
    return d.pick(list, list, sum, tf.add_n)(bags)


def preprocessing_layers(d):
    layers = d.pick(tf_keras, keras).layers
    shape = d.pick(("rows", 1), ("rows", 1), ("rows", 2), ("rows", "steps"))
    inputs = [(d.dense(WORDS, shape), d.ids(*shape, low=0), d.numbers(*shape)) for _ in range(3)]

    def encoded(kind):
        words, ids, numbers = d.pick(*inputs)
        how = {"num_oov_indices": d.pick(1, 1, 2, 3)}
        return [
            lambda: layers.StringLookup(
                vocabulary=d.pick(["a", "b"], ["zebra", "a", "7"]), mask_token=d.pick(None, ""), **how
            )(words),
            lambda: layers.IntegerLookup(
                vocabulary=d.pick([5, 2], [1, 2, 99]), mask_token=d.pick(None, 0), **how
            )(ids),
            lambda: layers.Hashing(d.pick(3, 7), d.pick(None, "", "a"), d.pick(None, None, 3))(words),
            lambda: layers.Hashing(d.pick(3, 7), d.pick(None, 0))(ids),
            lambda: layers.Discretization(d.pick([0.0], [-0.5, 0.25], [0.0, 0.0, 1.0]))(numbers),
            lambda: layers.TextVectorization(
                vocabulary=["a", "zebra"], output_sequence_length=d.pick(None, 2)
            )(d.lines()),
            lambda: ids,
        ][kind]()

    def feature(kind):
        ids = d.shown(encoded(kind))
        if d.chance(0.4):
            return layers.CategoryEncoding(d.pick(7, 7, 8), d.pick("multi_hot", "count"))(ids)
        rows = tf.gather(d.weights(7, 2), ids)
        return tf.reshape(rows, [-1, 2 * ids.shape[1]]) if ids.shape[1] else tf.reduce_sum(rows, 1)

    kinds = d.rng.integers(7, size=2)
    return tf.concat([feature(d.pick(*kinds)) for _ in range(d.pick(2, 4, 7))], 1)


def siblings(d):
    """The same steps on several columns, which differ in their constants and now and then in a step."""
    matrix, fields = d.dense(WORDS, ("rows", 4)), d.ids("rows", 3)
    pieces = tf.strings.split(d.lines(), d.pick(None, " "))

    def table(keys):
        keys = d.rng.permutation(keys)[: d.pick(1, 3, 4)]
        pairs = tf.lookup.KeyValueTensorInitializer(keys, d.rng.integers(-1, 9, len(keys)))
        return tf.lookup.StaticHashTable(pairs, d.pick(-1, 0, 5))

    sources = [
        lambda: d.dense(WORDS, d.pick(("rows",), ("rows", 1), ("steps",))),
        lambda: matrix[:, d.pick(0, 1, 2, 3, -1)],
        lambda: tf.transpose(matrix)[d.pick(0, 1, 2, 3)],
        lambda: tf.as_string(fields[:, d.pick(0, 1, 2)]),
        lambda: pieces.values,
        lambda: pieces.to_tensor(d.pick("", "a"), shape=[None, d.pick(None, 1, 2)]),
        lambda: tf.sparse.to_dense(v1.string_split(d.lines()), d.pick("", "b")),
    ]
    on_strings = [
        lambda x: x,
        lambda x: tf.where(tf.equal(x, d.pick("", "a")), d.pick("", "zebra"), x),
        lambda x: tf.concat([x, d.pick(x[:1], x[::-1], tf.strings.upper(x))], 0),
        lambda x: tf.boolean_mask(x, tf.not_equal(x, d.pick("", "b"))),
        lambda x: tf.pad(x, [[1, 0]] * x.shape.rank, constant_values=d.pick("", "c")),
    ]
    to_ids = [
        lambda x: tf.strings.to_hash_bucket_fast(x, d.pick(1, 7, 9, 2**40)),
        lambda x: table(np.unique(WORDS)).lookup(x),
        lambda x: tf.cast(tf.equal(x, d.pick(*WORDS)), tf.int64),
    ]
    on_ids = [
        lambda x: table(np.arange(-1, 6)).lookup(x),
        lambda x: tf.where(x > d.pick(0, 2), d.pick(x, np.int64(1)), np.int64(d.pick(0, -1))),
        lambda x: d.pick(tf.add, tf.maximum, tf.subtract, tf.math.floormod)(x, d.pick(1, 3, -2)),
        lambda x: tf.strings.to_number(tf.as_string(x), tf.int64),
        lambda x: tf.cast(tf.raw_ops.Bucketize(input=x, boundaries=d.pick([], [1], [0, 2.5, 2.5])), tf.int64),
        lambda x: tf.cast(
            tf.clip_by_value(tf.cast(x, tf.float32) * d.pick(0.5, -1), d.pick(-1, 0), 4), tf.int64
        ),
    ]
    ends = [lambda x: x, lambda x: tf.gather(d.weights(9, 2), x % 9), lambda x: tf.cast(x, tf.float32)]
    stages = [on_strings, to_ids, on_ids, on_ids, ends]
    usual = [d.pick(*stage) for stage in [sources, *stages]]

    def chain():
        x = (usual[0] if d.chance(0.7) else d.pick(*sources))()
        for step, stage in zip(usual[1:], stages):
            x = d.shown((step if d.chance(0.85) else d.pick(*stage))(x))
        return x

    chains = [chain() for _ in range(d.pick(3, 4, 7))]
    if d.chance(0.3):
        columns = [tf.reshape(tf.cast(x, tf.float32), [-1, 1]) for x in chains]
        return tf.concat(columns, 0 if d.fixed else d.pick(0, 1))
    return chains


# Loops


def keras_recurrent_layers(d):
    library = d.pick(tf_keras, keras)
    layers, x = library.layers, d.numbers("rows", "steps", 3)
    mask = d.pick(
        None, d.dense([True, True, False], ("rows", "steps")), tf.sequence_mask(d.ids("rows"), tf.shape(x)[1])
    )

    def how():
        found = {
            f"{name}_initializer": library.initializers.RandomUniform(-0.5, 0.5, int(d.rng.integers(1, 999)))
            for name in ("kernel", "recurrent", "bias")
        }
        found |= {"activation": d.mostly(d.pick("tanh", "relu"), "sigmoid", "hard_sigmoid", None)}
        return found | {"use_bias": d.chance(0.8)}

    def cell():
        gated = how() | {"recurrent_activation": d.pick("sigmoid", "sigmoid", "hard_sigmoid", "tanh")}
        gated |= {"implementation": d.pick(1, 2)}
        units = d.pick(1, 3, 4)
        return d.pick(
            *[lambda: layers.LSTMCell(units, **gated)] * 2,
            *[lambda: layers.GRUCell(units, reset_after=d.chance(), **gated)] * 2,
            lambda: layers.SimpleRNNCell(units, **how()),
        )()

    outputs = []
    for more in reversed(range(d.pick(1, 1, 2))):
        options = {"return_sequences": bool(more) or d.chance(), "zero_output_for_mask": d.chance(0.3)}
        options |= {"return_state": True, "go_backwards": d.chance(0.3)}
        major = library is tf_keras and d.chance(0.2)
        options |= {"time_major": True} if major else {}
        layer, first = layers.RNN(d.pick(cell, cell, lambda: [cell(), cell()])(), **options), None
        if d.chance(0.2):
            options["go_backwards"] ^= True
            layer = layers.Bidirectional(layer, backward_layer=layers.RNN(cell(), **options))
        elif d.chance(0.4) and not hasattr(layer.cell, "cells"):
            first = [d.numbers("rows", size) for size in tf.nest.flatten(layer.cell.state_size)]
        turned = (lambda x: tf.experimental.numpy.swapaxes(x, 0, 1)) if major else (lambda x: x)
        x, *states = layer(turned(x), initial_state=first, mask=mask if mask is None else turned(mask))
        x = turned(x) if options["return_sequences"] else x
        outputs += [states] * d.chance()
    return x, outputs


def dynamic_rnns(d):
    major = d.chance()
    x = d.numbers(*(("steps", "rows") if major else ("rows", "steps")), 3)
    lengths = d.pick(None, *[d.ids("rows", dtype=d.pick(np.int32, np.int64))] * 3)

    def cell():
        how = {"num_units": d.pick(1, 3, 3), "activation": d.pick(None, None, tf.nn.relu, tf.nn.softsign)}
        odd = d.pick(
            {}, {}, {"use_peepholes": True}, {"cell_clip": 0.25}, {"num_proj": 2}, {"state_is_tuple": False}
        )
        return d.pick(
            lambda: legacy_cells.BasicLSTMCell(forget_bias=d.pick(0.0, 1.0), **how),
            lambda: legacy_cells.LSTMCell(**how, **odd),
            lambda: legacy_cells.GRUCell(**how),
            lambda: legacy_cells.GRUCell(**how),
            lambda: legacy_cells.BasicRNNCell(**how),
        )()

    def stack():
        return d.pick(cell, cell, lambda: legacy_cells.MultiRNNCell([cell(), cell()]))()

    with v1.variable_scope("rnn", custom_getter=d.variable):
        how = {"sequence_length": lengths, "time_major": major, "dtype": tf.float32}
        if d.chance(0.25):
            return v1.nn.bidirectional_dynamic_rnn(stack(), stack(), x, **how)
        outputs, states = v1.nn.dynamic_rnn(stack(), x, **how)
        return d.pick(outputs, states, (outputs, states))


def written_cell(d, depth, units):
    """An LSTM or a GRU, in one of many spellings or with one thing wrong, and its number of states."""
    gate = d.pick(*[tf.sigmoid] * 5, tf.tanh, lambda x: tf.clip_by_value(x * 0.25 + 0.5, 0, 1))
    squash, last = (d.pick(*[tf.tanh] * 4, tf.nn.relu, tf.sigmoid) for _ in range(2))
    flaw = d.mostly(None, "narrow", "reversed", "swapped", "scaled", "other gate", "no input")

    def linear(x, h, count):
        w, r, bias = (
            d.weights(depth, count * units),
            d.weights(units, count * units),
            d.weights(count * units),
        )
        return d.pick(
            lambda: tf.concat([x, h], 1) @ np.vstack([w, r]) + bias,
            lambda: (x @ w + bias) + h @ r,
            lambda: tf.concat([h, x], 1) @ np.vstack([r, w]) * bias,
            lambda: x @ d.weights(depth, 2) @ d.weights(2, count * units) + (h + 0.5) @ r,
        )()

    def gates(x, h, count):
        parts = tf.split(linear(x, h, count), count, 1)
        odd = {"narrow": parts[0][:, :1], "reversed": parts[0][:, ::-1], "no input": h}.get(flaw, parts[0])
        return [[odd, *parts[1:]][at] for at in d.rng.permutation(count)]

    def lstm(x, h, c):
        i, f, o, new = gates(x, h, 4)
        following = gate(f) * c + (tf.nn.relu if flaw == "other gate" else gate)(i) * squash(new)
        following = following * 0.5 if flaw == "scaled" else following
        return [gate(o) * last(c if flaw == "swapped" else following), following]

    def gru(x, h):
        z, r = map(gate, gates(x, h, 2))
        recalled = h @ d.weights(units, 1 if flaw == "narrow" else units)
        new = d.pick(
            lambda: linear(x, r * h, 1),
            lambda: x @ d.weights(depth, units) + r * (recalled + 0.25) * (0.5 if flaw == "scaled" else 1),
            lambda: x @ d.weights(depth, units) + r * h + (recalled if flaw == "swapped" else 0),
        )()
        new = squash(new)
        return [d.pick(z * h + (1 - z) * new, (1 - z) * h + z * new, h + z * (new - h), new + z * (h - new))]

    return d.pick((lstm, 2), (gru, 1))


def written_loops(d):
    units, dtype = d.pick(1, 3, 3), d.pick(np.int32, np.int32, np.int64)
    x, tokens = d.numbers("steps", "rows", 3), d.ids("steps", "rows", low=0)
    lengths, holes = d.ids("rows", dtype=dtype), d.dense([True, False], ("steps", "rows"))
    steps, rows = tf.shape(x, dtype)[0], tf.shape(x)[1]
    x, tokens, holes = (
        tf.reshape(each, [tf.shape(x)[0], rows, *each.shape[2:]]) for each in (x, tokens, holes)
    )
    lengths, size = tf.reshape(lengths, [rows]), tf.cast(steps, tf.int32)
    array = tf.TensorArray(tf.float32, size, element_shape=[None, 3]).unstack(x)
    read = d.pick(
        *[lambda t: array.read(tf.cast(t, tf.int32)), lambda t: tf.gather(x, t)] * 2,
        lambda t: tf.ensure_shape(x[t], [None, 3]),
        lambda t: tf.concat([tf.gather(x, t)[:, 1:], tf.gather(x, t) * 2], 1)[:, :3],
        lambda t: tf.gather(x, steps - 1 - t),
        lambda t: tf.gather(tf.transpose(x, [1, 0, 2]), t, axis=1) * tf.cast(t, tf.float32),
        lambda t: tf.gather(d.weights(7, 3), tf.gather(tokens, t)),
        lambda t: tf.nn.softmax(tf.gather(x, t), d.pick(0, 1)),
        lambda t: tf.gather(x, t) + d.pick(x[0], tf.gather(x, 1)),
    )
    masks = [
        lambda t: None,
        lambda t: (t < lengths, True),
        lambda t: (t >= lengths, False),
        lambda t: (t <= lengths, True),
        lambda t: (t < lengths, False),
        lambda t: (tf.gather(holes, t), True),
        lambda t: (tf.gather(holes, t), False),
    ]
    usual = d.pick(masks[0], *masks)
    cells = [written_cell(d, depth, units) for depth in (3, units)[: d.pick(1, 1, 2)]]
    first = [
        [
            d.pick(tf.zeros([rows, units]), tf.reshape(d.numbers("rows", units), [rows, units]))
            for _ in range(count)
        ]
        for _, count in cells
    ]

    def choose(t, new, old):
        mask = (usual if d.chance(0.97) else d.pick(*masks))(t)
        return new if mask is None else tf.where(mask[0][:, None], *((new, old) if mask[1] else (old, new)))

    def body(t, outputs, held, states):
        below = given = read(t)
        following = []
        for (cell, _), old in zip(cells, states):
            new = cell(below, *old)
            following.append([choose(t, *pair) for pair in zip(new, old)])
            below = d.pick(new[0], new[0], following[-1][0])
        y = d.mostly(
            d.pick(below, below, tf.exp(below), below + given[:, :1]),
            below - tf.reduce_sum(below, 0),
            new[-1],
            old[0],
        )
        y = d.mostly(choose(t, y, d.pick(tf.zeros_like(y), held, 1.0)), y, choose(t, y, old[0]))
        return [t + stride, outputs.write(0 if only_last else tf.cast(t, tf.int32), y), y, following]

    start, stride = d.mostly((0, 1), (1, 1), (0, 2))
    some = tf.cast(tf.minimum(rows, 1), dtype)  # Past the end of an empty batch, only some ops fail.
    bound = d.pick(*[steps] * 4, steps - 1, tf.minimum(steps, tf.reduce_max(lengths)), steps + some, 2 * some)
    only_last, grows = d.chance(0.2), d.chance(0.2)
    outputs = tf.TensorArray(
        tf.float32,
        1 if only_last else d.pick(0, size) if grows else d.pick(size, size, size + 1),
        dynamic_size=grows,
        element_shape=d.pick(None, [None, units], [None, units]),
        infer_shape=d.chance(0.8),
    )
    values = [dtype(start), outputs, tf.ones([rows, units]), first]
    t, outputs, held, last = tf.while_loop(
        lambda t, *_: t < bound, body, values, maximum_iterations=d.pick(None, None, None, 3)
    )
    results = [lambda: t, lambda: held, lambda: last, outputs.size]
    main = d.pick(outputs.stack, outputs.stack, lambda: outputs.read(1 - only_last), lambda: last)()
    return main, [each() for each in results if d.chance(0.3)]


FAMILIES = {  # With the primitives that the rewrites should bring in.
    feature_columns: {"joined_bags"},
    look_ups: {"joined_bags"},
    preprocessing_layers: {"joined_bags"},
    siblings: {"find_rows"},
    keras_recurrent_layers: {"lstm", "gru"},
    dynamic_rnns: {"lstm", "gru"},
    written_loops: {"lstm", "gru"},
}


@contextlib.contextmanager
def control_flow(frames):
    (v1.disable_control_flow_v2 if frames else v1.enable_control_flow_v2)()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def drawn(family, seed):
    """A graph, what initialises it, its outputs, and requests with TensorFlow's answers or errors."""
    d = Draft(seed)
    with control_flow(d.chance()), tf.Graph().as_default() as graph:
        outputs = [family(d), d.extras]
        fetches = [x.name for x in tf.nest.flatten(outputs, expand_composites=True)]
        setup = [v1.global_variables_initializer().name, v1.tables_initializer().name]
    cases = []
    with v1.Session(graph=graph, config=_SESSION) as session:
        session.run(setup)
        for request in REQUESTS:
            feeds = {x.name: filler(request._replace(**d.fixed)) for x, filler in d.fillers.items()}
            try:
                cases.append((feeds, session.run(fetches, feeds)))
            except tf.errors.OpError as error:
                cases.append((feeds, error))
    return graph, setup, fetches, cases


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_random_models_answer_and_fail_as_in_tensorflow(family):
    used = collections.Counter()
    for seed in range(SEEDS):
        graph, setup, fetches, cases = drawn(family, seed)
        for mode in ("machine", "rewritten"):
            model = load_graph(graph, mode)
            model.run([], targets=setup)
            for request, (feeds, want) in zip(REQUESTS, cases):
                try:
                    assert_alike(model, fetches, feeds, want)
                except BaseException as error:
                    error.add_note(f"seed {seed}, mode {mode}, {request}")
                    raise
        used += primitives_of(model)
    gc.collect()  # Or TensorFlow complains of unused arrays at exit, where pytest does not capture it.
    assert FAMILIES[family] <= set(used)


def assert_alike(model, fetches, feeds, want):
    if isinstance(want, tf.errors.OpError):
        with pytest.raises(unflow.Error) as caught:
            model.run(fetches, feeds)
        assert not isinstance(caught.value, unflow.UnsupportedError)
    else:
        for got, expected in zip(model.run(fetches, feeds), want, strict=True):
            assert_same(got, expected)
