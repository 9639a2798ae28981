import gzip
import io
import struct

import pytest
import tensorflow as tf

import unflow
from unflow.formats import read_records, write_records
from unflow.formats.checksums import crc32c, mask

RECORDS = [b"first", b"", bytes(range(256)) * 500]


def written_by_tensorflow(path, records, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


@pytest.mark.parametrize("records", [RECORDS, []])
def test_records_are_read_and_written_as_tensorflow_does(tmp_path, records):
    theirs = written_by_tensorflow(tmp_path / "theirs", records)
    assert list(read_records(theirs)) == records
    write_records(tmp_path / "ours", iter(records))
    assert (tmp_path / "ours").read_bytes() == theirs.read_bytes()


def test_an_open_file_is_used_and_left_open():
    stream = io.BytesIO()
    write_records(stream, RECORDS)
    stream.seek(0)
    assert list(read_records(stream)) == RECORDS
    assert not stream.closed


def test_a_compressed_file_is_explained_and_can_be_read_through_gzip(tmp_path):
    path = written_by_tensorflow(tmp_path / "data", RECORDS, "GZIP")
    with pytest.raises(unflow.FileError, match="compressed with gzip"):
        list(read_records(path))
    with gzip.open(path) as stream:
        assert list(read_records(stream)) == RECORDS


def test_any_damage_is_reported_with_the_records_number(tmp_path):
    path = written_by_tensorflow(tmp_path / "data", [b"a", b"b"])
    intact = path.read_bytes()
    for position in range(len(intact) // 2 + 1, len(intact)):
        flipped = bytearray(intact)
        flipped[position] ^= 4
        for damaged in (flipped, intact[:position]):
            path.write_bytes(damaged)
            with pytest.raises(unflow.FileError, match=r"data is .*record 2"):
                list(read_records(path))


def test_a_length_that_is_untrue_allocates_nothing(tmp_path):
    length = struct.pack("<Q", 2**63)
    (tmp_path / "data").write_bytes(length + struct.pack("<I", mask(crc32c(length))) + b"short")
    with pytest.raises(unflow.FileError, match="cut short in record 1"):
        list(read_records(tmp_path / "data"))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(unflow.FileError, match="data does not exist"):
        list(read_records(tmp_path / "data"))


def test_a_file_can_be_rewritten_from_its_own_records(tmp_path):
    path = written_by_tensorflow(tmp_path / "file", RECORDS)
    write_records(path, filter(None, read_records(path)))
    assert path.read_bytes() == written_by_tensorflow(tmp_path / "theirs", filter(None, RECORDS)).read_bytes()
