"""From the path that a user gives to a meta graph and its checkpoint."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from unflow.errors import Error, FileError
from unflow.formats.checkpoint import Checkpoint
from unflow.formats.checkpoint_files import BUNDLE_SUFFIX, find_checkpoint
from unflow.formats.files import BY_SUFFIX, KERAS, StrPath, list_folder
from unflow.formats.graph_files import Kind, parse_graph_file
from unflow.proto import MetaGraphDef

SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")
GRAPH_SUFFIXES = (".pb", ".pbtxt", ".meta")
_NOT_GRAPHS = ("fingerprint.pb", "keras_metadata.pb", "tfhub_module.pb", "batching_params.pbtxt")
_MAX_LISTED = 8


@dataclass(frozen=True, eq=False)
class ModelFiles:
    meta_graph: MetaGraphDef = field(repr=False)
    checkpoint: Checkpoint | None
    folder: Path  # The only one that the model may read.
    path: Path  # The file that held the graph.
    kind: Kind


def open_model(path: StrPath, tags: str | Iterable[str] | None = None) -> ModelFiles:
    """Read a SavedModel, the highest of a folder of versions, a graph, or a meta graph with its checkpoint.

    `tags` chooses among a SavedModel's meta graphs: by default `serve`, or else the only one.
    """
    return _open(path, tags, every=False)[0]


def open_meta_graphs(path: StrPath, tags: str | Iterable[str] | None = None) -> list[ModelFiles]:
    """As `open_model`, but without tags it gives every meta graph."""
    return _open(path, tags, every=tags is None)


def _open(path: StrPath, tags: str | Iterable[str] | None, every: bool) -> list[ModelFiles]:
    file = _find_graph_file(path)
    kind, meta_graphs = parse_graph_file(file)
    if kind == "saved_model":
        meta_graphs = meta_graphs if every else [_choose(file, meta_graphs, tags)]
        checkpoint = find_checkpoint(file.parent / "variables" / "variables")
    else:
        checkpoint = find_checkpoint(file.with_suffix("")) if kind == "meta_graph" and file.suffix else None
    return [ModelFiles(meta_graph, checkpoint, file.parent, file, kind) for meta_graph in meta_graphs]


def is_version_name(name: str) -> bool:
    return name.isascii() and name.isdigit() and int(name) < 1 << 63


def list_versions(base: StrPath) -> dict[int, Path]:
    """The subfolders whose names are numbers, lowest first. `00000123` is version 123."""
    folder = Path(base)
    numbered = filter(is_version_name, list_folder(folder))
    return {int(name): folder / name for name in sorted(numbered, key=int) if os.path.isdir(folder / name)}


def _find_graph_file(given: StrPath) -> Path:
    text = os.fspath(given)
    if not text or "\0" in text:
        raise FileError(f"{text!r} is not the path of a model", code="NOT_FOUND")
    if re.match(r"\w\w+://", text):
        raise FileError(f"{text} is a URL. Copy the model to a local folder first.", code="NOT_FOUND")
    path = Path(os.path.expanduser(text)).absolute()
    if os.path.isdir(path):
        return _find_in_folder(path)
    # A checkpoint's prefix or one of its files stands for the meta graph beside it.
    prefix = re.sub(BUNDLE_SUFFIX, "", str(path))
    if path.suffix not in GRAPH_SUFFIXES and os.path.exists(f"{prefix}.meta"):
        return Path(f"{prefix}.meta")
    if path.suffix not in GRAPH_SUFFIXES and os.path.exists(f"{prefix}.index"):
        raise _only_weights(path)
    return path


def _find_in_folder(folder: Path, *, is_version: bool = False) -> Path:
    names = list_folder(folder)
    for name in SAVED_MODEL_NAMES:
        if name in names:
            return folder / name
    if not is_version and (versions := list_versions(folder)):
        return _find_in_folder(versions[max(versions)], is_version=True)

    names = [name for name in names if not name.startswith(".")]  # Such as the `._*` that macOS adds.
    graphs = [name for name in names if name.endswith(GRAPH_SUFFIXES) and name not in _NOT_GRAPHS]
    nested = [name for name in names if holds_saved_model(folder / name)]
    if len(graphs) == 1 and not nested:
        return folder / graphs[0]
    if candidates := nested + graphs:
        raise FileError(
            f"{folder} is not a model itself. Name one of these in it: {name_some(candidates)}",
            code="NOT_FOUND",
        )
    if "config.json" in names and "model.weights.h5" in names:
        raise FileError(f"{folder} is {KERAS}")
    for name in names:
        if what := BY_SUFFIX.get(Path(name).suffix.lower()):
            raise FileError(f"{folder} has no saved_model.pb, and its {name} is {what}")
    if any(name.endswith(".index") for name in names):
        raise _only_weights(folder)
    raise FileError(f"{folder} has no saved_model.pb, no numbered versions and no graph", code="NOT_FOUND")


def name_some(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "")


def holds_saved_model(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in SAVED_MODEL_NAMES)


def _only_weights(path: Path) -> FileError:
    return FileError(
        f"{path} is a checkpoint: it has weights but no graph. "
        "Give unflow the SavedModel's folder, or export one from the code that builds the model."
    )


def _choose(file: Path, meta_graphs: list[MetaGraphDef], tags: str | Iterable[str] | None) -> MetaGraphDef:
    if tags is None and len(meta_graphs) == 1:
        return meta_graphs[0]
    if isinstance(tags, str):
        tags = [tag.strip() for tag in tags.split(",") if tag.strip()]
    wanted = {"serve"} if tags is None else set(tags)
    for meta_graph in meta_graphs:
        if set(meta_graph.meta_info_def.tags) == wanted:
            return meta_graph
    present = ", ".join(repr(",".join(sorted(graph.meta_info_def.tags))) for graph in meta_graphs)
    raise Error(
        f"{file} has no meta graph with the tags {','.join(sorted(wanted))!r}. Its tag sets: {present}",
        code="NOT_FOUND",
    )
