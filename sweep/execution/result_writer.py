"""Handle the messages of attack and scoring tasks in the driver."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from analysis.storage.run_log import SHARDS_DIRECTORY
from clusters.messages import TaskFailure
from sweep.console.progress import AdvanceProgress
from sweep.execution.shard_log import create_shard_log_rows
from sweep.storage.writer import OutputWriter
from sweep.workers.messages import AttackTask, DataUnavailable, Task, TaskProgress, TaskResult

logger = logging.getLogger(__name__)

_MAX_REPORTED_ITEM_COUNT = 10


class ResultWriter:
    """Stores the results of one task batch, tracks its progress, and collects its failures.

    Args:
        output_writer: Receives the rows.
        advance_progress: Receives each change of the completed progress weight.
        result_callback: Called with the task and each result that has been stored.

    Attributes:
        failures: The most recent failure of each cell, by cell description. Scoring tasks have the key "scoring".
        data_error: Why a worker could not read its images, if one could not.
    """

    def __init__(
        self,
        output_writer: OutputWriter,
        advance_progress: AdvanceProgress,
        result_callback: Callable[[Task, TaskResult], None] | None = None,
    ) -> None:
        self.failures: dict[str, TaskFailure] = {}
        self.data_error: str | None = None
        self._output_writer = output_writer
        self._advance_progress = advance_progress
        self._result_callback = result_callback
        self._shown_fractions: dict[int, float] = defaultdict(float)
        self._stored_fractions: dict[int, float] = defaultdict(float)
        self._stored_seconds: dict[int, float] = defaultdict(float)
        self._shard_indices: dict[int, int] = defaultdict(output_writer.run_log.allocate_shard_index)
        self._logged_messages: set[str] = set()

    def handle_message(self, task: Task, message: TaskProgress | TaskResult | TaskFailure | DataUnavailable) -> None:
        """Process one `message` from `task`. Messages that follow the task's last result are ignored."""
        stored_fraction = self._stored_fractions[task.task_id]
        # A worker that crashes immediately after it reports delivers its result twice.
        if stored_fraction == 1 or (isinstance(message, TaskResult) and message.completed_fraction <= stored_fraction):
            return
        fraction = stored_fraction
        if isinstance(message, TaskResult):
            self._store_result(task, message)
            fraction = self._stored_fractions[task.task_id] = message.completed_fraction
        elif isinstance(message, TaskFailure):
            descriptions = [cell.description for cell in task.cells] if isinstance(task, AttackTask) else ["scoring"]
            self.failures |= dict.fromkeys(descriptions, message)
            cell_ids = [cell.columns["cell_id"] for cell in task.cells] if isinstance(task, AttackTask) else [None]
            self._output_writer.run_log.record_failure(message.summary, cell_ids)
        elif isinstance(message, DataUnavailable):
            self.data_error = message.reason
        else:
            fraction = message.fraction
        progress_change = (fraction - self._shown_fractions[task.task_id]) * task.progress_weight
        self._advance_progress(progress_change)
        self._output_writer.run_log.advance_progress(progress_change)
        self._shown_fractions[task.task_id] = fraction

    def _store_result(self, task: Task, result: TaskResult) -> None:
        manifest = self._output_writer.manifest
        if result.device_name not in manifest.devices:
            self._output_writer.write_manifest(
                replace(manifest, devices=sorted([*manifest.devices, result.device_name]))
            )
        self._output_writer.append_parts(result.parts)
        seconds = result.elapsed_seconds - self._stored_seconds[task.task_id]
        self._stored_seconds[task.task_id] = result.elapsed_seconds
        run_id = self._output_writer.run_log.run_id
        log_rows = create_shard_log_rows(run_id, self._shard_indices[task.task_id], task, result, seconds)
        self._output_writer.append_tables({**result.tables, SHARDS_DIRECTORY: log_rows})
        for text, level in result.log_messages.items():
            if text not in self._logged_messages and len(self._logged_messages) < _MAX_REPORTED_ITEM_COUNT:
                self._logged_messages.add(text)
                logger.log(level, "%s", text)
        if self._result_callback:
            self._result_callback(task, result)


def format_failures(failures: Mapping[str, TaskFailure]) -> list[str]:
    """Return the lines of a report of `failures`: a paragraph for each distinct error, with the cells that had it."""
    descriptions_by_reason = defaultdict(list)
    for description, failure in failures.items():
        descriptions_by_reason[failure.reason].append(description)
    lines = []
    for reason, descriptions in list(descriptions_by_reason.items())[:_MAX_REPORTED_ITEM_COUNT]:
        lines.append("")
        lines += [f"Failed: {description}" for description in descriptions[:_MAX_REPORTED_ITEM_COUNT]]
        if len(descriptions) > _MAX_REPORTED_ITEM_COUNT:
            lines.append(f"and {len(descriptions) - _MAX_REPORTED_ITEM_COUNT:,} more cells")
        lines.append(reason)
    if len(descriptions_by_reason) > _MAX_REPORTED_ITEM_COUNT:
        lines.append(f"and {len(descriptions_by_reason) - _MAX_REPORTED_ITEM_COUNT:,} more errors")
    return lines
