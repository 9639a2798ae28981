"""`export_onnx`."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np

from unflow import dtypes
from unflow._process.terminal import in_bytes, shown, table
from unflow.compiler.backends.onnx.builder import ELEMENT_TYPES, OPSET, Node, describe, write_nodes
from unflow.compiler.backends.onnx.standard import Writer
from unflow.dtypes import Array, int64
from unflow.errors import Error, InputError, Origin, UnsupportedError
from unflow.formats.files import StrPath
from unflow.formats.replacing import check_free, draft_of, durably
from unflow.graph.nodes import Port, parse_port
from unflow.ir.values import Block, Staged, is_typed, type_of
from unflow.model.api import Model, load
from unflow.model.entry import Entry
from unflow.model.guess_signature import likely_signature
from unflow.model.loaded import as_names
from unflow.ops.framework.refusals import listed, refusal
from unflow.proto import onnx
from unflow.signatures import DEFAULT_SIGNATURE, TensorSpec
from unflow.tools.export_program import Program, Sizes, untracked_arrays

LARGEST_FILE = 2**31 - 1
"""Protobuf's limit. The weights of a larger model go in a file beside it."""
_IR_VERSION = 10
_ALWAYS_INLINE = 1024
_ALIGNMENT = 4096
"""Of external tensors, so that a runtime can map them."""
_ROOM_PER_TENSOR = 128


@dataclass(frozen=True)
class Export:
    """What was written. Each input and output has its dtype and sizes, as text."""

    files: list[str]
    size: int
    inputs: dict[str, str]
    outputs: dict[str, str]

    def __str__(self) -> str:
        rows = [("in", *each) for each in self.inputs.items()] + [
            ("out", *each) for each in self.outputs.items()
        ]
        return "\n".join([f"wrote {shown(' and '.join(self.files))} ({in_bytes(self.size)})", *table(rows)])


def export_onnx(
    model: Model | StrPath,
    path: StrPath,
    *,
    signature: str = DEFAULT_SIGNATURE,
    outputs: Iterable[str] | None = None,
    start: Iterable[str] = (),
    shapes: Mapping[str, Sizes] | None = None,
    checks: bool = True,
    overwrite: bool = False,
) -> Export:
    """Write a signature as standard ONNX. For a graph, `outputs` names tensors, or they are guessed.

    `start` names tensors that become inputs, in place of all that computes them. `shapes` gives inputs'
    sizes: numbers, None, or names that equal sizes share. Without `checks`, assertions are left out.
    """
    path, shapes = Path(path), shapes or {}
    check_free(path, overwrite)
    model = model if isinstance(model, Model) else load(model, device="cpu")
    entry, input_names, output_names, defaults = _interface(model, signature, _listed(outputs or ()))
    starts = {_port(name): name for name in _listed(start)}
    inputs = [*input_names, *starts.values()]
    if len(set(inputs)) < len(inputs):
        raise InputError(f"two inputs would have one name: {inputs}")
    for name, sizes in shapes.items():
        if name not in inputs:
            raise InputError(f"a shape is given for {name!r}, and the inputs are {inputs}")
        if not all(size is None or type(size) is str or (type(size) is int and size >= 0) for size in sizes):
            raise InputError(f"the sizes of {name!r} must be whole numbers, names or None, not {list(sizes)}")
    for at in range(len(output_names)):  # ONNX has one space of names.
        while output_names[at] in (*inputs, *output_names[:at]):
            output_names[at] += "_output"

    with entry.store.lock:
        program = Program(entry, input_names, starts, shapes)
        g, block, params, results = _lower(entry, program, [*inputs, *output_names], checks)
    message = onnx.ModelProto(
        ir_version=_IR_VERSION, producer_name="unflow", producer_version=version("unflow")
    )
    message.opset_import.add(domain="", version=OPSET)
    graph = message.graph
    graph.name = signature if model.loaded.offers(signature) else "graph"
    g.guards = g.guards if checks else []
    labels = _size_labels(g, params, shapes)
    _finish(g, results, output_names)
    needed = write_nodes(graph, g.nodes, output_names)
    for name, x in params.items():
        if name in needed or (not starts and is_typed(x) and x.dtype in ELEMENT_TYPES):
            _declare(graph.input.add(name=name), x, labels)
    for name, y in zip(output_names, block.results):
        _declare(graph.output.add(name=name), y, labels)
    constants = {name: array for name, array in g.constants.items() if name in needed}
    constants |= {info.name: defaults[info.name] for info in graph.input if info.name in defaults}
    files = _write(message, constants, path, overwrite)
    size = sum(file.stat().st_size for file in files)
    return Export(list(map(str, files)), size, _described(graph.input), _described(graph.output))


def _listed(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(as_names(names)))


def _port(name: str) -> Port:
    try:
        return parse_port(name)
    except Error as error:
        raise InputError(str(error)) from None


def _interface(
    model: Model, signature: str, outputs: list[str]
) -> tuple[Entry, list[str], list[str], Mapping[str, Array]]:
    """The entry, names for its feeds and its fetches, and the inputs' defaults."""
    if model.loaded.offers(signature):
        predictor = model.loaded.predictor((signature, *outputs))
        if predictor.function:
            predictor.function.require_typical()
        inputs = predictor.signature.inputs
        return predictor.entry, _flat(inputs), _flat(predictor.outputs), predictor.signature.defaults
    likely = likely_signature(model.loaded, outputs)
    names = [name.removesuffix(":0") for name in likely.inputs]
    outputs = outputs or [name.removesuffix(":0") for name in likely.outputs]
    return (
        model.loaded.entry_for_tensors("the export", zip(names, likely.inputs.values()), outputs, []),
        names,
        outputs,
        {},
    )


def _flat(specs: Mapping[str, TensorSpec]) -> list[str]:
    def parts(spec: TensorSpec) -> list[str]:
        if spec.layout == "ragged":
            return ["/values", *(f"/row_splits_{level}" for level in range(len(spec.components) - 1))]
        return ["/indices", "/values", "/dense_shape"] if spec.components else [""]

    return [name + part for name, spec in specs.items() for part in parts(spec)]


def _lower(
    entry: Entry, program: Program, names: list[str], checks: bool
) -> tuple[Writer, Block, dict[str, Staged], list[Any]]:
    """Some rewrites make host steps, such as embedding bags. Without them there may still be a form."""
    for rewrite in (True, False):
        try:
            block, params = program.stage(rewrite=rewrite, checks=checks)
        except Exception as error:
            if isinstance(error, Error) or not rewrite:
                raise
            continue  # As in a plan, a rewrite that fails costs speed alone.
        g = Writer(names)
        g.names.update({x: name for name, x in params.items()})
        with np.errstate(all="ignore"):
            results = g.block(block)
        g.obstacles |= untracked_arrays(block) if checks else {}
        if not g.obstacles:
            break
    if entry.blockers:
        raise refusal(entry.what, entry.blockers)
    used = set(block.uses())
    for name, x in params.items():
        if x in used and x.type.shape is None:
            raise InputError(
                f"the rank of input {name!r} is not known: give its sizes with --shape, or shapes="
            )
    if g.obstacles:
        raise _refusal(entry.what, g, program.tensors_after(block, g.obstacles))
    for name, y in zip(names[-len(results) :], block.results):
        if not is_typed(y) or y.dtype not in ELEMENT_TYPES:
            dtype = type_of(y).dtype
            what = "of unknown rank" if dtype is None or dtype in ELEMENT_TYPES else dtypes.name_of(dtype)
            raise UnsupportedError(f"output {name!r} is {what}: name the others with --output, or outputs=")
    return g, block, params, results


def _refusal(what: str, g: Writer, tensors: Sequence[str]) -> UnsupportedError:
    reasons: dict[Origin, str] = {}
    for apply, reason in g.obstacles.items():
        if reason:
            reasons.setdefault(apply.node, reason)
    reasons = reasons or {next(iter(g.obstacles)).node: "the rank of its input is not known"}
    advice = "Leave out the outputs that need them with --output, or start after them with --from TENSOR."
    if tensors:
        flags = " ".join(f"--from {shlex.quote(shown(name))}" for name in tensors)
        advice = f"To export what follows them, pass these tensors as start=, or add:\n  {flags}"
    return UnsupportedError("\n".join([f"{what} cannot be written as ONNX:", *listed(reasons), advice]))


def _size_labels(g: Writer, params: Mapping[str, Staged], shapes: Mapping[str, Sizes]) -> dict[str, str]:
    """Names for the inputs' unknown sizes. No runtime checks those that are shared, so a guard does."""
    labels: dict[str, str] = {}
    for name, x in params.items():
        for axis, size in enumerate(x.type.shape or ()):
            if size is None or isinstance(size, int):
                continue
            [symbol] = size.symbols()
            if symbol.left is x and symbol.right == axis:
                given = shapes[name][axis] if name in shapes else None
                labels[repr(size)] = str(
                    given or (f"{name}_{axis}" if name.isidentifier() else f"size_{len(labels)}")
                )
            else:
                sides = [(x, axis), (symbol.left, symbol.right)]
                g.fail_unless(g.Equal(*(g.Shape(each, start=at, end=at + 1) for each, at in sides)))
    return labels


def _finish(g: Writer, results: Sequence[Any], names: Sequence[str]) -> None:
    """A runtime drops what no output needs, so the guards' sum, a zero, is added to each output's shape."""
    zero = g.cast(g.Sum(*g.guards), int64) if g.guards else None
    for name, y in zip(names, results):
        y = y if zero is None else g.Reshape(y, g.Add(g.Shape(y), zero), allowzero=1)
        g.nodes.append(Node("Identity", [g.name(y)], [name], {}, ""))


def _declare(info: Any, x: Any, labels: dict[str, str]) -> None:
    describe(
        info,
        x.dtype,
        [size if type(size) is int or repr(size) in labels else None for size in x.shape],
        labels,
    )


def _described(infos: Iterable[Any]) -> dict[str, str]:
    names = {number: dtype.name for dtype, number in ELEMENT_TYPES.items()}

    def text(tensor: Any) -> str:
        sizes = [
            str(dim.dim_value) if dim.HasField("dim_value") else dim.dim_param or "?"
            for dim in tensor.shape.dim
        ]
        return f"{names[tensor.elem_type]} [{', '.join(sizes)}]"

    return {info.name: text(info.type.tensor_type) for info in infos}


def _write(message: Any, constants: Mapping[str, Array], path: Path, overwrite: bool) -> list[Path]:
    size = message.ByteSize() + sum(array.nbytes + _ROOM_PER_TENSOR for array in constants.values())
    files = [path, path.with_name(f"{path.name}.data")] if size > LARGEST_FILE else [path]
    for file in files:
        check_free(file, overwrite)
    with contextlib.ExitStack() as stack:
        drafts = [stack.enter_context(draft_of(file)) for file in files]
        with contextlib.ExitStack() as writing:
            stream, *data = (writing.enter_context(durably(*pair)) for pair in zip(drafts, files))
            for name, array in constants.items():
                tensor = message.graph.initializer.add(name=name, dims=array.shape)
                tensor.data_type = ELEMENT_TYPES[array.dtype]
                if data and array.nbytes > _ALWAYS_INLINE:
                    _write_external(tensor, array, data[0], files[1].name)
                else:
                    tensor.raw_data = array.tobytes()
            stream.write(message.SerializeToString())
        for file in files:
            check_free(file, overwrite)
        if data:
            path.unlink(missing_ok=True)  # An old graph must never be seen beside new weights.
        for draft, file in reversed(list(zip(drafts, files))):
            draft.replace(file)
    return files


def _write_external(tensor: Any, array: Array, stream: IO[bytes], location: str) -> None:
    stream.write(bytes(-stream.tell() % _ALIGNMENT))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", stream.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    stream.write(np.ascontiguousarray(array).data)
