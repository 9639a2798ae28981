"""The time of day."""

from __future__ import annotations

import time

import numpy as np

from unflow.core.host import host
from unflow.core.values import Effect, Type
from unflow.dtypes import Array, float64
from unflow.ops.registry import op


@op
@host(Type(float64, ()), Effect.STATE)
def Timestamp() -> Array:
    return np.array(time.time())
