"""Writes one function of LLVM's intermediate language.

An operation without effects is written once, in the outermost scope that has its operands. So no
optimiser has to run, and sizes that follow from the arguments are known before any work starts.
The text holds numbers and names of ours, and nothing else.
"""

from unflow.compiler.backends.llvm.ir.expressions import (
    BFLOAT,
    BITS,
    BOOL,
    BYTE,
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    REAL,
    VOID,
    Number,
    Ramp,
    Scope,
    Value,
    lanes_of,
    type_name,
)
from unflow.compiler.backends.llvm.ir.functions import DECLINED, FAILED, Area, Code, Outlined

__all__ = [
    "BFLOAT",
    "BITS",
    "BOOL",
    "BYTE",
    "DECLINED",
    "DOUBLE",
    "FAILED",
    "FLOAT",
    "INT32",
    "INT64",
    "REAL",
    "VOID",
    "Area",
    "Code",
    "Number",
    "Outlined",
    "Ramp",
    "Scope",
    "Value",
    "lanes_of",
    "type_name",
]
