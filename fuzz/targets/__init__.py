"""A module for each parser, whose `run(data)` returns, raises `unflow.Error`, or has found a fault.

A module may also have `mutate(data, rng)`, which changes an input and keeps its structure.
"""
