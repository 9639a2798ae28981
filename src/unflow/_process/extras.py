"""Libraries that only some features need."""

import importlib.util

from unflow.errors import UnsupportedError

_MODULES = {
    "batch": ("pyarrow",),
    "cuda": ("jax",),
    "ray": ("ray", "pyarrow"),
    "scann": ("scann",),
    "scipy": ("scipy",),
}


def require(extra: str, feature: str) -> None:
    """Raise an error that says what to install, unless the extra that a feature needs is there."""
    for module in _MODULES[extra]:
        if importlib.util.find_spec(module) is None:
            raise UnsupportedError(
                f"{feature} needs {module}, of the extra {extra!r}. "
                f"In unflow's folder, run: pip install '.[{extra}]'"
            )
