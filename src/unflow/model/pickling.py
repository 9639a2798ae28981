"""A model as one value: its graph and the present contents of its variables and tables.

No file is read on either side. Compiled plans stay behind, and are made again on the first call.
"""

from __future__ import annotations

import io
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from unflow._process import gate
from unflow._process.cpus import available_cpus
from unflow._process.warning import warn_caller
from unflow.compiler.backends.llvm.tiled.backend import instruction_for
from unflow.compiler.backends.precision import Narrowing
from unflow.compiler.plan import Options
from unflow.dtypes import Array, uint8
from unflow.errors import PrecisionWarning, UnsupportedError
from unflow.formats import ModelFiles
from unflow.graph.nodes import FunctionRef, Node, Port
from unflow.ir.resources import Variable
from unflow.model.api import Model
from unflow.model.loaded import LoadedGraph
from unflow.model.object_graph import OBJECT_GRAPH_KEY
from unflow.proto import AttrValue, MetaGraphDef

if TYPE_CHECKING:
    from unflow.model.precision.report import Calibration

_STORE = "store"
_MOVED = {
    "unflow.core.values": "unflow.ir.values",
    "unflow.core.resources": "unflow.ir.resources",
    "unflow.core.tables": "unflow.prims.tables.resources",
    "unflow.core.dense_tables": "unflow.prims.tables.dense",
    "unflow.core.prims.tables": "unflow.prims.tables.lookups",
}
"""The present names of the modules that 0.2.0's pickles name. Later ones name `rebuild` and `Options` too."""


@gate.entered()
def reduce(model: Model) -> tuple[Any, ...]:
    store, library = model.loaded.evaluator.store, model.loaded.evaluator.library
    meta_graph = MetaGraphDef(graph_def=library.graph_def, signature_def=model.signature_defs)
    meta_graph.meta_info_def.tensorflow_version = library.tensorflow_version
    if model.loaded.has_functions:
        _add_functions(meta_graph, model.loaded)
    state, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    with store.lock:
        graphs = {None: model.loaded.graph} | {
            key: function.graph for key, function in library.instances.items()
        }

        class Pickler(pickle.Pickler):
            def persistent_id(self, item: Any) -> Any:
                if type(item) is Node:  # A resource without a shared name belongs to its node.
                    return next(
                        (key, item.name)
                        for key, graph in graphs.items()
                        if item.name in graph and graph[item.name] is item
                    )
                return _STORE if item is store else None

        held = (store.resources, model.loaded.blockers, library.custom_gradients)
        try:
            Pickler(state, 5, buffer_callback=buffers.append).dump(held)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise UnsupportedError(f"{model.path} holds state that cannot be pickled: {error}") from None
        # Variables are replaced when written, but a table may change in place after the lock is released.
        views = [np.frombuffer(buffer.raw(), uint8) for buffer in buffers]
        arrays = [(view.copy(), True) if view.flags.writeable else (view, False) for view in views]
    graph = meta_graph.SerializeToString(deterministic=True)
    options = model.compilation.options
    folder, path = str(store.folder), str(model.path)
    return rebuild, (
        graph,
        folder,
        path,
        options,
        state.getvalue(),
        arrays,
        model.loaded.shared,
        model.loaded.ops,
        model.calibration and (model.calibration, model.compilation.narrowing, model.compilation.measured),
    )


def _add_functions(meta_graph: MetaGraphDef, loaded: LoadedGraph) -> None:
    """Keep what calls of saved functions need. The nodes that have been added for those may own state."""
    stored = loaded.meta_graph
    meta_graph.MergeFrom(
        MetaGraphDef(
            graph_def={"node": loaded.evaluator.library.added_nodes},
            object_graph_def=stored.object_graph_def,
            saver_def=stored.saver_def,
            asset_file_def=stored.asset_file_def,
        )
    )
    meta_graph.collection_def[OBJECT_GRAPH_KEY].bytes_list.value.append(loaded.checkpoint_objects)


def rebuild(
    graph: bytes,
    folder: str,
    path: str,
    options: Options,
    state: bytes,
    arrays: list[tuple[Array, bool]],
    shared: tuple[str, ...] = (),
    ops: tuple[Any, ...] = (),
    calibrated: tuple[Calibration, Narrowing | None, frozenset[Port]] | None = None,
) -> Model:
    meta_graph = MetaGraphDef.FromString(graph)
    signature_defs = dict(MetaGraphDef(signature_def=meta_graph.signature_def).signature_def)
    files = ModelFiles(meta_graph, None, Path(folder), Path(path), "pickle")
    options = options._replace(threads=min(options.threads, available_cpus()))
    model = Model(files, options, shared=shared, ops=ops)
    store, library = model.loaded.evaluator.store, model.loaded.evaluator.library

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(_MOVED.get(module, module), name)

        def persistent_load(self, identity: Any) -> Any:
            if identity == _STORE:
                return store
            function, name = identity
            if function is None:
                return model.loaded.graph[name]
            attrs = {attr: AttrValue.FromString(value) for attr, value in function[1:]}
            return library.instantiate(FunctionRef(function[0], attrs)).graph[name]

    # Ray and Dask lend their buffers read-only. Weights stay in them, but tables need their own.
    buffers = [array.copy() if is_written else array for array, is_written in arrays]
    held = Unpickler(io.BytesIO(state), buffers=buffers).load()
    store.resources, model.loaded.blockers, library.custom_gradients = held
    for resource in store.resources.values():
        if isinstance(resource, Variable):
            vars(resource).setdefault("memory", [resource.value])  # 0.2.0's have none.
    model.signature_defs = model.loaded.signature_defs = signature_defs
    if calibrated:
        _keep_precision(model, *calibrated)
    return model


def _keep_precision(
    model: Model, calibration: Calibration, narrowing: Narrowing | None, measured: frozenset[Port]
) -> None:
    model.calibration = calibration
    model.compilation.narrow(narrowing, measured)
    if model.compilation.options.accelerator:  # XLA rounds alike on any processor.
        return
    if calibration.instruction and calibration.instruction != instruction_for(calibration.precision):
        warn_caller(
            f"{model.path} was calibrated on a processor that multiplies {calibration.precision} in another"
            " way, so its error and its speed may differ here. Load it here to measure them.",
            PrecisionWarning,
        )
