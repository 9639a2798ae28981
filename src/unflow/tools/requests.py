"""The calls that `profile` and `verify` make: read from a file, or made up from a signature."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unflow._process.cpus import available_cpus
from unflow.compiler.backends.xla import devices
from unflow.compiler.plan import Options
from unflow.deadlines import deadline
from unflow.dtypes import Array
from unflow.formats import ModelFiles
from unflow.formats.prediction_logs import WARM_UP_FILE
from unflow.model import Model
from unflow.model.entry import Entry
from unflow.model.precision.goal import CalibrationSet, Goal, goal_for
from unflow.model.requests.fitting import Fitter, fetches_of
from unflow.model.requests.reading import Request, Requests
from unflow.signatures import DEFAULT_SIGNATURE, Signature
from unflow.tools.sample_inputs import make_up

NEEDS_REAL_INPUTS = "the model refuses made-up inputs, so give real ones with --input"
_MADE_UP_SECONDS = 30


@dataclass
class Call:
    """A request, fitted to the model."""

    signature: Signature
    """With only the outputs that are wanted."""
    entry: Entry
    values: list[Array]
    """For the entry's feeds."""
    is_made_up: bool = False

    def run(self) -> list[Array]:
        # Values that no user would send may keep a model's loop from ending.
        with deadline(_MADE_UP_SECONDS) if self.is_made_up else contextlib.nullcontext():
            return self.entry(self.values)

    @property
    def feeds(self) -> dict[str, Array]:
        return {str(feed.port): value for feed, value in zip(self.entry.feeds, self.values)}

    @property
    def fetches(self) -> dict[str, str]:
        return fetches_of(self.signature)


def goal_of(
    files: ModelFiles,
    precision: str | None,
    given: CalibrationSet,
    others: Requests | None,
    tolerance: float | None,
) -> Goal | None:
    """Without requests of its own, calibration takes the `others`, or else the model's warm-up requests."""
    if precision and given.requests is None:
        given = given._replace(requests=warm_up_file(files) if others is None else others)
    return goal_for(precision, given, tolerance)


def warm_up_file(files: ModelFiles) -> Path | None:
    return path if (path := files.folder / WARM_UP_FILE).is_file() else None


class Caller(Fitter):
    """Calls a model by `signature` and for `outputs`, where a request names none."""

    def __init__(
        self,
        files: ModelFiles,
        threads: int | None,
        signature: str | None,
        outputs: Sequence[str],
        goal: Goal | None = None,
        device: str | None = None,
    ) -> None:
        self.files = files
        self.options = Options(threads=threads or available_cpus(), device=devices.chosen(device))
        self.model = Model(files, self.options, goal=goal)
        # As in the server. Otherwise the back ends that only stand in would be checked and timed.
        self.model.compilation.settle({})
        super().__init__(self.model.loaded, signature, outputs)

    @property
    def candidates(self) -> list[str]:
        """The signatures to make up requests for: the one named, the default, or else all."""
        signatures = self.model.signatures
        if self._name or not signatures or DEFAULT_SIGNATURE in signatures:
            return [""]
        names = [name for name, each in signatures.items() if each.outputs.keys() >= set(self._outputs)]
        return sorted(names) or [""]

    def made_up(self, name: str, batch: int, seed: int = 0) -> Call:
        signature, entry = self._prepared(Request({}, name))
        return Call(signature, entry, make_up(signature, entry, batch, seed), is_made_up=True)

    def fit(self, request: Request) -> Call:
        return Call(*self.fitted(request))
