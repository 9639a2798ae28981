from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from serving import harness, models
from serving.harness import floats, grpc_request, lists

PARAMETERS = {
    "full": "max_batch_size { value: 4 } batch_timeout_micros { value: 60000000 }",
    "timed": "max_batch_size { value: 4 } batch_timeout_micros { value: 1000 } allowed_batch_sizes: [2, 4]",
    "short": "max_batch_size { value: 1 } max_enqueued_batches { value: 1 } num_batch_threads { value: 1 }",
    "split": "enable_large_batch_splitting { value: true } max_execution_batch_size { value: 2 }",
}


@pytest.fixture(scope="module")
def batched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batched")
    for name, parameters in PARAMETERS.items():
        (models.install(models.toolbox(), folder / name / "1") / "batching_params.pbtxt").write_text(
            parameters
        )
    (folder / "models.config").write_text(models.config(**{name: folder / name for name in PARAMETERS}))
    (folder / "monitoring.config").write_text("prometheus_config { enable: true }")
    flags = [
        f"--model_config_file={folder}/models.config",
        f"--monitoring_config_file={folder}/monitoring.config",
    ]
    with harness.tf_serving(
        *flags, "--enable_batching", "--enable_per_model_batching_parameters=True"
    ) as running:
        yield running


def together(call, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(call, arguments))


def look_up(server, model, signature="by_rows"):
    return lambda ids: server.eas(model, {"ids": np.int32(ids)}, signature)


@contextmanager
def expecting(server, batches, rows):
    """Within the block, the server runs so many batches, with so many rows in all once they are filled up."""
    names = [f"serving:batching_session:processed_batch_size_{kind}{{}}" for kind in ("count", "sum")]
    before = list(map(server.metric, names))
    yield
    assert [server.metric(name) - earlier for name, earlier in zip(names, before)] == [batches, rows]


def test_without_batching_rows_that_affect_one_another_run_alone(server):
    assert together(look_up(server, "toolbox", "look_up"), [[0]] * 8) == [{"y": [10], "rows_in_run": [1]}] * 8


def test_requests_run_as_one_and_each_gets_its_own_rows(batched):
    before = batched.metric("serving:batching_session:input_batch_size_sum{}")
    with expecting(batched, 1, 4):
        answers = together(look_up(batched, "full"), [[2], [0, 1], [1]])
    assert [each["y"] for each in answers] == [[12], [10, 11], [11]]
    assert batched.metric("serving:batching_session:input_batch_size_sum{}") == before + 4


def test_bad_data_fails_only_its_own_request(batched):
    bad, *others = together(look_up(batched, "full"), [[9], [0], [1], [2]])
    assert bad[0] == 400 and [each["y"] for each in others] == [[10], [11], [12]]


def test_a_runaway_loop_fails_only_its_own_request(batched):
    def collatz(ids):
        return batched.grpc("Predict", grpc_request("full", {"ids": np.int32(ids)}, "collatz"), timeout=3)

    endless, finite = together(collatz, [[0, 0], [6, 6]])
    assert endless[0] == "DEADLINE_EXCEEDED" and lists(finite) == {"turns": [8, 8]}


def test_a_full_batch_queue_refuses(batched):
    request = grpc_request("short", {"ids": np.int32([0])}, "collatz")
    codes = [code for code, _ in together(lambda _: batched.grpc("Predict", request, timeout=1.5), range(3))]
    assert sorted(codes) == ["DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"]


def test_outputs_without_a_row_for_each_input_are_not_shared(batched):
    totals = together(lambda x: batched.eas("full", {"x": floats(*x)}, "total"), [[1, 2], [30, 40]])
    assert totals == [{"sum": 3}, {"sum": 70}]


def test_requests_of_different_shapes_are_not_padded(batched):
    shapes = [(1, 2), (1, 3), (2,), ()]
    answers = together(lambda shape: batched.eas("timed", {"x": np.zeros(shape, np.float32)}), shapes)
    assert answers == [{"y": np.full(shape, 2).tolist()} for shape in shapes]


def test_a_batch_is_filled_up_to_an_allowed_size(batched):
    with expecting(batched, 1, 4):
        assert look_up(batched, "timed")([0, 1, 2]) == {"y": [10, 11, 12]}


def test_a_large_request_runs_whole_or_in_pieces(batched):
    with expecting(batched, 0, 0):
        assert look_up(batched, "timed")([1] * 5) == {"y": [11] * 5}
    with expecting(batched, 3, 5):
        assert look_up(batched, "split")([0, 1, 2, 1, 0]) == {"y": [10, 11, 12, 11, 10]}


@pytest.mark.parametrize("model", ["full", "timed", "split"])
def test_requests_whose_rows_affect_one_another_are_not_joined_filled_up_or_split(batched, model):
    answers = together(look_up(batched, model, "look_up"), [[2], [0, 1, 2]])
    assert [each["rows_in_run"] for each in answers] == [[1], [3, 3, 3]]


def with_lines(server, model, signature):
    return lambda lines: server.eas(model, {"lines": np.array(lines, object)}, signature)


def test_one_clients_wrong_number_of_fields_does_not_shift_anothers(batched):
    long, good, short = together(
        with_lines(batched, "full", "fields"), [[b"a,b,c"], [b"d,e", b"f,g"], [b"h"]]
    )
    assert (long[0], good, short[0]) == (400, {"y": [[b"d", b"e"], [b"f", b"g"]]}, 400)


def test_a_request_is_padded_to_its_own_longest_row(batched):
    answers = together(with_lines(batched, "full", "width"), [[b"a,b,c", b"d"], [b"e", b"f"]])
    assert answers == [{"y": [[b"a", b"b", b"c"], [b"d", b"-", b"-"]]}, {"y": [[b"e"], [b"f"]]}]
    split = with_lines(batched, "split", "width")([b"a", b"b", b"c,d"])
    assert split == {"y": [[b"a", b"-"], [b"b", b"-"], [b"c", b"d"]]}


def test_regress_is_batched_too(batched):
    def regress(x):
        return batched.rest("full:regress", {"signature_name": "regress", "examples": [{"x": x}] * 2})[1]

    assert together(regress, [2.0, 4.0]) == [{"results": [3, 3]}, {"results": [4, 4]}]
