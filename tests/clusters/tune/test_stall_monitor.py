from types import SimpleNamespace

import pytest

from clusters.errors import SchedulingTimeoutError
from clusters.resources import TrialResources
from clusters.tune.stall_monitor import StallMonitor


@pytest.fixture
def clock(monkeypatch):
    """A fake monotonic clock that returns its `seconds` attribute."""
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr("clusters.tune.stall_monitor.time", clock)
    return clock


@pytest.fixture
def monitor(clock):
    return StallMonitor(TrialResources(cpus=4, gpus=1, concurrent_trial_count=1), timeout_seconds=300)


@pytest.mark.parametrize(("trial_capacity", "expected_cause"), [(0, "no node provides"), (1, "are busy or starting")])
def test_timeout_error_states_the_cause(clock, monitor, trial_capacity, expected_cause):
    clock.seconds = 301
    with pytest.raises(SchedulingTimeoutError, match=rf"300 s \(cluster.wait\).*{expected_cause}"):
        monitor.check_timeout(running_trial_count=0, trial_capacity=trial_capacity)


def test_running_trial_causes_a_warning_instead_of_a_timeout(clock, monitor, caplog):
    clock.seconds = 1000
    monitor.check_timeout(running_trial_count=1, trial_capacity=1)
    assert caplog.messages == ["No trial has reported for 1000 s: 1 running"]


def test_one_warning_is_logged_per_minute_without_activity(clock, monitor, caplog):
    clock.seconds = 50
    monitor.record_activity()
    for seconds in (100, 111, 150, 172):
        clock.seconds = seconds
        monitor.check_timeout(running_trial_count=2, trial_capacity=2)
    assert caplog.messages == [f"No trial has reported for {seconds} s: 2 running" for seconds in (61, 122)]
