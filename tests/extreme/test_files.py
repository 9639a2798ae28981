"""Files that are cut short, or that lie about what they hold."""

import gzip
import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from graphs import add, graph_with_x
from numpy.lib import format as npy

import unflow
from unflow import proto
from unflow.formats import read_records, write_records
from unflow.formats.checksums import crc32c, mask

EXAMPLE = Path(unflow.__file__).parent / "example" / "ranker"


@pytest.mark.parametrize(
    "name", ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"]
)
def test_a_model_with_a_truncated_file_is_refused_by_its_name(tmp_path, name):
    folder = shutil.copytree(EXAMPLE, tmp_path / "model")
    whole = (folder / name).read_bytes()
    for size in np.linspace(0, len(whole) - 1, 12, dtype=int):
        (folder / name).write_bytes(whole[:size])
        with pytest.raises(unflow.FileError, match=Path(name).name):
            unflow.load(folder)


def test_a_record_that_claims_a_terabyte_is_cut_short():
    length = (1 << 40).to_bytes(8, "little")
    with pytest.raises(unflow.FileError, match="cut short in record 1"):
        list(read_records(io.BytesIO(length + mask(crc32c(length)).to_bytes(4, "little") + b"abc")))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + b"\1", lambda data: data[:10] + b"\xff" * 9]
)
def test_damaged_gzip_around_records_is_a_file_error(damage):
    write_records(plain := io.BytesIO(), [b"record"])
    with pytest.raises(unflow.FileError, match="damaged or cut short"):
        list(read_records(gzip.GzipFile(fileobj=io.BytesIO(damage(gzip.compress(plain.getvalue()))))))


@pytest.mark.parametrize("name", ["bundle", "a.npz", "a.safetensors"])
def test_any_byte_but_zero_is_read_as_true(tmp_path, name):
    unflow.write_checkpoint(tmp_path / name, {"a": np.uint8([0, 1, 2, 255]).view(bool)})
    checkpoint = unflow.read_checkpoint(tmp_path / name)
    for array in (checkpoint["a"], *checkpoint.pieces("a")):
        assert array.view(np.uint8).tolist() == [0, 1, 1, 1]


def write_member(path, descr, shape, content=b"", comment=b"", claimed=0):
    npy.write_array_header_1_0(
        header := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": shape}
    )
    member = zipfile.ZipInfo("a.npy")
    member.comment = comment
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, header.getvalue() + content)
        member.file_size += claimed
    return path


@pytest.mark.parametrize("datatype", ["a", 1.5, [1], 3, 7])
def test_an_npz_comment_cannot_change_the_kind_of_a_tensor(tmp_path, datatype):
    path = write_member(
        tmp_path / "a.npz", "<f4", (1,), bytes(4), json.dumps({"datatype": datatype}).encode()
    )
    with pytest.raises(unflow.FileError, match="damaged"):
        unflow.read_checkpoint(path)


@pytest.mark.parametrize(("descr", "claimed"), [("|S0", 0), ("|S1", 1 << 40), ("|u1", 1 << 40)])
def test_an_npz_file_cannot_claim_more_than_it_could_hold(tmp_path, descr, claimed):
    with pytest.raises(unflow.FileError, match="damaged"):
        unflow.read_checkpoint(write_member(tmp_path / "a.npz", descr, (1 << 40,), claimed=claimed))


def test_a_weights_file_that_vanishes_is_a_file_error(tmp_path):
    unflow.write_checkpoint(tmp_path / "a.safetensors", {"a": np.ones(2)})
    checkpoint = unflow.read_checkpoint(tmp_path / "a.safetensors")
    (tmp_path / "a.safetensors").unlink()
    with pytest.raises(unflow.FileError, match="does not exist"):
        checkpoint["a"]


def test_a_damaged_object_graph_is_a_file_error(tmp_path):
    graph = graph_with_x()
    add(graph.node, "variable", "VarHandleOp", shared_name=b"variable")
    add(graph.node, "y", "StatefulPartitionedCall", "variable", f="f")
    add(graph.node, "restore", "NoOp")
    meta_graph = proto.MetaGraphDef(graph_def=graph, saver_def={"restore_op_name": "restore"})
    meta_graph.object_graph_def.concrete_functions["f"].bound_inputs.append(1)
    (tmp_path / "saved_model.pb").write_bytes(proto.SavedModel(meta_graphs=[meta_graph]).SerializeToString())
    unflow.write_checkpoint(tmp_path / "variables/variables", {"_CHECKPOINTABLE_OBJECT_GRAPH": b"\xff"})
    with pytest.raises(unflow.FileError, match="object graph"):
        unflow.load(tmp_path)
