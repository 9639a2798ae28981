"""Compiles a traced function, under settings that hold for this thread alone."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable

from unflow.compiler.backends.sharing import Shared
from unflow.compiler.backends.xla import cache

SECONDS_WORTH_CACHING = 0.2
_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
"""XLA would drop a rounding to a narrower type, where the value is then widened again."""


@contextlib.contextmanager
def own_settings(device: Any) -> Iterator[None]:
    """64-bit types, and none of the stricter modes that the caller may have chosen for its own use of JAX."""
    with (
        jax.enable_x64(True),
        jax.default_device(device),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def traced(function: Callable[..., Any], arguments: Sequence[Any], device: Any) -> Any:
    """The function in StableHLO, for arguments of these shapes and dtypes."""
    place = jax.sharding.SingleDeviceSharding(device)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place) for x in arguments]
    return jax.jit(function, out_shardings=place).lower(*types)


def compiled(lowered: Any, device: Any, shared: Shared) -> Any:
    """From the model's other plans, from the disk, or else from XLA."""
    versions = jax.__version__, jaxlib.version.__version__, device.client.platform_version
    machine = (
        device.platform,
        device.device_kind,
        device.id,
        np.show_config(mode="dicts").get("SIMD Extensions"),
    )
    described = repr(
        (versions, machine, os.environ.get("XLA_FLAGS"), _OPTIONS, lowered.out_tree, lowered.in_tree)
    )
    key = hashlib.sha256((described + lowered.as_text()).encode()).hexdigest()
    if (found := shared.sessions.get(key)) is None:
        found = shared.sessions[key] = _loaded(key, lowered, device) or _compiled_anew(key, lowered)
    return found


def _loaded(key: str, lowered: Any, device: Any) -> Any:
    if (content := cache.read(key)) is None:
        return None
    try:
        trees = lowered.in_tree, lowered.out_tree
        return serialize_executable.deserialize_and_load(content, *trees, device.client, [device])
    except jax.errors.JaxRuntimeError:
        logging.getLogger("unflow").info(
            "a cached program cannot be loaded, and is compiled anew", exc_info=True
        )
        return None


def _compiled_anew(key: str, lowered: Any) -> Any:
    started = time.perf_counter()
    program = lowered.compile(compiler_options=_OPTIONS)
    if time.perf_counter() - started >= SECONDS_WORTH_CACHING:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # XLA cannot write out every program.
            cache.write(key, serialize_executable.serialize(program)[0])
    return program
