"""What a server does differently when its models run on a GPU."""

import dataclasses

from unflow.compiler.backends.xla import devices
from unflow.errors import Error
from unflow.serving.settings import Batching, Settings

_BATCHING = Batching(max_rows=64, max_waiting_batches=64)
"""No request waits for another. Those of each length wait in a batch of their own."""


def take(settings: Settings) -> Settings:
    """Open the device in this process, and return the settings under which it is kept busy."""
    if (device := devices.parse(settings.device)) is None:
        return settings
    if settings.workers > 1:
        raise Error(
            f"one process owns the device {device.name!r}, so there cannot be {settings.workers} workers. "
            "For several GPUs, start a server for each"
        )
    devices.require_precision(device.name, settings.precision)
    if settings.device_memory_share:
        devices.limit_memory(settings.device_memory_share)
    device.open()
    return dataclasses.replace(
        settings,
        workers=1,
        batching=settings.batching or (_BATCHING if settings.joins else None),
        # The check would take TF32's rounding for a fault.
        self_check=settings.self_check and not device.allows_tf32,
    )
