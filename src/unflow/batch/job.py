"""Runs a whole job: it lists the files, scores the parts that are left to do, and writes the output."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from unflow._process import plugins
from unflow._process.cpus import available_cpus
from unflow._process.terminal import shown
from unflow.batch import inputs, journal, results, writers
from unflow.batch.inputs import Part
from unflow.batch.listing import STDIN, Listing
from unflow.batch.readers.rows import Problem
from unflow.batch.scoring import Scored, Scorer
from unflow.batch.settings import Settings
from unflow.compiler.backends.xla import devices
from unflow.errors import FileError, InputError
from unflow.formats.replacing import check_free, replacing
from unflow.model import load
from unflow.model.precision.goal import CalibrationSet

_REJECTS = pa.schema(
    {"file": pa.string(), "row": pa.int64(), "column": pa.string(), "error": pa.string(), "data": pa.string()}
)


@dataclass(frozen=True)
class Destination:
    """Where a job's scores and rejected rows go, and in what form."""

    output: str | None = None
    """None is standard output."""
    output_format: str | None = None
    rejects: str | None = None
    as_bytes: tuple[str, ...] = ()
    overwrite: bool = False
    verbatim: bool = False
    """Whether CSV and TSV keep text that a spreadsheet would run as it is."""


@dataclass
class Summary:
    """The counts that are reported at the end of a job."""

    scored: int = 0
    rejected: int = 0
    skipped: int = 0
    """Blank rows, and those above a header."""
    resumed: int = 0
    """Parts that an earlier run had finished."""
    escaped: int = 0
    """Cells of the output that got a leading `'`."""
    left_out: Sequence[str] = ()
    """Files and folders that are unfinished, or that their table has removed."""


def run(
    settings: Settings,
    sources: Sequence[str],
    destination: Destination,
    *,
    threads: int | None = None,
    device: str | None = None,
    ray: str | None = None,
    actors: int | None = None,
    progress: bool = False,
) -> Summary:
    """Score the files that `sources` name. `ray` is a cluster's address, or "local" to start one."""
    kind = destination.output_format or (
        writers.format_of(destination.output) if destination.output else "jsonl"
    )
    if destination.rejects:
        writers.format_of(destination.rejects)
    listing = Listing(sources)
    files, parts = [file.name for file in listing.files], inputs.split(listing.files, settings.input_format)
    if not any(part.size or part.is_stream for part in parts):
        raise FileError(f"{files[0]} is empty{', and so are the other files' * (len(files) > 1)}")
    plugins.load(settings.plugins)
    device = devices.chosen(device)
    requests = CalibrationSet(settings.calibration, settings.signature, settings.outputs or ())
    model = load(
        settings.model,
        settings.tags,
        # On a cluster only the actors need a GPU, unless its products are to be calibrated.
        device=devices.CPU if ray and not settings.precision else device,
        precision=settings.precision,
        calibration=requests,
        tolerance=settings.tolerance,
        threads=1,
    )
    output = _check_destination(destination, [*files, *map(str, journal.model_files(model.path))])
    scorer = Scorer(model, settings, threads or available_cpus())
    summary = Summary(left_out=list(listing.left_out))
    if unknown := set(destination.as_bytes) - {*settings.keep, *scorer.caller.outputs}:
        raise InputError(f"--bytes: {min(unknown)!r} is neither an output nor a kept column")
    if ray and scorer.changes_state:
        raise InputError(
            "the model changes its own state, so its rows must be scored in order: leave out --ray"
        )
    total = None if any(part.is_stream for part in parts) else sum(part.size for part in parts)
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(
            tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=not progress)
        )
        folder = (
            output.with_name(f".{output.name[:200]}.unflow")
            if output
            else Path(f".{uuid.uuid4().hex}.unflow").absolute()
        )
        notes = journal.Journal(folder, settings, model.path, is_shared=bool(ray)) if output or ray else None
        if notes:
            stack.callback(notes.remove_if_empty if output else notes.remove)
        if notes and (ray or len(parts) > 1):
            places = {part: notes.place_of(part) for part in parts}
            left = {part: place for part, place in places.items() if not place.exists()}
            if 0 < len(left) < len(parts) and scorer.changes_state:
                left = places  # Later scores depend on the earlier calls.
            summary.resumed = len(parts) - len(left)
            bar.update(sum(part.size for part in parts if part not in left))
            if ray and left:
                from unflow.batch import cluster

                for part in cluster.score(scorer, left, ray, actors, device):
                    bar.update(part.size)
            for part, place in {} if ray else left.items():
                journal.save(place, _with_progress(scorer, part, bar))
            blocks = itertools.chain.from_iterable(map(journal.restore, places.values()))
        else:
            blocks = itertools.chain.from_iterable(_with_progress(scorer, part, bar) for part in parts)
        empty = results.empty_table(settings.keep, scorer.caller.outputs)
        _write(blocks, empty, destination, kind, output, folder, summary)
        if notes:
            notes.remove()
    return summary


def _with_progress(scorer: Scorer, part: Part, bar: Any) -> Iterator[Scored]:
    start, rows = bar.n, 0
    for scored in scorer.score(part):
        rows += scored.table.num_rows if scored.table else 0
        if not bar.disable:
            bar.set_postfix_str(f"{rows:,} rows of {shown(os.path.basename(part.names[0]))}", refresh=False)
            bar.update(start + int(scored.progress * part.size) - bar.n)
        yield scored


def _check_destination(destination: Destination, files: Sequence[str]) -> Path | None:
    """Refuse a destination that cannot or must not be written. Returns the output's path, past any link."""
    targets = {
        name: Path(os.path.realpath(name)) for name in (destination.output, destination.rejects) if name
    }
    if destination.rejects and destination.output and len(set(targets.values())) < 2:
        raise InputError("the output and the rejects must be different files")
    read = {}
    for name in files:
        with contextlib.suppress(OSError, ValueError):
            status = os.fstat(sys.stdin.fileno()) if name == STDIN else os.stat(name)
            read[status.st_dev, status.st_ino] = name
    for name, path in targets.items():
        if not path.parent.is_dir():
            raise FileError(f"cannot write {name}: there is no folder {path.parent}", code="NOT_FOUND")
        if os.path.exists(name) and not os.path.isfile(name):
            raise FileError(f"cannot write {name}: it is not a regular file")
        if path.exists() and (path.stat().st_dev, path.stat().st_ino) in read:
            raise InputError(f"{name} is also an input, and would be replaced. Write somewhere else")
        check_free(Path(name) if path.exists() else path, destination.overwrite)
    if not destination.output:
        with contextlib.suppress(OSError, ValueError):
            status = os.fstat(sys.stdout.fileno())
            if (name := read.get((status.st_dev, status.st_ino), "")) and os.path.isfile(name):
                raise InputError(f"standard output goes to {name}, which is also an input")
    return targets.get(destination.output or "")


def _write(
    blocks: Iterable[Scored],
    empty: pa.Table,
    destination: Destination,
    kind: str,
    output: Path | None,
    folder: Path,
    summary: Summary,
) -> None:
    """Write the scores and the rejects. The rejects land first, so whoever sees the output finds them too.

    Drafts lie in the journal's `folder`, so that those which a kill leaves are removed with it.
    """
    with contextlib.ExitStack() as stack:

        def writer(stream: Any, kind: str, as_bytes: Sequence[str] = ()) -> writers.Writer:
            opened = writers.Writer(stream, kind, as_bytes, verbatim=destination.verbatim)
            return stack.enter_context(contextlib.closing(opened))

        overwrite = destination.overwrite
        stream = (
            stack.enter_context(replacing(output, overwrite, folder)) if output else writers.StandardOutput()
        )
        scores, rejects, first = writer(stream, kind, destination.as_bytes), None, None
        if destination.rejects:
            path = Path(os.path.realpath(destination.rejects))
            is_beside = output and output.parent == path.parent
            file = stack.enter_context(replacing(path, overwrite, folder if is_beside else None))
            rejects = writer(file, writers.format_of(destination.rejects))
        for scored in blocks:
            summary.skipped += scored.skipped
            if scored.table is not None:
                scores.write(scored.table)
                summary.scored += scored.table.num_rows
            if rejects and scored.problems:
                rejects.write(_as_table(scored.problems))
                summary.rejected, first = summary.rejected + len(scored.problems), first or scored.problems[0]
        if first and not summary.scored:
            raise InputError(f"every row fails. The first: {first}")
        scores.finish(empty)
        summary.escaped = scores.escaped
        if rejects:
            rejects.finish(_REJECTS.empty_table())
        stream.flush()


def _as_table(problems: Sequence[Problem]) -> pa.Table:
    def printable(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell or None
        return cell.encode(errors="backslashreplace").decode()

    return pa.table([list(map(printable, cells)) for cells in zip(*problems)], schema=_REJECTS)
