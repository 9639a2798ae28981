"""Finds the files of a checkpoint from their common prefix."""

import os
import re
from pathlib import Path

from unflow.errors import FileError
from unflow.formats.bundle import Bundle
from unflow.formats.checkpoint import Checkpoint
from unflow.formats.checkpoint_v1 import CheckpointV1
from unflow.formats.files import StrPath, list_folder

BUNDLE_SUFFIX = r"\.(index|data-\d{5}-of-\d{5})$"
_V1_SHARD_SUFFIX = r"-[\d?]{5}-of-([\d?]{5})$"


def open_checkpoint(prefix: StrPath) -> Checkpoint:
    """Open a tensor bundle or a V1 checkpoint by its prefix, such as `train/model.ckpt-100`.

    The name of one of its files will do too. Only the list of tensors is read now.
    """
    path = Path(prefix).absolute()
    checkpoint = find_checkpoint(Path(re.sub(BUNDLE_SUFFIX, "", str(path))))
    if checkpoint is None:
        raise FileError(
            f"there is no checkpoint at {path}: neither {path.name}.index nor a V1 file of that name exists",
            code="NOT_FOUND",
        )
    return checkpoint


def find_checkpoint(prefix: Path) -> Checkpoint | None:
    """The checkpoint with this prefix, or None if there is no trace of one."""
    if os.path.lexists(f"{prefix}.index"):
        return Bundle(prefix)
    if not os.path.isdir(prefix.parent):
        return None
    names = list_folder(prefix.parent)
    if any(name.startswith(f"{prefix.name}.data-") for name in names):
        raise FileError(f"{prefix}.index is missing, though the checkpoint's data is there", code="NOT_FOUND")
    shards = _v1_shards(prefix, names)
    return CheckpointV1(prefix, shards) if shards else None


def _v1_shards(prefix: Path, names: list[str]) -> list[Path]:
    """One file, or all of `PREFIX-0000I-of-0000N`. The prefix may name one shard, or all by `?????`."""
    suffix = re.search(_V1_SHARD_SUFFIX, prefix.name)
    if suffix is None and os.path.isfile(prefix):
        return [prefix]
    stem = prefix.name[: suffix.start()] if suffix else prefix.name
    count = suffix[1].replace("?", r"\d") if suffix else r"\d{5}"
    shard = re.compile(rf"{re.escape(stem)}-\d{{5}}-of-({count})")
    counts = sorted({int(match[1]) for name in names if (match := shard.fullmatch(name))})
    if len(counts) > 1:
        raise FileError(
            f"{prefix} was saved more than once, in {' and in '.join(map(str, counts))} shards. "
            "Remove the stale ones."
        )
    return [
        prefix.with_name(f"{stem}-{index:05}-of-{total:05}") for total in counts for index in range(total)
    ]
