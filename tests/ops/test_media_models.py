"""Whole exports that lean on the image and signal ops."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from oracle import assert_same
from PIL import Image

import unflow

rng = np.random.default_rng(0)
PHOTOS = rng.uniform(0, 255, (2, 30, 41, 3)).astype(np.float32)


def check_export(folder, function, spec, *inputs, tracked=()):
    """Each input gives what TensorFlow's own loading of the export gives, in the same order of calls."""
    module = tf.Module()
    module.tracked = list(tracked)
    serve = tf.function(
        lambda x: {f"y{index}": y for index, y in enumerate(tf.nest.flatten(function(x)))}, autograph=False
    )
    tf.saved_model.save(module, folder, signatures=serve.get_concrete_function(spec))
    loaded, model = tf.saved_model.load(folder), unflow.load(folder)
    for x in inputs:
        got = model.predict({"x": x})
        for name, want in loaded.signatures["serving_default"](x=tf.constant(x)).items():
            assert_same(got[name], want.numpy())


def test_stft_and_mel_spectrograms(tmp_path):
    def features(audio):
        spectrum = tf.signal.stft(audio, 400, 160, pad_end=True)
        mel = tf.abs(spectrum) @ tf.signal.linear_to_mel_weight_matrix(40, 257, 16000, 80, 7600)
        cepstrum = tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1e-6))
        restored = tf.signal.inverse_stft(spectrum, 400, 160, window_fn=tf.signal.inverse_stft_window_fn(160))
        return mel, cepstrum, restored

    clips = [rng.uniform(-1, 1, shape).astype(np.float32) for shape in ((1, 4000), (3, 1234))]
    check_export(tmp_path, features, tf.TensorSpec([None, None]), *clips)


def test_a_detector_from_encoded_images_to_suppressed_boxes(tmp_path):
    trunk, lateral, head = (
        tf.constant(rng.normal(0, 0.3, shape), tf.float32)
        for shape in ((3, 3, 3, 8), (3, 3, 8, 8), (1, 1, 8, 7))
    )
    centres = np.float32(np.mgrid[:16, :16].reshape(2, -1).T / 16)

    def detect(files):
        def prepared(file):
            return tf.image.resize(tf.io.decode_image(file, 3, expand_animations=False), [32, 32]) / 255

        images = tf.map_fn(prepared, files, fn_output_signature=tf.float32)
        fine = tf.nn.relu(tf.nn.conv2d(images, trunk, 2, "SAME"))
        pyramid = fine + tf.image.resize(tf.nn.conv2d(fine, lateral, 2, "SAME"), [16, 16], "nearest")
        raw = tf.reshape(tf.nn.conv2d(pyramid, head, 1, "SAME"), [-1, 256, 7])
        middle, half = centres + raw[..., :2] / 10, tf.exp(raw[..., 2:4] / 5) / 8
        boxes, scores = tf.concat([middle - half, middle + half], -1), tf.sigmoid(raw[..., 4:])
        best = tf.reduce_max(scores[0], -1)
        kept = tf.image.non_max_suppression(boxes[0], best, 5, 0.4)
        return (
            tf.image.combined_non_max_suppression(boxes[:, :, None], scores, 4, 10, 0.4, 0.3),
            tf.image.crop_and_resize(images, tf.gather(boxes[0], kept), tf.zeros_like(kept), [4, 4]),
            tf.image.non_max_suppression_padded(boxes, scores[..., 0], 5, 0.4, pad_to_max_output_size=True),
        )

    files = [io.BytesIO(), io.BytesIO()]
    for photo, file, kind in zip(PHOTOS, files, ("JPEG", "PNG")):
        Image.fromarray(photo.astype(np.uint8)).save(file, kind)
    check_export(
        tmp_path, detect, tf.TensorSpec([None], tf.string), np.array([f.getvalue() for f in files], object)
    )


@pytest.mark.parametrize("layers", [keras.layers, tf_keras.layers], ids=["Keras 3", "Keras 2"])
def test_keras_image_preprocessing_layers(tmp_path, layers):
    methods = ["bilinear", "nearest", "bicubic", "lanczos3", "area"]
    stack = [
        *(layers.Resizing(17, 24, method) for method in methods),
        *(layers.UpSampling2D(2, interpolation=method) for method in methods[:3]),
        layers.Resizing(20, 20, crop_to_aspect_ratio=True),
        layers.CenterCrop(12, 15),
        layers.CenterCrop(50, 50),
        layers.Rescaling(1 / 127.5, -1),
        layers.RandomCrop(12, 15),
        layers.RandomFlip(),
        layers.RandomRotation(0.2),
        layers.RandomZoom(0.2),
    ]
    tracked = stack if layers is tf_keras.layers else ()
    spec = tf.TensorSpec([None, 30, 41, 3])
    check_export(
        tmp_path, lambda x: [layer(x, training=False) for layer in stack], spec, PHOTOS, tracked=tracked
    )


def test_keras_augmentation_follows_tensorflows_seeded_sequence(tmp_path):
    stack = [
        keras.layers.RandomFlip(seed=1),
        keras.layers.RandomTranslation(0.2, 0.2, seed=2),
        keras.layers.RandomZoom(0.2, seed=3),
        keras.layers.RandomRotation(0.2, seed=4),
        keras.layers.RandomContrast(0.3, seed=5),
        keras.layers.RandomBrightness(0.3, seed=6),
        keras.layers.RandomHue(0.3, seed=7),
        keras.layers.Dropout(0.5, seed=8),
    ]
    seeds = [variable.value for layer in stack for variable in layer.variables]
    spec = tf.TensorSpec([None, 30, 41, 3])
    check_export(
        tmp_path, lambda x: [layer(x, training=True) for layer in stack], spec, PHOTOS, PHOTOS, tracked=seeds
    )
