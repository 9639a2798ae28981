import errno
import os
from pathlib import Path

import pytest

from unflow.formats import prediction_logs
from unflow.serving.observing.log_files import LogFiles, Stream

LIMIT = 1 << 20


def contents(prefix):
    return [Path(file.path).read_bytes() for file in prediction_logs.find(str(prefix))]


@pytest.mark.parametrize("size", [1000, 30_000, LIMIT // 6])
def test_workers_together_stay_within_the_limit_and_keep_the_newest(tmp_path, size):
    workers = [LogFiles(str(tmp_path), "log", LIMIT, 3) for _ in range(3)]
    for turn in range(3 * LIMIT // size):
        record = turn.to_bytes(size)
        workers[turn % 3].append(Stream(f"{tmp_path}/log", "m", turn % 2), [record])
        if turn * size % 30_000 < size:
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= LIMIT
    kept = contents(tmp_path / "log")
    assert sum(map(len, kept)) >= LIMIT // 2 and any(each.endswith(record) for each in kept)


def test_only_the_logs_own_files_are_deleted(tmp_path):
    others = [tmp_path / "log", tmp_path / "log.notes.tfrecord", tmp_path / "precious"]
    others += [Path(prediction_logs.new_path(f"{tmp_path}/{stem}", "m", 1)) for stem in ("log2", "log.m")]
    for file in others:
        file.write_bytes(bytes(LIMIT))
    (link := Path(prediction_logs.new_path(f"{tmp_path}/log", "m", 1))).symlink_to(tmp_path / "precious")
    LogFiles(str(tmp_path), "log", LIMIT, 1).append(Stream(f"{tmp_path}/log", "m", 1), [bytes(9999)] * 300)
    assert all(file.stat().st_size == LIMIT for file in [*others, link])


def test_prefixes_that_share_a_limit_lose_the_largest_log_first(tmp_path):
    files = LogFiles(str(tmp_path), None, LIMIT, 1)
    files.append(Stream(f"{tmp_path}/quiet", "m", 1), [b"rare"])
    for stem in "abc":
        files.append(Stream(f"{tmp_path}/{stem}", "m", 1), [bytes(9999)] * 100)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= LIMIT
    assert contents(tmp_path / "quiet") == [b"rare"]


@pytest.mark.parametrize("earlier", [[], [b"first"]])
def test_a_full_disk_leaves_whole_records_and_the_log_goes_on(tmp_path, monkeypatch, earlier):
    files, stream = LogFiles(str(tmp_path), "log", LIMIT, 1), Stream(f"{tmp_path}/log", "m", 1)
    files.append(stream, earlier.copy())
    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(os, "write", lambda descriptor, data, write=os.write: write(descriptor, data[:2]))
        files.append(stream, lost := [b"second"])
    assert raised.value.errno == errno.ENOSPC and lost == [b"second"] and contents(stream.prefix) == earlier
    files.append(stream, [b"third"])
    assert contents(stream.prefix) == [b"".join([*earlier, b"third"])]


@pytest.mark.parametrize(
    "replace", [lambda file: None, Path.touch, os.mkfifo, lambda file: file.symlink_to("moved")]
)
def test_a_file_that_was_moved_away_is_left_alone(tmp_path, replace):
    files, stream = LogFiles(str(tmp_path), "log", LIMIT, 1), Stream(f"{tmp_path}/log", "m", 1)
    files.append(stream, [b"first"])
    [first] = tmp_path.iterdir()
    first.rename(tmp_path / "moved")
    replace(first)
    files.append(stream, [b"second"])
    [second] = set(tmp_path.iterdir()) - {first, tmp_path / "moved"}
    assert (tmp_path / "moved").read_bytes() == b"first" and second.read_bytes() == b"second"
