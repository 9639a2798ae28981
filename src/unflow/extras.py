"""Libraries that only some features need."""

import importlib.util

from unflow.errors import UnsupportedError

_MODULES = {"batch": ("pyarrow", "tqdm"), "ray": ("ray", "pyarrow", "tqdm")}


def require(extra: str, feature: str) -> None:
    for module in _MODULES[extra]:
        if importlib.util.find_spec(module) is None:
            raise UnsupportedError(f"{feature} needs {module}: pip install 'unflow[{extra}]'")
