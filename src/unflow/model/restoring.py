"""Gives a model its variables and tables: from its checkpoint, and by running its initialisers."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence

import numpy as np

from unflow import deadlines, dtypes
from unflow import prims as p
from unflow._process import paging
from unflow._process.warning import warn_caller
from unflow.compiler import pipeline
from unflow.compiler.frontend.evaluator import Evaluator
from unflow.compiler.frontend.schedule import Schedule
from unflow.dtypes import Array
from unflow.errors import FileError, MissingWeightsWarning, Origin, UnsupportedError
from unflow.formats import Checkpoint, ModelFiles, slices
from unflow.graph.nodes import Graph, Port, parse_port
from unflow.ir.trace import eagerly
from unflow.ir.values import Block, Tensor
from unflow.model.huge_pages import Chunks
from unflow.model.weight_sources import VARIABLES, WeightSources, listed_assets

Allocate = Callable[[str, Array], Array]
LONGEST_LOAD_SECONDS = 3600
"""The time limit on a model's own initialisers and saver, in which a loop may never end."""
_SMALLEST_PAGED_BYTES = 16 << 20


def restore(
    files: ModelFiles, graph: Graph, evaluator: Evaluator, allocate: Allocate | None, *, pages: bool = False
) -> dict[Origin, str]:
    """Restore a model. Returns the nodes that this needed and that cannot be run, with the reasons.

    With `pages`, large matrices go straight to temporary files, since calls will read narrow copies.
    """
    if files.kind == "pickle":
        return {}
    try:
        sources = WeightSources(files, graph)
        if sources.missing:
            _report_missing(files, graph, sources)
        with deadlines.deadline(LONGEST_LOAD_SECONDS):
            feeds = _asset_paths(files)
            evaluator.store.files.declare(path.item() for path in feeds.values())
            blockers = _read_checkpoint(files, graph, evaluator, sources, feeds, allocate, pages)
            return blockers | _run(graph, evaluator, sources.initialisers, feeds)
    except MissingWeightsWarning:  # The user has made warnings into errors.
        raise
    except Exception as cause:
        raise Origin("", "").blame(cause) from cause.__cause__


def _read_checkpoint(
    files: ModelFiles,
    graph: Graph,
    evaluator: Evaluator,
    sources: WeightSources,
    feeds: dict[Port, Array],
    allocate: Allocate | None,
    pages: bool,
) -> dict[Origin, str]:
    if (checkpoint := files.checkpoint) is None:
        return {}
    own_prefix, move = os.fsencode(checkpoint.prefix), allocate or Chunks(checkpoint)

    def read(prefix: bytes, name: str, shape_and_slice: str) -> Array:
        if prefix != own_prefix:
            raise UnsupportedError("a model may restore only from its own checkpoint")
        key = sources.key_of(name)
        if (array := _read_paged(checkpoint, key, shape_and_slice) if pages else None) is None:
            array = move(f"{name} {shape_and_slice}".strip(), checkpoint.read(key, shape_and_slice))
        array.flags.writeable = False
        return array

    blockers = {}
    if sources.restore_op:
        evaluator.store.restoring = read
        filename = {parse_port(files.meta_graph.saver_def.filename_tensor_name): dtypes.boxed(own_prefix)}
        blockers = _run(graph, evaluator, [sources.restore_op], feeds | filename)
        evaluator.store.restoring = None
    read_once = functools.cache(read)  # Several handles may take one weight.
    for name, stored in sources.direct_reads.items():
        [handle] = evaluator.apply(graph[name], []).flat
        p.variable_in(getattr(handle, "handle", handle)).write(read_once(own_prefix, *stored))
    for name, saving in sources.table_files.items():
        from unflow.ops.recommenders.table_files import restore_as_saved

        [handle] = evaluator.apply(graph[name], []).flat
        _, dirpath, file_name = (graph[port.node] for port in saving.inputs)
        restore_as_saved(handle, dirpath, file_name, own_prefix)
    return blockers


def _read_paged(checkpoint: Checkpoint, key: str, shape_and_slice: str) -> Array | None:
    shape = slices.shape_of(checkpoint.region(key, shape_and_slice))
    is_large = len(shape) > 1 and math.prod(shape) * dtypes.float32.itemsize >= _SMALLEST_PAGED_BYTES
    if not is_large or checkpoint.spec(key)[0] != dtypes.to_datatype(dtypes.float32):
        return None
    return paging.paged_out(shape, dtypes.float32, checkpoint.pieces(key, shape_and_slice))


def _report_missing(files: ModelFiles, graph: Graph, sources: WeightSources) -> None:
    """Refuse a SavedModel that lacks weights which it should hold and its signatures need. Warn of others.

    The caller of any other model may still run the ops that assign its variables, as in a session.
    """
    if files.kind == "graph" or not files.meta_graph.signature_def:
        # The `variables` collection leaves out local ones, such as a metric's, which are never saved.
        names = [name for name in sources.missing if name in sources.declared or not sources.declared]
        names = [name for name in names if name != "global_step"]  # Only training reads it.
    else:
        names = [node.name for node in sources.missing_among(sources.signature_nodes)]
    if not names:
        return
    kind = "variable" if graph[names[0]].op in VARIABLES else "table"
    more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    message = f"{files.path} has no value for the {kind} {names[0]!r}{more}: {sources.missing[names[0]]}"
    # TensorFlow loads a model whose saver leaves a variable out, since another signature may assign it.
    should_be_stored = files.checkpoint is None if sources.restore_op else sources.declared.keys() & names
    if files.kind == "saved_model" and files.meta_graph.signature_def and should_be_stored:
        raise FileError(message, code="NOT_FOUND")
    warn_caller(message, MissingWeightsWarning)


def _run(
    graph: Graph, evaluator: Evaluator, names: Sequence[str], feeds: dict[Port, Array]
) -> dict[Origin, str]:
    def record(block: Block) -> list[Tensor]:
        return evaluator.run(schedule, list(feeds.values()))

    schedule = Schedule(graph, [], names, feeds)
    try:
        with eagerly(), np.errstate(all="ignore"):
            record(Block())
    except UnsupportedError:
        if blockers := pipeline.refusals(pipeline.stage(evaluator.store, record, rewrite=False).block):
            return blockers
        raise
    return {}


def _asset_paths(files: ModelFiles) -> dict[Port, Array]:
    assets = listed_assets(files.meta_graph) if files.kind == "saved_model" else []
    folder = files.folder / "assets"
    return {parse_port(a.tensor_info.name): dtypes.boxed(os.fsencode(folder / a.filename)) for a in assets}
