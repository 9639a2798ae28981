"""Keras in another process, as the reference for a Keras file."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unflow.errors import Error, UnsupportedError
from unflow.formats import ModelFiles
from unflow.formats.keras.containers import open_saved
from unflow.formats.keras.layers import parse_model
from unflow.formats.keras.reading import output_names
from unflow.model.requests.reading import Request
from unflow.tools.references import Answer, Refusal, TensorFlow, decode, encode
from unflow.tools.requests import Call

_TRUSTED_MODULES = re.compile(r"(builtins|keras|tf_keras|tensorflow)(\.|$)")


class Keras(TensorFlow):
    """The Keras of the user's interpreter: `tf_keras`, if that has it, for a file from before Keras 3."""

    _has_libraries = False

    def load_op_library(self, name: str) -> None:
        super().load_op_library(name)
        self._has_libraries = True

    def open(self, files: ModelFiles, graph: bytes = b"") -> None:
        saved = open_saved(files.path)
        self._refuse_code(files.path, saved.config)
        model = parse_model(saved)
        self._inputs, self._outputs = [ref.layer for ref in model.inputs], output_names(model)
        # Keras goes by a file's name, and many an HDF5 file is named .keras.
        suffix = ".h5" if saved.read_asset is None else ".keras"
        path = files.path
        if path.is_file() and path.suffix != suffix:
            path = shutil.copyfile(path, Path(self._folder.name, f"model{suffix}"))
        try:
            version = self.ask("open_keras", str(path), saved.version.major, self._threads)
        except Refusal as error:
            advice = " For a file from before Keras 3, install tf-keras there." * (saved.version.major < 3)
            raise Error(f"Keras cannot load {files.path}: {error}.{advice}") from None
        self.name = f"Keras {version}"
        if saved.version.major < 3 <= int(version.partition(".")[0]):
            self.notes = [
                f"The file is from Keras {saved.version.text}, and Keras 3 gives some of its layers another "
                "meaning. With tf-keras in that environment, the reference is Keras 2."
            ]

    def _refuse_code(self, path: Path, config: Any) -> None:
        """Keras runs the code in a file, and imports the modules that it names."""
        for entry in _dicts_in(config):
            if entry.get("class_name") in ("Lambda", "__lambda__") or "lambda" in _types_of_functions(entry):
                raise UnsupportedError(
                    f"{path} holds Python code, which Keras would run. Verify it against a service or a log."
                )
            module = entry.get("module")
            if module and not _TRUSTED_MODULES.match(str(module)) and not self._has_libraries:
                raise UnsupportedError(
                    f"{path} names the module {module!r}, which Keras would import. If you trust the file, "
                    "name the module that registers its custom objects, as in --op-library my_layers."
                )

    def answer(self, request: Request, call: Call) -> Answer:
        given = dict(zip(call.signature.inputs, call.values))
        if missing := [name for name in self._inputs if name not in given]:
            raise Refusal(f"the reference model takes an input {missing[0]!r}")
        results, seconds = self.ask("call_keras", [encode(given[name]) for name in self._inputs])
        return {name: decode(*result) for name, result in zip(self._outputs, results)}, seconds


def _types_of_functions(entry: dict[str, Any]) -> list[Any]:
    """How an old layer has saved each of its functions, such as a merge's mode or an output's shape."""
    return [value for key, value in entry.items() if key.endswith("_type")]


def _dicts_in(config: Any) -> Iterator[dict[str, Any]]:
    waiting = [config]
    while waiting:
        if isinstance(tree := waiting.pop(), dict):
            yield tree
            waiting += tree.values()
        elif isinstance(tree, list):
            waiting += tree
