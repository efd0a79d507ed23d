"""Attack a sample of rows with the worker's code, and stop at a deadline."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import numpy as np

from attacks import Result
from attacks.algorithms.row_seeding import RowSeededAttack
from attacks.models.classifier import find_classifiers
from attacks.models.timing import wait_for_device
from sweep.estimation.attack_groups import AttackGroup
from sweep.estimation.calibration import Calibration
from sweep.planning.shards import Shard
from sweep.planning.tasks import create_attack_task
from sweep.workers.attack_task import attack_rows, choose_task_batch_size
from sweep.workers.clean_images import load_clean_images
from sweep.workers.log_capture import capture_attack_logs
from sweep.workers.messages import AttackTask, CleanPredictions

# The first block of steps includes the initialization, so the speed is known after the second.
_MIN_BLOCK_COUNT = 2
# A run is not stopped if its remaining steps take at most this fraction of the timeout.
_GRACE_FRACTION = 0.2


class _DeadlineReached(BaseException):
    """It is not an `Exception`, so that no fallback or retry loop of an attack catches it."""


@dataclass
class SampleRun:
    """What was observed while a sample was attacked.

    Attributes:
        rows: The sample.
        result: None if the run was stopped.
        seconds: The duration until it finished or was stopped.
        block_end_seconds: The elapsed time after each block of steps. A user attack records no blocks.
        block_row_steps: The number of active rows times the number of steps, for each block.
        row_step_count: The sum of `block_row_steps`.
    """

    rows: Shard
    result: Result | None = None
    seconds: float = 0.0
    block_end_seconds: list[float] = field(default_factory=list)
    block_row_steps: list[int] = field(default_factory=list)
    row_step_count: int = 0

    @property
    def has_speed(self) -> bool:
        """Whether enough blocks were completed for `compute_row_step_seconds`."""
        return len(self.block_row_steps) >= _MIN_BLOCK_COUNT

    def compute_row_step_seconds(self, block_count: int | None = None) -> float:
        """Return the mean duration of one step of one row, in the first `block_count` blocks or in all."""
        row_step_count = self.row_step_count if block_count is None else sum(self.block_row_steps[:block_count])
        elapsed_seconds = self.block_end_seconds[(block_count or 0) - 1] - self.block_end_seconds[0]
        return elapsed_seconds / (row_step_count - self.block_row_steps[0])


class SampleRunner:
    """Attacks samples of `group` on a copy of its source.

    Attributes:
        batch_size: The batch size of a worker.
    """

    def __init__(self, calibration: Calibration, group: AttackGroup) -> None:
        self._calibration = calibration
        self._group = group
        self._model = calibration.load_model(group.cells[0].source)
        planned_row_count = group.count_rows_per_trial(calibration.resources.concurrent_trial_count)
        task = self._create_task(group.sample_rows(1), planned_row_count)
        self.batch_size = choose_task_batch_size(task, self._model, calibration.device)

    def run_sample(
        self, row_count: int, timeout_seconds: float, probe_seconds: float | None = None, sample_index: int = 0
    ) -> SampleRun:
        """Attack `row_count` rows.

        Args:
            row_count: The size of the sample.
            timeout_seconds: The run stops after the first block of steps that ends later.
            probe_seconds: After this time, the run also stops if all its steps would exceed `timeout_seconds`.
            sample_index: Selects the images.
        """
        run = SampleRun(self._group.sample_rows(row_count, sample_index))
        # With the real number of rows, a GPU would spend longer compiling the solver than the calibration lasts.
        task = self._create_task(run.rows, planned_row_count=row_count)
        clean_batch = load_clean_images(task.clean_batch, dataset=None)
        step_counts = np.array([cell.attack.estimate_step_count() for cell in task.cells])
        nominal_row_steps = int(step_counts[task.cell_indices].sum())
        device = self._calibration.device
        start_time = time.perf_counter()

        def record_block(row_step_count: int) -> None:
            wait_for_device(device)
            elapsed_seconds = time.perf_counter() - start_time
            run.block_end_seconds.append(elapsed_seconds)
            run.block_row_steps.append(row_step_count)
            run.row_step_count += row_step_count
            if not run.has_speed:
                return
            remaining_row_steps = nominal_row_steps - run.row_step_count
            if 0 <= remaining_row_steps * run.compute_row_step_seconds() <= _GRACE_FRACTION * timeout_seconds:
                return
            is_probed = probe_seconds is not None and elapsed_seconds > probe_seconds
            if elapsed_seconds > timeout_seconds or (
                is_probed and nominal_row_steps * run.compute_row_step_seconds() > timeout_seconds
            ):
                raise _DeadlineReached

        def check_deadline(*_: object) -> None:
            if time.perf_counter() - start_time > timeout_seconds:
                raise _DeadlineReached

        with ExitStack() as stack, capture_attack_logs(), suppress(_DeadlineReached):
            progress_callback: Callable[[int], None] = record_block
            if is_user_attack(self._group):
                # Its blocks do not show the remaining work: one may be a whole function call, and the rows of a
                # randomized attack are repeated one at a time.
                progress_callback = check_deadline
                for classifier in find_classifiers(self._model):
                    stack.enter_context(classifier.register_forward_pre_hook(check_deadline))
            run.result, _ = attack_rows(
                task, slice(None), clean_batch, self._model, device, self.batch_size, progress_callback
            )
        wait_for_device(device)
        run.seconds = time.perf_counter() - start_time
        return run

    def _create_task(self, rows: Shard, planned_row_count: int) -> AttackTask:
        return create_attack_task(
            self._calibration.plan,
            rows,
            task_id=0,
            planned_row_count=planned_row_count,
            resources=self._calibration.resources,
            clean_predictions=CleanPredictions(np.unique(rows.indices), {}),
            sends_images=True,
            batch_size_divisor=1,
            staging_area=None,
        )


def is_user_attack(group: AttackGroup) -> bool:
    """Return whether the attack of `group` is user code, which may run entirely inside one step."""
    return isinstance(group.attack, RowSeededAttack)
