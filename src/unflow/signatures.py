"""What a model takes and returns."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from unflow import dtypes
from unflow.dtypes import Array, DType

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. `shape` is a hint: None for an unknown rank, or for an unknown size in it."""

    tensor: str
    """The graph's name for it; empty for a sparse or ragged value."""
    datatype: int
    """Its number in TensorFlow's DataType, or 0 where the model does not say."""
    shape: tuple[int | None, ...] | None
    layout: Literal["dense", "sparse", "ragged"] = "dense"
    components: tuple["TensorSpec", ...] = ()
    """Indices, values and dense shape if sparse; flat values, then row splits from the outside if ragged."""

    @property
    def dtype(self) -> DType | None:
        return dtypes.from_datatype(self.datatype) if self.datatype else None

    @property
    def first_size(self) -> int | None:
        """The declared size of the first axis. A scalar counts as one row."""
        return 1 if self.shape == () else self.shape[0] if self.shape else None

    @property
    def has_rows(self) -> bool:
        return self.first_size != 1

    def __str__(self) -> str:
        layout = "" if self.layout == "dense" else f"{self.layout} "
        dtype = "any" if self.dtype is None else dtypes.name_of(self.dtype)
        return f"{layout}{dtype} {format_shape(self.shape)}"


@dataclass(frozen=True, repr=False, eq=False)
class Signature:
    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    method_name: str = ""
    defaults: Mapping[str, Array] = field(default_factory=dict)
    """Values of the inputs that a call may leave out."""
    targets: tuple[str, ...] = ()
    """Nodes that a call runs for their effects, as for a saved function that returns nothing."""
    row_splits: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Where TensorFlow 2 seems to have exported a ragged input in parts: for its values, the other parts."""

    def __repr__(self) -> str:
        width = max((len(repr(name)) for name in [*self.inputs, *self.outputs]), default=0)
        lines = [f"{self.name!r}"]
        for name, spec in self.inputs.items():
            lines.append(f"  in   {name!r:{width}}  {spec}{' (optional)' if name in self.defaults else ''}")
        lines += [f"  out  {name!r:{width}}  {spec}" for name, spec in self.outputs.items()]
        return "\n".join(lines)


class Signatures(dict[str, Signature]):
    """A model's signatures by name."""

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values())) or "no signatures"


def unshareable(name: str, signatures: Mapping[str, Signature]) -> str | None:
    """Why an input cannot come as one row that stands for many. None if it has rows in some signature."""
    specs = [signature.inputs[name] for signature in signatures.values() if name in signature.inputs]
    if not specs:
        known = list(dict.fromkeys(key for signature in signatures.values() for key in signature.inputs))
        close = difflib.get_close_matches(name, known, n=1)
        listed = f"the inputs are {known}" if signatures else "the model has no signatures"
        return f"there is no input {name!r} to share: {f'did you mean {close[0]!r}?' if close else listed}"
    if not any(spec.has_rows for spec in specs):
        return f"input {name!r} ({specs[0]}) cannot be shared: it has no axis for several rows"
    return None


def format_shape(shape: tuple[int | None, ...] | None) -> str:
    if shape is None:
        return "[...]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
