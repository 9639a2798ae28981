import itertools
import os
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from tools import small_models
from tools.small_models import HOSTILE, v1

import unflow
from unflow import proto
from unflow.tools import checkpoints

PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
NARROW = "bfloat16 float8_e5m2 float8_e4m3fn"
WORDS = np.array([[b"", b"a\0"], [b"\xff" * 300, b"\0\0"]], object)
ONES, TWOS = {"w": np.ones(3, np.float32)}, {"w": np.full(5, 2, np.float32)}


def random_bits(names):
    rng = np.random.default_rng(0)
    dtypes = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in names.split()}
    high = {"bool": 2}
    return {
        n: rng.integers(0, high.get(n, 256), (3, 2 * d.itemsize), np.uint8).view(d) for n, d in dtypes.items()
    }


def bits(tensors):
    return {
        n: (x.dtype, x.shape, x.tolist() if x.dtype.hasobject else x.tobytes()) for n, x in tensors.items()
    }


def restored(prefix, name, dtype, part=""):
    [tensor] = tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=[name], shape_and_slices=[part], dtypes=[dtype]
    )
    return tensor


def written(path, tensors):
    unflow.write_checkpoint(path, tensors)
    return path


def test_tensorflow_restores_every_dtype_bit_for_bit(tmp_path):
    tensors = random_bits(f"{PLAIN} {NARROW} complex128 float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz")
    tensors |= {"words": WORDS, "none": np.zeros((0, 3), np.float32), "no words": np.empty(0, object)}
    tensors |= {"scalar": np.array(2.5), "strided": np.arange(12).reshape(3, 4).T}
    tensors |= {
        name: np.array([0, 1], getattr(ml_dtypes, name)) for name in ("int4", "uint4", "int2", "uint2")
    }
    prefix = written(tmp_path / "new" / "model.ckpt", tensors)
    got = {name: np.asarray(restored(prefix, name, tf.as_dtype(x.dtype))) for name, x in tensors.items()}
    assert bits(got) == bits(tensors) == bits(unflow.read_checkpoint(prefix))


def test_plain_values_and_other_byte_orders_are_converted(tmp_path):
    given = {
        "text": "é\0",
        "list": [b"a\0", "b"],
        "unicode": np.array(["é"]),
        "big": np.arange(2, dtype=">i4"),
    }
    reader = tf.train.load_checkpoint(str(written(tmp_path / "c", given.items())))
    got = {name: np.array(reader.get_tensor(name), object).tolist() for name in given}
    assert got == {"text": b"\xc3\xa9\0", "list": [b"a\0", b"b"], "unicode": [b"\xc3\xa9"], "big": [0, 1]}


def test_quantised_and_variant_tensors_are_written_as_tensorflow_writes_them(tmp_path):
    ragged = tf.ragged.constant([[1.0], [2.0, 3.0]])
    quantised = tf.bitcast(tf.constant([-3, 4], tf.int8), tf.qint8)
    lists = tf.raw_ops.TensorListFromTensor(tensor=ragged.to_tensor(), element_shape=[2])
    names = ["list", "q", "words"]
    tf.raw_ops.SaveV2(
        prefix=f"{tmp_path}/tf",
        tensor_names=names,
        shape_and_slices=[""] * 3,
        tensors=[lists, quantised, WORDS],
    )
    source = unflow.read_checkpoint(tmp_path / "tf")
    written(tmp_path / "copy", source)
    written(
        tmp_path / "arrays",
        {"list": source["list"], "q": np.array([(-3,), (4,)], tf.qint8.as_numpy_dtype), "words": WORDS},
    )
    for name in ("copy", "arrays"):
        assert (tmp_path / f"{name}.data-00000-of-00001").read_bytes() == (
            tmp_path / "tf.data-00000-of-00001"
        ).read_bytes()
        assert tf.bitcast(restored(tmp_path / name, "q", tf.qint8), tf.int8).numpy().tolist() == [-3, 4]
        stacked = tf.raw_ops.TensorListStack(
            input_handle=restored(tmp_path / name, "list", tf.variant),
            element_shape=[2],
            element_dtype=tf.float32,
        )
        assert stacked.numpy().tolist() == [[1, 0], [2, 3]]


def test_tensorflow_finds_each_of_many_tensors(tmp_path):
    tensors = {f"layer_{number}/kernel": np.array(number) for number in range(3000)}
    reader = tf.train.load_checkpoint(str(written(tmp_path / "c", tensors)))
    assert {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()} == tensors


@pytest.mark.parametrize(
    "tensors",
    [{"": 1}, {"\0a": 1}, {1: 1}, {"a": None}, {"a": [[1], [1, 2]]}, {"a": ["x", 1]}, [("a", 1), ("a", 2)]],
)
def test_what_cannot_be_stored_is_refused_and_leaves_nothing(tmp_path, tensors):
    with pytest.raises(unflow.InputError):
        unflow.write_checkpoint(tmp_path / "c", tensors)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["c", "c.npz", "c.safetensors"])
def test_nothing_is_overwritten_unasked(tmp_path, name):
    path = written(tmp_path / name, ONES)
    files = sorted(tmp_path.iterdir())
    for file in files:
        file.chmod(0o600)
    with pytest.raises(unflow.FileError, match="--overwrite"):
        unflow.write_checkpoint(path, TWOS)
    assert bits(unflow.read_checkpoint(path)) == bits(ONES)
    unflow.write_checkpoint(path, TWOS, overwrite=True)
    assert bits(unflow.read_checkpoint(path)) == bits(TWOS)
    assert sorted(tmp_path.iterdir()) == files
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}


def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "c.npz")
    with pytest.raises(unflow.FileError, match="not a regular file"):
        unflow.write_checkpoint(tmp_path / "c.npz", ONES, overwrite=True)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_write_that_stops_at_any_step_leaves_a_whole_checkpoint(tmp_path, monkeypatch, has_links):
    def no_link(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    prefix, seen = written(tmp_path / "c", ONES), []
    for last in itertools.count():
        steps = itertools.count()

        def interruptible(function, steps=steps, last=last):
            def step(*arguments):
                if next(steps) == last:
                    raise KeyboardInterrupt
                return function(*arguments)

            return step

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", interruptible(os.replace))
            patch.setattr(os, "fsync", interruptible(os.fsync))
            try:
                unflow.write_checkpoint(prefix, TWOS, overwrite=True)
                break
            except KeyboardInterrupt:
                seen.append(restored(prefix, "w", tf.float32).numpy().tolist())
        unflow.write_checkpoint(prefix, ONES, overwrite=True)
    assert seen[0] == [1] * 3 and all(each in ([1] * 3, [2] * 5) for each in seen)
    assert restored(prefix, "w", tf.float32).numpy().tolist() == [2] * 5
    assert not list(tmp_path.glob(".*"))


def test_a_checkpoint_is_found_by_any_of_its_paths(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        variable = v1.Variable(0, name="step")
        saver = v1.train.Saver()
        for step in (9, 10):
            session.run(variable.assign(step))
            saver.save(session, f"{tmp_path}/train/model.ckpt", step)
    moved = shutil.copytree(tmp_path / "train", tmp_path / "moved")
    names = [
        "",
        "checkpoint",
        *(f"model.ckpt-10{end}" for end in ("", ".index", ".meta", ".data-00000-of-00001")),
    ]
    for name in names:
        checkpoint = unflow.read_checkpoint(moved / name)
        assert (checkpoint.prefix, checkpoint["step"]) == (moved / "model.ckpt-10", 10)
    (moved / "checkpoint").unlink()
    with pytest.raises(unflow.FileError, match=r"several checkpoints.*model\.ckpt-10, model\.ckpt-9"):
        unflow.read_checkpoint(moved)
    model = small_models.two_layers(tmp_path / "models" / "3")
    for path in (model, model.parent, model / "saved_model.pb", model / "variables"):
        assert unflow.read_checkpoint(path).prefix == model / "variables" / "variables"


@pytest.mark.parametrize("name", ["c", "c.npz"])
def test_one_flipped_bit_is_reported_with_the_tensors_name(tmp_path, command, name):
    path = written(tmp_path / name, {"fine": np.zeros(9), "hurt": np.full(9000, 7, np.uint8)})
    assert command("checkpoint", "check", path)[:2] == (0, "2 tensors intact\n")
    data = max(tmp_path.iterdir(), key=os.path.getsize)
    content = bytearray(data.read_bytes())
    content[content.index(b"\7" * 9000) + 8000] ^= 1
    data.write_bytes(content)
    status, report, _ = command("checkpoint", "check", path, "--json")
    assert (status, list(report["damaged"])) == (1, ["hurt"])
    status, _, error = command("checkpoint", "convert", path, tmp_path / "out.safetensors")
    assert status == 1 and "'hurt'" in error and not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_round_trip_changes_nothing(tmp_path, command, suffix):
    tensors = random_bits(f"{PLAIN} {NARROW}") | {
        "a/words": WORDS,
        "none": np.zeros((0, 2)),
        "one": np.array(b"x\0", object),
    }
    source, middle = written(tmp_path / "a", tensors), tmp_path / f"b{suffix}"
    assert command("checkpoint", "convert", source, middle)[0] == 0
    assert command("checkpoint", "convert", middle, tmp_path / "c")[0] == 0
    assert bits(unflow.read_checkpoint(tmp_path / "c")) == bits(tensors)
    assert command("checkpoint", "diff", source, middle)[0] == 0


def test_files_are_exchanged_with_numpy_and_the_safetensors_library(tmp_path):
    tensors = random_bits(PLAIN) | {"scalar": np.array(1.5)}
    with_words = tensors | {"words": np.array([b"a", b"bc"], object)}
    assert bits(safetensors.numpy.load_file(written(tmp_path / "a.safetensors", with_words))) == bits(tensors)
    with np.load(written(tmp_path / "a.npz", with_words)) as loaded:
        assert bits(loaded) == bits(tensors | {"words": np.array([b"a", b"bc"])})
    safetensors.numpy.save_file(tensors, tmp_path / "b.safetensors", {"format": "np"})
    assert bits(unflow.read_checkpoint(tmp_path / "b.safetensors")) == bits(tensors)
    matrix = np.arange(6).reshape(2, 3)
    np.savez_compressed(tmp_path / "b.npz", columns=matrix.T, big=matrix.astype(">i8"), text=np.array(["é"]))
    expected = {"columns": matrix.T, "big": matrix, "text": np.array(["é".encode()], object)}
    assert bits(unflow.read_checkpoint(tmp_path / "b.npz")) == bits(expected)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_damaged_file_is_read_or_refused_with_an_error_of_ours(tmp_path, suffix):
    path = written(tmp_path / f"a{suffix}", ONES | {"words": WORDS[0]})
    whole, refused = path.read_bytes(), 0
    for position in range(len(whole)):
        for content in (
            whole[:position],
            whole[:position] + bytes([whole[position] ^ 9]) + whole[position + 1 :],
        ):
            path.write_bytes(content)
            try:
                dict(unflow.read_checkpoint(path))
            except unflow.Error:
                refused += 1
    assert refused > len(whole)


def test_a_pickle_is_never_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", thing=np.array([{}], object))
    with pytest.raises(unflow.UnsupportedError, match=r"'thing'.*pickle"):
        unflow.read_checkpoint(tmp_path / "a.npz")


def test_tensorflow_restores_a_model_after_dropping_slots_and_renaming(tmp_path, command):
    def trained(value):
        weight, optimizer = tf.Variable([value]), v1.train.MomentumOptimizer(0.5, 0.9)
        optimizer.apply_gradients([(tf.constant([1.0]), weight)])
        return tf.train.Checkpoint(weight=weight, optimizer=optimizer)

    source = trained(4.0).write(f"{tmp_path}/a")
    arguments = ("--drop", "*OPTIMIZER_SLOT*", "--rename", "^weight", "kernel", "--json")
    status, report, _ = command("checkpoint", "convert", source, tmp_path / "b", *arguments)
    assert status == 0 and len(report["dropped"]) == 1
    assert "kernel/.ATTRIBUTES/VARIABLE_VALUE" in dict(tf.train.list_variables(f"{tmp_path}/b"))
    fresh = trained(0.0)
    fresh.read(f"{tmp_path}/b").expect_partial()
    assert fresh.weight.numpy().tolist() == [3.5]


def test_a_cast_touches_numbers_of_its_own_kind_and_loses_only_precision(tmp_path, command):
    source = written(tmp_path / "a", {"w": np.float32([0.1, np.inf]), "step": np.int64(300), "words": WORDS})
    assert (
        command("checkpoint", "convert", source, tmp_path / "b", "--cast", "bfloat16", "--cast", "st*=int16")[
            0
        ]
        == 0
    )
    assert (
        restored(tmp_path / "b", "w", tf.bfloat16).numpy().tolist()
        == tf.cast([0.1, np.inf], tf.bfloat16).numpy().tolist()
    )
    assert restored(tmp_path / "b", "step", tf.int16) == 300
    assert command("checkpoint", "diff", source, tmp_path / "b")[0] == 1
    assert command("checkpoint", "diff", source, tmp_path / "b", "--rtol", 0.01)[0] == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--cast", "float16"], "'big' holds 1000000.0"),
        (["--cast", "float4_e2m1fn"], "'big' holds 1000000.0"),
        (["--cast", "int8"], "'step' holds 300"),
        (["--cast", "single"], "cannot cast to 'single'"),
        (["--drop", "Adam"], "try '*Adam*'"),
        (["--rename", ".+", "same"], "would be named 'same'"),
        (["--rename", "(", "x"], "cannot rename"),
    ],
)
def test_a_conversion_that_would_lose_data_or_do_nothing_is_refused(tmp_path, command, options, words):
    source = written(tmp_path / "a", {"big": np.float32([1e6]), "step": np.int64(300)})
    status, _, error = command("checkpoint", "convert", source, tmp_path / "b", *options)
    assert status == 1 and words in error
    assert not list(tmp_path.glob("b*"))


@pytest.mark.parametrize("parts", [("0,1:-", "1,3:-"), ("-:0,2", "-:2,4")])
def test_a_sliced_variable_is_joined(tmp_path, parts):
    whole = np.arange(24, dtype=np.float32).reshape(4, 6)
    values = np.split(whole, [1]) if parts[0].endswith("-") else np.split(whole, [2], 1)
    specs = [f"4 6 {part}" for part in parts]
    tf.raw_ops.SaveV2(prefix=f"{tmp_path}/a", tensor_names=["w", "w"], shape_and_slices=specs, tensors=values)
    source = unflow.read_checkpoint(tmp_path / "a")
    checkpoints.convert(source, tmp_path / "b")
    np.testing.assert_array_equal(restored(tmp_path / "b", "w", tf.float32, specs[1]), values[1])
    assert checkpoints.diff(source, unflow.read_checkpoint(tmp_path / "b")).agree


def test_memory_does_not_grow_with_a_tensors_size(tmp_path, capsys):
    size = 96 << 20
    source = written(tmp_path / "a", {"table": np.zeros(size // 4, np.float32)})
    tracemalloc.start()
    try:
        for name in ("b.npz", "c.safetensors", "d"):
            checkpoints.convert(unflow.read_checkpoint(source), source := tmp_path / name, progress=True)
        assert checkpoints.diff(unflow.read_checkpoint(tmp_path / "a"), unflow.read_checkpoint(source)).agree
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()
        shutil.rmtree(tmp_path)
    assert "%|" in capsys.readouterr().err


def test_diff_says_what_differs_and_where(tmp_path, command):
    first = written(
        tmp_path / "a", {"same": [np.nan], "w": np.zeros((2, 3)), "shape": [1], "gone": 1, "id": 2**60}
    )
    changed = np.array([[0, 0, 0], [0.25, 0, np.nan]])
    second = written(
        tmp_path / "b", {"same": [np.nan], "w": changed, "shape": [1, 2], "new": 1, "id": 2**60 + 1}
    )
    status, report, _ = command("checkpoint", "diff", first, second, "--json")
    assert (status, report["only_in_first"], report["only_in_second"], report["same"]) == (
        1,
        ["gone"],
        ["new"],
        1,
    )
    assert report["changed"]["w"] == {
        "largest": "inf",
        "beyond": 2,
        "count": 6,
        "detail": "at [1, 2], 0.0 against nan",
    }
    assert report["changed"]["shape"]["detail"] == "int64 [1] against int64 [2]"
    assert report["changed"]["id"]["largest"] == 1


def test_list_and_show_describe_tensors_and_keep_names_as_text(tmp_path, command):
    values = np.random.default_rng(0).normal(1e6, 1, 1_200_000)
    path = written(tmp_path / "a", {"w": np.append(values, [np.nan]), HOSTILE: [HOSTILE]})
    listed = command("checkpoint", "list", path, "w", "--json")[1]["tensors"]
    assert listed == [{"name": "w", "dtype": "float64", "shape": [1_200_001], "size": 9_600_008}]
    [shown] = command("checkpoint", "show", path, "w", "--values", 2, "--json")[1]["tensors"]
    expected = {"min": values.min(), "max": values.max(), "mean": values.mean(), "std": values.std()}
    assert shown["statistics"] == pytest.approx(expected | {"zeros": 0, "not_finite": 1}, rel=1e-9)
    assert shown["first_values"] == values[:2].tolist()
    for action in ("list", "show"):
        text = command("checkpoint", action, path, "*")[1]
        assert "\x1b" not in text and r"\x1b[2J" in text


def test_the_object_graph_of_a_plain_copy_is_unchanged(tmp_path):
    source = unflow.read_checkpoint(small_models.two_layers(tmp_path / "model"))
    checkpoints.convert(source, tmp_path / "copy.npz")
    stored = unflow.read_checkpoint(tmp_path / "copy.npz")[checkpoints.OBJECT_GRAPH].item()
    assert (
        stored == source[checkpoints.OBJECT_GRAPH].item()
        and proto.TrackableObjectGraph.FromString(stored).nodes
    )


@pytest.mark.parametrize(
    ("more", "out", "rule", "words"),
    [
        ({}, "out", ("w", r"\g<x>"), "cannot rename"),
        ({}, "out", ("w{99999999999}", "x"), "cannot rename"),
        ({}, "out.npz", ("w", "x" * 70_000), "as long as"),
        ({"caf\udce9": 1}, "out.npz", ("w", "x"), "UTF-8"),
        ({"caf\udce9": 1}, "out.safetensors", ("w", "x"), "UTF-8"),
        ({checkpoints.OBJECT_GRAPH: b"\xff"}, "out", ("w", "x"), "object graph"),
        ({checkpoints.OBJECT_GRAPH: 1.0}, "out", ("w", "x"), "object graph"),
    ],
)
def test_a_conversion_that_cannot_be_made_says_why_and_writes_nothing(tmp_path, more, out, rule, words):
    unflow.write_checkpoint(tmp_path / "in", ONES | more)
    with pytest.raises(unflow.Error, match=words):
        checkpoints.convert(unflow.read_checkpoint(tmp_path / "in"), tmp_path / out, rename=[rule])
    assert len(os.listdir(tmp_path)) == 2
