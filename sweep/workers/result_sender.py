"""Encode the images of an attack task in the background, and send its results in order."""

import time
from collections import deque
from concurrent.futures import Executor, Future
from dataclasses import replace

import numpy as np
import pyarrow as pa

from analysis.storage.image_codec import encode_images
from analysis.storage.schema import TABLE_SCHEMAS
from clusters.messages import SendMessage
from sweep.storage.staging import MIN_STAGED_BYTES, StagingArea
from sweep.workers.messages import TaskProgress, TaskResult

_PROGRESS_INTERVAL_SECONDS = 4.0
# The step count is an estimate, and only the task's last result marks it as complete.
_MAX_PROGRESS_FRACTION = 0.99


class ResultSender:
    """Sends the messages of one attack task. Only the task's thread may call its methods.

    Args:
        send_message: Sends a message to the driver.
        thread_pool: Encodes and writes images while the next chunk is attacked.
        staging_area: Receives large parts. If None, all images are sent as rows.
        total_step_count: The estimated number of steps, summed over the task's rows.
    """

    def __init__(
        self, send_message: SendMessage, thread_pool: Executor, staging_area: StagingArea | None, total_step_count: int
    ) -> None:
        self._send_message = send_message
        self._thread_pool = thread_pool
        self._staging_area = staging_area
        self._total_step_count = total_step_count
        self._progress_fraction = 0.0
        self._last_message_time = time.monotonic()
        self._pending_results: deque[Future[TaskResult]] = deque()

    def record_steps(self, step_count: int) -> None:
        """Count `step_count` completed steps, and send the progress and any result that is ready."""
        if self._pending_results and self._pending_results[0].done():
            self.send_pending_results()
        self._progress_fraction += step_count / self._total_step_count
        if time.monotonic() - self._last_message_time > _PROGRESS_INTERVAL_SECONDS:
            self._send_message(TaskProgress(min(self._progress_fraction, _MAX_PROGRESS_FRACTION)))
            self._last_message_time = time.monotonic()

    def submit_result(self, result: TaskResult, example_ids: list[str], images: np.ndarray) -> None:
        """Send `result` once `images` (image_count, ...), which belong to `example_ids`, have been added to it."""
        # This limits the memory to the images of two chunks.
        self.send_pending_results()
        self._progress_fraction = result.completed_fraction
        self._pending_results.append(self._thread_pool.submit(self._add_images, result, example_ids, images))

    def send_pending_results(self) -> None:
        """Wait for the submitted results, and send them."""
        while self._pending_results:
            self._send_message(self._pending_results.popleft().result())

    def _add_images(self, result: TaskResult, example_ids: list[str], images: np.ndarray) -> TaskResult:
        rows = pa.table({"example_id": example_ids, **encode_images(images)}, TABLE_SCHEMAS["images"])
        if self._staging_area and rows.nbytes >= MIN_STAGED_BYTES:
            return replace(result, parts=self._staging_area.encode_parts("images", rows))
        return replace(result, tables={"images": rows, **result.tables})
