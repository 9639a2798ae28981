"""Graphs written node by node, of sizes and kinds that TensorFlow's Python would not make."""

import numpy as np

import unflow
from unflow import proto
from unflow.compiler.plan import Options
from unflow.formats import open_model


def add(nodes, name, op, *inputs, **attrs):
    node = nodes.add(name=name, op=op, input=inputs)
    for key, value in attrs.items():
        if isinstance(value, np.ndarray | np.generic):
            proto.from_array(value, node.attr[key].tensor)
        elif isinstance(value, str):
            node.attr[key].func.name = value
        elif isinstance(value, proto.AttrValue):
            node.attr[key].CopyFrom(value)
        else:
            setattr(node.attr[key], {bool: "b", int: "i", bytes: "s"}[type(value)], value)
    return name


def graph_with_x(datatype=proto.DT_FLOAT):
    graph = proto.GraphDef()
    add(graph.node, "x", "Placeholder", dtype=proto.AttrValue(type=datatype))
    return graph


def function(graph, name, arguments, *results):
    """Returns its list of nodes."""
    added = graph.library.function.add(ret={f"r{at}": result for at, result in enumerate(results)})
    added.signature.name = name
    for argument in arguments:
        added.signature.input_arg.add(name=argument, type=proto.DT_FLOAT)
    for at in range(len(results)):
        added.signature.output_arg.add(name=f"r{at}", type=proto.DT_FLOAT)
    return added.node_def


def load(graph, folder, **options):
    (folder / "graph.pb").write_bytes(graph.SerializeToString())
    return unflow.Model(open_model(folder / "graph.pb"), Options(**options))


def nested_loops(depth):
    """Each loop runs once. The innermost adds one to x."""
    graph = graph_with_x()
    test = function(graph, "test", ["i", "v"], "more:z:0")
    add(test, "one", "Const", value=np.float32(1))
    add(test, "more", "Less", "i", "one:output:0")
    for level in range(depth):
        body = function(graph, f"body{level}", ["i", "v"], "next:z:0", "y:output:1" if level else "y:z:0")
        add(body, "one", "Const", value=np.float32(1))
        add(body, "next", "AddV2", "i", "one:output:0")
        if level:
            add(body, "y", "While", "i", "v", cond="test", body=f"body{level - 1}")
        else:
            add(body, "y", "AddV2", "v", "one:output:0")
    add(graph.node, "zero", "Const", value=np.float32(0))
    add(graph.node, "loop", "While", "zero", "x", cond="test", body=f"body{depth - 1}")
    add(graph.node, "y", "Identity", "loop:1")
    return graph


def nested_frames(depth):
    """As `nested_loops`, of Switch and Merge."""
    graph = graph_with_x()
    nodes, values = graph.node, {"i": add(graph.node, "zero", "Const", value=np.float32(0)), "v": "x"}
    for level in range(depth):
        for key, value in values.items():
            entered = add(nodes, f"enter_{key}{level}", "Enter", value, frame_name=b"%d" % level)
            add(nodes, f"merge_{key}{level}", "Merge", entered, f"next_{key}{level}")
            add(nodes, f"switch_{key}{level}", "Switch", f"merge_{key}{level}", f"test{level}")
            add(nodes, f"exit_{key}{level}", "Exit", f"switch_{key}{level}")
            values[key] = add(nodes, f"{key}{level}", "Identity", f"switch_{key}{level}:1")
        limit = add(nodes, f"limit{level}", "Const", f"^merge_i{level}", value=np.float32(1))
        add(nodes, f"test{level}", "LoopCond", add(nodes, f"less{level}", "Less", f"merge_i{level}", limit))
        one = add(nodes, f"one{level}", "Const", f"^i{level}", value=np.float32(1))
        add(nodes, f"next_i{level}", "NextIteration", add(nodes, f"add{level}", "AddV2", f"i{level}", one))
        add(nodes, f"next_v{level}", "NextIteration", f"exit_v{level + 1}")
    add(nodes, f"exit_v{depth}", "AddV2", values["v"], one)
    add(nodes, "y", "Identity", "exit_v0")
    return graph


def nested_ifs(depth, both_sides):
    """Negates x, by way of `depth` conditionals whose true side, or both, holds the next."""
    graph = graph_with_x()
    add(function(graph, "f0", ["v"], "y:y:0"), "y", "Neg", "v")
    for level in range(1, depth + 1):
        inner = f"f{level - 1}"
        body = function(graph, f"f{level}", ["v"], "y:output:0")
        add(body, "y", "If", "v", "v", then_branch=inner, else_branch=inner if both_sides else "f0")
    add(graph.node, "y", f"f{depth}", "x")
    return graph


def nested_switches(depth):
    """Negates a positive x, by way of `depth` conditionals of Switch and Merge."""
    graph, value = graph_with_x(), "x"
    for level in range(depth):
        positive = add(graph.node, f"if{level}", "Cast", value, DstT=proto.AttrValue(type=proto.DT_BOOL))
        add(graph.node, f"switch{level}", "Switch", value, positive)
        add(graph.node, f"merge{level}", "Merge", f"switch{level}", f"merge{level + 1}")
        value = f"switch{level}:1"
    add(graph.node, f"merge{depth}", "Neg", value)
    add(graph.node, "y", "Identity", "merge0")
    return graph


def nested_calls(depth, calls):
    """Each function calls the next one `calls` times, and the last negates."""
    graph = graph_with_x()
    add(function(graph, "f0", ["v"], "y:y:0"), "y", "Neg", "v")
    for level in range(1, depth + 1):
        body, value = function(graph, f"f{level}", ["v"], f"y{calls - 1}:output:0"), "v"
        for call in range(calls):
            value = add(body, f"y{call}", "PartitionedCall", value, f=f"f{level - 1}") + ":output:0"
    add(graph.node, "y", f"f{depth}", "x")
    return graph


def chain(length, *ops):
    """An op that takes two inputs gets x as its second."""
    graph, value = graph_with_x(), "x"
    for at in range(length):
        op = ops[at % len(ops)]
        value = add(graph.node, f"n{at}", op, value, *["x"] * (op in ("AddV2", "Mul", "MatMul", "Maximum")))
    add(graph.node, "y", "Identity", value)
    return graph
