"""Show what is in a model, and whether unflow can run it.

It runs nothing, and reads the weights only for --plan.
"""

import argparse

from unflow.cli import options, reporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reporting.add_model(parser, usual_tags="every tag set")
    add = parser.add_argument
    add("--variables", action="store_true", help="list every variable, not only the largest")
    add("--functions", action="store_true", help="list the function library, with signatures and gradients")
    add(
        "--control-flow",
        action="store_true",
        help="show the records of TensorFlow 1's conditionals and loops",
    )
    add("--plan", action="store_true", help="compile each signature, and show its program")
    options.add_device(parser)
    add("--all", action="store_true", help="--variables, --functions and --control-flow")


def run(arguments: argparse.Namespace) -> None:
    from unflow.tools.inspection import inspect

    found = inspect(
        reporting.model_path(arguments),
        arguments.tags,
        functions=arguments.functions or arguments.all,
        control_flow=arguments.control_flow or arguments.all,
        plan=arguments.plan,
        device=arguments.device,
    )
    reporting.report(arguments, found, found.format(all_variables=arguments.variables or arguments.all))
