"""The tasks that the driver sends to workers, and the messages that workers send back."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from attacks import Attack
from attacks.models.precision import Precision
from clusters.messages import ProgressMessage
from clusters.resources import TrialResources
from sweep.models.groups import ResolvedModelGroup
from sweep.storage.staging import EncodedPart, StagingArea

# A placeholder target that the worker replaces with the least likely class under the source model.
LEAST_LIKELY = -2
# A clean prediction that has not been computed, or whose logits are not finite.
UNKNOWN_CLASS = -1
# The key of the shared value that holds the `Dataset`. All other keys are model digests.
DATASET_KEY = "dataset"


@dataclass(frozen=True)
class CleanPredictions:
    """The predictions on clean images. They travel with the tasks, so that each victim computes each of them once.

    Attributes:
        indices: The sorted image indices, with shape (image_count,).
        classes_by_victim: By victim name, a class or UNKNOWN_CLASS, with shape (image_count,).
    """

    indices: np.ndarray
    classes_by_victim: dict[str, np.ndarray]

    def select_images(self, indices: np.ndarray) -> Self:
        """Return a copy for a sorted subset `indices` of the images."""
        offsets = self.indices.searchsorted(indices)
        return type(self)(indices, {name: classes[offsets] for name, classes in self.classes_by_victim.items()})

    def add_predictions(self, other: "CleanPredictions") -> None:
        """Copy the classes that are still unknown from `other`, which has a subset of the images."""
        offsets = self.indices.searchsorted(other.indices)
        for name, classes in self.classes_by_victim.items():
            is_unknown = classes[offsets] == UNKNOWN_CLASS
            classes[offsets[is_unknown]] = other.classes_by_victim[name][is_unknown]


@dataclass(frozen=True, kw_only=True)
class CleanImageBatch:
    """The distinct clean images of a task.

    Attributes:
        indices: The index of each image in the dataset, in ascending order, with shape (image_count,).
        images: Shape (image_count, ...), in the dtype of the dataset. None if the worker reads them from the dataset.
        labels: Shape (image_count,).
        digests: The digest of each image.
        predictions: The victims' predictions on the images.
        batch_indices: For each row of the task, the index of its image in this batch, with shape (row_count,).
    """

    indices: np.ndarray
    images: np.ndarray | None
    labels: np.ndarray
    digests: list[str]
    predictions: CleanPredictions
    batch_indices: np.ndarray

    def select_rows(self, rows: slice) -> Self:
        """Return the batch for a range of the task's `rows`."""
        offsets, batch_indices = np.unique(self.batch_indices[rows], return_inverse=True)
        return type(self)(
            indices=self.indices[offsets],
            images=None if self.images is None else self.images[offsets],
            labels=self.labels[offsets],
            digests=[self.digests[offset] for offset in offsets],
            predictions=self.predictions.select_images(self.indices[offsets]),
            batch_indices=batch_indices,
        )


@dataclass(frozen=True, kw_only=True)
class TaskCell:
    """The part of a cell that a worker needs.

    Attributes:
        attack: The attack with its settings.
        seed: The cell's seed.
        columns: The values of the cell's columns in the `examples` table.
        description: Names the cell in error messages.
    """

    attack: Attack
    seed: int
    columns: dict[str, Any]
    description: str


@dataclass(frozen=True, kw_only=True)
class Task:
    """The work of one trial.

    Attributes:
        task_id: Unique within a task batch.
        progress_weight: The task's contribution to the total of the progress bar.
        resources: The resources of the trial.
        clean_batch: The clean images of the task's rows.
    """

    task_id: int
    progress_weight: float
    resources: TrialResources
    clean_batch: CleanImageBatch


@dataclass(frozen=True, kw_only=True)
class AttackTask(Task):
    """Attack the rows of one shard on `source`, and score them on all `victims`.

    Attributes:
        cells: The distinct cells of the rows.
        cell_indices: The index of each row's cell in `cells`, with shape (row_count,).
        targets: A class index, UNTARGETED or LEAST_LIKELY, with shape (row_count,).
        stores_image: Whether each row's adversarial image is stored, with shape (row_count,).
        sample_image: An image of the dataset, for measurements before the task's images are read.
        levels: The number of quantization levels, or None.
        precision: The precision of the search.
        planned_row_count: The number of rows like these that a worker is expected to attack in all its tasks.
        batch_size: The configured batch size, or None to estimate it.
        batch_size_divisor: Reduces the batch size after a worker crash.
        staging_area: Receives large parts of the `images` table. If None, all rows are sent to the driver.
    """

    cells: list[TaskCell]
    cell_indices: np.ndarray
    targets: np.ndarray
    stores_image: np.ndarray
    sample_image: np.ndarray
    source: ResolvedModelGroup
    victims: list[ResolvedModelGroup]
    levels: int | None
    precision: Precision
    planned_row_count: int
    batch_size: int | None
    batch_size_divisor: int
    staging_area: StagingArea | None


@dataclass(frozen=True, kw_only=True)
class ScoringTask(Task):
    """Compute verdicts for existing examples.

    Attributes:
        examples: Has at least the columns `example_id`, `source`, `target` and `status`.
        images: The rows of the `images` table for those examples that have an image.
        sources: The source of each example, by name.
        victim_masks: Each victim, with the mask (row_count,) of the examples that need its verdict.
    """

    examples: pa.Table
    images: pa.Table
    sources: dict[str, ResolvedModelGroup]
    victim_masks: list[tuple[ResolvedModelGroup, np.ndarray]]


@dataclass(frozen=True)
class TaskProgress(ProgressMessage):
    """The completed fraction of a running task, from 0 to less than 1."""

    fraction: float


@dataclass(frozen=True)
class DataUnavailable:
    """The last message of a task whose worker cannot read the planned images from the dataset."""

    reason: str


@dataclass(frozen=True)
class TaskResult:
    """The rows of one chunk of a task.

    Attributes:
        tables: The rows, by table name.
        device_name: The device that computed them.
        completed_fraction: The fraction of the task's rows in this and all earlier results. It is 1 in the last.
        parts: The rows of `images`, if they are too large for `tables`.
        clean_predictions: The predictions on the chunk's clean images.
        elapsed_seconds: The time from the start of the task until these rows were scored.
        batch_size: The batch size that the worker's memory allows for the attack.
        log_messages: The level of each message that the attack has logged, by its text.
        host_name, process_id: The worker.
    """

    tables: dict[str, pa.Table]
    device_name: str
    completed_fraction: float = 1.0
    parts: Sequence[EncodedPart] = ()
    clean_predictions: CleanPredictions | None = None
    elapsed_seconds: float = 0.0
    batch_size: int = 1
    log_messages: Mapping[str, int] = field(default_factory=dict)
    host_name: str = field(default_factory=socket.gethostname)
    process_id: int = field(default_factory=os.getpid)
