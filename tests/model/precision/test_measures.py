"""The measure of an output's error, and the search that it guides."""

import math

import numpy as np
import pytest
from narrow_models import error, normal

from unflow.model.precision.deviation import Deviation
from unflow.model.precision.search import most_that_fit


def deviation(*pairs):
    found = Deviation()
    for got, want in pairs:
        found.add(np.asarray(got), np.asarray(want))
    return found.error


@pytest.mark.parametrize("offset", [0, 1e4])
def test_requests_are_pooled_and_an_offset_hides_nothing(offset):
    want = np.float64(normal(50)) + offset
    got = want + 0.03 * normal(50, seed=1)
    assert deviation(*zip(got, want)) == pytest.approx(error(got, want))


@pytest.mark.parametrize("mask", [-1e9, -np.inf, np.nan, 0])
def test_masked_values_hide_nothing(mask):
    assert deviation(([1.1, 2.9, *[mask] * 9], [1.0, 3.0, *[mask] * 9])) == pytest.approx(0.1)


def test_a_constant_is_measured_by_its_size():
    assert deviation((2.1, 2.0), (1.9, 2.0)) == pytest.approx(0.05)


@pytest.mark.parametrize(
    "pair", [([np.nan, 1], [0.5, 2]), ([0.5, 1], [np.inf, 2]), ([1.0], [1.0, 2.0]), ([1], [1, 2]), (1.0, 0.0)]
)
def test_another_kind_of_answer_is_infinitely_far(pair):
    assert deviation(pair) == math.inf


@pytest.mark.parametrize("labels", [np.arange(100), np.array([b"%d" % at for at in range(100)], object)])
def test_one_label_in_a_hundred_is_a_tenth(labels):
    assert deviation((labels[[1, *range(1, 100)]], labels)) == pytest.approx(0.1)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("misjudgement", "most_trials"), [(0, 3), (0.5, 6), (5, 11)])
def test_the_search_ends_soon_on_a_count_that_was_measured(seed, misjudgement, most_trials):
    random = np.random.default_rng(seed)
    costs = np.sort(random.lognormal(0, 2, 200))
    errors = np.sqrt(np.cumsum([0, *costs * random.lognormal(0, misjudgement, 200)]))
    tolerance, tried = errors[random.integers(1, 200)], []
    count = most_that_fit(
        list(costs), [1] * 200, tolerance, errors[-1], lambda n: tried.append(n) or errors[n]
    )
    assert count in tried and errors[count] <= tolerance and len(tried) <= most_trials
    assert misjudgement or count >= min(np.searchsorted(errors, 0.9 * tolerance) - 1, 199)


@pytest.mark.parametrize("failure", [1.0, math.inf])
def test_the_search_gives_up_only_after_the_mildest_choice(failure):
    tried = []
    assert most_that_fit([0.0] * 9, [1] * 9, 0.1, failure, lambda n: tried.append(n) or failure) == 0
    assert tried == [4, 2, 1]
