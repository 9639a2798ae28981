"""What would take a running server too long to show."""

import contextlib
import os
import socket
import weakref

import pytest
from serving import harness

from unflow import DeadlineError, Error, deadlines
from unflow.serving import config_files, metrics, ports
from unflow.serving.servable import Source
from unflow.serving.settings import Batching, ModelConfig, Settings
from unflow.serving.versions.catalog import Catalog
from unflow.serving.versions.copies import Scratch
from unflow.serving.versions.watcher import Watcher


def test_an_inner_deadline_does_not_extend_an_outer_one():
    with deadlines.deadline(-1), deadlines.deadline(60), pytest.raises(DeadlineError):
        deadlines.check()


def test_only_the_latest_versions_keep_their_series(monkeypatch):
    monkeypatch.setattr(metrics.load_latency, "series", {})
    for version in range(1500):
        metrics.load_latency.add((f"/models/m/{version}",))
    assert list(metrics.load_latency.series) == [(f"/models/m/{version}",) for version in range(500, 1500)]


def test_a_grpc_port_that_another_server_opened_meanwhile_is_not_shared_with_it():
    reserved = ports.reserve(Settings(http_port=None, grpc_port=0))
    other = socket.create_server(("127.0.0.1", reserved.grpc), reuse_port=True)
    with other, pytest.raises(Error, match=f"cannot listen on 127.0.0.1:{reserved.grpc}"):
        reserved.hand_over_grpc()


def test_the_second_of_two_servers_that_start_together_is_told_that_the_port_is_taken():
    settings = Settings(http_port=harness.free_port())
    with pytest.raises(Error, match="cannot listen"), contextlib.ExitStack() as stack:
        for bound in [stack.enter_context(ports.reserve(settings).http) for _ in range(2)]:
            ports.listen(bound, 1)


def test_what_a_failed_load_had_read_is_freed(tmp_path):
    class Host:
        def load(self, source, private_copy=None):
            weights = Host()
            self.weights = weakref.ref(weights)
            raise Error("damaged")

    (tmp_path / "1").mkdir()
    watcher = Watcher("m", Settings(), host := Host(), Scratch(), lambda: None)
    watcher.propose(ModelConfig("m", str(tmp_path)))
    assert "damaged" in str(watcher.last_error) and host.weights() is None
    watcher.close()


def test_a_folder_that_takes_the_place_of_the_scratch_folder_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    scratch = Scratch()
    os.rmdir(folder := scratch.folder())
    os.symlink(tmp_path, folder)
    with pytest.raises(Error, match="no longer the server's own"):
        scratch.new_copy()


@pytest.mark.parametrize(
    ("sizes", "read"), [("8, 32, 128", (8, 32, 128)), ("8, 32", (8, 32)), ("32, 8, 8, 128", (8, 32, 128))]
)
def test_allowed_batch_sizes_may_end_at_either_largest_size(tmp_path, sizes, read):
    text = "max_batch_size { value: 128 } max_execution_batch_size { value: 32 }"
    text += "enable_large_batch_splitting { value: true } allowed_batch_sizes: [%s]"
    (file := tmp_path / "batching.config").write_text(text % sizes)
    batching = config_files.read_batching(str(file))
    assert (batching.max_rows, batching.allowed_sizes) == (32, read)
    file.write_text(text % "8, 16")
    with pytest.raises(Error, match="largest batch size, 128"):
        config_files.read_batching(str(file))


def test_a_config_may_have_comments_that_are_not_utf8(tmp_path):
    text = """# 排序模型\r
        model_config_list { config { name: "a#\\"#" base_path: '/models/#1' } } # "旧的\r
    """
    (file := tmp_path / "models.config").write_bytes(text.encode("gbk"))
    assert config_files.read_models(str(file)) == (ModelConfig('a#"#', "/models/#1"),)


def test_a_graph_with_variables_is_not_batched(tmp_path):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        tf.assign_add(tf.Variable(0.0), tf.reduce_sum(tf.placeholder(tf.float32, [None])))
        session.run(tf.global_variables_initializer())
        path = tf.train.Saver().save(session, str(tmp_path / "model")) + ".meta"
    assert Catalog(Settings(batching=Batching())).open(Source("m", 1, path, path, 0), 1).batching is None
