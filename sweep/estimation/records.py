"""The result of a dry run."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_CALIBRATION_SECONDS = 15.0
# Fewer rows cannot show how the cost of an attack varies between images.
MIN_RELIABLE_SAMPLE_SIZE = 8

# From the most to the least reliable.
Basis = Literal["sample", "stored rows", "partial sample", "extrapolated"]


@dataclass(frozen=True, kw_only=True)
class WorkEstimate:
    """One item of the remaining work: an attack on a source, the scoring on all victims, or the training of a model.

    Attributes:
        label: Names the item.
        forward_pass_count: The number of images that go through a model. An ensemble counts as one model.
        backward_pass_count: The number of those that are also differentiated.
        trial_seconds: The duration in a single trial on this machine.
        basis: `sample` if sampled rows were run to completion, and `stored rows` if those gave the number of passes.
            `partial sample` if the sample did not finish, so that its unfinished rows are assumed to take all their
            steps. `extrapolated` if only the model was timed.
        sample_size: The number of rows that the calibration attacked. None for scoring and training.
    """

    label: str
    forward_pass_count: int
    backward_pass_count: int
    trial_seconds: float
    basis: Basis
    sample_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class SweepEstimate:
    """The cost of the work that a sweep has left. Stored rows, verdicts and weights are not included.

    Attributes:
        row_count: The number of rows to attack.
        forward_pass_count: The total of `items`.
        backward_pass_count: The total of `items`.
        seconds: The wall time of `advsweep run` on this machine.
        startup_seconds: The part of `seconds` for imports, planning, starting workers and the summary.
        device: The name of the device that was calibrated.
        trial_count: The number of concurrent trials on this machine.
        cpu_hours: The CPU time of the trials, or None if they were calibrated on a GPU.
        gpu_hours: By device name, for the calibrated GPU and for each GPU whose stored shard times cover the work.
        disk_bytes: The growth of the output directory.
        free_disk_bytes: The free space for the output directory, or None if it is unknown, as on S3.
        items: The work, by attack, source and kind.
    """

    row_count: int
    forward_pass_count: int
    backward_pass_count: int
    seconds: float
    startup_seconds: float
    device: str
    trial_count: int
    cpu_hours: float | None
    gpu_hours: dict[str, float]
    disk_bytes: int
    free_disk_bytes: int | None
    items: list[WorkEstimate]
