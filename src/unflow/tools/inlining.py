"""Puts functions' bodies in place of their calls, so that the tensors inside can be fetched by name."""

from collections.abc import Iterable, Mapping

from unflow.errors import UnsupportedError
from unflow.graph.nodes import Graph, parse_port
from unflow.graph.pruning import reached
from unflow.proto import AttrValue, FunctionDef, GraphDef, NodeDef, OpDef
from unflow.tools.runnable import CALLS

_MOST_NODES = 1_000_000


def inline_calls(graph_def: GraphDef, fetches: Iterable[str], op_defs: Iterable[OpDef]) -> GraphDef:
    """A copy with the calls that `fetches` need inlined, as `CALL/NODE`. Ifs and Whiles stay whole."""
    functions = {function.signature.name: function for function in graph_def.library.function}
    ops = {op.name: op for op in [*op_defs, *(function.signature for function in functions.values())]}
    needed = {node.name for node in reached(Graph(graph_def.node), map(parse_port, fetches), [])}
    flat = GraphDef(versions=graph_def.versions, library=graph_def.library)
    pending = [(node, node.name in needed) for node in reversed(graph_def.node)]
    while pending:
        node, wanted = pending.pop()
        function = functions.get(node.attr["f"].func.name if node.op in CALLS else node.op)
        if wanted and function is not None and not function.signature.attr:
            pending += [(each, True) for each in reversed(_body(node, function, ops))]
        else:
            flat.node.append(node)
        if len(flat.node) + len(pending) > _MOST_NODES:
            raise UnsupportedError(f"the graph has over {_MOST_NODES:,} nodes once its functions are inlined")
    return flat


def _body(call: NodeDef, function: FunctionDef, ops: Mapping[str, OpDef]) -> list[NodeDef]:
    scope, signature = f"{call.name}/", function.signature
    inner = {node.name: node for node in function.node_def}

    def renamed(text: str) -> list[str]:
        if text.startswith("^"):
            return [f"^{scope}{text[1:]}"]
        port = parse_port(text, in_function=True)
        if port.output is None:
            return [scope + port.node]
        positions = _positions(inner[port.node], ops[inner[port.node].op])[port.output]
        chosen = positions if port.position is None else [positions[port.position]]
        return [f"{scope}{port.node}:{position}" for position in chosen]

    waits_for = [text for text in call.input if text.startswith("^")]
    nodes = [
        NodeDef(
            name=scope + argument.name,
            op="Identity",
            input=[source, *waits_for],
            attr={"T": AttrValue(type=argument.type)},
        )
        for argument, source in zip(signature.input_arg, call.input)
    ]
    for node in function.node_def:
        inputs = [each for text in node.input for each in renamed(text)]
        attrs = {name: node.attr[name] for name in node.attr if name not in ("_class", "_output_shapes")}
        nodes.append(NodeDef(name=scope + node.name, op=node.op, input=inputs or waits_for, attr=attrs))
    results = [each for output in signature.output_arg for each in renamed(function.ret[output.name])]
    effects = [f"^{scope}{name}" for name in function.control_ret.values()]
    types = (
        {"T": AttrValue(list={"type": [output.type for output in signature.output_arg]})} if results else {}
    )
    return [
        *nodes,
        NodeDef(name=call.name, op="IdentityN" if results else "NoOp", input=results + effects, attr=types),
    ]


def _positions(node: NodeDef, op: OpDef) -> dict[str, range]:
    """Where each of the op's named outputs lies among the node's tensors."""
    attrs = {attr.name: attr.default_value for attr in op.attr} | dict(node.attr)
    positions, start = {}, 0
    for output in op.output_arg:
        count = attrs[output.number_attr].i if output.number_attr else 1
        count = len(attrs[output.type_list_attr].list.type) if output.type_list_attr else count
        positions[output.name] = range(start, start + count)
        start += count
    return positions
