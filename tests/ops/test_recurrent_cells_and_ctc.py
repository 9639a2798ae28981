"""Block cells, CTC and the other ops along a sequence, against TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import MODES, as_model, check, load_graph

import unflow

raw = tf.raw_ops
seeds = st.integers(0, 2**16)
lengths = st.lists(st.integers(0, 7), min_size=1, max_size=3).map(np.int32)


def normals(seed, *shapes, dtype=np.float32):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


@given(seeds, st.booleans(), st.sampled_from([-1, 0.5]), st.integers(1, 3))
def test_lstm_cells_match(seed, peephole, clip, steps):
    def build(x, *inputs):
        names = ["cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"]
        options = dict(zip(names, inputs), use_peephole=peephole, cell_clip=clip)
        blocks = [op(seq_len_max=steps, x=x, **options) for op in (raw.BlockLSTM, raw.BlockLSTMV2)]
        # After the last step, TensorFlow sets only the cell states and the outputs.
        whole = [[block.cs, block.h, [y[:steps] for y in block]] for block in blocks]
        return raw.LSTMBlockCell(x=x[0], forget_bias=0.3, **options), whole

    check(build, *normals(seed, (3, 2, 4), (2, 3), (2, 3), (7, 12), 3, 3, 3, 12))


@pytest.mark.parametrize("steps", [0, 2, 5, 6])
def test_a_block_lstm_takes_its_length_from_the_request(steps):
    names = ["cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"]
    weights = dict(zip(names, normals(0, (2, 3), (2, 3), (7, 12), 3, 3, 3, 12)))

    def build(x, steps):
        block = raw.BlockLSTM(seq_len_max=steps, x=x, **weights)
        return block.cs, block.h

    if steps <= 5:
        check(build, *normals(1, (5, 2, 4)), np.int64(steps))
    else:  # TensorFlow would read past the input.
        with pytest.raises(unflow.Error, match="seq_len_max must be from 0 to 5, not 6"):
            as_model(build, (tf.float32, [None, 2, 4]), (tf.int64, []))(*normals(1, (5, 2, 4)), steps)


@pytest.mark.parametrize("bias_size", [3, 1])
def test_gru_cell_matches_and_does_not_broadcast_its_bias(bias_size):
    def build(*inputs):
        return raw.GRUBlockCell(**dict(zip(["x", "h_prev", "w_ru", "w_c", "b_ru", "b_c"], inputs)))

    check(build, *normals(0, (2, 4), (2, 3), (7, 6), (7, 3), 6, bias_size), fails=bias_size != 3)


@given(seeds, lengths, st.booleans(), st.sampled_from([-1, 0, 2]))
def test_greedy_decoding_matches(seed, lengths, merge, blank):
    def build(x, n):
        return raw.CTCGreedyDecoder(inputs=x, sequence_length=n, merge_repeated=merge, blank_index=blank)

    check(build, normals(seed, (6, len(lengths), 3))[0].round(), lengths, fails=bool(lengths.max() > 6))


@given(seeds, lengths, st.integers(2, 6), st.integers(1, 9), st.integers(1, 2), st.booleans())
def test_beam_search_keeps_the_same_prefixes(seed, lengths, classes, width, paths, merge):
    def build(x, n):
        options = {"beam_width": width, "top_paths": paths, "merge_repeated": merge}
        return raw.CTCBeamSearchDecoder(inputs=x, sequence_length=n, **options)

    check(build, *normals(seed, (7, len(lengths), classes)), lengths, fails=...)


def test_greedy_decoding_passes_over_nan_unless_it_comes_first():
    x = np.random.default_rng(0).choice(np.float32([0, 1, 2, -np.inf, np.nan]), (3, 40, 4))
    check(lambda x, n: raw.CTCGreedyDecoder(inputs=x, sequence_length=n), x, np.full(40, 3, np.int32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("values", [[0, 1], [0.5, 2, -1.25, -np.inf]], ids=["ties", "masked"])
@pytest.mark.parametrize("width", [2, 5, 40])
def test_beam_search_treats_ties_and_impossible_labels_as_tensorflow_does(width, values, dtype):
    x = np.random.default_rng(width).choice(np.array(values, dtype), (9, 60, 4))
    x[0], x[..., 0] = x[0].clip(-3), x[..., 0].clip(-3)  # So that there are always two paths.
    steps = np.full(60, 9, np.int32)
    check(lambda x, n: tf.nn.ctc_beam_search_decoder(x, n, width, 2), x, steps, modes=["eager"])


def test_a_narrow_beam_over_long_sequences_prunes_as_tensorflow_does():
    [x] = normals(0, (40, 30, 6))
    check(lambda x, n: tf.nn.ctc_beam_search_decoder(x, n, 5, 3), x, np.full(30, 40, np.int32))


@given(
    seeds, st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=2, max_size=2), st.data()
)
def test_ctc_loss_and_its_gradient_match(seed, labels, data):
    names = "preprocess_collapse_repeated", "ctc_merge_repeated", "ignore_longer_outputs_than_inputs"
    options = {name: data.draw(st.booleans()) for name in names}

    def build(x, indices, values, n):
        return raw.CTCLoss(
            inputs=x, labels_indices=indices, labels_values=values, sequence_length=n, **options
        )

    indices = np.int64([(i, j) for i, row in enumerate(labels) for j in range(len(row))]).reshape(-1, 2)
    steps = np.int32([5, data.draw(st.integers(0, 4))])
    check(build, *normals(seed, (5, 2, 4)), indices, np.int32(labels[0] + labels[1]), steps, fails=...)


@pytest.mark.parametrize("labels", [[1, 1], [1, 3]])
def test_collapsed_and_blank_labels_need_steps_too(labels):
    def build(x):
        labelled = {"labels_indices": [[0, 0], [0, 1]], "labels_values": labels}
        return raw.CTCLoss(inputs=x, **labelled, sequence_length=[1], preprocess_collapse_repeated=True)

    check(build, *normals(0, (2, 1, 4)), fails=True)


@given(st.lists(st.integers(-3, 3), max_size=8), st.sampled_from([np.float32, np.float64]))
def test_isotonic_regression_finds_the_same_runs(row, dtype):
    check(lambda x: raw.IsotonicRegression(input=x, output_dtype=dtype), np.array([row, row[::-1]], dtype))


def gather_tree(name, mode, *inputs):
    """TensorFlow no longer has the op, so it takes the place of an AddN."""
    with tf.Graph().as_default() as graph:
        feeds = [tf.compat.v1.placeholder(tf.int32, name=f"x{i}") for i in range(4)]
        tf.add_n(feeds, "beams")
    definition = graph.as_graph_def()
    definition.node[-1].op = name
    graph.as_graph_def = lambda: definition
    return load_graph(graph, mode).run(["beams:0"], {f.name: np.int32(x) for f, x in zip(feeds, inputs)})[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["GatherTree", "Addons>GatherTree"])
def test_gather_tree_follows_parents_and_fills_with_the_end_token(name, mode):
    ids, parents = (
        np.arange(1, 13).reshape(4, 1, 3),
        np.array([[[0, 0, 0]], [[0, 1, 1]], [[2, 1, 2]], [[-1, -1, -1]]]),
    )
    beams = gather_tree(name, mode, ids, parents, [3], 5)
    assert beams[:, 0].T.tolist() == [[2, 6, 7, 5], [2, 5, 5, 5], [2, 6, 9, 5]]
    with pytest.raises(unflow.Error, match="parent id"):
        gather_tree(name, mode, ids, parents, [4], 5)
