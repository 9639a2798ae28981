"""From whatever path a user gives for weights to the checkpoint that it means."""

import os
from pathlib import Path

from unflow.errors import Error, FileError
from unflow.formats.checkpoint import Checkpoint
from unflow.formats.checkpoint_files import find_checkpoint, open_checkpoint
from unflow.formats.files import BY_SUFFIX, StrPath, list_folder, read_range, size_of
from unflow.formats.models import SAVED_MODEL_NAMES, list_versions, name_some
from unflow.proto import CheckpointState, parse_text

_STATE_FILE = "checkpoint"
_MAX_STATE_BYTES = 16 << 20


def read_checkpoint(path: StrPath) -> Checkpoint:
    """A lazy mapping from names to arrays. Each look-up reads one tensor and verifies its checksum.

    `path` is a checkpoint's prefix or any of its files, a training folder (for its latest checkpoint),
    a SavedModel, or a `.safetensors` or `.npz` file.
    """
    text = os.fspath(path)
    if not text or "\0" in text:
        raise FileError(f"{text!r} is not the path of a checkpoint", code="NOT_FOUND")
    place = Path(os.path.expanduser(text)).absolute()
    suffix = place.suffix.lower()
    if os.path.exists(f"{place}.index"):
        return open_checkpoint(place)
    if os.path.isdir(place):
        return _in_folder(place)
    if suffix == ".safetensors":
        from unflow.formats.safetensors import SafetensorsFile

        return SafetensorsFile(place)
    if suffix == ".npz":
        from unflow.formats.npz import NpzFile

        return NpzFile(place)
    if os.path.isfile(place):
        if place.name in (_STATE_FILE, *SAVED_MODEL_NAMES):
            return _in_folder(place.parent)
        if suffix in BY_SUFFIX:
            raise FileError(f"{place} is {BY_SUFFIX[suffix]}")
        if suffix in (".pb", ".pbtxt"):
            raise FileError(
                f"{place} is a graph, not a checkpoint: a frozen graph's weights are its constants"
            )
    return open_checkpoint(place.with_suffix("") if suffix == ".meta" else place)


def _in_folder(folder: Path) -> Checkpoint:
    names = [name for name in list_folder(folder) if not name.startswith(".")]
    if any(name in names for name in SAVED_MODEL_NAMES):
        checkpoint = find_checkpoint(folder / "variables" / "variables")
        if checkpoint is None:
            raise FileError(f"the SavedModel {folder} has no variables", code="NOT_FOUND")
        return checkpoint
    if os.path.isfile(folder / _STATE_FILE):
        return _latest(folder / _STATE_FILE)
    prefixes = sorted({Path(name).stem for name in names if name.endswith((".index", ".meta"))})
    if len(prefixes) == 1:
        return open_checkpoint(folder / prefixes[0])
    if prefixes:
        raise FileError(
            f"{folder} has several checkpoints. Name one: {name_some(prefixes)}", code="NOT_FOUND"
        )
    if versions := list_versions(folder):
        return _in_folder(versions[max(versions)])
    raise FileError(f"{folder} has no checkpoint and no SavedModel", code="NOT_FOUND")


def _latest(state_file: Path) -> Checkpoint:
    try:
        text = read_range(state_file, 0, min(size_of(state_file), _MAX_STATE_BYTES)).decode("utf-8-sig")
        named = parse_text(text, CheckpointState).model_checkpoint_path
    except (Error, UnicodeDecodeError) as error:
        raise FileError(f"{state_file} is not a valid list of checkpoints: {error}") from None
    if not named or "\0" in named:
        raise FileError(f"{state_file} names no model_checkpoint_path")
    written = state_file.parent / named
    beside = state_file.with_name(named.replace("\\", "/").rstrip("/").rpartition("/")[2] or _STATE_FILE)
    # In a folder that was copied, an absolute path still leads to the original, or nowhere.
    for prefix in (beside, written) if os.path.isabs(named) else (written, beside):
        if (checkpoint := find_checkpoint(prefix)) is not None:
            return checkpoint
    raise FileError(f"{state_file} names the checkpoint {named!r}, which is not there", code="NOT_FOUND")
