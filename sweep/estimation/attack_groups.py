"""Divide the missing rows into the groups that are calibrated separately, and draw samples from them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attacks import Attack
from sweep.planning.cells import Cell, CellRows
from sweep.planning.plan import Plan
from sweep.planning.shards import Shard, compute_relative_cost, get_batch_key

# A sample has at least this many images, since they differ more than the cells do.
_MIN_IMAGE_COUNT = 8


@dataclass(frozen=True, eq=False)
class AttackGroup:
    """Missing rows of `plan` that run in the same batches."""

    plan: Plan
    cell_rows: Sequence[CellRows]

    @cached_property
    def cells(self) -> list[Cell]:
        """The cells. They have the same source and attack class."""
        return [rows.cell for rows in self.cell_rows]

    @property
    def attack(self) -> Attack:
        """The attack of the first cell."""
        return self.cells[0].attack

    @cached_property
    def row_counts(self) -> np.ndarray:
        """The number of rows of each cell, with shape (cell_count,)."""
        return np.array([len(rows.indices) for rows in self.cell_rows])

    @cached_property
    def nominal_pass_counts(self) -> np.ndarray:
        """The forward and backward passes of a row that takes all its steps, with shape (cell_count, 2)."""
        costs = [cell.attack.estimate_cost() for cell in self.cells]
        return np.array([(cost.forward_pass_count, cost.backward_pass_count) for cost in costs], float)

    @cached_property
    def relative_costs(self) -> np.ndarray:
        """The result of `compute_relative_cost` for each cell, with shape (cell_count,)."""
        return np.array([compute_relative_cost(self.plan, cell) for cell in self.cells])

    @property
    def total_cost(self) -> float:
        """The sum of the relative costs of all rows."""
        return float(self.row_counts @ self.relative_costs)

    def sample_rows(self, row_count: int, sample_index: int = 0) -> Shard:
        """Return a random sample of at most `row_count` rows. Each `sample_index` starts at other images.

        As in a real shard, an image has rows of several cells, which can share steps and compress together.
        """
        generator = np.random.default_rng(0)
        image_indices, rows_per_image = self._rows_per_image
        order = generator.permutation(len(image_indices))
        images_per_sample = max(math.ceil(row_count / rows_per_image.mean()), min(row_count, _MIN_IMAGE_COUNT))
        order = np.roll(order, -sample_index * images_per_sample)
        image_count = int(rows_per_image[order].cumsum().searchsorted(row_count)) + 1
        # Searches of different lengths on one image share their steps only if all of them are in the sample.
        if len({getattr(cell.attack, "search_steps", None) for cell in self.cells}) == 1:
            image_count = max(image_count, min(row_count, _MIN_IMAGE_COUNT))
        sampled_indices = image_indices[order[:image_count]]

        masks = [np.isin(rows.indices, sampled_indices) for rows in self.cell_rows]
        cell_indices = np.repeat(np.arange(len(masks)), [mask.sum() for mask in masks])
        indices = np.concatenate([rows.indices[mask] for rows, mask in zip(self.cell_rows, masks, strict=True)])
        targets = np.concatenate([rows.targets[mask] for rows, mask in zip(self.cell_rows, masks, strict=True)])
        # The candidates are sorted by cell, so one from each of `row_count` equal ranges covers the cells evenly.
        edges = np.linspace(0, len(indices), min(row_count, len(indices)) + 1).astype(int)
        selection = generator.integers(edges[:-1], edges[1:])
        selection = selection[indices[selection].argsort(kind="stable")]
        cell_indices = cell_indices[selection]
        return Shard(
            self.cells, cell_indices, indices[selection], targets[selection], self.relative_costs[cell_indices]
        )

    def count_rows_per_trial(self, trial_count: int) -> int:
        """Return the number of rows that each of `trial_count` concurrent trials attacks."""
        return math.ceil(int(self.row_counts.sum()) / trial_count)

    @cached_property
    def _rows_per_image(self) -> tuple[np.ndarray, np.ndarray]:
        image_indices = self.plan.dataset.indices
        counts = np.zeros(len(image_indices), np.int64)
        for rows in self.cell_rows:
            counts += np.bincount(image_indices.searchsorted(rows.indices), minlength=len(image_indices))
        return image_indices[counts > 0], counts[counts > 0]


def create_attack_groups(plan: Plan) -> list[AttackGroup]:
    """Return the groups of the missing rows of `plan`, in the order of the config."""
    rows_by_key = defaultdict(list)
    for rows in plan.missing_rows:
        rows_by_key[get_batch_key(rows.cell), rows.cell.goal == "untargeted"].append(rows)
    return [AttackGroup(plan, cell_rows) for cell_rows in rows_by_key.values()]
