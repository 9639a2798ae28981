import itertools
import json
from html.parser import HTMLParser

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.client import timeline
from tools.small_models import HOSTILE, freeze, old_graph, save_v1, signature, v1, weights

import unflow
from unflow import example, proto
from unflow.compiler.backends.onnx.backend import OnnxRuntime


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with old_graph():
        x = v1.placeholder(tf.float32, [None, 16, 16, 8])
        with tf.name_scope("tower"):
            image = tf.nn.conv2d(x, weights(3, 3, 8, 16), 1, "SAME", name="conv")
            image = tf.nn.relu(image * weights(16) + 1)
            row = tf.matmul(tf.reshape(image, [-1, 4096]), weights(4096, 5), name="dense")
        with tf.name_scope("text"):
            text = tf.reshape(tf.as_string(row, scientific=True, name="print"), [-1], name="flat")
        signatures = {"serving_default": signature({HOSTILE: x}, {"text": text})}
        return save_v1(tmp_path_factory.mktemp("model"), signatures)


@pytest.mark.parametrize(("disabled", "place"), [("", "host"), ("tiled_code", "onnxruntime")])
def test_time_and_memory_go_to_the_models_own_nodes_and_scopes(model, disabled, place, monkeypatch):
    monkeypatch.setenv("UNFLOW_DISABLE", disabled)
    found = unflow.profile(model, {HOSTILE: np.ones((2, 16, 16, 8))}, runs=3)
    nodes = {node.name: node for node in found.nodes}
    assert not found.made_up_inputs and found.runs == 3
    assert (nodes["tower/conv"].op, nodes["tower/conv"].places) == ("Conv2D", [place])
    assert any("conv" in kernel.lower() for kernel in nodes["tower/conv"].kernels)
    assert (nodes["tower/dense"].output_bytes, nodes["text/print"].places) == (2 * 5 * 4, ["host"])
    assert {scope.name for scope in found.scopes} == {"tower", "text"}
    assert sum(scope.seconds for scope in found.scopes) == pytest.approx(found.kernel_seconds)
    assert found.weight_bytes == pytest.approx((3 * 3 * 8 * 16 + 4096 * 5) * 4, abs=256)
    assert 2 * 4096 * 4 <= found.peak_bytes <= 3 * 2 * 4096 * 4


def test_the_timed_calls_run_on_the_final_back_end(model, monkeypatch):
    monkeypatch.setattr(OnnxRuntime, "compile", lambda *_: pytest.fail("the stand-in was compiled"))
    assert not unflow.profile(model, {HOSTILE: np.ones((2, 16, 16, 8))}, runs=3).fallbacks


def test_tensorflows_timeline_reads_the_run_metadata(model, tmp_path, command):
    assert command("profile", model, "--runs", 2, "--batch", 3, "--run-metadata", tmp_path / "run.pb")[0] == 0
    stored = (tmp_path / "run.pb").read_bytes()
    metadata = v1.RunMetadata.FromString(stored)
    metadata.DiscardUnknownFields()
    assert metadata.ByteSize() == len(stored)
    events = json.loads(timeline.Timeline(metadata.step_stats).generate_chrome_trace_format(show_memory=True))
    ops = {e["args"]["name"]: e["name"] for e in events["traceEvents"] if e["ph"] == "X"}
    assert (ops["tower/conv"], ops["text/print"]) == ("Conv2D", "AsString")
    [dense] = [
        each for each in metadata.step_stats.dev_stats[0].node_stats if each.node_name == "tower/dense"
    ]
    described = dense.output[0].tensor_description
    assert (described.dtype, tf.TensorShape(described.shape)) == (tf.float32, [3, 5])
    assert described.allocation_description.requested_bytes == 60
    costs = {node.name: node for node in metadata.cost_graph.node}
    assert len(costs) == len(metadata.cost_graph.node)
    [printed], [flat] = costs["text/print"].output_info, costs["text/flat"].output_info
    assert (printed.alias_input_port, flat.alias_input_port) == (-1, 0)
    assert (flat.dtype, tf.TensorShape(flat.shape)) == (tf.string, [15])
    assert costs["text/print"].input_info[0].preceding_node == costs["tower/dense"].id


def test_a_loops_nodes_count_each_round_in_the_trace(tmp_path, command):
    with old_graph() as graph:
        x = v1.placeholder(tf.float32, [], "x")
        tf.identity(
            v1.while_loop(lambda y: y < 100, lambda y: tf.multiply(y, 2, name="twice"), [x]), name="y"
        )
    (tmp_path / "in.json").write_text('{"x": 1}')
    arguments = ("--input", tmp_path / "in.json", "--runs", 2, "--trace", tmp_path / "trace.json", "--json")
    report = command("profile", freeze(tmp_path / "graph.pb", graph), *arguments)[1]
    assert {node["name"]: node["calls"] for node in report["nodes"]}["while/twice"] == 7
    spans = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert [span["name"] for span in spans].count("while/twice") == 7
    assert all(a["ts"] + a["dur"] == pytest.approx(b["ts"]) for a, b in itertools.pairwise(spans))


def test_names_stay_text_in_the_terminal_and_on_the_page(tmp_path, command):
    with old_graph() as graph:
        tf.exp(v1.placeholder(tf.float32, [None], "x"), name="y")
    graph_def = graph.as_graph_def()
    graph_def.node[1].name = name = f'"onclick="x/{HOSTILE}$title'
    (tmp_path / "graph.pb").write_bytes(graph_def.SerializeToString())
    text = command("profile", tmp_path / "graph.pb", "--runs", 1, "--html", tmp_path / "page.html")[1]
    assert "\x1b" not in text and "made up from the signature" in text
    tags, words = set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.update([tag, *dict(attributes)])

        def handle_data(self, data):
            words.append(data)

    Reader().feed((tmp_path / "page.html").read_text())
    assert tags.isdisjoint({"script", "onclick", "src", "href"})
    assert name.replace("\x1b", r"\x1b") in words


def test_a_file_is_not_overwritten_unasked(tmp_path, command):
    (tmp_path / "page.html").write_text("mine")
    status, _, error = command("profile", "--example", "--html", tmp_path / "page.html")
    assert (status, (tmp_path / "page.html").read_text()) == (1, "mine") and "--overwrite" in error


def test_examples_images_and_sparse_inputs_are_made_up(tmp_path):
    with old_graph():
        examples, image = v1.placeholder(tf.string, [None]), v1.placeholder(tf.string, [])
        sparse = v1.sparse_placeholder(tf.float32, [None, None])
        features = {"size": tf.io.FixedLenFeature([3], tf.float32), "tags": tf.io.VarLenFeature(tf.int64)}
        outputs = {
            "size": tf.io.parse_example(examples, features)["size"],
            "pixels": tf.io.decode_png(image),
            "dense": tf.sparse.to_dense(sparse),
        }
        inputs = {"examples": examples, "image": image, "sparse": sparse}
        path = save_v1(tmp_path, {"only": signature(inputs, outputs)})
    found = unflow.profile(path, batch=2, runs=1)
    assert found.made_up_inputs and {"ParseExampleV2", "DecodePng", "SparseToDense"} <= found.ops.keys()


def lines_split(x):
    return tf.reshape(v1.string_split(x, "|", skip_empty=False).values, [-1, 5])


def steps_parsed(x):
    lists = {"steps": tf.io.FixedLenSequenceFeature([2], tf.int64)}
    return tf.io.parse_sequence_example(x, {"age": tf.io.FixedLenFeature([], tf.float32)}, lists)[1]["steps"]


@pytest.mark.parametrize(
    ("dtype", "shape", "model"),
    [
        (tf.string, [None], lines_split),
        (tf.string, [None], steps_parsed),
        (tf.string, [None], lambda x: tf.io.decode_csv(x, [[0.0], [0], [""]], ";")[1]),
        (tf.string, None, lambda x: tf.audio.decode_wav(x)[0]),
        (tf.float32, None, lambda x: tf.matmul(x, tf.ones([7, 3]))),
        (tf.float32, None, lambda x: tf.nn.conv2d(x * 2, tf.ones([3, 3, 5, 2]), 1, "VALID")),
        (tf.float32, [None, 3], lambda x: x / v1.placeholder(tf.float32, name="keep_prob")),
    ],
)
def test_made_up_inputs_have_the_form_that_the_ops_need(tmp_path, dtype, shape, model):
    with old_graph() as graph:
        tf.identity(model(v1.placeholder(dtype, shape)), "y")
    assert unflow.profile(freeze(tmp_path / "graph.pb", graph), outputs=["y"], batch=2, runs=1).nodes


def test_without_a_default_signature_the_first_is_profiled(tmp_path):
    with old_graph():
        x = v1.placeholder(tf.float32, [None])
        path = save_v1(tmp_path, {name: signature({"x": x}, {"y": x + 1}) for name in ("b", "a")})
    assert unflow.profile(path, runs=1).signature == "a"


def test_a_loop_that_made_up_inputs_never_end_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("unflow.tools.requests._MADE_UP_SECONDS", 0.1)
    with old_graph() as graph:
        factor = v1.placeholder(tf.float32, [])
        tf.identity(tf.while_loop(lambda x: x > 0.5, lambda x: x * factor, [1.0]), "y")
    with pytest.raises(unflow.InputError, match=r"--input.*deadline"):
        unflow.profile(freeze(tmp_path / "graph.pb", graph))


def test_a_variable_without_a_value_is_not_blamed_on_the_inputs(tmp_path):
    with old_graph() as graph:
        tf.multiply(v1.placeholder(tf.float32, [None]), v1.Variable(2.0, name="w"), "y")
    with pytest.raises(unflow.Error, match=r"^node .* not initialized"):
        unflow.profile(freeze(tmp_path / "graph.pb", graph))


def test_a_model_that_refuses_made_up_inputs_asks_for_real_ones(tmp_path):
    with old_graph() as graph:
        tf.reshape(v1.placeholder(tf.float32, [None]), [7], name="y")
    with pytest.raises(unflow.InputError, match=r"--input.*node 'y'"):
        unflow.profile(freeze(tmp_path / "graph.pb", graph))


def write_eas(path, request):
    message = proto.PredictRequest()
    for name, values in request.items():
        proto.from_array(values, message.inputs[name])
    path.write_bytes(message.SerializeToString())


ROWS = [dict(zip(example.REQUEST, row)) for row in zip(*example.REQUEST.values())]
WRITERS = {
    "plain.json": lambda path, request: path.write_text(json.dumps(request, indent=1), "utf-8-sig"),
    "columns.txt": lambda path, request: path.write_text(json.dumps({"inputs": request})),
    "rows.jsonl": lambda path, _: path.write_text(f"{json.dumps({'instances': ROWS})}\r\n\r\n" * 2),
    "list.json": lambda path, request: path.write_text(json.dumps([request, request])),
    "arrays.npz": lambda path, request: np.savez(path, **request),
    "warm_up.bin": write_eas,
}


@pytest.mark.parametrize("name", WRITERS)
def test_requests_are_read_in_each_format(tmp_path, name):
    WRITERS[name](tmp_path / name, example.REQUEST)
    found = unflow.profile(example.PATH, tmp_path / name, runs=1)
    assert found.inputs == {
        "category": "string [3]",
        "city": "string [3]",
        "interests": "string [3]",
        "price": "float32 [3]",
    }


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"city": ["a"]}', "input 'price' (float32 [?]) is missing"),
        ('{"city": ["a"],}', "line 1 column"),
        ('{"city": 1, "city": 2}', "a key twice"),
        ("city,price\na,1\n", "is not JSON, npz"),
        ("", "is empty"),
    ],
)
def test_a_bad_request_file_gets_a_message_that_names_the_cause(tmp_path, command, content, words):
    (tmp_path / "input").write_text(content)
    status, _, error = command("profile", "--example", "--input", tmp_path / "input")
    assert status == 1 and words in error


@pytest.mark.parametrize(("rows", "place"), [(2, "host"), (3000, "onnxruntime")])
def test_a_product_is_reported_where_its_size_sends_it(tmp_path, rows, place, monkeypatch):
    monkeypatch.setenv("UNFLOW_DISABLE", "tiled_code")
    with old_graph():
        words = v1.placeholder(tf.string, [None])
        vectors = tf.gather(weights(50, 128), tf.strings.to_hash_bucket_fast(words, 50, name="hash"))
        scores = tf.matmul(vectors, weights(128, 128), name="dense")
        path = save_v1(tmp_path, {"serving_default": signature({"words": words}, {"scores": scores})})
    found = unflow.profile(path, {"words": ["a"] * rows}, runs=3, threads=2)
    nodes = {node.name: node for node in found.nodes}
    assert (nodes["hash"].places, nodes["dense"].places) == (["host"], [place])
    assert nodes["dense"].output_bytes == rows * 128 * 4


@pytest.mark.parametrize("content", [b"\x93NUMPY\1\0\x10\0{'descr': ((((((\n", b"PK\3\4 cut short"])
def test_a_damaged_npy_request_is_named(tmp_path, content):
    (tmp_path / "x.npy").write_bytes(content)
    with pytest.raises(unflow.FileError, match=r"x\.npy"):
        unflow.profile(example.PATH, tmp_path / "x.npy")
