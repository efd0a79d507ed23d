from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusters.messages import TaskBatch, TaskFailure
from clusters.resources import TrialResources
from clusters.tune.dispatcher import TaskDispatcher, Worker

WORKERS = [Worker("node-id", "host", (str(index),), process_id=index) for index in range(4)]
FAILURE = TaskFailure("RuntimeError")


def create_dispatcher(task_count, **options):
    """Return a dispatcher, and the list to which it appends each task that it reports as failed."""
    failed_tasks = []
    resources = TrialResources(cpus=1, gpus=1, concurrent_trial_count=len(WORKERS))
    task_batch = TaskBatch(
        print, range(task_count), {}, resources, lambda task, _: failed_tasks.append(task), **options
    )
    dispatcher = TaskDispatcher(task_batch)
    dispatcher.device_count = len(WORKERS)
    return dispatcher, failed_tasks


def fail_next_task(dispatcher, worker, failure=FAILURE, has_exited=False, can_retry=True):
    dispatcher.record_failure(dispatcher.take_task(), worker, failure, has_exited=has_exited, can_retry=can_retry)


@given(st.sets(st.integers(0, 29)), st.sets(st.sampled_from(WORKERS), max_size=2), st.booleans(), st.randoms())
def test_exactly_the_invalid_tasks_fail_in_any_order(invalid_tasks, faulty_workers, has_exited, generator):
    dispatcher, failed_tasks = create_dispatcher(30)
    succeeded_tasks = []
    while True:
        if all(map(dispatcher.is_blocked, WORKERS)):
            dispatcher.cancel_retries()
        worker = generator.choice([worker for worker in WORKERS if not dispatcher.is_blocked(worker)])
        if not (queued_task := dispatcher.take_task()):
            break
        if worker in faulty_workers or queued_task.task in invalid_tasks:
            dispatcher.record_failure(queued_task, worker, FAILURE, has_exited=has_exited, can_retry=True)
        else:
            dispatcher.record_success(queued_task, worker)
            succeeded_tasks.append(queued_task.task)
    assert Counter(failed_tasks) == Counter(invalid_tasks)
    assert sorted(succeeded_tasks + failed_tasks) == list(range(30))
    assert not any(dispatcher.is_blocked(worker) for worker in set(WORKERS) - faulty_workers)


@pytest.mark.parametrize("has_exited", [False, True])
def test_second_consecutive_fault_excludes_the_worker_temporarily(monkeypatch, has_exited):
    dispatcher, _ = create_dispatcher(10)
    for is_excluded in (False, True):
        fail_next_task(dispatcher, WORKERS[0], has_exited=has_exited)
        assert dispatcher.is_blocked(WORKERS[0])
        dispatcher.record_success(dispatcher.take_task(), WORKERS[1])
        assert dispatcher.is_blocked(WORKERS[0]) == is_excluded
    replacement_worker = Worker("node-id", "host", ("0",), process_id=99)
    assert dispatcher.is_blocked(replacement_worker) == has_exited
    monkeypatch.setattr("time.monotonic", lambda: 1e12)
    assert not dispatcher.is_blocked(WORKERS[0])


def test_sporadic_faults_do_not_exclude_a_worker():
    dispatcher, _ = create_dispatcher(10)
    for _ in range(3):
        fail_next_task(dispatcher, WORKERS[0])
        dispatcher.record_success(dispatcher.take_task(), WORKERS[1])
        assert not dispatcher.is_blocked(WORKERS[0])
        dispatcher.record_success(dispatcher.take_task(), WORKERS[0])


def test_task_that_has_sent_a_result_does_not_run_again():
    dispatcher, failed_tasks = create_dispatcher(1)
    fail_next_task(dispatcher, WORKERS[0], can_retry=False)
    assert failed_tasks == [0]
    assert dispatcher.take_task() is None


def test_three_timeouts_fail_the_other_tasks_of_their_group_only():
    dispatcher, failed_tasks = create_dispatcher(10, get_task_group=lambda task: task < 8)
    for _ in range(3):
        fail_next_task(dispatcher, WORKERS[0], TaskFailure("timeout", timed_out=True), can_retry=False)
    assert dispatcher.take_task().task == 8
    assert failed_tasks == list(range(8))
