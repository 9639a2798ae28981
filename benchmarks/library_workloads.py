"""Architectures as other libraries build them: `python library_workloads.py FOLDER [NAME...]`.

Their first measurement gives unflow's headline figure. Once they have been profiled, replace them before
measuring that anew. Weights are random, and nothing is downloaded. `run` installs the libraries.
"""

import importlib.util
import os
import sys
from unittest import mock

import numpy as np
import workloads
from workloads import floats, keras, rng, tf, workload

os.environ["DDE_BACKEND"] = "tensorflow.compat.v1"
FIRST_TEN = set(workloads.WORKLOADS)


def skip_set_up(*packages):
    """Lets a package's modules be imported without its `__init__`, which imports all or asks the network."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def export(path, model, answer, request, *, open_axes=1):
    """Export `answer(**inputs)`, with so many leading sizes of each input left open."""
    sample = {name: tf.constant(x) for name, x in request(2).items()}
    answer(**sample)
    specs = {
        name: tf.TensorSpec(
            [None if axis < open_axes else size for axis, size in enumerate(x.shape)], x.dtype, name
        )
        for name, x in sample.items()
    }
    module = tf.Module()
    module.weights = list(model.variables)
    tf.saved_model.save(module, path, tf.function(answer).get_concrete_function(**specs))
    return request


def images(*shape):
    return lambda n: {"pixels": floats(n, *shape)}


def export_user_tower(path, kind, **options):
    """The half of a DeepMatch model that runs for each request, on histories of up to 50 items."""
    skip_set_up("deepctr", "deepmatch")
    from deepctr.feature_column import SparseFeat, VarLenSparseFeat
    from deepmatch import utils

    utils.get_item_embedding = lambda *given: None  # The other half, which needs TensorFlow 1.
    from deepmatch import models

    items, profile = SparseFeat("item", 20000, 32), [SparseFeat(name, 5000, 16) for name in ("user", "city")]
    history = VarLenSparseFeat(
        SparseFeat("hist_item", 20000, 32, embedding_name="item"), 50, "mean", "hist_len"
    )
    sampler = utils.NegativeSampler("uniform", 5, "item")
    whole = getattr(models, kind)([*profile, history], [items], sampler_config=sampler, **options)
    model = keras.Model(whole.user_input, whole.user_embedding)
    for weights in (each for each in model.weights if "embeddings" in each.name):
        weights.assign(floats(*weights.shape) / 4)

    def request(n):
        lengths = rng.integers(1, 51, (n, 1), np.int32)
        ids = {column.name: rng.integers(1, 5000, (n, 1), np.int32) for column in profile}
        seen = rng.integers(1, 20000, (n, 50), np.int32) * (np.arange(50) < lengths)
        return ids | {"hist_item": seen, "hist_len": lengths}

    return export(path, model, lambda **x: {"interests": model(x)}, request)


@workload(1, 256)
def mind(path):
    """Its routing starts from fixed numbers in place of random ones, so that answers can be compared."""
    start = floats(50, 4, 1)
    with mock.patch.object(
        tf.compat.v1, "truncated_normal", lambda shape, **_: tf.broadcast_to(start, shape)
    ):
        return export_user_tower(path, "MIND", k_max=4, user_dnn_hidden_units=(128, 32))


@workload(1, 256)
def comirec(path):
    return export_user_tower(path, "ComiRec", k_max=4, user_dnn_hidden_units=(128, 32))


def keras_ocr(module):
    skip_set_up("keras_ocr")
    for unused in ("cv2", "efficientnet", "efficientnet.tfkeras", "keras_ocr.tools"):
        sys.modules[unused] = mock.MagicMock()
    return importlib.import_module(f"keras_ocr.{module}")


@workload(1, 8)
def crnn(path):
    """A reader of words, with its spatial transformer."""
    library = keras_ocr("recognition")
    _, model, *_ = library.build_model(library.DEFAULT_ALPHABET, **library.DEFAULT_BUILD_PARAMS)
    workloads.calibrated(model, floats(4, 31, 200, 1))
    return export(path, model, lambda pixels: {"letters": model(pixels)}, images(31, 200, 1))


@workload(1)
def craft(path):
    """A detector of text, for pictures of any size."""
    model = workloads.calibrated(keras_ocr("detection").build_keras_model(), floats(2, 128, 128, 3))
    return export(path, model, lambda pixels: {"maps": model(pixels)}, images(256, 256, 3), open_axes=3)


def export_speech(path, build):
    """An encoder of TensorFlowASR after its log-mel front end, on five seconds of speech."""
    skip_set_up("tensorflow_asr")
    vars(sys.modules["tensorflow_asr"]).update(keras=keras, tf=tf)
    as_keras = {
        name.replace("tf_", "", 1): x for name, x in sys.modules.items() if name.startswith("tf_keras")
    }
    with mock.patch.dict(sys.modules, as_keras):
        skip_set_up(*(f"tensorflow_asr.{name}" for name in ("models", "models.layers", "models.encoders")))
        from tensorflow_asr.models.layers.feature_extraction import FeatureExtraction

        model = tf.Module()
        model.features, model.encoder = FeatureExtraction(), build()

        def answer(samples):
            features, lengths = model.features(
                (samples, tf.fill(tf.shape(samples)[:1], tf.shape(samples)[1]))
            )
            return {"frames": model.encoder((features, lengths, None))[0]}

        return export(path, model, answer, lambda n: {"samples": floats(n, 80000) / 8}, open_axes=2)


@workload(1)
def conformer(path):
    def build():
        from tensorflow_asr.models.encoders.conformer import ConformerEncoder
        from tensorflow_asr.models.layers.subsampling import Conv2dSubsampling

        layers = {"filters": [144] * 2, "kernels": [3] * 2, "strides": [2] * 2, "paddings": ["causal"] * 2}
        layers |= {"norms": ["batch"] * 2, "activations": ["swish"] * 2}
        return ConformerEncoder(
            {"class_name": keras.utils.get_registered_name(Conv2dSubsampling), "config": layers}, num_blocks=8
        )

    return export_speech(path, build)


@workload(1)
def contextnet(path):
    def build():
        from tensorflow_asr.models.encoders.contextnet import ContextNetEncoder

        first = {"nlayers": 1, "kernel_size": 5, "filters": 256, "strides": 1, "residual": False}
        rest = [first | {"nlayers": 5, "strides": stride, "residual": True} for stride in (1, 2, 1, 2, 1, 1)]
        return ContextNetEncoder([first, *rest])

    return export_speech(path, build)


def model_garden(module):
    skip_set_up(
        "official.core", "official.vision", "official.vision.modeling", "official.vision.modeling.backbones"
    )
    skip_set_up("official.vision.modeling.layers")
    sys.modules["official.nlp.modeling"] = mock.Mock(
        **{"layers.TransformerEncoderBlock": object, "layers.TransformerScaffold": object}
    )
    return importlib.import_module(f"official.{module}")


@workload(1)
def spinenet(path):
    """The backbone of a mobile detector, which mixes its scales."""
    specs = keras.layers.InputSpec(shape=[None, 256, 256, 3])
    model = model_garden("vision.modeling.backbones.spinenet_mobile").SpineNetMobile(
        specs, endpoints_num_filters=48
    )
    workloads.calibrated(model, floats(4, 256, 256, 3))
    return export(
        path, model, lambda pixels: {f"p{k}": x for k, x in model(pixels).items()}, images(256, 256, 3)
    )


@workload(1)
def attention_unet(path):
    from keras_unet_collection import models

    model = models.att_unet_2d((192, 192, 3), [32, 64, 128, 256], 4, batch_norm=True, unpool="bilinear")
    workloads.calibrated(model, floats(2, 192, 192, 3))
    return export(path, model, lambda pixels: {"classes": model(pixels)}, images(192, 192, 3))


@workload(1, 64)
def kalman_filter(path):
    """Fifty observations of a body that moves in space, in float64."""
    import tensorflow_probability as tfp

    def noise(size, scale):
        return tfp.distributions.MultivariateNormalDiag(scale_diag=np.full(size, scale))

    motion, sensor = (
        tf.linalg.LinearOperatorFullMatrix(x) for x in (np.eye(6) + np.eye(6, k=3) / 10, np.eye(3, 6))
    )
    model = tfp.distributions.LinearGaussianStateSpaceModel(
        50, motion, noise(6, 0.1), sensor, noise(3, 0.5), noise(6, 1.0)
    )

    def answer(positions):
        likelihoods, states, *_ = model.forward_filter(positions)
        return {"likelihoods": likelihoods, "states": states}

    return export(path, model, answer, lambda n: {"positions": rng.standard_normal((n, 50, 3))})


# It comes last, since DeepXDE switches the process to TensorFlow 1.
@workload(1, 2000)
def elasticity(path):
    """A network for each field of a plate, in float64, with the residuals of its balance of forces."""
    import deepxde

    deepxde.config.set_default_float("float64")

    def build():
        model = deepxde.nn.PFNN([2, *[[40] * 5] * 4, 5], "tanh", "Glorot uniform")
        model.build()
        slopes = [[deepxde.grad.jacobian(model.y, model.x, i, j) for j in (0, 1)] for i in range(5)]
        forces = slopes[2][0] + slopes[4][1], slopes[4][0] + slopes[3][1]
        stresses = model.y[:, 4:] - (slopes[0][1] + slopes[1][0]) / 2
        return {"points": model.x}, {"fields": model.y, "residuals": tf.concat([*forces, stresses], 1)}

    workloads.export_v1(path, build)
    return lambda n: {"points": rng.random((n, 2))}


if __name__ == "__main__":
    workloads.main([name for name in workloads.WORKLOADS if name not in FIRST_TEN])
