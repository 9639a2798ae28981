"""A model's `logging_config`, from the requests of each protocol to `unflow verify --log`."""

import os
import stat
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from serving import harness, models
from serving.harness import floats, grpc_request
from serving.observing.logged import logged, records

import unflow
from unflow import proto
from unflow.formats import prediction_logs, write_records
from unflow.model.requests.reading import read_requests
from unflow.proto import open_inference
from unflow.proto import serving as pb
from unflow.serving import metrics
from unflow.serving.calls import Call
from unflow.serving.observing import log_files
from unflow.serving.observing.prediction_log import PredictionLog
from unflow.serving.servable import Source
from unflow.serving.settings import MIB, Sampling, Settings
from unflow.serving.versions.catalog import Catalog

EXAMPLE = {"features": {"feature": {"x": {"float_list": {"value": [4]}}}}}
ZEROS = {"dtype": proto.DT_FLOAT, "tensor_shape": {"dim": [{"size": 1 << 30}]}}
HUGE = pb.PredictionLog(predict_log={"request": {"inputs": {"x": ZEROS}}})


def test_each_protocol_and_method_is_logged_and_verifies(watched, tmp_path):
    spec = {"name": "toolbox", "signature_name": "regress"}
    given = {"example_list_with_context": {"examples": [{}, {}], "context": EXAMPLE}}
    tasks = [
        {"model_spec": spec | {"signature_name": verb}, "method_name": f"tensorflow/serving/{verb}"}
        for verb in ("classify", "regress")
    ]
    watched.rest("toolbox:predict", {"instances": [1.0]})
    watched.rest("toolbox:predict", {"signature_name": "by_rows", "instances": [99]})  # It fails.
    watched.eas("toolbox", {"x": floats(2), "text": np.array([b"\xff"], object)}, "pair", ["text"])
    watched.grpc("Predict", grpc_request("toolbox", {"x": floats(3), "step": np.float32(2)}, "scale"))
    watched.rest("toolbox:classify", {"signature_name": "classify", "examples": [{"x": 1.0}]})
    watched.grpc("Regress", {"model_spec": spec, "input": given})
    watched.grpc("MultiInference", {"tasks": tasks, "input": given})
    found = logged(prefix := watched.folder / "logs" / "toolbox", 7)
    kinds = sorted(record.WhichOneof("log_type") for record in found)
    assert kinds == ["classify_log"] * 2 + ["predict_log"] * 3 + ["regress_log"] * 2
    assert all(
        [each.value for each in record.regress_log.response.result.regressions] == [4, 4]
        for record in found
        if record.HasField("regress_log")
    )
    report = unflow.verify(models.toolbox(), log=prefix)
    assert report.passed and report.requests == 7

    # TensorFlow reads the files, and a version warms up on them.
    files = [file.path for file in prediction_logs.find(str(prefix))]
    read = [each.numpy() for each in tf.data.TFRecordDataset(files)]
    assert len(read) == 7
    (extra := models.install(models.toolbox(), tmp_path / "1") / "assets.extra").mkdir()
    write_records(extra / "tf_serving_warmup_requests", read)
    Catalog(Settings(self_check=False)).load(Source("m", 1, str(extra.parent), str(extra.parent), 0))


def test_all_workers_write_private_files_for_each_version(watched):
    started = int(time.time())
    harness.on_each_worker(watched, lambda: [watched.offset(f"canary/versions/{each}") for each in (1, 2)])
    logged(prefix := watched.folder / "logs" / "both", 4)
    assert len(prediction_logs.find(str(prefix))) == 4
    assert stat.S_IMODE(prefix.parent.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in prefix.parent.iterdir()} == {0o600}
    metadata = records(f"{prefix}.canary.2")[0].log_metadata
    assert (metadata.model_spec.name, metadata.model_spec.version.value) == ("canary", 2)
    assert (metadata.sampling_config.sampling_rate, metadata.saved_model_tags) == (1, ["serve"])
    assert metadata.timestamp_secs >= started
    assert unflow.verify(models.plus(2), log=f"{prefix}.canary.2").passed
    both = unflow.verify(models.plus(2), log=prefix)
    assert not both.passed and f"{prefix}.canary.2" in both.notes[0]


def test_many_strings_are_logged_as_they_were_sent(watched):
    words = np.array([[b"", b"\xff\0", b"a" * 2000]] * 2, object)
    inputs = {"words": words, "title": np.array([b"1.5", b"-2"], object), "ids": np.int32([1, 0])}
    watched.eas("strings", inputs)
    watched.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(
        open_inference.ModelInferRequest(
            model_name="strings",
            inputs=[
                {"name": name, "datatype": "INT32" if name == "ids" else "BYTES", "shape": array.shape}
                for name, array in inputs.items()
            ],
            raw_input_contents=[
                b"".join(len(each).to_bytes(4, "little") + each for each in array.flat)
                if array.dtype.hasobject
                else array.tobytes()
                for array in inputs.values()
            ],
        ).SerializeToString(),
        harness.PATIENCE,
    )
    for record in logged(watched.folder / "logs" / "strings", 2):
        tensors = record.predict_log.request.inputs
        sent = {name: proto.to_array(tensor).tolist() for name, tensor in tensors.items()}
        assert sent == {name: array.tolist() for name, array in inputs.items()}


def test_every_dtype_is_logged_as_itself(watched):
    for name in models.ECHOED:
        request = grpc_request("echo", {}, name)
        request.inputs["x"].dtype = tf.as_dtype(name).as_datatype_enum
        assert not isinstance(watched.grpc("Predict", request), tuple)
    for record in logged(watched.folder / "logs" / "echo", len(models.ECHOED)):
        request = record.predict_log.request
        assert request.inputs["x"].dtype == tf.as_dtype(request.model_spec.signature_name).as_datatype_enum


def test_a_graph_is_logged_by_the_names_of_its_tensors(watched):
    assert "y" in watched.eas("frozen", {"x": floats(2)}, outputs=["y"])
    logged(prefix := watched.folder / "logs" / "frozen", 1)
    assert unflow.verify(models.frozen(), log=prefix).passed


def test_a_reload_request_writes_only_where_the_owner_allows(watched, tmp_path):
    def reload(prefix):
        more = {"added": (models.plus(1), models.logging_config(prefix))} if prefix else {}
        return watched.reload(models.config(**watched.listed, **more))

    (allowed := watched.folder / "open").mkdir()
    (allowed / "link").symlink_to(tmp_path)
    for prefix in (tmp_path / "x", allowed / "../x", allowed / "link/x", allowed / "below/x", allowed, "x"):
        assert reload(prefix)[0] == "PERMISSION_DENIED", prefix
    assert watched.offset("added") == 404
    assert not isinstance(reload(allowed / "x"), tuple) and watched.offset("added") == 1
    logged(allowed / "x", 1)
    assert not isinstance(reload(None), tuple) and not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def servable():
    path = str(models.plus(1))
    return Catalog(Settings()).open(Source("m", 1, path, path, 0), 1)


def answer(log, servable, sampling, rows=1):
    call = Call("serving_default", {"x": np.zeros(rows, np.float32)}, None, lambda outputs: outputs["y"][0])
    return log.sampled(sampling, servable, "Predict", lambda: call)().run(servable, "Predict")


def counted(outcome):
    return metrics.log_records.series.get(("prediction", outcome), [0])[0]


def test_the_rate_is_the_share_that_is_logged(servable, tmp_path):
    log = PredictionLog(Settings())
    log._random.seed(0)
    for _ in range(1000):
        answer(log, servable, Sampling(f"{tmp_path}/log", 0.1))
    log.spool.close(time.monotonic() + harness.PATIENCE)
    assert 70 < len(records(tmp_path / "log")) < 130


def test_a_disk_that_hangs_costs_records_and_no_answers(servable, tmp_path, monkeypatch, caplog):
    entered, resumed, append = threading.Event(), threading.Event(), log_files.LogFiles.append
    monkeypatch.setattr(
        log_files.LogFiles, "append", lambda *all: (entered.set(), resumed.wait(), append(*all))
    )
    log, sampling, before = PredictionLog(Settings()), Sampling(f"{tmp_path}/log", 1), counted("queue_full")
    answer(log, servable, sampling)
    assert entered.wait(harness.PATIENCE)
    assert [answer(log, servable, sampling, rows=MIB) for _ in range(10)] == [1] * 10  # 8 MiB each.
    assert counted("queue_full") - before == 3
    log.spool.close(0)  # It does not wait.
    resumed.set()
    log.spool.close(time.monotonic() + harness.PATIENCE)
    assert len(records(tmp_path / "log")) == 8 and caplog.text.count("faster than they can be written") == 1


def test_a_waiting_record_does_not_keep_the_body_or_the_batch_that_it_came_in(servable, monkeypatch):
    log, waiting = PredictionLog(Settings()), []
    monkeypatch.setattr(log.spool, "put", lambda sample, size: waiting.append(sample))
    body, batch = np.zeros(MIB, np.float32), np.ones(MIB, np.float32)
    call = Call("serving_default", {"x": body[:1]}, None, len)
    log.sampled(Sampling("unused", 1), servable, "Predict", lambda: call)().reply({"y": batch[:1]})
    held = [weakref.ref(body), weakref.ref(batch)]
    del body, batch, call.inputs
    assert [each() for each in held] == [None, None] and waiting[0].outputs["y"].tolist() == [1]


def test_what_cannot_be_written_is_counted_and_said_once(servable, tmp_path, caplog):
    (tmp_path / "file").touch()
    log, before = PredictionLog(Settings(prediction_log_bytes=MIB)), (counted("failed"), counted("too_large"))
    for number in (1, 2):
        assert answer(log, servable, Sampling(f"{tmp_path}/file/log", 1)) == 1
        harness.until(lambda: counted("failed") == before[0] + number)  # noqa: B023
    assert answer(log, servable, Sampling(f"{tmp_path}/log", 1), rows=MIB) == 1
    log.spool.close(time.monotonic() + harness.PATIENCE)
    assert counted("too_large") == before[1] + 1 and caplog.text.count("being dropped") == 2
    assert caplog.text.count("cannot write at") == caplog.text.count("up to 524,288 bytes") == 1


def test_verify_reads_what_a_crash_left(servable, tmp_path):
    log = PredictionLog(Settings())
    for _ in range(3):
        answer(log, servable, Sampling(f"{tmp_path}/log", 1))
    log.spool.close(time.monotonic() + harness.PATIENCE)
    [file] = tmp_path.iterdir()
    os.truncate(file, file.stat().st_size - 5)
    Path(prediction_logs.new_path(f"{tmp_path}/log", "m", 1)).touch()
    for source in (file, tmp_path / "log", tmp_path):
        report = unflow.verify(models.plus(1), log=source)
        assert report.passed and report.requests == 2 and "cut short in record 3" in report.notes[0]
    Path(prediction_logs.new_path(f"{tmp_path}/log", "other/../model", 1)).touch()
    with pytest.raises(unflow.InputError, match="several models"):
        unflow.verify(models.plus(1), log=tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (os.mkdir, "not a regular file|is a folder"),
        (os.mkfifo, "not a regular file"),
        (lambda path: Path(path).write_bytes(b"other data, not records"), "not an uncompressed TFRecord"),
        (lambda path: write_records(path, [b"\xff"]), "PredictionLog"),
        (lambda path: write_records(path, [b""]), "no PredictionLog"),
        (lambda path: write_records(path, [HUGE.SerializeToString()]), "does not hold requests"),
    ],
)
def test_verify_names_a_file_of_the_log_that_it_cannot_read(tmp_path, make, message):
    make(path := prediction_logs.new_path(f"{tmp_path}/log", "m", 1))
    with pytest.raises(unflow.FileError, match=message) as raised:
        unflow.verify(models.plus(1), log=tmp_path / "log")
    assert path in str(raised.value)


def test_verify_skips_a_file_that_the_server_deletes_meanwhile(tmp_path):
    record = pb.PredictionLog(predict_log={"request": grpc_request("m", {"x": floats(1)})})
    paths = [prediction_logs.new_path(f"{tmp_path}/log", "m", version) for version in (1, 2, 3)]
    for path in paths:
        write_records(path, [record.SerializeToString()])
    next(requests := read_requests(tmp_path, note=len))
    os.unlink(paths[1])
    assert len(list(requests)) == 1
