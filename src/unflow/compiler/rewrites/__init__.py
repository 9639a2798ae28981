"""Rewrites that make a program faster and leave its answers and errors as they are."""

from unflow.core.tracing import Rewrites
from unflow.core.values import Block

REWRITES: Rewrites = {}


def optimize(block: Block) -> Block:
    return block
