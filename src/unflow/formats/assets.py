"""Keeps a model from reading outside its own folder."""

import os
import re
from pathlib import Path

from unflow.errors import Error, FileError
from unflow.formats.files import StrPath


def resolve_inside(folder: StrPath, name: StrPath | bytes) -> Path:
    """The real path of a file that a model names, relative to its folder or absolute. It need not exist.

    Links are followed, and must end inside the folder or, for a model in Hugging Face's cache,
    at one of the cache's blobs.
    """
    text = os.fsdecode(name)
    if "\0" in text:
        raise Error(f"the model names the file {text!r}, which is not a valid name")
    root = Path(os.path.realpath(folder))
    target = Path(os.path.realpath(root / text))
    # At a loop of links, realpath gives up and leaves the later links unresolved.
    is_resolved = target == Path(os.path.realpath(target))
    if is_resolved and (target.is_relative_to(root) or _is_cached_with(root, target)):
        if os.path.exists(target) and not os.path.isfile(target) and not os.path.isdir(target):
            raise FileError(f"the model names {text!r}, which is not a regular file")  # A pipe may never end.
        return target
    raise Error(
        f"the model names the file {text!r}, which leads outside its folder {folder}. "
        "A model may read only its own files: copy the file into that folder.",
        code="PERMISSION_DENIED",
    )


def _is_cached_with(root: Path, target: Path) -> bool:
    """Whether the folder is a snapshot in Hugging Face's cache, and the target one of that cache's blobs.

    `CACHE/models--NAME/snapshots/REVISION/...` links to `CACHE/models--NAME/blobs/HASH`, which may
    link on to `CACHE/blobs/HA/HASH`.
    """
    for snapshots in root.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and re.match("(model|dataset|space)s--", repository.name):
            stores = (repository / "blobs", repository.parent / "blobs" / target.name[:2])
            return (
                target.parent in stores and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", target.name) is not None
            )
    return False
