import functools
import itertools
import types

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same, check, load_graph

import unflow

raw = tf.raw_ops
seeds = st.integers(0, 2**16)
sides = st.integers(1, 13)
sizes = st.tuples(sides, sides)
image_shapes = st.tuples(st.integers(1, 2), sides, sides, st.sampled_from([1, 3, 4, 9]))
dtypes = st.sampled_from([np.float32, np.float32, np.uint8, np.int32, np.int64, np.float16, np.float64])
MODES = [{}, {"align_corners": True}, {"half_pixel_centers": True}]


def images(shape, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).random(shape) * 255).astype(dtype)


def resized(x, size):
    return [
        op(images=x, size=size, **mode)
        for op in (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
        for mode in MODES
    ]


@given(image_shapes, sizes, dtypes)
def test_bilinear_and_nearest_with_a_size_at_run_time(shape, size, dtype):
    check(resized, images(shape, dtype), np.int32(size), shapes=[[None] * 4, [2]])


@given(image_shapes, sizes, dtypes)
def test_bilinear_and_nearest_to_a_constant_size(shape, size, dtype):
    check(lambda x: resized(x, size), images(shape, dtype))


@pytest.mark.parametrize("factors", [(2, 2), (4, 1), (3, 7)])
def test_enlarging_by_whole_factors(factors):
    check(lambda x: resized(x, tf.shape(x)[1:3] * factors), images((2, 5, 1, 3)))
    check(lambda x: resized(x, tf.shape(x)[1:3] * factors), images((1, 6, 41, 8)))


@pytest.mark.parametrize("size", [(33, 17), (9, 33), (25, 1)])
def test_enlarging_between_aligned_corners(size):
    check(lambda x: resized(x, size), images((2, 9, 5, 8)))


@pytest.mark.parametrize("size", [(18, 20), (17, 9), (27, 5), (7, 11)])
def test_resizing_between_convolutions(size):
    """There the runtime has other kernels, for its blocked layout."""

    def convolved(x):
        return tf.nn.conv2d(x, images((3, 3, 16, 16)) / 255 - 0.5, 1, "SAME")

    check(lambda x: [convolved(y) for y in resized(convolved(x), size)], images((2, 9, 5, 16)))


def test_large_resizes_round_as_tensorflow_does():
    """A cast to integers shows the last bit."""
    x = images((1, 333, 517, 2), np.uint8)
    check(lambda x: [tf.cast(y, tf.uint8) for size in ([100, 224], [410, 600]) for y in resized(x, size)], x)
    check(lambda x: [tf.cast(y, tf.uint8) for y in resized(x, [410, 600])], np.float32(x))


@given(image_shapes, sizes)
def test_resize_gradients(shape, size):
    def build(x, dy):
        return tf.gradients(resized(x, size), x, [dy] * 6)

    check(build, images(shape), images((shape[0], *size, shape[3])))


@pytest.mark.parametrize("mode", ["REFLECT", "SYMMETRIC"])
def test_resizing_and_padding_fused_with_a_convolution(mode):
    shared = {"paddings": [[0, 0], [1, 2], [2, 0], [0, 0]], "filter": images((3, 3, 2, 4)), "mode": mode}
    shared |= {"strides": [1, 2, 1, 1], "padding": "SAME"}
    check(
        lambda x: [
            raw.FusedPadConv2D(input=x, **shared),
            raw.FusedResizeAndPadConv2D(
                input=x, size=[7, 9], resize_align_corners=mode == "REFLECT", **shared
            ),
        ],
        images((1, 5, 4, 2)),  # On small images, TensorFlow answers wrongly for all but the first.
    )


@given(image_shapes, sizes, dtypes)
def test_bicubic_and_area(shape, size, dtype):
    def build(x, size):
        cubic = [raw.ResizeBicubic(images=x, size=size, **mode) for mode in MODES]
        return cubic + [raw.ResizeArea(images=x, size=size, **mode) for mode in MODES[:2]]

    check(build, images(shape, dtype), np.int32(size), shapes=[[None] * 4, [2]])


@given(image_shapes, sizes, seeds, st.booleans())
def test_scale_and_translate(shape, size, seed, antialias):
    kernels = [
        "lanczos1",
        "lanczos3",
        "lanczos5",
        "gaussian",
        "box",
        "triangle",
        "keyscubic",
        "mitchellcubic",
    ]
    rng = np.random.default_rng(seed)
    scale = np.float32(size) / np.float32(shape[1:3]) if seed % 2 else np.float32(rng.uniform(0.2, 3, 2))
    inputs = {"size": size, "scale": scale, "translation": np.float32(rng.integers(-4, 4, 2) / 2)}
    check(
        lambda x: [
            raw.ScaleAndTranslate(images=x, kernel_type=k, antialias=antialias, **inputs) for k in kernels
        ],
        images(shape),
        shapes=[[None] * 4],
    )


@pytest.mark.parametrize(
    "op", [raw.ResizeBilinear, raw.ResizeNearestNeighbor, raw.ResizeBicubic, raw.ResizeArea]
)
@pytest.mark.parametrize(
    ("shape", "size"), [((1, 2, 2, 1), [0, 2]), ((1, 2, 2, 1), [2, -1]), ((1, 0, 2, 1), [2, 2])]
)
def test_resizing_from_or_to_nothing_is_an_error(op, shape, size):
    check(
        lambda x, size: op(images=x, size=size),
        images(shape),
        np.int32(size),
        shapes=[[None] * 4, [2]],
        fails=True,
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("size", [(18, 8), (3, 24)])
def test_what_is_not_finite_spreads_as_far_as_in_tensorflow(size, value):
    def build(x):
        methods = "area", "lanczos3", "gaussian", "mitchellcubic", "bilinear"
        bicubic = [raw.ResizeBicubic(images=x, size=size, **mode) for mode in MODES]
        return bicubic, [tf.image.resize(x, size, method, antialias=True) for method in methods]

    x = images((1, 9, 8, 1))
    x[0, 4, 2] = value
    check(build, x)


def test_a_resize_gradient_needs_an_original_of_rank_four():
    def build(x):
        return raw.ResizeBilinearGrad(grads=images((1, 4, 4, 3)), original_image=x)

    check(build, images((4, 4, 3)), shapes=[None], fails=True)


def test_an_empty_batch_is_resized():
    check(
        lambda x: [resized(x, [4, 6]), resized(x, [3, 3]), tf.image.resize(x, [3, 3], "area")],
        images((0, 2, 3, 1)),
    )


@pytest.mark.parametrize("size", [[100_000, 100_000], [-1, 2**31 - 1], [0, 2**31 - 1]])
def test_a_vast_size_is_refused_before_it_is_allocated(size):
    with tf.Graph().as_default() as graph:
        y = tf.image.resize(images((1, 2, 2, 8)), tf.compat.v1.placeholder(tf.int32, [2], "size"))
    with pytest.raises(unflow.Error, match=r"over the limit|must be positive"):
        load_graph(graph).run([y.name], {"size:0": np.int32(size)})


@given(image_shapes, sizes, dtypes, st.integers(0, 4), seeds)
def test_crop_and_resize(shape, size, dtype, count, seed):
    rng = np.random.default_rng(seed)
    boxes, indices = (
        np.float32(rng.integers(-2, 12, (count, 4)) / 10),
        np.int32(rng.integers(0, shape[0], count)),
    )
    check(
        lambda x, boxes, indices: [
            tf.image.crop_and_resize(x, boxes, indices, size, method, -1.5)
            for method in ("bilinear", "nearest")
        ],
        images(shape, dtype),
        boxes,
        indices,
    )


@pytest.mark.parametrize(("box", "index"), [([0, 0, 1, 1], 1), ([0, 0, 1, 1], -1), ([0, np.nan, 1, 1], 0)])
def test_a_crop_of_no_image_is_an_error(box, index):
    crop = tf.image.crop_and_resize
    check(
        lambda *inputs: crop(*inputs, [2, 2]),
        images((1, 3, 3, 1)),
        np.float32([box]),
        np.int32([index]),
        fails=True,
    )


@given(image_shapes, sizes, dtypes, seeds)
def test_projective_transforms(shape, size, dtype, seed):
    rng = np.random.default_rng(seed)
    transforms = np.float32(
        rng.integers(-8, 9, (shape[0] if seed % 2 else 1, 8)) / [4, 4, 0.6, 4, 4, 1, 32, 32]
    )

    def build(x, transforms):
        shared = {"images": x, "transforms": transforms, "output_shape": size}
        return raw.ImageProjectiveTransformV2(interpolation="BILINEAR", **shared), [
            raw.ImageProjectiveTransformV3(fill_value=7.5, interpolation=how, fill_mode=mode, **shared)
            for how in ("NEAREST", "BILINEAR")
            for mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP")
        ]

    check(build, images(shape, dtype), transforms, shapes=[[None] * 4, [None, 8]])


@given(image_shapes, sizes, seeds, st.booleans(), st.booleans())
def test_glimpses(shape, size, seed, centered, normalized):
    size = np.minimum(size, shape[1:3])
    offsets = np.float32(np.random.default_rng(seed).uniform(-1, 1, (shape[0], 2)) * (1 if normalized else 6))
    options = {"centered": centered, "normalized": normalized, "uniform_noise": False, "noise": "zero"}
    check(
        lambda x, offsets: [
            op(input=x, size=size, offsets=offsets, **options)
            for op in (raw.ExtractGlimpse, raw.ExtractGlimpseV2)
        ],
        images(shape),
        offsets,
    )


@pytest.mark.parametrize("noise", ["uniform", "gaussian"])
def test_a_glimpse_past_the_edge_is_noise_in_the_images_range(noise):
    x = images((1, 6, 6, 2))
    with tf.Graph().as_default() as graph:
        y = tf.image.extract_glimpse(x, [6, 6], [[3.0, 0.0]], centered=False, normalized=False, noise=noise)
    [glimpse] = load_graph(graph).run([y.name])
    np.testing.assert_array_equal(glimpse[:, :3], x[:, 3:])
    assert x.min() <= glimpse.min() and glimpse.max() <= x.max() and len(np.unique(glimpse[:, 3:])) > 10


@given(st.lists(st.integers(0, 5), max_size=3), st.sampled_from([np.float16, np.float32, np.float64]), seeds)
def test_colour_spaces(shape, dtype, seed):
    x = (np.random.default_rng(seed).integers(-1, 6, (*shape, 3)) / 4).astype(dtype)
    check(lambda x: [raw.RGBToHSV(images=x), raw.HSVToRGB(images=x)], x)


@given(st.lists(st.integers(0, 5), min_size=2, max_size=4), st.integers(-25, 25), seeds)
def test_adjusting_hue_saturation_and_contrast(shape, tenths, seed):
    x = np.float32(np.random.default_rng(seed).integers(-1, 6, (*shape, 3)) / 4)
    check(
        lambda x, amount: [
            raw.AdjustHue(images=x, delta=amount),
            raw.AdjustSaturation(images=x, scale=amount),
            raw.AdjustContrastv2(images=x, contrast_factor=amount),
        ],
        x,
        np.float32(tenths / 10),
    )


def test_the_first_contrast_op_clamps():
    """TensorFlow no longer builds it, so the node is written by hand."""
    x = images((2, 3, 4, 3), np.uint8)
    with tf.Graph().as_default() as graph:
        inputs = [tf.constant(value).op.name for value in (x, 2.0, 10.0, 200.0)]
    old = graph.as_graph_def()
    old.node.add(name="y", op="AdjustContrast", input=inputs)
    [got] = load_graph(types.SimpleNamespace(as_graph_def=lambda: old)).run(["y:0"])
    assert_same(got, np.clip(tf.image.adjust_contrast(np.float32(x), 2), 10, 200))


def test_colour_ops_need_three_channels():
    check(lambda x: raw.RGBToHSV(images=x), images((2, 4)), fails=True)
    check(lambda x: raw.AdjustHue(images=x, delta=0.1), images((2, 2, 4)), fails=True)


@given(image_shapes.filter(lambda shape: shape[3] <= 4), st.integers(0, 12), seeds)
def test_drawing_boxes(shape, count, seed):
    boxes = np.float32(
        np.random.default_rng(seed).uniform([-0.4, -0.4, 0, 0], [1, 1, 1.4, 1.4], (shape[0], count, 4))
    )
    check(
        lambda x, boxes: [
            raw.DrawBoundingBoxes(images=x, boxes=boxes),
            raw.DrawBoundingBoxesV2(images=x, boxes=boxes, colors=images((3, 4))),
        ],
        images(shape),
        boxes,
    )


@given(st.integers(0, 60), st.integers(0, 30), st.sampled_from([0, 0.25, 0.5, 1]), st.booleans(), seeds)
def test_non_max_suppression(count, limit, threshold, pad, seed):
    rng = np.random.default_rng(seed)
    boxes = np.float32(rng.integers(0, 8, (count, 4)))
    scores = np.float32(rng.choice([*np.arange(-2, 9) / 8, np.nan, -np.inf], count))

    def build(boxes, scores, overlaps, limit):
        first = {
            "boxes": boxes,
            "scores": scores,
            "max_output_size": limit,
            "iou_threshold": float(threshold),
        }
        padded = first | {"score_threshold": 0.125, "pad_to_max_output_size": pad}
        return (
            raw.NonMaxSuppression(**first),
            raw.NonMaxSuppressionV2(**first),
            raw.NonMaxSuppressionV2(
                **first | {"boxes": tf.cast(boxes, tf.half), "scores": tf.cast(scores, tf.half)}
            ),
            raw.NonMaxSuppressionV3(score_threshold=-0.125, **first),
            raw.NonMaxSuppressionV4(**padded),
            [raw.NonMaxSuppressionV5(soft_nms_sigma=sigma, **padded) for sigma in (0.0, 0.4)],
            tf.image.non_max_suppression_overlaps(overlaps, scores, limit, 0.8, 0.0),
        )

    check(build, boxes, scores, rng.random((count, count), np.float32), np.int32(limit))


@given(st.integers(0, 30), st.integers(1, 4), st.integers(1, 8), st.integers(1, 20), st.booleans(), seeds)
def test_combined_non_max_suppression(count, classes, per_class, total, option, seed):
    rng = np.random.default_rng(seed)
    boxes = np.float32(rng.uniform(-0.2, 1.2, (2, count, classes if seed % 2 else 1, 4)))
    scores = rng.random((2, count, classes), np.float32)
    check(
        lambda boxes, scores: tf.image.combined_non_max_suppression(
            boxes, scores, per_class, total, 0.3, 0.2, pad_per_class=option, clip_boxes=seed % 3 > 0
        ),
        boxes,
        scores,
    )


@pytest.mark.parametrize(("count", "classes"), [(6, 2), (100, 1), (60, 5)])
def test_combined_suppression_breaks_ties_as_tensorflow_does(count, classes):
    rng = np.random.default_rng(0)
    boxes, scores = (
        rng.random((2, count, 1, 4), np.float32),
        np.float32(rng.integers(0, 4, (2, count, classes))),
    )
    for least in (-np.inf, 2):
        suppress = functools.partial(tf.image.combined_non_max_suppression, score_threshold=least)
        check(lambda boxes, scores, suppress=suppress: suppress(boxes, scores, 30, 50), boxes, scores)


@pytest.mark.parametrize(
    ("columns", "count", "limit", "threshold"),
    [(3, 2, 1, 0.5), (4, 3, 1, 0.5), (4, 2, -1, 0.5), (4, 2, 1, 1.5)],
)
def test_bad_suppression_arguments_are_errors(columns, count, limit, threshold):
    inputs = images((2, columns)), images((count,)), np.int32(limit), np.float32(threshold)
    check(tf.image.non_max_suppression, *inputs, fails=True)


@pytest.mark.parametrize("threshold", [0.0, 0.25, 0.3, 0.5, 1.0])
def test_overlaps_of_float16_boxes_are_rounded_before_they_are_compared(threshold):
    rng = np.random.default_rng(0)
    boxes, scores = np.float16(rng.integers(0, 6, (200, 4)) / 5), np.float16(rng.random(200))
    check(lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, 200, threshold), boxes, scores)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("least", [-1.0, 0.1])
def test_suppression_with_nan_infinities_and_soft_scores(least, dtype):
    rng = np.random.default_rng(0)
    boxes = rng.choice([*np.arange(40) / 10, np.nan, np.inf, -np.inf], (8, 25, 4)).astype(dtype)
    scores = rng.choice([*rng.random(60), np.nan, np.inf], (8, 25)).astype(dtype)

    def build(boxes, scores):
        settings = {"max_output_size": 25, "iou_threshold": dtype(0.3), "score_threshold": dtype(least)}
        single = [
            raw.NonMaxSuppressionV5(boxes=boxes[at], scores=scores[at], soft_nms_sigma=sigma, **settings)
            for at in range(8)
            for sigma in np.array([0, 0.4], dtype)
        ]
        boxes, scores = tf.cast(boxes, tf.float32), tf.cast(scores, tf.float32)
        overlaps = tf.reshape(boxes, [-1])[:625] / 4
        return (
            single,
            tf.image.non_max_suppression_overlaps(tf.reshape(overlaps, [25, 25]), scores[0], 25, 0.9, least),
            tf.image.combined_non_max_suppression(boxes[:, :, None], scores[..., None], 25, 25, 0.3, least),
        )

    check(build, boxes, scores, modes=["eager", "machine"])


def test_colour_spaces_with_nan_and_infinities():
    pixels = np.float32(list(itertools.product([np.nan, np.inf, -np.inf, 0, 0.5, -1], repeat=3)))
    check(tf.image.rgb_to_hsv, pixels)


@pytest.mark.parametrize("size", [[8, 8], [7, 7], [4, 8], [5, 3], [4, 4]])
def test_nan_and_infinities_reach_the_same_pixels_of_a_resized_image(size):
    x = images((1, 4, 4, 8))
    x[0, 1, 1], x[0, 3, 3], x[0, 0, 3] = np.inf, np.nan, -np.inf
    for declared in ([None, 4, 4, 8], [None, None, None, 8]):
        check(lambda x: resized(x, size)[:3], x, shapes=[declared], modes=["lowered", "machine"])


@pytest.mark.parametrize("levels", [3, 400, 10**6])
@pytest.mark.parametrize("spread", [0.1, 5])
def test_suppression_among_many_boxes_of_which_few_are_ordered(levels, spread):
    """Crowded boxes use up one batch of candidates after another, and few levels of score make ties."""
    rng = np.random.default_rng(levels)
    corners = rng.random((1501, 2)) * spread
    boxes = np.float32(np.hstack([corners, corners + rng.uniform(0.2, 0.5, (1501, 2))]))
    scores = np.float32(rng.integers(0, levels, (1501, 2)) / levels - 0.25)

    def build(boxes, scores):
        single = [
            tf.image.non_max_suppression_with_scores(boxes, scores[:, 0], 20, 0.4, least, sigma)
            for least in (-1.0, 0.6)
            for sigma in (0.0, 0.3)
        ]
        return single, tf.image.combined_non_max_suppression(boxes[None, :, None], scores[None], 20, 30, 0.4)

    check(build, boxes, scores, modes=["eager", "machine"])
