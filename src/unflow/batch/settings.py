"""The settings of a batch job."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    """The options of `unflow predict` that decide which scores a file gives."""

    model: str
    tags: tuple[str, ...] | None = None
    plugins: tuple[str, ...] = ()
    precision: str | None = None
    calibration: str | None = None
    tolerance: float | None = None
    signature: str | None = None
    outputs: tuple[str, ...] | None = None
    keep: tuple[str, ...] = ()
    renamed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    batch_size: int | None = None
    reject_rows: bool = False

    input_format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: bool = True
    decimal: str | None = None
    missing: float | None = None
    list_separator: str | None = None
    padding: Mapping[str, str] = field(default_factory=dict)
    """The text of the value that fills each input's short lists. The empty name stands for every input."""
    pads_start: bool = False
