"""Confidence intervals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from analysis.intervals import GroupedStatistics, compute_wilson_interval


@given(sample_size=st.integers(1, 10**4), fraction=st.floats(0, 1))
def test_wilson_interval_matches_scipy(sample_size, fraction):
    success_count = round(fraction * sample_size)
    expected_interval = binomtest(success_count, sample_size).proportion_ci(method="wilson")
    interval = compute_wilson_interval(success_count / sample_size, sample_size)
    assert interval == pytest.approx(expected_interval, abs=1e-9)


@pytest.mark.parametrize("target_count", [1, 9])
@pytest.mark.parametrize(("alpha", "beta"), [(0.3, 0.3), (20, 20), (0.3, 3), (5, 0.4)])
def test_intervals_have_nominal_coverage(alpha, beta, target_count):
    """Each image has a success probability from Beta(alpha, beta), which all of its targets share."""
    generator = np.random.default_rng(0)
    trial_count = 3000
    image_count = 40
    probabilities = generator.beta(alpha, beta, trial_count * image_count).repeat(target_count)
    first_outcomes = generator.random(len(probabilities)) < probabilities
    second_outcomes = generator.random(len(probabilities)) < 0.8 * probabilities
    statistics = GroupedStatistics(
        group_ids=np.arange(trial_count).repeat(image_count * target_count),
        image_indices=np.arange(trial_count * image_count).repeat(target_count),
        group_count=trial_count,
    )
    columns = statistics.compute_rate("first", first_outcomes)
    columns |= statistics.compute_difference(first_outcomes, second_outcomes)
    true_rate = alpha / (alpha + beta)
    for name, true_value in {"first": true_rate, "difference": 0.2 * true_rate}.items():
        coverage = np.mean((columns[f"{name}_low"] <= true_value) & (true_value <= columns[f"{name}_high"]))
        assert 0.925 < coverage < 0.995
