"""Divide missing rows into shards, whose sizes follow the measured speed of the workers. One trial runs one shard."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from attacks.models.batch_size import estimate_batch_size
from clusters.resources import TrialResources
from sweep.planning.cells import Cell, CellRows
from sweep.planning.plan import Plan

# These estimates apply until a worker has reported. The duration of a pass is roughly proportional to its activations.
_CPU_BYTES_PER_SECOND = 7e8
_GPU_SPEEDUP = 50
_NOMINAL_GPU_BYTES = 16 * 2**30
# Initialization, quantization and scoring cost about as much as this many steps.
_OVERHEAD_PASS_COUNT = 3
# The remaining rows are divided again if the speed or the batch size differs by this factor.
_MAX_ESTIMATE_RATIO = 2
# A GPU is idle while the first chunk of a shard is read and the last is written, so its shards are longer.
_MIN_CPU_SHARD_SECONDS = 5
_MIN_GPU_SHARD_SECONDS = 30
_MAX_SHARD_SECONDS = 1800
_WORKER_START_SECONDS = 3
# In a long sweep, this many shards per worker keep all workers busy until almost the end.
_SHARDS_PER_WORKER = 100
_MAX_SHARD_ROW_COUNT = 2**17
# The limits on the clean images that the driver sends, for one task and for all running tasks.
_MAX_TASK_IMAGE_BYTES = 64 * 2**20
_MIN_TASK_IMAGE_BYTES = 4 * 2**20
_MAX_TOTAL_IMAGE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Shard:
    """Rows that have the same source and levels, and whose attacks can share a batch.

    Attributes:
        cells: Includes the cell of every row.
        cell_indices: The index of each row's cell in `cells`, with shape (row_count,).
        indices: The image indices, in ascending order, with shape (row_count,).
        targets: Shape (row_count,).
        costs: The estimated duration of each row in seconds, before any measurement, with shape (row_count,).
    """

    cells: Sequence[Cell]
    cell_indices: np.ndarray
    indices: np.ndarray
    targets: np.ndarray
    costs: np.ndarray

    def select_rows(self, rows: slice) -> "Shard":
        """Return the shard that has only `rows`."""
        return Shard(self.cells, self.cell_indices[rows], self.indices[rows], self.targets[rows], self.costs[rows])


@dataclass(frozen=True)
class _Speed:
    """`slowdown` is the measured duration divided by the cost."""

    slowdown: float
    batch_size: int

    def is_similar(self, other: "_Speed") -> bool:
        ratios = (self.slowdown / other.slowdown, self.batch_size / other.batch_size)
        return all(1 / _MAX_ESTIMATE_RATIO < ratio < _MAX_ESTIMATE_RATIO for ratio in ratios)


@dataclass(eq=False)
class RowGroup:
    """All missing rows that can share a batch, and the most recent estimate of their speed."""

    rows: Shard
    speed: _Speed

    def record_speed(self, cost: float, elapsed_seconds: float, batch_size: int) -> None:
        """Record that rows with the total `cost` took `elapsed_seconds`, on a worker that allows `batch_size`."""
        self.speed = _Speed(elapsed_seconds / cost, batch_size)


class ShardQueue:
    """Yields (group, shard) pairs that contain each missing row once. A shard is cut only when it is requested.

    Groups with long shards are first, so that concurrent trials finish at about the same time.

    Args:
        plan: Provides the memory use of each source and the configured shard size.
        missing_rows: The rows to divide.
        resources: The resources of each trial.
        sends_images: Whether the driver sends the clean images, which limits their number per shard.
        isolate_cells: If True, no shard contains rows of two cells.

    Attributes:
        total_cost: The sum of the costs of all rows.
    """

    def __init__(
        self,
        plan: Plan,
        missing_rows: Sequence[CellRows],
        resources: TrialResources,
        *,
        sends_images: bool,
        isolate_cells: bool = False,
    ) -> None:
        self._resources = resources
        self._shard_size = plan.config.execution.resources.shard_size
        self._max_image_count = compute_max_task_image_count(plan, resources) if sends_images else _MAX_SHARD_ROW_COUNT
        batchable_rows = defaultdict(list)
        for rows in missing_rows:
            batchable_rows[rows.cell.id if isolate_cells else get_batch_key(rows.cell)].append(rows)
        groups = [_create_group(plan, cell_rows, resources) for cell_rows in batchable_rows.values()]
        self.total_cost = sum(float(group.rows.costs.sum()) for group in groups)
        self._groups = sorted(groups, key=self._get_duration_class, reverse=True)

    def __iter__(self) -> Iterator[tuple[RowGroup, Shard]]:
        for group in self._groups:
            remaining_rows = group.rows
            while len(remaining_rows.indices):
                rows = remaining_rows
                speed = group.speed
                for start, stop in itertools.pairwise(self._compute_boundaries(rows, speed)):
                    yield group, rows.select_rows(slice(start, stop))
                    remaining_rows = rows.select_rows(slice(stop, None))
                    if not group.speed.is_similar(speed):
                        break

    def estimate_shard_count(self) -> int:
        """Return the number of shards if the workers have the estimated speed."""
        return sum(len(self._compute_boundaries(group.rows, group.speed)) - 1 for group in self._groups)

    def _get_duration_class(self, group: RowGroup) -> int:
        shard_count = len(self._compute_boundaries(group.rows, group.speed)) - 1
        return round(math.log2(group.rows.costs.sum() / shard_count))

    def _compute_boundaries(self, rows: Shard, speed: _Speed) -> list[int]:
        """Return the first row of each shard, followed by the row count."""
        row_count = len(rows.indices)
        if self._shard_size:
            return [*range(0, row_count, self._shard_size), row_count]
        image_ranks = np.cumsum(np.diff(rows.indices, prepend=rows.indices[0]) != 0)
        shard_count = self._choose_shard_count(rows, speed, image_count=int(image_ranks[-1]) + 1)
        boundaries = [0]
        for stop in np.linspace(0, row_count, shard_count + 1).astype(int)[1:].tolist():
            # After an interruption, some images have far fewer missing rows than the average.
            while image_ranks[stop - 1] - image_ranks[boundaries[-1]] > self._max_image_count:
                boundaries.append(int(image_ranks.searchsorted(image_ranks[boundaries[-1]] + self._max_image_count)))
            boundaries.append(stop)
        return boundaries

    def _choose_shard_count(self, rows: Shard, speed: _Speed, image_count: int) -> int:
        row_count = len(rows.indices)
        worker_count = self._resources.concurrent_trial_count
        total_seconds = float(rows.costs.sum()) * speed.slowdown
        shard_seconds = self.total_cost * speed.slowdown / (worker_count * _SHARDS_PER_WORKER)
        shard_seconds = min(max(shard_seconds, get_min_shard_seconds(self._resources)), _MAX_SHARD_SECONDS)
        # A shard has the target duration, but at least one full batch, and no more rows than fit in memory.
        shard_count = min(math.ceil(total_seconds / shard_seconds), row_count // speed.batch_size)
        shard_count = max(
            shard_count, math.ceil(image_count / self._max_image_count), math.ceil(row_count / _MAX_SHARD_ROW_COUNT)
        )
        # Round up to a multiple of the number of workers.
        worker_count = count_useful_workers(worker_count, total_seconds)
        return min(math.ceil(shard_count / worker_count) * worker_count, row_count)


def get_batch_key(cell: Cell) -> Hashable:
    """Return a key that is equal for `cell` and the cells whose rows can be in the same shard."""
    return cell.source.digest, cell.attack.batch_key, cell.levels


def get_min_shard_seconds(resources: TrialResources) -> float:
    """Return the lower limit of the target duration of a shard, for trials with `resources`."""
    return _MIN_GPU_SHARD_SECONDS if resources.gpus else _MIN_CPU_SHARD_SECONDS


def count_useful_workers(worker_count: int, total_seconds: float) -> int:
    """Return how many of `worker_count` workers would repay their start, for work that takes `total_seconds`."""
    return min(worker_count, max(math.ceil(total_seconds / _WORKER_START_SECONDS), 1))


def compute_max_task_image_count(plan: Plan, resources: TrialResources) -> int:
    """Return the number of images of `plan` that the driver may send with one task of a trial with `resources`."""
    task_bytes = _MAX_TOTAL_IMAGE_BYTES // resources.concurrent_trial_count
    task_bytes = min(max(task_bytes, _MIN_TASK_IMAGE_BYTES), _MAX_TASK_IMAGE_BYTES)
    return max(task_bytes // plan.model_registry.sample_images.nbytes, 1)


def _create_group(plan: Plan, cell_rows: Sequence[CellRows], resources: TrialResources) -> RowGroup:
    cells = [rows.cell for rows in cell_rows]
    cell_indices = np.repeat(np.arange(len(cells), dtype=np.int32), [len(rows.indices) for rows in cell_rows])
    indices = np.concatenate([rows.indices for rows in cell_rows])
    targets = np.concatenate([rows.targets for rows in cell_rows])
    # With rows sorted by image, a shard needs few images, and an interrupted sweep has rows of every cell.
    order = indices.argsort(kind="stable")

    row_bytes = plan.source_profile.row_bytes[cells[0].source.digest]
    speedup = _GPU_SPEEDUP * resources.gpus if resources.gpus else 1
    cell_costs = np.array([compute_relative_cost(plan, cell) for cell in cells]) / speedup
    gpu_bytes = int(resources.gpus * _NOMINAL_GPU_BYTES) or None
    batch_size = plan.config.execution.resources.batch_size or estimate_batch_size(row_bytes, gpu_bytes)
    rows = Shard(cells, cell_indices[order], indices[order], targets[order], cell_costs[cell_indices[order]])
    return RowGroup(rows, _Speed(1.0, batch_size))


def compute_relative_cost(plan: Plan, cell: Cell) -> float:
    """Return the seconds per row of `cell` on a nominal CPU. `plan` must have missing rows of the cell's source."""
    cost = cell.attack.estimate_cost()
    pass_count = max(cost.backward_pass_count, cost.step_count) + _OVERHEAD_PASS_COUNT
    return pass_count * plan.source_profile.row_bytes[cell.source.digest] / _CPU_BYTES_PER_SECOND
