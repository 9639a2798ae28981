"""Keeps a model from reading outside its own folder."""

import os
from pathlib import Path

from unflow.errors import Error
from unflow.formats.files import StrPath


def resolve_inside(folder: StrPath, name: StrPath | bytes) -> Path:
    """The real path of a file that a model names, relative to its folder or absolute. It need not exist.

    Links are followed, and must end inside the folder or, for a model in Hugging Face's cache,
    among the files of the same repository.
    """
    text = os.fsdecode(name)
    if "\0" in text:
        raise Error(f"the model names the file {text!r}, which is not a valid name")
    root = Path(os.path.realpath(folder))
    target = Path(os.path.realpath(root / text))
    # At a loop of links, realpath gives up and leaves the later links unresolved.
    is_resolved = target == Path(os.path.realpath(target))
    if is_resolved and (target.is_relative_to(root) or _is_cached_with(root, target)):
        return target
    raise Error(
        f"the model names the file {text!r}, which leads outside its folder {folder}. "
        "A model may read only its own files: copy the file into that folder.",
        code="PERMISSION_DENIED",
    )


def _is_cached_with(root: Path, target: Path) -> bool:
    """In Hugging Face's cache, `models--NAME/snapshots/REVISION/...` links to `models--NAME/blobs/HASH`."""
    repository = target.parent.parent
    return (
        target.parent.name == "blobs"
        and repository.name.startswith(("models--", "datasets--", "spaces--"))
        and repository / "snapshots" in root.parents
    )
