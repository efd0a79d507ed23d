"""Decide whether and how to retry failed tasks. A round is one attempt at all missing rows and verdicts."""

from dataclasses import dataclass, replace

from clusters.resources import TrialResources

_MAX_IDLE_ROUND_COUNT = 3
_BATCH_SIZE_REDUCTION_FACTOR = 8
_CONCURRENCY_REDUCTION_FACTOR = 2


@dataclass
class RetryPolicy:
    """Retry until three consecutive rounds store nothing.

    The operating system kills a worker that uses too much memory. After a round in which a worker crashed and nothing
    was stored, batches are therefore smaller and fewer trials run at the same time.

    Attributes:
        completed_round_count: The number of rounds so far.
        idle_round_count: The number of consecutive rounds, up to the last one, that stored nothing.
        worker_crash_round_count: The number of rounds that stored nothing and had a worker crash.
    """

    completed_round_count: int = 0
    idle_round_count: int = 0
    worker_crash_round_count: int = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether to stop retrying."""
        return self.idle_round_count >= _MAX_IDLE_ROUND_COUNT

    @property
    def isolates_cells(self) -> bool:
        """Whether each cell gets separate shards, so that a cell that always fails cannot fail the others."""
        return self.completed_round_count > 0

    @property
    def batch_size_divisor(self) -> int:
        """The factor by which workers reduce their batch size."""
        return int(_BATCH_SIZE_REDUCTION_FACTOR**self.worker_crash_round_count)

    def limit_concurrency(self, resources: TrialResources) -> TrialResources:
        """Return `resources` with fewer concurrent trials and a larger memory estimate, if workers have crashed."""
        factor = _CONCURRENCY_REDUCTION_FACTOR**self.worker_crash_round_count
        return replace(
            resources,
            concurrent_trial_count=max(resources.concurrent_trial_count // factor, 1),
            memory_bytes=resources.memory_bytes * factor,
        )

    def record_round(self, *, made_progress: bool, worker_crashed: bool) -> None:
        """Update the counts after a round.

        Args:
            made_progress: The round stored a row or a verdict.
            worker_crashed: A worker process or its node terminated during the round.
        """
        self.completed_round_count += 1
        if made_progress:
            self.idle_round_count = 0
            return
        self.idle_round_count += 1
        if worker_crashed:
            self.worker_crash_round_count += 1
