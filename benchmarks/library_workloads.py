"""Architectures as other libraries build them: `python library_workloads.py FOLDER [NAME...]`.

Their first measurement gives unflow's headline figure. They have been profiled since, so replace them before
measuring that anew. Weights are random, and nothing is downloaded. `run` installs the libraries.
"""

import os
import sys
import types

import numpy as np
import workloads
from workloads import floats, keras, rng, tf, workload

os.environ |= {"HF_HUB_OFFLINE": "1", "DDE_BACKEND": "tensorflow.compat.v1", "KERAS_BACKEND": "tensorflow"}
# On import, DeepCTR would ask the network for its newest version.
sys.modules["deepctr.utils"] = types.SimpleNamespace(check_version=lambda version: None)
FIRST_TEN = set(workloads.WORKLOADS)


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
    # Keras 3 wraps TensorFlow's variables, and keeps those of its seeds beside the weights.
    module.weights = [x if isinstance(x, tf.Variable) else x.value for x in model.variables]
    tf.saved_model.save(module, path, tf.function(answer).get_concrete_function(**specs))
    return request


def export_ranker(path, kind, embedding_size):
    """A model of DeepCTR on Criteo's columns, with embeddings as large as trained ones."""
    import deepctr.models
    from deepctr.feature_column import DenseFeat, SparseFeat

    sparse = [SparseFeat(f"c{at}", 5000, embedding_size) for at in range(26)]
    dense = [DenseFeat(f"i{at}") for at in range(13)]
    model = getattr(deepctr.models, kind)(sparse + dense, sparse + dense)
    for weights in (each for each in model.weights if "embedding" in each.name):
        weights.assign(floats(*weights.shape) / 4)

    def request(n):
        ids = {column.name: rng.integers(1, 5000, (n, 1), np.int32) for column in sparse}
        return ids | {column.name: floats(n, 1) for column in dense}

    return export(path, model, lambda **x: {"click": model(x)}, request)


@workload(1, 500)
def dcn_mix(path):
    return export_ranker(path, "DCNMix", 16)


@workload(1, 500)
def difm(path):
    return export_ranker(path, "DIFM", 8)


@workload(1000)
def crystal_graph(path):
    """Atoms with twelve neighbours each."""
    from spektral.layers import CrystalConv

    model = keras.layers.Layer()
    model.steps = [CrystalConv() for _ in range(3)]
    model.head = keras.layers.Dense(1)

    def answer(atoms, neighbours, bonds):
        count = tf.shape(atoms, tf.int64)[0]
        edges = tf.stack([tf.repeat(tf.range(count), 12), tf.reshape(neighbours, [-1])], 1)
        adjacency = tf.SparseTensor(edges, tf.ones(tf.shape(edges)[:1]), [count, count])
        for layer in model.steps:
            atoms = layer([atoms, adjacency, tf.reshape(bonds, [-1, 40])])
        return {"energy": model.head(atoms)}

    def request(n):
        neighbours = np.sort(rng.integers(0, n, (n, 12)))
        return {"atoms": floats(n, 64) / 4, "neighbours": neighbours, "bonds": floats(n, 12, 40) / 4}

    return export(path, model, answer, request)


def images(*shape):
    return lambda n: {"pixels": floats(n, *shape)}


def transformer(kind, **config):
    import transformers

    return getattr(transformers, f"TF{kind}Model")(getattr(transformers, f"{kind}Config")(**config))


@workload(1, 8)
def mobilebert(path):
    model = transformer("MobileBert", vocab_size=8000, num_hidden_layers=8, initializer_range=0.04)

    def request(n):
        mask = (np.arange(96) < rng.integers(24, 97, (n, 1))).astype(np.int32)
        return {"input_ids": rng.integers(4, 8000, (n, 96), np.int32) * mask, "attention_mask": mask}

    return export(path, model, lambda **x: {"first": model(**x)[0][:, 0]}, request, open_axes=2)


@workload(1)
def swiftformer(path):
    model = transformer("SwiftFormer")
    return export(path, model, lambda pixels: {"hidden": model(pixels)[0]}, images(3, 224, 224))


@workload(1)
def moonshine(path):
    """The tiny size, on five seconds of speech and twenty tokens."""
    from keras_hub.models import MoonshineBackbone

    model = MoonshineBackbone(8000, 288, 6, 6, 288, 288, 8, 8, partial_rotary_factor=0.9)

    def request(n):
        return {
            "encoder_input_values": floats(n, 80000, 1),
            "encoder_padding_mask": np.ones((n, 80000), bool),
            "decoder_token_ids": rng.integers(0, 8000, (n, 20), np.int32),
            "decoder_padding_mask": np.ones((n, 20), bool),
        }

    return export(path, model, lambda **x: {"hidden": model(x)["decoder_sequence_output"]}, request)


@workload(1, 8)
def parseq(path):
    """The tiny size, which reads a word in a picture."""
    from keras_hub.models import PARSeqBackbone, ViTBackbone

    encoder = ViTBackbone((32, 128, 3), (4, 8), 12, 3, 192, 768, use_class_token=False)
    model = PARSeqBackbone(encoder, 97, 25, 192, 1, 6, 768)

    def request(n):
        tokens = rng.integers(0, 97, (n, 25), np.int32)
        return {"images": floats(n, 32, 128, 3), "token_ids": tokens, "padding_mask": np.ones_like(tokens)}

    return export(path, model, lambda **x: {"letters": model(x)}, request)


@workload(1)
def d_fine(path):
    """The nano size of a detector that is a transformer, with deformable attention."""
    from keras_hub.models import DFineBackbone, HGNetV2Backbone

    common = {"image_shape": (320, 320, 3), "out_features": ["stage3", "stage4"]}
    stages = [[16, 16, 64, 1, 3, 3], [64, 32, 256, 1, 3, 3], [256, 64, 512, 2, 3, 5]]
    features = HGNetV2Backbone(
        depths=[1, 1, 2, 1],
        embedding_size=16,
        hidden_sizes=[64, 256, 512, 1024],
        stem_channels=[3, 16, 16],
        hidden_act="relu",
        use_learnable_affine_block=True,
        stackwise_stage_filters=[*stages, [512, 128, 1024, 1, 3, 5]],
        apply_downsample=[False, True, True, True],
        use_lightweight_conv_block=[False, False, True, True],
        **common,
    )
    encoder = {"encoder_in_channels": [512, 1024], "encoder_hidden_dim": 128, "encoder_ffn_dim": 512}
    encoder |= {"num_encoder_layers": 1, "num_attention_heads": 8, "encode_proj_layers": [1]}
    encoder |= {"hidden_expansion": 0.34, "depth_multiplier": 0.5, "feat_strides": [16, 32]}
    decoder = {"decoder_in_channels": [128, 128], "hidden_dim": 128, "decoder_ffn_dim": 512}
    decoder |= {"num_decoder_layers": 3, "decoder_attention_heads": 8, "decoder_n_points": [6, 6]}
    decoder |= {"num_queries": 300, "learn_initial_query": False, "num_denoising": 0, "eval_idx": -1}
    decoder |= {"num_feature_levels": 2, "num_labels": 80, "lqe_hidden_dim": 64, "num_lqe_layers": 2}
    model = DFineBackbone(features, anchor_image_size=(320, 320), seed=0, **encoder, **decoder, **common)

    def answer(pixels):
        """The queries are pooled, since random weights leave their order to rounding."""
        found = model(pixels)
        scores, boxes = found["intermediate_logits"][:, -1], found["intermediate_reference_points"][:, -1]
        return {"scores": tf.reduce_mean(scores, 1), "boxes": tf.reduce_mean(boxes, 1)}

    return export(path, model, answer, images(320, 320, 3))


@workload(1)
def csp_darknet(path):
    """The small size of YOLO's backbone."""
    from keras_hub.models import CSPNetBackbone

    model = CSPNetBackbone(
        stem_filters=32,
        stem_kernel_size=3,
        stem_strides=2,
        stackwise_depth=[1, 3, 3, 1],
        stackwise_strides=2,
        stackwise_num_filters=[64, 128, 256, 512],
        block_type="dark_block",
        stage_type="cs3",
        block_ratio=0.5,
        activation="silu",
        image_shape=(320, 320, 3),
    )
    return export(path, model, lambda pixels: {"maps": model(pixels)}, images(320, 320, 3))


# It comes last, since DeepXDE switches the process to TensorFlow 1.
@workload(1, 2000)
def fourier_features(path):
    """A physics-informed network in float64, with the residual of the heat equation."""
    import deepxde

    deepxde.config.set_default_float("float64")

    def build():
        model = deepxde.nn.MsFFN([2, 100, 100, 100, 1], "tanh", "Glorot uniform", sigmas=[1, 10])
        model.build()
        slope = deepxde.grad.jacobian(model.y, model.x, j=1)
        residual = slope - 0.01 * deepxde.grad.hessian(model.y, model.x)
        return {"points": model.x}, {"field": model.y, "residual": residual}

    workloads.export_v1(path, build)
    return lambda n: {"points": rng.random((n, 2))}


if __name__ == "__main__":
    workloads.main([name for name in workloads.WORKLOADS if name not in FIRST_TEN])
