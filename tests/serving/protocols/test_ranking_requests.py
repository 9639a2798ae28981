"""Shared inputs and ragged tensors, by each protocol that can carry them."""

import functools
import json

import numpy as np
import pytest
from oracle import assert_same, strings, tf
from serving import harness, models, open_inference
from serving.harness import floats

import unflow
from unflow import formats, proto
from unflow.proto import serving as pb

USER = {"history": strings([[b"%d" % n for n in range(8)]]), "age": floats(31)}
ITEMS = {"item": strings([b"item %d" % n for n in range(200)])}
TOKENS = [[1.5, 2.0], [], [-3.0]]


@models.exported
def ranker(tf):
    """It has enough strings to get the packed plan, and takes no single row by broadcasting."""
    history, item = tf.placeholder(tf.string, [None, 8]), tf.placeholder(tf.string, [None])
    age, table = tf.placeholder(tf.float32, [None]), tf.Variable(np.random.default_rng(0).random(50, "f"))
    seen, wanted = (tf.gather(table, tf.strings.to_hash_bucket_fast(x, 50)) for x in (history, item))
    score = tf.reduce_sum(tf.concat([seen, wanted[:, None], age[:, None]], 1) * np.arange(10, dtype="f"), 1)
    return {"serving_default": ({"history": history, "item": item, "age": age}, {"score": score})}


@models.exported
def lists_in(tf):
    """TensorFlow 1 exports a ragged input as one."""
    clicks, item = tf.ragged.placeholder(tf.int64, 1, []), tf.placeholder(tf.int64, [None])
    points, deep = tf.ragged.placeholder(tf.float32, 1, [2]), tf.ragged.placeholder(tf.string, 2, [])
    sparse = tf.sparse_placeholder(tf.int64, [None, None])
    return {
        "serving_default": (
            {"clicks": clicks, "item": item},
            {"y": tf.stack([tf.reduce_sum(clicks, 1), item], 1)},
        ),
        "points": ({"x": points}, {"y": -points}),
        "deep": ({"x": deep}, {"y": deep.with_flat_values(deep.flat_values + "!")}),
        "sparse": ({"x": sparse}, {"y": sparse.values}),
    }


@functools.cache
def module():
    """TensorFlow 2 exports it as its values and its row splits."""
    found, ragged, vector = tf.Module(), tf.RaggedTensorSpec, functools.partial(tf.TensorSpec, [None])

    @tf.function(input_signature=[ragged([None, None], tf.float32), vector(tf.string, "text")])
    def both(tokens, text):
        return {"twice": tokens * 2, "sum": tf.reduce_sum(tokens, 1), "words": tf.strings.split(text)}

    found.both = both
    found.deep = tf.function(lambda x: {"y": x + 1}, input_signature=[ragged([None] * 3, tf.int32)])
    found.chance = tf.function(lambda x, x_1: {"y": x * x_1}, input_signature=[vector(tf.int64)] * 2)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranking")


@pytest.fixture(scope="module")
def server(folder):
    signatures = {"serving_default": module().both, "nested": module().deep, "by_chance": module().chance}
    tf.saved_model.save(module(), str(folder / "parts"), signatures)
    logged = f'logging_config {{ log_collector_config {{ filename_prefix: "{folder}/logs/log" }}'
    logged += " sampling_config { sampling_rate: 1 } }"
    served = {"ranker": ranker(), "logged": (ranker(), logged), "plain": ranker(), "lists": lists_in()}
    (folder / "config").write_text(models.config(**served, parts=folder / "parts", counter=models.counter()))
    shared = ["ranker=history,age", "ranker=agee", "logged=history,age", "clicks"]
    flags = ["--max-request-mb=1", *(f"--shared-input={each}" for each in shared)]
    with harness.serve("--config", folder / "config", *flags) as running:
        yield running
        assert "unexpected" not in running.log


def in_full():
    return {name: x.repeat(len(ITEMS["item"]), 0) for name, x in USER.items()} | ITEMS


@functools.cache
def scores():
    """TensorFlow's, for the repeated rows."""
    function = (loaded := tf.saved_model.load(str(ranker()))).signatures["serving_default"]
    return loaded and function(**{name: tf.constant(x) for name, x in in_full().items()})["score"].numpy()


def client(server, form, model):
    return unflow.Client(form.format(url=server.url, grpc=server.grpc_address, model=model))


CLIENTS = EAS, REST, GRPC = "{url}/api/predict/{model}", "{url}/v1/models/{model}", "grpc://{grpc}/{model}"


def call(server, form, model, inputs):
    """The outputs, or else the error's text."""
    if form in open_inference.FORMS:
        return open_inference.infer(server, form, model, inputs)
    try:
        with client(server, form, model) as service:
            return service.predict(inputs)
    except unflow.InputError as error:
        return str(error)


@pytest.mark.parametrize("form", [*CLIENTS, *open_inference.FORMS])
class TestEveryProtocol:
    def test_a_shared_input_may_come_once_or_in_full(self, server, form):
        for inputs in (USER | ITEMS, in_full(), in_full() | {"age": USER["age"]}):
            assert_same(call(server, form, "ranker", inputs)["score"], scores())

    def test_unequal_batch_sizes_get_an_error_that_names_the_inputs(self, server, form):
        assert "'item' has 200; 'age', 'history' have 1" in call(server, form, "plain", USER | ITEMS)
        error = call(server, form, "ranker", USER | ITEMS | {"age": floats(1, 2)})
        assert "'age' has 2 and 'item' has 200" in error

    def test_the_size_limit_counts_the_repeated_rows(self, server, form):
        long = {"history": strings([[b"a" * 1000] * 8])}
        assert "once for each of 200 rows, are over the limit" in call(
            server, form, "ranker", USER | ITEMS | long
        )


def test_only_the_first_instance_needs_the_shared_inputs(server):
    rows = [{"item": item.decode()} for item in ITEMS["item"]]
    rows[0] |= {"history": list("01234567"), "age": 31}
    assert_same(np.float32(server.rest("ranker:predict", {"instances": rows})[1]["predictions"]), scores())
    headers = {
        "Content-Type": "application/jsonlines",
        "X-Amzn-SageMaker-Custom-Attributes": "tfs-model-name=ranker",
    }
    response = server.http("/invocations", "\n".join(map(json.dumps, rows)), headers)
    assert_same(np.float32(json.loads(response.data)["predictions"]), scores())
    assert "instance 1: missing input 'age'" in server.rest("plain:predict", {"instances": rows})[1]["error"]
    rows[7]["age"] = 50
    error = server.rest("ranker:predict", {"instances": rows})[1]["error"]
    assert "instance 7: the shared input 'age' must be in the first instance alone, or in all" in error


def test_a_name_that_a_model_lacks_is_reported(server):
    assert "model 'ranker': there is no input 'agee' to share: did you mean 'age'?" in server.log


def test_the_prediction_log_holds_the_repeated_rows(server, folder):
    assert_same(call(server, GRPC, "logged", USER | ITEMS)["score"], scores())
    harness.until(lambda: 'outcome="written"' in server.http("/metrics").data.decode())
    [record] = [each for file in (folder / "logs").glob("log*") for each in formats.read_records(file)]
    logged = pb.PredictionLog.FromString(record).predict_log.request.inputs
    for name, x in in_full().items():
        np.testing.assert_array_equal(proto.to_array(logged[name]), x, strict=True)


def test_a_stream_updates_state_in_order_though_other_requests_lie_between(server):
    requests = [
        open_inference.as_message(name, {"delta": np.float32(1)}) for name in ("counter", "absent") * 50
    ]
    replies = open_inference.stream(server, requests)[::2]
    counts = [open_inference.arrays_of_message(reply.infer_response)["count"] for reply in replies]
    assert counts == list(range(1, 51))


def as_lists(value):
    return json.loads(
        json.dumps(
            value.to_list() if hasattr(value, "to_list") else value.numpy().tolist(), default=bytes.decode
        )
    )


@pytest.mark.parametrize("signature", ["serving_default", "both"])
def test_ragged_inputs_and_outputs_are_nested_lists(server, signature):
    inputs = {"tokens": TOKENS, "text": ["a b", "é", ""]}
    outputs = module().both(tf.ragged.constant(TOKENS), tf.constant(inputs["text"]))
    wanted = {name: as_lists(value) for name, value in outputs.items()}
    assert server.rest("parts:predict", {"signature_name": signature, "inputs": inputs}) == (
        200,
        {"outputs": wanted},
    )
    given, rows = ([dict(zip(each, row)) for row in zip(*each.values())] for each in (inputs, wanted))
    assert server.rest("parts:predict", {"signature_name": signature, "instances": given}) == (
        200,
        {"predictions": rows},
    )


def test_the_parts_of_a_ragged_input_may_still_be_sent(server):
    inputs = {"tokens": [1.5, 2, -3], "tokens_1": [0, 2, 2, 3], "text": ["", "", ""]}
    assert server.rest("parts:predict", {"inputs": inputs})[1]["outputs"]["sum"] == [3.5, 0, -3]


@pytest.mark.parametrize(
    ("model", "signature", "x", "y"),
    [
        ("parts", "nested", [[[1], []], [], [[2, 3]]], [[[2], []], [], [[3, 4]]]),
        ("parts", "nested", [[], []], [[], []]),
        ("lists", "points", [[[1, 2], [3, 4]], []], [[[-1, -2], [-3, -4]], []]),
        ("lists", "points", [[]], [[]]),
        ("lists", "deep", [[["a", {"b64": "/w=="}], []]], [[["a!", {"b64": "/yE="}], []]]),
        (
            "lists",
            "points",
            [[[1, 2]] * 20_000, [[3, 4]] * 20_001],
            [[[-1, -2]] * 20_000, [[-3, -4]] * 20_001],
        ),
    ],
    ids=["two axes", "no values", "vectors", "no vectors", "strings", "a large body"],
)
def test_a_lone_ragged_input_needs_no_name(server, model, signature, x, y):
    for given, answer in (("inputs", "outputs"), ("instances", "predictions")):
        assert server.rest(f"{model}:predict", {"signature_name": signature, given: x}) == (200, {answer: y})


def test_a_ragged_input_may_be_shared(server):
    inputs = {"clicks": [[1, 2, 3]], "item": [7, 8]}
    assert server.rest("lists:predict", {"inputs": inputs}) == (200, {"outputs": [[6, 7], [6, 8]]})


@pytest.mark.parametrize(
    ("model", "signature", "inputs", "words"),
    [
        (
            "parts",
            "nested",
            [[1, 2], [3]],
            "input 'x': it is ragged int32 [?, ?, ?], so it must be lists that are nested 3 deep",
        ),
        ("parts", "nested", [[[[1]]]], "nested 3 deep"),
        ("parts", "nested", [[["a"]]], "it takes int32, but has a string"),
        ("parts", "by_chance", {"x": [[1], [2]]}, "missing input 'x_1'"),
        ("lists", "points", [[[1, 2], [3]]], "differ in size"),
        ("lists", "sparse", [[1]], "is sparse"),
    ],
)
def test_lists_that_do_not_fit_are_refused(server, model, signature, inputs, words):
    status, reply = server.rest(f"{model}:predict", {"signature_name": signature, "inputs": inputs})
    assert status == 400 and words in reply["error"]


def test_the_client_sends_and_receives_ragged_tensors_by_rest(server):
    x = unflow.Ragged([[1, 2], [3, 4]], [0, 0, 2])
    y = client(server, REST, "lists").predict({"x": x}, "points")["y"]
    assert_same(y.values, np.float32([[-1, -2], [-3, -4]]))
    assert y.row_splits.tolist() == x.row_splits
    with pytest.raises(unflow.InputError, match="row_splits must rise"):
        client(server, REST, "lists").predict({"x": unflow.Ragged(x.values, [0, 1])}, "points")
    with pytest.raises(unflow.InputError, match="only the REST API"):
        client(server, GRPC, "lists").predict({"x": x}, "points")


@pytest.mark.parametrize("form", [EAS, GRPC, "json", "raw"])
def test_other_protocols_point_to_rest_for_a_ragged_output(server, form):
    inputs = {"tokens": floats(1), "tokens_1": np.int64([0, 1]), "text": strings([b"a"])}
    assert "/v1/models" in call(server, form, "parts", inputs)


def test_shared_and_ragged_inputs_pass_through_batching(folder):
    (folder / "batched").write_text(models.config(ranker=ranker(), lists=lists_in()))
    flags = ["--max-batch=256", "--shared-input=age,history"]
    with harness.serve("--config", folder / "batched", *flags) as server:
        assert_same(call(server, EAS, "ranker", USER | ITEMS)["score"], scores())
        inputs = {"clicks": [[1, 2], []], "item": [7, 8]}
        assert server.rest("lists:predict", {"inputs": inputs}) == (200, {"outputs": [[3, 7], [0, 8]]})
