"""Requests that wait together run as one call by default, and each gets what it would get alone."""

import asyncio
import functools
import threading
from time import monotonic

import numpy as np
import pytest
from serving import harness, models

from unflow import Error, deadlines, proto
from unflow._process import background
from unflow.proto import open_inference as oip
from unflow.proto.request_views import EasRequest
from unflow.serving import joining, metrics, proto_calls, scheduler
from unflow.serving.joining import Inference, Joiner
from unflow.serving.protocols.open_inference.calls import infer
from unflow.serving.scheduler import Lane
from unflow.serving.servable import Source
from unflow.serving.settings import Settings
from unflow.serving.versions.catalog import Catalog
from unflow.wire.open_inference import proto_messages
from unflow.wire.open_inference.tensors import to_raw
from unflow.wire.packed import PackedInputs


@functools.cache
def loaded(model, **settings):
    path, catalog = str(model()), Catalog(Settings(self_check=False, **settings))
    catalog.load(source := Source("m", 1, path, path, 0))
    return catalog.servables[source]


@pytest.fixture(autouse=True)
def whatever_the_machines_speed(monkeypatch):
    monkeypatch.setattr(joining, "_WAITS_BEFORE_COMPILING", 1)
    monkeypatch.setattr(joining, "MOST_SECONDS", 1000)
    monkeypatch.setattr(scheduler, "_STUCK", 1000)


def decoder(servable, signature, inputs):
    body = inputs if isinstance(inputs, bytes) else harness.eas_request(inputs, signature)
    return lambda: proto_calls.eas_predict(servable, EasRequest.FromString(body))


async def queued(servable, joiner, decoders, threads=1):
    """The futures of requests that all wait before any is looked at."""
    lane, gate, expiry = Lane(1, 1, None), threading.Event(), monotonic() + harness.PATIENCE
    first = lane.run(gate.wait, expiry)
    futures = [lane.run(Inference(servable, "Predict", each, joiner), expiry) for each in decoders]
    gate.set()
    await first
    lane._max_threads = threads
    return futures


def prepared(servable, decode):
    joiner = Joiner()
    assert joiner.kind(Inference(servable, "Predict", decode, joiner)) is None
    background.wait()
    joiner.most_requests = 100
    return joiner


def waiting_together(servable, signature, requests):
    """Each one's outputs or error code, and the rows that ran in joined calls."""

    async def run():
        return await asyncio.gather(*await queued(servable, joiner, decoders), return_exceptions=True)

    def joined_rows():
        return metrics.input_batch_size.series.get((), [0])[-1]

    decoders = [decoder(servable, signature, each) for each in requests]
    joiner, before = prepared(servable, decoders[0]), joined_rows()
    outcomes = [
        each.code if isinstance(each, Error) else harness.lists(proto.PredictResponse.FromString(each))
        for each in asyncio.run(run())
    ]
    return outcomes, joined_rows() - before


def ids(*requests):
    return [{"ids": np.int32(each)} for each in requests]


def test_waiting_requests_run_as_one_and_each_gets_its_own_rows():
    outcomes, rows = waiting_together(loaded(models.toolbox), "by_rows", ids([2], [0, 1], [1]))
    assert (outcomes, rows) == ([{"y": [12]}, {"y": [10, 11]}, {"y": [11]}], 4)


def test_bad_data_fails_only_its_own_request():
    outcomes, _ = waiting_together(loaded(models.toolbox), "by_rows", ids([0], [9], [2]))
    assert outcomes == [{"y": [10]}, "INVALID_ARGUMENT", {"y": [12]}]


def test_a_request_that_cannot_be_decoded_leaves_the_others_joined():
    requests = [*ids([0]), {"other": np.int32([1])}, *ids([2])]
    outcomes, rows = waiting_together(loaded(models.toolbox), "by_rows", requests)
    assert (outcomes, rows) == ([{"y": [10]}, "INVALID_ARGUMENT", {"y": [12]}], 2)


def test_each_request_is_decoded_under_its_own_deadline(monkeypatch):
    servable, seen = loaded(models.toolbox), []
    decode = decoder(servable, "by_rows", *ids([1]))
    joiner = prepared(servable, decode)
    joiner.most_requests = 2
    monkeypatch.setattr(scheduler, "_STUCK", 10**9)  # The deadline of a joined call, which must not stay.

    def noting():
        seen.append(deadlines.expiry.get())
        return decode()

    async def run():
        await asyncio.gather(*await queued(servable, joiner, [noting] * 5))

    asyncio.run(run())
    assert len(seen) == 5 and len(set(seen)) == 1


def test_rows_that_affect_one_another_are_never_joined():
    outcomes, rows = waiting_together(loaded(models.toolbox), "look_up", ids([2], [0, 1], [1]))
    assert ([each["rows_in_run"] for each in outcomes], rows) == ([[1], [2, 2], [1]], 0)


def test_one_clients_wrong_number_of_fields_does_not_shift_anothers():
    requests = [{"lines": np.array(each, object)} for each in ([b"d,e"], [b"a,b,c"], [b"h"])]
    outcomes, _ = waiting_together(loaded(models.toolbox), "fields", requests)
    assert outcomes == [{"y": [[b"d", b"e"]]}, "INVALID_ARGUMENT", "INVALID_ARGUMENT"]


def test_a_request_is_padded_to_its_own_longest_row():
    requests = [{"lines": np.array(each, object)} for each in ([b"e"], [b"a,b", b"d"])]
    outcomes, _ = waiting_together(loaded(models.toolbox), "width", requests)
    assert outcomes == [{"y": [[b"e"]]}, {"y": [[b"a", b"b"], [b"d", b"-"]]}]


def test_requests_whose_data_never_lets_them_be_joined_are_seldom_tried(monkeypatch):
    requests = [{"lines": np.array([line], object)} for line in (b"e", b"a,b") * 200]
    tries, run = [], Joiner.run
    monkeypatch.setattr(Joiner, "run", lambda self, jobs: tries.append(len(jobs)) or run(self, jobs))
    outcomes, rows = waiting_together(loaded(models.toolbox), "width", requests)
    assert (outcomes, rows) == ([{"y": [[b"e"]]}, {"y": [[b"a", b"b"]]}] * 200, 0) and len(tries) < 12


def test_a_large_request_runs_alone():
    outcomes, rows = waiting_together(loaded(models.toolbox), "by_rows", ids([0], [2], [1] * 600))
    assert (outcomes, rows) == ([{"y": [10]}, {"y": [12]}, {"y": [11] * 600}], 2)


def strings(words, title):
    rows = len(words)
    return {
        "words": np.array(words, object),
        "title": np.array([title] * rows, object),
        "ids": np.int32([1] * rows),
    }


def test_scanned_requests_are_joined_by_the_shapes_of_their_rows():
    requests = [
        strings([[b"a", b"b"]], b"1"),
        strings([[b"c"]], b"2"),
        strings([[b"d", b""], [b"e" * 200, b"f"]], b"3"),
    ]
    outcomes, rows = waiting_together(loaded(models.many_strings), "", requests)
    assert rows == 3 and outcomes == [
        {"joined": [b"a|b"], "number": [21]},
        {"joined": [b"c"], "number": [22]},
        {"joined": [b"d|", b"e" * 200 + b"|f"], "number": [23, 23]},
    ]


def test_requests_with_raw_strings_are_joined_and_keep_their_own():
    servable = loaded(models.many_strings)
    requests = [[[b"a", b""] * 200], [[b"b" * 300, b"c"] * 200, [b"\xff", b"d"] * 200], [[b"e", b"f"] * 200]]

    def decoder_of(words):
        inputs = strings(words, b"1")
        datatypes = {"words": "BYTES", "title": "BYTES", "ids": "INT32"}
        heads = [{"name": name, "datatype": datatypes[name], "shape": x.shape} for name, x in inputs.items()]
        request = oip.ModelInferRequest(inputs=heads, raw_input_contents=map(to_raw, inputs.values()))
        view = oip.ModelInferView.FromString(request.SerializeToString())
        return lambda: infer(servable, proto_messages.read(view), lambda *reply: reply[-1])

    decoders = list(map(decoder_of, requests))
    joiner = prepared(servable, decoders[0])
    jobs = [Inference(servable, "Predict", each, joiner) for each in decoders]
    assert len(set(map(joiner.kind, jobs)) - {None}) == 1 and type(jobs[0].call.inputs) is PackedInputs
    assert [part["joined"].tolist() for part in joiner.run(jobs)] == [
        [b"|".join(row) for row in words] for words in requests
    ]


def test_a_damaged_or_bad_scanned_request_fails_alone():
    good, answer = strings([[b"aa", b"bb"]], b"1"), {"joined": [b"aa|bb"], "number": [21]}
    damaged = harness.eas_request(good).replace(b"\x02aa", b"\x03aa")
    for bad in (damaged, strings([[b"a", b"b"]], b"one")):
        outcomes, _ = waiting_together(loaded(models.many_strings), "", [good, bad, good])
        assert outcomes == [answer, "INVALID_ARGUMENT", answer]


def test_a_stuck_request_does_not_keep_those_that_were_gathered_with_it(monkeypatch):
    servable, release = loaded(models.toolbox), threading.Event()
    quick = decoder(servable, "by_rows", ids([1])[0])
    joiner = prepared(servable, quick)
    monkeypatch.setattr(scheduler, "_STUCK", 0.05)

    async def run():
        first, stuck = await queued(servable, joiner, [quick, lambda: release.wait() and quick()], threads=2)
        answer = await first
        release.set()
        assert await stuck == answer

    asyncio.run(run())


def test_only_a_model_without_state_is_joined_and_only_if_that_is_allowed():
    assert loaded(models.toolbox).joins
    assert not loaded(models.counter).joins and not loaded(models.many_strings, joins=False).joins
