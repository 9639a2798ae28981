"""Scores parts on Ray Data.

An actor reads a part and saves its scores in the journal, whole or not at all. Ray may therefore give
a part to another actor when one dies, and no row comes twice.
"""

from __future__ import annotations

import dataclasses
import logging
import pickle
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import unflow.ray
from unflow._process import plugins
from unflow.batch import journal
from unflow.batch.inputs import Part
from unflow.batch.readers import name_of
from unflow.batch.scoring import Scorer
from unflow.batch.settings import Settings
from unflow.errors import Error, InputError


class ScoreParts:
    """The Ray actor that scores parts. It holds the model for as long as it lives."""

    def __init__(self, model: list[Any], settings: Settings, device: str) -> None:
        self._model, self._settings, self._device = model, settings, device
        self._scorer: Scorer | None = None

    def __call__(self, item: dict[str, Any]) -> dict[str, Any]:
        import ray

        part, place = pickle.loads(item["work"])
        try:
            if not place.parent.is_dir():
                raise Error(f"the node {socket.gethostname()} cannot see the shared {place.parent.parent}")
            if self._scorer is None:
                plugins.load(self._settings.plugins)
                model = ray.get(self._model[0])
                model.compilation.move_to(self._device)
                self._scorer = Scorer(model, self._settings, threads=1)
            if not place.exists():
                journal.save(place, self._scorer.score(part))
        except (Error, OSError) as error:
            return {"number": item["number"], "error": str(error)}
        return {"number": item["number"], "error": ""}


def score(
    scorer: Scorer, places: Mapping[Part, Path], address: str, actors: int | None, device: str
) -> Iterator[Part]:
    """Score parts on a Ray cluster, and yield each one once it is saved in the journal."""
    parts = list(places)
    if stream := next((part for part in parts if part.is_stream), None):
        raise InputError(f"--ray reads files that every node sees, and {name_of(stream)} is not one")
    gpus = unflow.ray.gpus_for(device)
    with unflow.ray.connected(address):
        import ray
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        settings = dataclasses.replace(scorer.settings, plugins=plugins.listed(scorer.settings.plugins))
        items = [{"number": at, "work": pickle.dumps((part, places[part]))} for at, part in enumerate(parts)]
        most = min(actors or len(parts), len(parts))
        if gpus and address == "local" and not ray.cluster_resources().get("GPU"):  # It would wait for ever.
            raise Error(f"Ray finds no GPU for the device {device!r}", code="FAILED_PRECONDITION")
        free = max(1, int(ray.available_resources().get("GPU" if gpus else "CPU", 1)))
        pool = ray.data.ActorPoolStrategy(
            min_size=1, initial_size=min(most, free), max_size=most, max_tasks_in_flight_per_actor=2
        )
        model = [ray.put(scorer.model)]  # In a list it stays a reference, to be fetched after the plugins.
        done = ray.data.from_items(items, override_num_blocks=len(items)).map(
            ScoreParts,
            fn_constructor_args=(model, settings, device),
            compute=pool,
            num_cpus=1,
            num_gpus=gpus or None,
        )
        try:
            for batch in done.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for row in batch.to_pylist():
                    if row["error"]:
                        raise Error(row["error"])
                    yield parts[row["number"]]
        except ray.exceptions.RayError as error:
            raise Error(f"the Ray job failed: {error}", code="UNKNOWN") from None
