"""How the driver handles the messages of tasks."""

import pyarrow as pa

from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import TABLE_SCHEMAS
from clusters.messages import TaskFailure
from clusters.resources import TrialResources
from sweep.execution.result_writer import ResultWriter, format_failures
from sweep.storage.writer import OutputWriter
from sweep.workers.messages import Task, TaskProgress, TaskResult

TASK = Task(task_id=0, progress_weight=8, resources=TrialResources(1, 0, 1), clean_batch=None)
RESULT = TaskResult({"inputs": pa.Table.from_pylist([{"index": 0}], TABLE_SCHEMAS["inputs"])}, "cpu")


def deliver_messages(directory, messages):
    """Return the failures and the progress increments that `messages` from `TASK` cause."""
    increments = []
    with OutputWriter(OutputDirectory(directory)) as output_writer:
        output_writer.acquire_lock()
        result_writer = ResultWriter(output_writer, increments.append)
        for message in messages:
            result_writer.handle_message(TASK, message)
    return result_writer.failures, increments


def test_messages_after_the_result_are_ignored(tmp_path):
    failures, increments = deliver_messages(tmp_path, [RESULT, TaskFailure("crash", worker_crashed=True), RESULT])
    assert len(OutputDirectory(tmp_path).read_table("inputs")) == 1
    assert failures == {}
    assert increments == [8]


def test_failure_reverts_the_progress_of_its_task(tmp_path):
    failure = TaskFailure("error")
    failures, increments = deliver_messages(tmp_path, [TaskProgress(0.25), TaskProgress(0.75), failure])
    assert increments == [2, 4, -6]
    assert list(failures.values()) == [failure]


def test_failure_report_limits_the_cells_per_error():
    lines = format_failures({f"cell {index}": TaskFailure("error") for index in range(12)})
    assert lines == ["", *(f"Failed: cell {index}" for index in range(10)), "and 2 more cells", "error"]


def test_failure_report_limits_the_errors():
    lines = format_failures({f"cell {index}": TaskFailure(f"error {index}") for index in range(12)})
    assert lines[-2:] == ["error 9", "and 2 more errors"]
