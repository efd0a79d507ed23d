"""When the driver stops retrying, and how it reacts to worker crashes."""

import pytest

from clusters.resources import TrialResources
from sweep.execution.retry_policy import RetryPolicy

RESOURCES = TrialResources(cpus=1, gpus=0, concurrent_trial_count=8, memory_bytes=100)


def test_only_three_consecutive_rounds_without_progress_exhaust_the_policy():
    policy = RetryPolicy()
    for made_progress in (False, False, True, False, False, False):
        assert not policy.is_exhausted
        policy.record_round(made_progress=made_progress, worker_crashed=False)
    assert policy.is_exhausted


def test_crash_without_progress_reduces_batch_size_and_concurrency():
    policy = RetryPolicy()
    for _ in range(2):
        policy.record_round(made_progress=False, worker_crashed=True)
    assert policy.batch_size_divisor == 64
    assert policy.limit_concurrency(RESOURCES) == TrialResources(1, 0, concurrent_trial_count=2, memory_bytes=400)


@pytest.mark.parametrize(("made_progress", "worker_crashed"), [(True, True), (False, False)])
def test_other_rounds_keep_batch_size_and_concurrency(made_progress, worker_crashed):
    policy = RetryPolicy()
    policy.record_round(made_progress=made_progress, worker_crashed=worker_crashed)
    assert policy.batch_size_divisor == 1
    assert policy.limit_concurrency(RESOURCES) == RESOURCES
