"""The cases of ops.py: for each, a function that builds the graph, and a maker for each of its inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import op_inputs as make
import reference  # noqa: F401 (it quietens TensorFlow)
import tensorflow as tf
from op_inputs import bools, floats, ints, unit


class Case(NamedTuple):
    build: Callable
    makers: list[Callable]


CASES = {}


def family(prefix):
    def add(name, build, *makers):
        CASES[f"{prefix}/{name}"] = Case(build, makers)

    return add


raw, M = tf.raw_ops, 1_000_000
X, Y, U = floats(1000, 1000), floats(1000, 1000, seed=1), unit(1000, 1000)
IDS, TABLE = ints(100_000, M), floats(100_000, 32)
MAPS, FILTERS = floats(8, 56, 56, 64), floats(3, 3, 64, 64)()
PICTURES, PHOTO = unit(4, 480, 640, 3), make.photo(768, 1024)
WORDS, TEXTS, FOREIGN = make.words(100_000), make.sentences(5000), make.sentences(5000, foreign=True)

case = family("math")
for names, makers in {
    "add multiply divide maximum squared_difference less floormod divide_no_nan atan2": (X, Y),
    "exp tanh sigmoid erf erfc sin tan expm1 softplus round sign is_finite atan sinh asinh": (X,),
    "log log1p rsqrt lgamma digamma erfinv acos": (U,),
}.items():
    for name in names.split():
        case(name, getattr(tf.math, name), *makers)
case("pow", tf.pow, U, Y)
case("pow by a constant", lambda x: x**1.5, U)
case("xlogy", tf.math.xlogy, X, U)
case("add_n", lambda x, y, z: tf.add_n([x, y, z]), X, Y, U)
case("add to short rows", tf.add, floats(M // 4, 3), floats(3))
case("where", tf.where, bools(1000, 1000), X, Y)
case("clip", lambda x: tf.clip_by_value(x, -1, 1), X)
case("cast to int", lambda x: tf.cast(x, tf.int32), X)
case("cast to half", lambda x: tf.cast(x, tf.float16), X)
case("half multiply", tf.multiply, floats(M, dtype=np.float16), floats(M, dtype=np.float16, seed=1))
case("double tanh", tf.tanh, floats(M, dtype=np.float64))
case("integer floordiv", lambda x: x // 7, IDS)
case("integer floormod", lambda x: x % 1009, IDS)
case("bitwise_xor", tf.bitwise.bitwise_xor, IDS, ints(99, M))
case("bucketize", lambda x: raw.Bucketize(input=x, boundaries=np.linspace(-2, 2, 20).tolist()), X)

case = family("arrays")
case("transpose", tf.transpose, X)
case("transpose channels", lambda x: tf.transpose(x, [0, 3, 1, 2]), MAPS)
case("concat", lambda x, y: tf.concat([x, y], 1), X, Y)
case("stack last", lambda x, y: tf.stack([x, y], -1), X, Y)
case("split", lambda x: tf.split(x, 4, 1), X)
case("unstack last", lambda x: tf.unstack(x, axis=-1), PICTURES)
case("strided slice", lambda x: x[:, ::2, 1::2], MAPS)
case("reverse channels", lambda x: tf.reverse(x, [-1]), PICTURES)
case("tile", lambda x: tf.tile(x, [2, 2]), X)
case("pad", lambda x: tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), MAPS)
case("mirror pad", lambda x: tf.pad(x, [[0, 0], [4, 4], [4, 4], [0, 0]], "REFLECT"), PICTURES)
case("gather rows", tf.gather, TABLE, ints(100_000, 100_000))
case("gather scalars", tf.gather, floats(100_000), IDS)
case("gather in batches", lambda x, i: tf.gather(x, i, batch_dims=1), X, ints(1000, 1000, 200))
case("gather_nd", tf.gather_nd, X, ints(1000, 200_000, 2))
case("one_hot", lambda i: tf.one_hot(i, 100), ints(100, 20_000))
case("where indices", tf.where, bools(1000, 1000))
case("boolean_mask", tf.boolean_mask, TABLE, bools(100_000))
case("sequence_mask", lambda n: tf.sequence_mask(n, 200), ints(200, 10_000))
case("reverse_sequence", lambda x, n: tf.reverse_sequence(x, n, 1), floats(128, 100, 64), ints(100, 128))
case("roll", lambda x: tf.roll(x, [3, 3], [1, 2]), MAPS)
case("repeat", lambda x, n: tf.repeat(x, n), floats(100_000), ints(8, 100_000))
case("depth_to_space", lambda x: tf.nn.depth_to_space(x, 2), MAPS)
case("space_to_batch", lambda x: tf.space_to_batch(x, [2, 2], [[0, 0], [0, 0]]), MAPS)
case("band_part", lambda x: tf.linalg.band_part(x, -1, 0), floats(16, 256, 256))
case("diag", tf.linalg.diag, floats(256, 64))

case = family("reductions")
for name in "sum", "max":
    reduce = getattr(tf, f"reduce_{name}")
    case(f"{name} of rows", lambda x, reduce=reduce: reduce(x, 1), X)
    case(f"{name} of columns", lambda x, reduce=reduce: reduce(x, 0), X)
    case(f"{name} of short rows", lambda x, reduce=reduce: reduce(x, 1), floats(M // 4, 4))
    case(f"{name} of a middle axis", lambda x, reduce=reduce: reduce(x, 1), floats(1000, 50, 16))
case("sum of integers", lambda x: tf.reduce_sum(x, 1), ints(9, 20_000, 50, dtype=np.int32))
case("mean of maps", lambda x: tf.reduce_mean(x, [1, 2]), MAPS)
case("prod", lambda x: tf.reduce_prod(x, 1), unit(50_000, 20))
case("any", lambda x: tf.reduce_any(x, 1), bools(50_000, 20))
case("logsumexp", lambda x: tf.reduce_logsumexp(x, 1), X)
case("moments", lambda x: tf.nn.moments(x, [0, 1, 2]), MAPS)
case("argmax", lambda x: tf.argmax(x, 1), X)
case("argmax of columns", lambda x: tf.argmax(x, 0), X)
case("cumsum", lambda x: tf.cumsum(x, 1), X)
case("cumprod", lambda x: tf.math.cumprod(x, 1), unit(50_000, 20))

case = family("nn")
for name in "relu", "elu", "selu", "gelu", "softmax", "log_softmax":
    case(name, getattr(tf.nn, name), X)
case("conv2d", lambda x: tf.nn.conv2d(x, FILTERS, 1, "SAME"), MAPS)
case(
    "conv3d",
    lambda x: tf.nn.conv3d(x, FILTERS.reshape(3, 3, 4, 16, 64), [1] * 5, "SAME"),
    floats(2, 16, 16, 16, 16),
)
case("depthwise", lambda x: tf.nn.depthwise_conv2d(x, FILTERS[..., :1], [1] * 4, "SAME"), MAPS)
case(
    "conv2d_transpose",
    lambda x: tf.nn.conv2d_transpose(x, FILTERS, [8, 56, 56, 64], 2),
    floats(8, 28, 28, 64),
)
case("max_pool", lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"), MAPS)
case("avg_pool", lambda x: tf.nn.avg_pool2d(x, 3, 1, "SAME"), MAPS)
case("max_pool_with_argmax", lambda x: tf.nn.max_pool_with_argmax(x, 2, 2, "SAME"), MAPS)
case(
    "batch norm",
    lambda x, v: tf.compat.v1.nn.fused_batch_norm(x, v, v, v, v, is_training=False)[0],
    MAPS,
    unit(64),
)
case("l2_normalize", lambda x: tf.nn.l2_normalize(x, 1), TABLE)
case("lrn", tf.nn.local_response_normalization, MAPS)
case(
    "extract_patches",
    lambda x: tf.image.extract_patches(x, *[[1, 16, 16, 1]] * 2, [1] * 4, "VALID"),
    PICTURES,
)
case("dilation2d", lambda x: tf.nn.dilation2d(x, FILTERS[..., 0], [1] * 4, "SAME", "NHWC", [1] * 4), MAPS)
case("cross entropy", tf.nn.sparse_softmax_cross_entropy_with_logits, ints(1000, 1000), X)
LOGITS = floats(100, 16, 40)
case("ctc greedy", lambda x: tf.nn.ctc_greedy_decoder(x, [100] * 16), LOGITS)
case("ctc beam search", lambda x: tf.nn.ctc_beam_search_decoder(4 * x, [100] * 16, 10), LOGITS)

case = family("linalg")
SMALL, LARGE = make.definite(2000, 4), make.definite(1, 256)
case("matmul", tf.matmul, floats(512, 512), floats(512, 512, seed=1))
case("small matmuls", tf.matmul, floats(20_000, 4, 4), floats(20_000, 4, 4, seed=1))
case("einsum", lambda q, k: tf.einsum("bqhd,bkhd->bhqk", q, k), *[floats(8, 128, 8, 64)] * 2)
for size, matrices in ("small", SMALL), ("large", LARGE):
    for name in "inv", "cholesky", "slogdet", "qr", "eigvalsh":
        case(f"{name} {size}", getattr(tf.linalg, name), matrices)
    case(f"solve {size}", lambda x: tf.linalg.solve(x, x + 1), matrices)
    case(f"triangular_solve {size}", lambda x: tf.linalg.triangular_solve(x, x + 1), matrices)
case("svd small", tf.linalg.svd, floats(2000, 3, 3))
case("svd large", lambda x: tf.linalg.svd(x)[0], LARGE)

case = family("image")
for name in "bilinear", "nearest", "bicubic", "area", "lanczos3":
    case(f"shrink {name}", lambda x, name=name: tf.image.resize(x, [224, 224], name), PICTURES)
case("shrink with antialias", lambda x: tf.image.resize(x, [224, 224], antialias=True), PICTURES)
case("shrink bytes", lambda x: tf.image.resize(x, [224, 224]), PHOTO)
case("enlarge bilinear", lambda x: tf.image.resize(x, [513, 513]), unit(4, 200, 300, 3))
for name in "bilinear", "nearest":
    case(f"double maps {name}", lambda x, name=name: tf.image.resize(x, [112, 112], name), MAPS)
    case(f"enlarge maps {name}", lambda x, name=name: tf.image.resize(x, [75, 75], name), MAPS)
case(
    "crop_and_resize", lambda x, b: tf.image.crop_and_resize(x, b, [0] * 300, [14, 14]), MAPS, make.boxes(300)
)
case(
    "non_max_suppression",
    lambda b, s: tf.image.non_max_suppression(b, s, 300),
    make.boxes(10_000),
    unit(10_000),
)
case(
    "combined_non_max_suppression",
    lambda b, s: tuple(tf.image.combined_non_max_suppression(b, s, 100, 100, score_threshold=0.5)),
    make.boxes(2, 2000, 1),
    unit(2, 2000, 20),
)
case("rgb_to_hsv", tf.image.rgb_to_hsv, PICTURES)
case("hsv_to_rgb", tf.image.hsv_to_rgb, PICTURES)
case("adjust_hue", lambda x: tf.image.adjust_hue(x, 0.1), PICTURES)
case("adjust_saturation", lambda x: tf.image.adjust_saturation(x, 1.3), PICTURES)
case("adjust_contrast", lambda x: tf.image.adjust_contrast(x, 1.3), PICTURES)
case("rgb_to_grayscale", tf.image.rgb_to_grayscale, PICTURES)
case("convert_image_dtype", lambda x: tf.image.convert_image_dtype(x, tf.float32), PHOTO)
case(
    "projective transform",
    lambda x: raw.ImageProjectiveTransformV2(
        images=x,
        transforms=[[0.9, 0.1, 5, -0.1, 0.9, 9, 0, 0]],
        output_shape=[480, 640],
        interpolation="BILINEAR",
    ),
    PICTURES,
)

case = family("codecs")
case("decode_jpeg", tf.io.decode_jpeg, make.encoded(tf.io.encode_jpeg, PHOTO))
case("decode_png", tf.io.decode_png, make.encoded(tf.io.encode_png, PHOTO))
case("encode_jpeg", tf.io.encode_jpeg, PHOTO)
case("encode_png", lambda x: tf.io.decode_png(tf.io.encode_png(x)), make.photo(256, 256))
case("decode_base64", tf.io.decode_base64, make.encoded(tf.io.encode_base64, TEXTS))
case("encode_base64", tf.io.encode_base64, TEXTS)
case("decode_raw", lambda x: tf.io.decode_raw(x, tf.uint8, fixed_length=64), TEXTS)
case("parse_tensor", lambda x: tf.io.parse_tensor(x, tf.float32), make.encoded(tf.io.serialize_tensor, X))

case = family("signal")
SOUND = floats(160_000, 1)
case("rfft", tf.signal.rfft, floats(1000, 512))
case("irfft", tf.signal.irfft, floats(1000, 257, dtype=np.complex64))
case("fft2d", tf.signal.fft2d, floats(4, 256, 256, dtype=np.complex64))
case("stft magnitudes", lambda x: tf.abs(tf.signal.stft(x, 400, 160)), floats(4, 160_000))
case("overlap_and_add", lambda x: tf.signal.overlap_and_add(x, 128), floats(1000, 512))
case("dct", tf.signal.dct, floats(4000, 80))
case("spectrogram", lambda x: raw.AudioSpectrogram(input=x, window_size=640, stride=320), SOUND)
case("mfcc", lambda x: raw.Mfcc(spectrogram=x, sample_rate=16_000), unit(1, 500, 513))
case("decode_wav", tf.audio.decode_wav, make.encoded(lambda x: tf.audio.encode_wav(x, 16_000), SOUND))

case = family("strings")
for name in "lower", "strip", "length", "split", "bytes_split":
    case(name, getattr(tf.strings, name), TEXTS)
case("split at a comma", lambda x: tf.strings.split(x, ","), make.numerals(20_000, "{:.0f},{:.0f},{:.0f}"))
case("join", lambda x, y: tf.strings.join([x, y], "_"), WORDS, make.words(100_000, seed=1))
case("reduce_join", lambda x: tf.strings.reduce_join(x, 1, separator=" "), make.words(5000, 20))
case("substr", lambda x: tf.strings.substr(x, 1, 4), WORDS)
case("ngrams", lambda x: tf.strings.ngrams(tf.strings.split(x), [1, 2]), TEXTS)
case("equal", lambda x: tf.equal(x, "abc"), WORDS)
case("as_string of integers", tf.strings.as_string, ints(10**9, 100_000))
case("as_string of floats", tf.strings.as_string, floats(100_000))
case("to_number", tf.strings.to_number, make.numerals(100_000, "{:.3f}"))

case = family("regex")
for name, (pattern, rewrite) in {
    "punctuation": (r"[[:punct:]]", ""),
    "literal": ("<br />", " "),
    "spaces": (r"\s+", " "),
    "tags": (r"<[^>]*>", ""),
    "groups": (r"(\d+)-(\d+)-(\d+)", r"\3/\2/\1"),
    "pad punctuation": (r"([.,!?()])", r" \1 "),
    "words": (r"\b(it's|well|so|end)\b", "_"),
    "trim": (r"^\s+|\s+$", ""),
    "addresses": (r"(?i)[a-z0-9.]+@[a-z]+\.[a-z]{2,}", "EMAIL"),
}.items():
    case(f"replace {name}", lambda x, p=pattern, r=rewrite: tf.strings.regex_replace(x, p, r), TEXTS)
case("replace by category", lambda x: tf.strings.regex_replace(x, r"[^\p{L}\p{N} ]+", ""), FOREIGN)
case("full_match words", lambda x: tf.strings.regex_full_match(x, r"[a-m]\w*\d"), WORDS)
case("full_match texts", lambda x: tf.strings.regex_full_match(x, r".*\d{4}-\d\d.*"), TEXTS)

case = family("unicode")
case("decode", lambda x: tf.strings.unicode_decode(x, "UTF-8"), FOREIGN)
case("split", lambda x: tf.strings.unicode_split(x, "UTF-8"), FOREIGN)
case("encode", lambda x: tf.strings.unicode_encode(x, "UTF-8"), ints(5000, 5000, 100, dtype=np.int32))
case("transcode", lambda x: tf.strings.unicode_transcode(x, "UTF-8", "UTF-16-BE"), FOREIGN)
case("script", tf.strings.unicode_script, ints(1500, M, dtype=np.int32))
case("length", lambda x: tf.strings.length(x, "UTF8_CHAR"), FOREIGN)
case("substr", lambda x: tf.strings.substr(x, 3, 20, "UTF8_CHAR"), FOREIGN)
case("lower", lambda x: tf.strings.lower(x, "utf-8"), FOREIGN)

case = family("hashing")
case("fast", lambda x: tf.strings.to_hash_bucket_fast(x, M), WORDS)
case("strong", lambda x: tf.strings.to_hash_bucket_strong(x, M, [1, 2]), WORDS)
case("fingerprint", tf.fingerprint, TABLE)
case("cross", lambda x, y: tf.sparse.cross_hashed([x, y], M), make.words(10_000, 3), make.words(10_000, 2))


def look_up(x, keys):
    pairs = tf.lookup.KeyValueTensorInitializer(keys, np.arange(len(keys)))
    return tf.lookup.StaticHashTable(pairs, -1).lookup(x)


def look_up_in_mutable(x):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0] * 8)
    filled = table.insert(np.arange(0, 100_000, 2), floats(50_000, 8)())
    tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS, filled)
    return table.lookup(x)


case = family("lookup")
case("strings", lambda x: look_up(x, make.vocabulary()[::2]), WORDS)
case("integers", lambda x: look_up(x, np.arange(0, 100_000, 3)), IDS)
case("mutable", look_up_in_mutable, ints(100_000, 100_000))

case = family("parsing")
FEATURES = {
    "dense": tf.io.FixedLenFeature([16], tf.float32),
    "ids": tf.io.VarLenFeature(tf.int64),
    "word": tf.io.FixedLenFeature([], tf.string),
}
STEPS = {"steps": tf.io.FixedLenSequenceFeature([4], tf.float32)}
case("example", lambda x: tf.io.parse_example(x, FEATURES), make.examples(5000))
case("sequence example", lambda x: tf.io.parse_sequence_example(x, None, STEPS), make.sequence_examples(1000))
case(
    "csv",
    lambda x: tf.io.decode_csv(x, [0.0, 0, "", 0.0]),
    make.numerals(20_000, '{:.3f},{:.0f},"a{:.0f}",{:e}'),
)


def sparse(build):
    """Gives `build` a matrix for each pair of indices and values."""
    return lambda *parts: build(
        *(
            tf.SparseTensor(indices, values, [10_000, 1000])
            for indices, values in zip(parts[::2], parts[1::2])
        )
    )


case = family("sparse")
A = make.coordinates(200_000, 10_000, 1000), floats(200_000)
B = make.coordinates(200_000, 10_000, 1000, seed=1), floats(200_000, seed=1)
case("to_dense", sparse(tf.sparse.to_dense), *A)
case("from_dense", lambda x: tf.sparse.from_dense(x), ints(2, 1000, 1000))
case("reorder", sparse(tf.sparse.reorder), make.coordinates(200_000, 10_000, 1000, ordered=False), A[1])
case("reshape", sparse(lambda a: tf.sparse.reshape(a, [100, -1, 50])), *A)
case(
    "fill_empty_rows",
    sparse(lambda a: tf.sparse.fill_empty_rows(a, 0)),
    make.coordinates(20_000, 10_000, 1000),
    floats(20_000),
)
case("concat", sparse(lambda a, b: tf.sparse.concat(1, [a, b])), *A, *B)
case("slice", sparse(lambda a: tf.sparse.slice(a, [0, 0], [10_000, 500])), *A)
case("add", sparse(tf.sparse.add), *A, *B)
case("maximum", sparse(tf.sparse.maximum), *A, *B)
case("reduce_sum", sparse(lambda a: tf.sparse.reduce_sum(a, 1)), *A)
case("softmax", sparse(lambda a: tf.sparse.softmax(a).values), *A)
case("matmul", sparse(lambda a: tf.sparse.sparse_dense_matmul(a, floats(1000, 32)())), *A)
case(
    "embedding",
    sparse(lambda a: tf.nn.safe_embedding_lookup_sparse(TABLE(), a)),
    A[0],
    ints(100_000, 200_000),
)


def ragged(build):
    return lambda values, splits, *more: build(
        tf.RaggedTensor.from_row_splits(values, splits, validate=False), *more
    )


case = family("ragged")
ROWS = ints(1000, 400_000), make.splits(20_000, 400_000)
case("to_tensor", ragged(lambda r: r.to_tensor(shape=[None, 50])), *ROWS)
case("to_sparse", ragged(lambda r: r.to_sparse()), *ROWS)
case("from_tensor", lambda x: tf.RaggedTensor.from_tensor(x, padding=0), ints(3, 20_000, 30))
case("gather", ragged(tf.gather), *ROWS, ints(20_000, 20_000))
case("range", tf.ragged.range, ints(40, 20_000))
case("reduce_mean", ragged(lambda r: tf.reduce_mean(r, 1)), floats(400_000), ROWS[1])
case("concat", ragged(lambda r: tf.concat([r, r], 1)), *ROWS)
case("truncate", ragged(lambda r: r[:, :10]), *ROWS)

case = family("segments")
SORTED, UNSORTED = ints(5000, 100_000, ordered=True), ints(5000, 100_000)
for name in "sum", "mean", "max":
    case(name, getattr(tf.math, f"segment_{name}"), TABLE, SORTED)
case("sum of scalars", tf.math.segment_sum, floats(M), ints(5000, M, ordered=True))
case("max of scalars", tf.math.segment_max, floats(M), ints(5000, M, ordered=True))
case("unsorted sum", lambda x, i: tf.math.unsorted_segment_sum(x, i, 5000), TABLE, UNSORTED)
case("unsorted max", lambda x, i: tf.math.unsorted_segment_max(x, i, 5000), TABLE, UNSORTED)
case("sparse mean", tf.sparse.segment_mean, TABLE, ints(100_000, 100_000), SORTED)
case("dynamic_partition", lambda x, i: tf.dynamic_partition(x, i, 8), TABLE, ints(8, 100_000, dtype=np.int32))
case(
    "dynamic_stitch",
    lambda x, i: tf.dynamic_stitch([tf.range(100_000), i], [x, x]),
    TABLE,
    ints(9999, 100_000, dtype=np.int32),
)

case = family("sets")
SETS = ints(100, 5000, 20), ints(100, 5000, 20, seed=1)
case("intersection", tf.sets.intersection, *SETS)
case("union", tf.sets.union, *SETS)
case("edit_distance", lambda a, b: tf.edit_distance(tf.sparse.from_dense(a), tf.sparse.from_dense(b)), *SETS)
case("unique", tf.unique, IDS)
case("unique strings", tf.unique_with_counts, WORDS)
case("bincount", tf.math.bincount, ints(1000, M, dtype=np.int32))
case("multi-hot", lambda x: tf.math.bincount(x, minlength=100, axis=-1, binary_output=True), SETS[0])
case("histogram", lambda x: tf.histogram_fixed_width(x, [-3.0, 3.0]), X)

case = family("searching")
case("top_k", lambda x: tf.math.top_k(x, 10), X)
case("top_k of one row", lambda x: tf.math.top_k(x, 100), floats(M))
case("sort", tf.sort, floats(200, 1000))
case("argsort of integers", lambda x: tf.argsort(x, stable=True), ints(10**9, 200_000))
case(
    "searchsorted", lambda x: tf.searchsorted(np.linspace(-3, 3, 1000, dtype=np.float32), x), floats(200_000)
)
case("in_top_k", lambda t, x: tf.math.in_top_k(t, x, 5), ints(1000, 1000), X)

case = family("scatter")
PLACES = make.coordinates(200_000, 1000, 1000, ordered=False)
case("scatter_nd", lambda i, v: tf.scatter_nd(i, v, [1000, 1000]), PLACES, floats(200_000))
case("update scalars", tf.tensor_scatter_nd_update, X, PLACES, floats(200_000))
case("add rows", tf.tensor_scatter_nd_add, TABLE, ints(100_000, 50_000, 1), floats(50_000, 32))
case("max", tf.tensor_scatter_nd_max, X, PLACES, floats(200_000))

case = family("lists")
case("map_fn", lambda x: tf.map_fn(tf.reduce_sum, x), X)
case("scan", lambda x: tf.scan(lambda total, row: 0.9 * total + row, x), X)
case(
    "unstack and gather",
    lambda x, i: tf.TensorArray(tf.float32, 1000).unstack(x).gather(i),
    X,
    ints(1000, 1000, dtype=np.int32),
)

case = family("random")
SEED = ints(99, 2)
for name in "uniform", "normal", "truncated_normal":
    case(name, lambda seed, name=name: getattr(tf.random, f"stateless_{name}")([M], seed), SEED)
case("integers", lambda seed: tf.random.stateless_uniform([M], seed, 0, 1000, tf.int32), SEED)
case("categorical", lambda x, seed: tf.random.stateless_categorical(x, 4, seed), X, SEED)
case("shuffle", tf.random.experimental.stateless_shuffle, IDS, SEED)

case = family("quantisation")
case("fake_quant", tf.quantization.fake_quant_with_min_max_args, X)
case(
    "fake_quant by channel",
    lambda x, v: tf.quantization.fake_quant_with_min_max_vars_per_channel(x, -v, v),
    MAPS,
    unit(64),
)
case("quantize_and_dequantize", lambda x: tf.quantization.quantize_and_dequantize_v2(x, -3.0, 3.0), X)
case(
    "quantize, dequantize",
    lambda x: tf.quantization.dequantize(*tf.quantization.quantize(x, -3, 3, tf.quint8)),
    X,
)
