"""Describes a model. Unless plans are wanted, it runs nothing and reads only the weights' index."""

from __future__ import annotations

import collections
import itertools
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError

from unflow import proto
from unflow._process.terminal import counted, in_bytes, shown, table
from unflow.compiler.backends.xla import devices
from unflow.compiler.plan import Options
from unflow.compiler.plan.printing import format_block
from unflow.errors import Error, FileError
from unflow.formats import ModelFiles
from unflow.formats.checkpoint import type_name
from unflow.formats.files import StrPath
from unflow.formats.models import open_meta_graphs
from unflow.graph.nodes import Graph, Library
from unflow.graph.signature_defs import read_signatures
from unflow.model import Model
from unflow.model.functions.catalog import FunctionSignature, SavedFunctions
from unflow.model.guess_signature import guess_signature, has_default
from unflow.model.object_graph import serialized_objects
from unflow.model.weight_sources import listed_assets
from unflow.signatures import Signature, TensorSpec, format_shape
from unflow.tools import checkpoints
from unflow.tools.runnable import Judge, Obstacle, tensors_of

_KINDS = {"keras": "Keras model", "saved_model": "SavedModel", "meta_graph": "Meta graph", "graph": "Graph"}
_LARGEST_SHOWN = 10
_FUNCTIONS_SHOWN = 20
_NODES_SHOWN = 3
_WIDTH = 100


@dataclass
class TensorReport:
    """An input or an output of a signature."""

    name: str
    tensors: list[str]
    dtype: str
    shape: tuple[int | None, ...] | None
    layout: str
    optional: bool


@dataclass
class SignatureReport:
    """A signature, and whether unflow can run it."""

    name: str
    """Empty for the likely inputs and outputs of a graph without signatures."""
    method: str
    inputs: list[TensorReport]
    outputs: list[TensorReport]
    runs: bool
    obstacles: list[Obstacle]
    plan: str | None = None
    arguments: dict[str, str] = field(default_factory=dict)
    """For a trace of a saved function: the Python values that are built into it."""


@dataclass
class FunctionReport:
    """A function of the graph's library."""

    name: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    attrs: dict[str, str]
    nodes: int
    gradient: str | None


@dataclass
class Context:
    """A CondContextDef, which is one branch of a conditional, or a WhileContextDef."""

    kind: str
    name: str
    predicate: str
    pivot: str
    branch: bool | None
    values: list[str]
    external_values: dict[str, str]
    enters: list[str] = field(default_factory=list)
    exits: list[str] = field(default_factory=list)
    nested: list[Context] = field(default_factory=list)


@dataclass
class MetaGraphReport:
    """One meta graph of a model, which its tags name."""

    tags: list[str]
    tensorflow_version: str
    signatures: list[SignatureReport]
    assets: dict[str, int | None]
    """Each file's size, or None if it is missing."""
    ops: dict[str, int]
    """Over the graph and all its functions."""
    functions: list[FunctionReport] | None
    control_flow: list[Context] | None
    saved_functions: list[SignatureReport] = field(default_factory=list)
    keras_version: str = ""


@dataclass
class Inspection:
    """The report of `inspect`. Its text is what the command prints."""

    path: str
    kind: str
    meta_graphs: list[MetaGraphReport]
    variables: list[checkpoints.TensorEntry]

    def __str__(self) -> str:
        return self.format()

    def format(self, *, all_variables: bool = False) -> str:
        lines = [f"{_KINDS[self.kind]} {shown(self.path)}"]
        for meta_graph in self.meta_graphs:
            lines += _meta_graph_lines(meta_graph)
        listed, total = self.variables, checkpoints.format_total(self.variables)
        if not all_variables and len(listed) > 2 * _LARGEST_SHOWN:
            listed = sorted(listed, key=lambda entry: -(entry.size or 0))[:_LARGEST_SHOWN]
            total += f"; the {_LARGEST_SHOWN} largest (--variables lists all)"
        lines += ["", f"Variables: {total if listed else 'none'}", *checkpoints.format_tensors(listed, "  ")]
        return "\n".join(lines)


def inspect(
    path: StrPath,
    tags: str | Iterable[str] | None = None,
    *,
    functions: bool = False,
    control_flow: bool = False,
    plan: bool = False,
    device: str | None = None,
) -> Inspection:
    """Describe every meta graph, or the one with these tags. `plan` loads the weights and compiles."""
    opened = open_meta_graphs(path, tags)
    first = opened[0]
    stored = [] if first.checkpoint is None else checkpoints.list_tensors(first.checkpoint)
    return Inspection(
        str(first.origin),
        first.kind,
        [_describe(files, functions, control_flow, plan, device) for files in opened],
        [entry for entry in stored if entry.name != checkpoints.OBJECT_GRAPH],
    )


def _describe(
    files: ModelFiles, functions: bool, control_flow: bool, plan: bool, device: str | None
) -> MetaGraphReport:
    meta_graph, graph_def = files.meta_graph, files.meta_graph.graph_def
    graph = Graph(graph_def.node)
    judge = Judge(files, graph)
    # A Keras file does not state the types of its outputs, which loading adds to its signature.
    loaded = (
        Model(files, Options(device=devices.chosen(device) if plan else devices.CPU))
        if plan or files.kind == "keras"
        else None
    )
    model = loaded if plan else None
    saved = SavedFunctions(meta_graph, _objects_of(files), graph, Library(graph_def))
    signatures = list(read_signatures(meta_graph, graph).values())
    if not signatures and (default := saved.default()):
        signatures = [default]
    elif not signatures and not saved:
        signatures = [guess_signature(graph_def, graph)]
    nodes = itertools.chain(graph_def.node, *(function.node_def for function in graph_def.library.function))
    assets = {each.filename: files.folder / "assets" / each.filename for each in listed_assets(meta_graph)}
    return MetaGraphReport(
        list(meta_graph.meta_info_def.tags),
        meta_graph.meta_info_def.tensorflow_version,
        [_signature(signature, graph, judge, model) for signature in signatures],
        {name: os.path.getsize(file) if os.path.isfile(file) else None for name, file in assets.items()},
        dict(collections.Counter(node.op for node in nodes).most_common()),
        _functions(graph_def.library) if functions else None,
        read_contexts(meta_graph) if control_flow else None,
        [report for name in saved for report in _traces(name, saved, graph, judge, model)],
        meta_graph.meta_info_def.meta_graph_version if files.kind == "keras" else "",
    )


def _objects_of(files: ModelFiles) -> bytes:
    """The checkpoint's object graph. A model whose weights are damaged or absent can still be described."""
    try:
        return serialized_objects(files)
    except FileError:
        return b""


def _traces(
    name: str, saved: SavedFunctions, graph: Graph, judge: Judge, model: Model | None
) -> Iterator[SignatureReport]:
    """A report for each trace that a call of a saved function can get without Python arguments."""
    try:
        saved[name]
        function = saved.function(name)
        for trace in function.usual or function.traces:
            signature = saved[name if trace is function.typical else f"{name}#{trace.number}"]
            if model is not None:
                model.loaded.signature(signature.name)  # It then has the nodes too.
            report = _signature(signature, graph, judge, model)
            report.arguments = {key: repr(value) for key, value in signature.arguments.items()}
            yield report
    except Error as error:
        yield SignatureReport(name, "", [], [], False, [Obstacle("", "", str(error), True)])


def _signature(signature: Signature, graph: Graph, judge: Judge, model: Model | None) -> SignatureReport:
    def is_optional(name: str, spec: TensorSpec) -> bool:
        if signature.name:
            return name in signature.defaults
        return has_default(graph, spec.tensor)

    def described(specs: Mapping[str, TensorSpec]) -> list[TensorReport]:
        return [
            TensorReport(
                name,
                [] if isinstance(signature, FunctionSignature) else tensors_of([spec]),
                type_name(spec.datatype),
                spec.shape,
                spec.layout,
                specs is signature.inputs and is_optional(name, spec),
            )
            for name, spec in specs.items()
        ]

    obstacles = judge.obstacles(signature.inputs.values(), signature.outputs.values())
    plan = None
    if model is not None and not any(obstacle.certain for obstacle in obstacles):
        try:
            compiled = model.loaded.entry("it", signature.inputs, signature.outputs).compile().plan
            plan = format_block(compiled.block, compiled.steps) if compiled else "not compiled"
        except Error as error:
            obstacles.append(Obstacle("", "", " ".join(str(error).split()), True))
    runs = not any(obstacle.certain for obstacle in obstacles)
    inputs, outputs = described(signature.inputs), described(signature.outputs)
    return SignatureReport(signature.name, signature.method_name, inputs, outputs, runs, obstacles, plan)


def _functions(library: proto.FunctionDefLibrary) -> list[FunctionReport]:
    def typed(arguments: Iterable[Any]) -> dict[str, str]:
        return {
            each.name: (f"{each.number_attr} * " if each.number_attr else "")
            + (each.type_attr or each.type_list_attr or type_name(each.type))
            for each in arguments
        }

    gradients = {each.function_name: each.gradient_func for each in library.gradient}
    return [
        FunctionReport(
            function.signature.name,
            typed(function.signature.input_arg),
            typed(function.signature.output_arg),
            {attr.name: attr.type for attr in function.signature.attr},
            len(function.node_def),
            gradients.get(function.signature.name),
        )
        for function in sorted(library.function, key=lambda function: function.signature.name)
    ]


def read_contexts(meta_graph: proto.MetaGraphDef) -> list[Context]:
    """The tree of what `tf.cond` and `tf.while_loop` noted in a TensorFlow 1 meta graph."""
    kinds: dict[str, Any] = {"cond_context": proto.CondContextDef, "while_context": proto.WhileContextDef}
    try:
        return [
            _context(kind.FromString(stored))
            for key, kind in kinds.items()
            if key in meta_graph.collection_def
            for stored in meta_graph.collection_def[key].bytes_list.value
        ]
    except DecodeError as error:
        raise FileError(f"the model's records of its conditionals and loops are damaged: {error}") from None


def _context(record: proto.CondContextDef | proto.WhileContextDef) -> Context:
    values = sorted(record.values_def.values), dict(sorted(record.values_def.external_values.items()))
    if isinstance(record, proto.CondContextDef):
        context = Context(
            "cond", record.context_name, record.pred_name, record.pivot_name, bool(record.branch), *values
        )
    else:  # A loop's `pivot_name` is its LoopCond.
        context = Context(
            "while", record.context_name, record.pivot_name, record.pivot_for_body_name, None, *values
        )
        context.enters, context.exits = list(record.loop_enter_names), list(record.loop_exit_names)
    context.nested = [
        _context(each.cond_ctxt if each.HasField("cond_ctxt") else each.while_ctxt)
        for each in record.nested_contexts
    ]
    return context


def _meta_graph_lines(report: MetaGraphReport) -> Iterator[str]:
    if report.tags or report.tensorflow_version:
        written = f" (written by TensorFlow {report.tensorflow_version})" if report.tensorflow_version else ""
        yield from ("", shown(f"Tags: {', '.join(report.tags) or 'none'}{written}"))
    if report.keras_version:
        yield from ("", shown(f"Written by Keras {report.keras_version}"))
    for signature in report.signatures:
        yield from ("", *_signature_lines(signature))
    for trace in report.saved_functions[:_FUNCTIONS_SHOWN]:
        yield from ("", *_signature_lines(trace, is_function=True))
    if others := [trace.name for trace in report.saved_functions[_FUNCTIONS_SHOWN:]]:
        yield from ("", "More saved functions (--json describes all):", *_wrapped(others, "  "))
    if report.assets:
        sizes = [
            ("missing" if size is None else in_bytes(size), name) for name, size in report.assets.items()
        ]
        yield from ("", "Assets:", *table(sizes, {0}))
    yield from ("", f"Ops: {counted(sum(report.ops.values()), 'node')} of {counted(len(report.ops), 'kind')}")
    yield from _wrapped((f"{op}={count}" for op, count in report.ops.items()), "  ")
    if report.functions is not None:
        yield from ("", f"Functions: {len(report.functions)}")
        for function in report.functions:
            attrs = f"[{_pairs(function.attrs)}]" if function.attrs else ""
            yield shown(
                f"  {function.name}{attrs}({_pairs(function.inputs)}) -> ({_pairs(function.outputs)})"
            )
            gradient = f", gradient {function.gradient}" if function.gradient else ""
            yield shown(f"    {counted(function.nodes, 'node')}{gradient}")
    if report.control_flow is not None:
        absent = " no records; only TensorFlow 1's meta graphs have them"
        yield from ("", f"Control flow:{'' if report.control_flow else absent}")
        yield from _context_lines(report.control_flow, "  ")


def _pairs(types: Mapping[str, str]) -> str:
    return ", ".join(f"{name}: {kind}" for name, kind in types.items())


def _wrapped(words: Iterable[str], indent: str, label: str = "") -> list[str]:
    text = shown("  ".join(words))
    first, rest = indent + label, indent + " " * len(label)
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _signature_lines(report: SignatureReport, *, is_function: bool = False) -> Iterator[str]:
    title = f"Signature {report.name!r}" if report.name else "Likely inputs and outputs"
    detail = report.method
    if is_function:
        title = f"Saved function {report.name!r}"
        detail = ", ".join(f"{name}={value}" for name, value in report.arguments.items())
    verdict = "unflow cannot run it"
    if report.runs:
        verdict = "unflow can run it" + (
            ", unless a call reaches the nodes below" if report.obstacles else ""
        )
    yield shown(f"{title}{f' ({detail})' if detail else ''}: {verdict}")
    yield from table(
        (
            side,
            tensor.name,
            tensor.dtype if tensor.layout == "dense" else f"{tensor.layout} {tensor.dtype}",
            format_shape(tensor.shape),
            ", ".join(tensor.tensors) * bool(report.name) + " (optional)" * tensor.optional,
        )
        for side, tensors in (("in", report.inputs), ("out", report.outputs))
        for tensor in tensors
    )
    nodes = collections.defaultdict(list)
    for obstacle in report.obstacles:
        nodes[obstacle.op, obstacle.reason].append(obstacle.node)
    for (op, reason), names in nodes.items():
        more = f" and {len(names) - _NODES_SHOWN} more" if len(names) > _NODES_SHOWN else ""
        place = f"{op}, at {', '.join(map(repr, names[:_NODES_SHOWN]))}{more}: " if op else ""
        yield shown(f"  ! {place}{reason}")
    if report.plan is not None:
        yield from ("  Plan:", *(f"    {shown(line)}" for line in report.plan.split("\n")))


def _context_lines(contexts: list[Context], indent: str) -> Iterator[str]:
    for context in contexts:
        branch = "" if context.branch is None else f", {str(context.branch).lower()} branch"
        yield shown(
            f"{indent}{context.kind} {context.name}{branch}: "
            f"predicate {context.predicate}, pivot {context.pivot}"
        )
        outside = [f"{outer}->{inner}" for outer, inner in context.external_values.items()]
        for label, names in (("values", context.values), ("outside", outside), ("exits", context.exits)):
            yield from _wrapped(names, indent + "  ", f"{label:8}")
        yield from _context_lines(context.nested, indent + "    ")
