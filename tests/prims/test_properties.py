"""What each primitive states of itself, held against its NumPy rule."""

import functools
import gc
import importlib
import pkgutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow_text
from forest_models import by_hand, split
from text_samples import trained

import unflow.ops
from unflow import prims as p
from unflow.compiler.optimize.passes.vectorisation import running_first
from unflow.dtypes import boxed
from unflow.ir.resources import Store
from unflow.ir.trace import Trace
from unflow.ir.values import Primitive, Type, is_staged
from unflow.ops import (
    audio,
    crosses,
    csv,
    decoding,
    fourier,
    hashing,
    math,
    numerals,
    patches,
    reductions,
    regex,
    searching,
    shapes,
    strings,
    substrings,
    tables,
    unicode,
)
from unflow.ops.addons import images as addons_images
from unflow.ops.forests.evaluation import evaluate_forest
from unflow.ops.forests.layout import load_forest
from unflow.ops.framework.registry import find
from unflow.ops.image import boxes, colour, resizing
from unflow.ops.recommenders import hash_tables, scann
from unflow.ops.stablehlo.lowering import gathering, linalg, sorting, windows
from unflow.ops.stablehlo.lowering import reductions as folds
from unflow.ops.text.sentencepiece_models import Model, normalize_for_pieces
from unflow.prims import examples, fused, hashes, narrow_rows, recurrent, resize, text
from unflow.prims.numerals import format_integers, parse_numbers
from unflow.prims.tables import lookups
from unflow.prims.tables.resources import MutableTable

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.uniform(0.1, 1, shape).astype(np.float32)


def integers(limit, *shape):
    return RNG.integers(0, limit, shape)


def words(*shape, pattern=b"%02d"):
    return np.array([pattern % n for n in integers(100, *shape).flat], object).reshape(shape)


def scalar(value):
    return np.array(value, object if isinstance(value, bytes) else None)


X, IMAGES, WORDS = floats(3, 4, 5), floats(3, 4, 5, 3), words(3, 4)
WIDE = floats(5, 40)
TABLE = lookups.FrozenTable(None, np.arange(0, 9, 2), None, np.arange(5) * 7)
WINDOW = {"strides": (1, 2), "pads": ((1, 0), (0, 1))}
SEQUENCES = np.array([b"\x12\x0b\n\t\n\x01a\x12\x04\x1a\x02\x08%c" % n for n in (1, 2, 3)], object)


def mutable_table():
    table = MutableTable(Store(Path()), "table", np.dtype("i8"), np.dtype("i8"))
    tables.LookupTableInsert(boxed(table), np.arange(5), np.arange(5) * 7)
    return boxed(table)


def cell(primitive, gates, states, **params):
    weights = floats(2 * gates, 5), floats(2 * gates, 2), floats(4 * gates)
    return lambda x, lengths, state: primitive(x, lengths, *weights, *[state] * states, **params)


class Body:
    """Stands for the body of a StableHLO op."""

    dtypes = (np.dtype("f4"),)

    def __init__(self, function):
        self._function = function

    def __call__(self, *arrays):
        return [self._function(*arrays)]


def of_stablehlo(x, square, indices):
    geometry, one = np.array([1, 1, 0, 0, 1, 1] * 2 + [2, 1, 0, 1, 1, 2]), np.float32(1)
    [source] = windows.fold_windows(geometry, x, one, combine=Body(np.add))
    placing = {"mapped": (1,), "batching": ((0, 0),), "combine": "add"}
    return [
        gathering.scatter_windows(x, indices, x[:, None, :2], **placing),
        folds.reduce_rows(x, one, combine=Body(np.add)),
        folds.map_scalars(x, x, function=Body(np.add)),
        windows.accumulate(x, axis=1, name="maximum"),
        windows.scatter_to_selected(geometry, x, source, one, keeps=Body(np.greater_equal), combine="add"),
        sorting.sort_by_keys(x, x, keys=1, stable=True),
        sorting.sort_by_comparing(x, precedes=Body(np.less)),
        sorting.top_k_in_total_order(x, np.array(2)),
        linalg.cholesky_or_nan(square),
        linalg.eigenpairs(square, ascending=True, sweeps=9, tolerance=1e-6),
        linalg.orthogonal_factor(*linalg.reflectors(x)),
    ]


def of_forest(x):
    lower = split(2, 2, 3, higher_condition={"threshold": 0.6})
    trees = [split(0, 1, lower, higher_condition={"threshold": 0.3})]
    with tempfile.TemporaryDirectory() as folder:
        assets = by_hand(Path(folder), [{"type": "NUMERICAL"}] * 3, trees) / "assets"
        forest, _ = load_forest(lambda name: (assets / name).read_bytes(), for_leaves=False)
    unused = np.zeros((0, 0), "f4"), np.zeros((0, 0), "i4")
    return [evaluate_forest(x, *unused, forest=forest, positions=each) for each in (False, True)]


def of_recommenders(keys, queries):
    table = MutableTable(Store(Path()), "table", keys.dtype, queries.dtype, (2,))
    table.insert(np.int64([1, 4]), floats(2, 2))
    held = hash_tables.holds_keys(boxed(table), keys)
    if not importlib.util.find_spec("scann"):
        return [held]
    searcher = scann.Searcher(table.store, "index", {})
    config = 'num_neighbors: 2 distance_measure { distance_measure: "SquaredL2Distance" } brute_force {}'
    searcher.native = scann._library().ScannNumpy(floats(9, 3), config, 1)
    return [held, scann.nearest_neighbours(queries, *np.int32([2, -1, -1]), searcher=searcher)]


EXAMPLES = {
    "distances": (
        lambda images: addons_images.EuclideanDistanceTransform(images, dtype=np.dtype(np.float32)),
        integers(3, 3, 4, 5, 2).astype(np.uint8),
    ),
    "narrow rows": (
        lambda ids: narrow_rows.gather_rows(narrow_rows.narrowed(WIDE, "int8"), ids, precision="int8"),
        integers(5, 3, 4),
    ),
    "forests": (of_forest, floats(5, 3)),
    "recommenders": (of_recommenders, integers(6, 3, 4), floats(4, 3)),
    "stablehlo": (of_stablehlo, X, floats(3, 2, 2) + np.eye(2, dtype="f4"), integers(4, 3, 1)),
    "elementwise": (
        lambda x, y: [x + y, p.where(y > 0.5, x, y[0]), p.cast(x, np.dtype("f8"))],
        X,
        floats(4, 1),
    ),
    "integers": (
        lambda a, b: [a - b, a * b, a // (b + 1), a % (b + 1), p.maximum(a, b), p.cast(a, np.dtype("i4"))],
        integers(9, 3, 4) - 4,
        integers(5, 4),
    ),
    "reshapes": (
        lambda x, shape: [
            p.reshape(x, [12, 5]),
            p.reshape(x, [3, 2, 2, 5]),
            p.reshape(x, [5, 4, 3]),
            p.reshape_p(x, shape),
            p.broadcast_to(x[:, :1], [2, 3, 4, 5]),
        ],
        X,
        np.array([3, 20]),
    ),
    "movements": (
        lambda x: [
            p.transpose(x, [2, 0, 1]),
            x[:, 1:],
            p.reverse(x, 1),
            p.concat([x, x + 1], 1),
            p.pad(x, [(0, 0), (1, 0), (0, 2)]),
        ],
        X,
    ),
    "gathers": (
        lambda x, at: [p.gather(x, at, 1), p.gather(x, at[0]), p.gather_nd(x, at)],
        X,
        integers(3, 4, 2),
    ),
    "reductions": (
        lambda x: [
            p.reduce_sum(x, 1),
            p.reduce_max(p.cast(x * 9, np.dtype("i8")), (0, 2)),
            p.arg_extremum(x, axis=1, largest=True),
            p.cumsum(x, axis=1),
            p.softmax(x, log=False),
            reductions.cumprod(x, axis=0),
            reductions._cumulative_logsumexp(x, axis=2),
            *searching.top_k(x, scalar(2), dtype=np.dtype("i4")),
            *searching.top_products(x, WIDE, WIDE[0], k=2, dtype=np.dtype("i4")),
            searching.nth_element(x, scalar(1), reverse=False),
            searching.in_top_k(x[0], np.arange(4), scalar(2)),
            searching.search_sorted(p.cumsum(x[0], axis=1), x[1], side="left", dtype=np.dtype("i4")),
        ],
        X,
    ),
    "products": (
        lambda x, y: [x @ y, x[0] @ y, p.affine(x, floats(5, 3), floats(3))],
        X,
        floats(2, 1, 5, 3),
    ),
    "fused": (
        lambda x, bias: [
            fused.layer_norm(x, floats(3), floats(3), epsilon=0.1),
            fused.attention(
                x, x * 2, x + 1, bias, scale=0.5, before=(fused.ScoreStep(p.add, (None, 0)),), after=()
            ),
        ],
        IMAGES,
        floats(3, 1, 4, 4),
    ),
    "recurrent": (
        lambda *operands: [
            *cell(recurrent.lstm, 4, 2, activations=("Sigmoid", "Tanh", "Tanh"))(*operands),
            *cell(recurrent.gru, 3, 1, activations=("Sigmoid", "Tanh"), linear_before_reset=0)(*operands),
            *running_first(operands[0][..., 0] > 0.5),
        ],
        X,
        np.int32([3, 0, 1, 2]),
        floats(4, 2),
    ),
    "images": (
        lambda x: [
            p.conv(x, floats(2, 2, 3, 2), dilations=(1, 1), **WINDOW),
            p.conv_transpose(x, floats(2, 2, 2, 3), strides=(1, 2), dilations=(1, 1)),
            p.pool(x, mean=True, window=(2, 2), **WINDOW),
            resize.resize(x, np.int32([3, 7]), linear=True, align_corners=False, half_pixel=True),
            resizing.ResizeBicubic(x, np.int32([3, 7])),
            resizing.ResizeArea(x, np.int32([3, 7])),
            resizing.ScaleAndTranslate(x, np.int32([3, 7]), floats(2), floats(2)),
            patches.Dilation2D(x, floats(2, 2, 3), strides=(1,) * 4, rates=(1,) * 4, padding="SAME"),
            colour.HSVToRGB(colour.RGBToHSV(x)),
            colour.AdjustSaturation(colour.AdjustHue(x, floats()), floats()),
        ],
        IMAGES,
    ),
    "boxes": (
        lambda corners, scores: boxes.CombinedNonMaxSuppression(
            corners, scores, scalar(2), scalar(3), floats(), np.float32(0)
        ),
        floats(3, 5, 1, 4),
        floats(3, 5, 2),
    ),
    "signals": (
        lambda x: [
            fourier.transform(x, np.int32([4]), kind="rfft", axes=(1,), dtype=np.dtype("c8"), pad=False),
            *fourier.transform_parts(x, x, kind="ifft", axis=1, length=8),
            audio.Mfcc(x, np.int32(16000), filterbank_channel_count=3, dct_coefficient_count=2),
        ],
        X,
    ),
    "numbers": (
        lambda x, n: [
            *(find(name).function(math.Complex(x, x[0])) for name in ("Real", "Imag", "Angle", "ComplexAbs")),
            math.Bucketize(x, boundaries=(0.3, 0.6)),
            math.PopulationCount(n),
            math._drop_low_bits(x, dtype=np.dtype("f2")),
            shapes.Bitcast(x, type=np.dtype("u1")),
            unicode.UnicodeScript(p.cast(n * 100, np.dtype("i4"))),
            *format_integers(n),
            *numerals.format_decimals(x, decimals=2),
            numerals._printf(x, flag=b"", width=3, conversion=b".2e", longest=9),
            tables.find_in_table(mutable_table(), n, scalar(-1)),
            lookups.look_up(n, table=TABLE, default=-1),
            lookups.values_at(lookups.find_rows(n, table=TABLE), scalar(-1), table=TABLE),
        ],
        X,
        integers(9, 3, 4),
    ),
    "hashes": (
        lambda x: [
            hashes.fingerprint(*p.pack(p.as_bytes(x))),
            hashes.hash_bucket(*p.pack(x), buckets=7),
            hashes.murmur_hash(*p.pack(x)),
            hashes.strong_hash(*p.pack(x), np.int64([1, 2])),
            hashing._bucket(hashes.murmur_hash(*p.pack(x)), buckets=7),
            hashing.Fingerprint(x, scalar(b"farmhash64")),
            crosses._salted_ids(x, scalar(True), np.int64([1, 2]), dense=False),
        ],
        WORDS,
    ),
    "strings": (
        lambda x: [
            parse_numbers(*p.pack(x), dtype=np.dtype("i4")),
            p.unpack(*text.replace_bytes(*p.pack(x), members=b"12", rewrite=b"--")),
            *text.join_spans(*p.pack(x), separator=b"+"),
            strings.StringJoin(x, scalar(b"-"), x),
            strings._unicode_case(x, change=str.upper),
            substrings.StringLength(x),
            substrings.StringStrip(x),
            substrings.Substr(x, np.int32([0, 1, 0, 1]), np.int32([1, 1, 2, 1])),
            regex.StaticRegexFullMatch(x, pattern=b"[0-4]{1,2}"),
            regex.StaticRegexReplace(x, pattern=b"[0-4]{1,2}", rewrite=b"-"),
            regex.match_by_re2(x, scalar(b"[0-4]{1,2}")),
            regex.replace_by_re2(x, scalar(b"[0-4]+"), scalar(b"-"), everywhere=True),
            unicode.UnicodeTranscode(x, input_encoding="UTF-8", output_encoding="UTF-16-BE"),
            decoding.DecodeBase64(decoding.EncodeBase64(x)),
            decoding.DecodeRaw(x, out_type=np.dtype("u1")),
            decoding.DecodePaddedRaw(x, scalar(4), out_type=np.dtype("u2")),
        ],
        WORDS,
    ),
    "tokenizers": (
        lambda x, scores: [
            find("CaseFoldUTF8").function(x),
            find("FastBertNormalize").function(x, np.array(tensorflow_text.FastBertNormalizer()._model)),
            find("RegexSplitWithOffsets").function(x, scalar(b"(1)"), scalar(b"")),
            find("TFText>Utf8Binarize").function(x, word_length=3, bits_per_char=4, replacement_char=0),
            find("MaxSpanningTree").function(np.int32([2, 3, 1]), scores),
            regex.RegexReplace(x, scalar(rb"\pN"), scalar(b"-")),
            normalize_for_pieces(*p.pack(x), normalizer=Model(trained()).normalizer),
        ],
        words(3),
        np.arange(27.0).reshape(3, 3, 3) % 5,
    ),
    "records": (
        lambda lines, sequences, json, compressed: [
            *csv.DecodeCSV(lines, np.int32([0]), np.array([b""], object)),
            *examples.locate_lists(*p.pack(sequences), keys=examples.Keys([b"a"], [False])),
            decoding.DecodeJSONExample(json),
            decoding._inflate(compressed, kind="ZLIB"),
        ],
        words(3, pattern=b"%d,a"),
        SEQUENCES,
        words(3, pattern=b'{"features": {"feature": {"a": {"int64List": {"value": [%d]}}}}}'),
        np.array([zlib.compress(word) for word in words(3)], object),
    ),
}


@functools.cache
def operations(name):
    """Each operation of an example, with its operands as arrays."""
    function, *inputs = EXAMPLES[name]
    trace = Trace()
    with trace.activate():
        function(*(trace.block.add_param(Type(x.dtype, x.shape)) for x in inputs))
    values, found = dict(zip(trace.block.params, inputs)), []
    for apply in trace.block.applies:
        operands = [values[x] if is_staged(x) else x for x in apply.operands]
        values.update(zip(apply.outputs, evaluated(apply.primitive, operands, apply.params)))
        if apply.outputs:
            found.append((apply.primitive, operands, apply.params))
    return found


def evaluated(primitive, operands, params):
    results = primitive.evaluate(tuple(operands), params)
    return list(results) if type(results) is tuple else [results]


def readable(primitive, operands, params):
    """The results, with strings in place of the spans of a buffer of their own."""
    results = evaluated(primitive, operands, params)
    return (
        [results[0], *(p.unpack(results[0], x) for x in results[1:])] if primitive.gives_buffer else results
    )


@pytest.mark.parametrize("name", EXAMPLES)
def test_any_positions_along_a_followed_axis_come_from_those_of_the_operands(name):
    for primitive, operands, params in operations(name):
        whole = readable(primitive, operands, params)
        for axis, size in enumerate(whole[-1].shape):
            if size < 2 or (sources := primitive.source_axes(axis, *operands, **params)) is None:
                continue
            for chosen in ([size - 1], [size - 1, 0], [0] * (size + 1)):
                parts = [
                    x if source is None or x.shape[source] == 1 else x.take(chosen, source)
                    for x, source in zip(operands, sources, strict=True)
                ]
                places = primitive.result_axes(axis, len(whole))
                wanted = [x if place is None else x.take(chosen, place) for x, place in zip(whole, places)]
                if primitive.states_shape:
                    restated = p.broadcast_to if primitive is p.broadcast_p else p.reshape
                    found = [restated(parts[0], wanted[0].shape)]
                else:
                    found = readable(primitive, parts, params)
                for got, want, place in zip(found, wanted, places, strict=True):
                    message = f"{primitive} along axis {axis}"
                    if place is not None and want.dtype.kind in "fc":
                        np.testing.assert_allclose(got, want, 1e-5, 1e-5, err_msg=message, strict=True)
                    elif place is not None:
                        np.testing.assert_array_equal(got, want, message, strict=True)


@pytest.mark.parametrize("name", EXAMPLES)
def test_integer_results_lie_in_their_stated_range(name):
    for primitive, operands, params in operations(name):
        result = evaluated(primitive, operands, params)[0]
        if result.dtype.kind == "i":
            stated = primitive.value_range(lambda x: (int(x.min()), int(x.max())), *operands, **params)
            assert stated is None or stated[0] <= result.min() <= result.max() <= stated[1], primitive


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_primitive_that_cannot_fail_takes_any_values(name):
    for primitive, operands, params in operations(name):
        for value in (0, -1, 2**31 - 1):
            hostile = [np.full_like(x, value) if x.dtype.kind in "if" and x.ndim else x for x in operands]
            on_strings = any(x.dtype == np.uint8 for x in operands)
            if not on_strings and not primitive.states_shape and not primitive.can_fail(*hostile, **params):
                with np.errstate(all="ignore"):
                    assert len(evaluated(primitive, hostile, params)) >= 1


def test_every_primitive_that_states_its_axes_has_an_example():
    for module in pkgutil.walk_packages(unflow.ops.__path__, "unflow.ops."):
        importlib.import_module(module.name)

    def statement(primitive):
        """The primitives of one class share its method."""
        return primitive if "source_axes" in vars(primitive) else type(primitive).source_axes

    stated = {statement(each): each for each in gc.get_objects() if issubclass(type(each), Primitive)}
    tried = {statement(primitive) for name in EXAMPLES for primitive, _, _ in operations(name)}
    assert [stated[key] for key in stated.keys() - tried - {Primitive.source_axes}] == []
