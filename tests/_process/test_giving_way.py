import gc
import itertools
import sys

import pytest

from unflow._process import giving_way


@pytest.fixture(autouse=True)
def now(monkeypatch):
    """The clock of a server that has had a request. Only sleeps and steps move it."""
    now, interval, tracer = [0.0], sys.getswitchinterval(), sys.gettrace()

    class Time:
        @staticmethod
        def sleep(seconds):
            now[0] += seconds

    monkeypatch.setattr(giving_way, "time", Time)
    monkeypatch.setattr(giving_way, "monotonic", lambda: now[0])
    monkeypatch.setattr(giving_way, "_arrivals", 1)
    monkeypatch.setattr(giving_way, "has_requests", bool)
    sys.settrace(None)
    yield now
    sys.settrace(tracer)
    sys.setswitchinterval(interval)


def step(now, seconds=0.0):
    now[0] += seconds


def test_the_next_call_after_an_arrival_waits_until_the_request_is_over(now):
    with giving_way.to_requests():
        step(now)
        end = now[0] + 0.01
        giving_way.has_requests = lambda: now[0] < end
        step(now)
        assert now[0] < end and sys.getswitchinterval() < 1e-4
        giving_way.note_arrival()
        assert sys.getswitchinterval() == pytest.approx(giving_way.SWITCH_SECONDS, rel=0.01)
        step(now)
        assert end <= now[0] < end + 0.001


def test_it_gets_a_quarter_of_a_server_that_is_never_idle_in_short_turns(now):
    giving_way.has_requests, times = lambda: True, []
    with giving_way.to_requests():
        for _ in range(20_000):
            step(now, 1e-4)
            times.append(now[0])
    assert 2 / now[0] == pytest.approx(0.25, abs=0.02)
    turns = itertools.groupby(later - earlier < 2e-4 for earlier, later in itertools.pairwise(times))
    assert max(len(list(steps)) for runs, steps in turns if runs) <= 10


def test_work_that_pays_for_itself_stops_giving_way_on_a_busy_server(now):
    giving_way.has_requests = lambda: True
    with giving_way.to_requests(unless_busy=True):
        step(now)
        assert sys.gettrace() is None and now[0] < 0.5


def test_the_settings_are_restored_after_an_error(now):
    thresholds = gc.get_threshold()
    with pytest.raises(KeyError), giving_way.to_requests():
        step(now)
        raise KeyError
    assert (sys.gettrace(), gc.get_threshold()) == (None, thresholds) and sys.getswitchinterval() > 1e-4


def test_nothing_changes_in_a_process_without_requests(monkeypatch):
    monkeypatch.setattr(giving_way, "_arrivals", 0)
    with giving_way.to_requests():
        assert sys.gettrace() is None
