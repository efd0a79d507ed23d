"""Divide the CPUs, GPUs and memory of nodes between trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from clusters.errors import ClusterError

# Keeps a quotient that should be an integer from rounding down to the integer below it.
_ROUNDING_TOLERANCE = 1e-9
# Ray stores resource quantities in units of 1 / 10,000.
_UNITS_PER_RESOURCE = 10_000


@dataclass(frozen=True)
class NodeResources:
    """The capacity of one node."""

    cpu_count: int
    gpu_count: int
    memory_bytes: int


@dataclass(frozen=True)
class TrialResources:
    """The resource request of each trial.

    Attributes:
        cpus: CPUs per trial, possibly fractional.
        gpus: GPUs per trial, from 0 to 1.
        concurrent_trial_count: The number of trials to run at the same time.
        memory_bytes: The estimated peak memory of a trial.
    """

    cpus: float
    gpus: float
    concurrent_trial_count: int
    memory_bytes: int = 1

    def compute_trial_capacity(self, nodes: Sequence[NodeResources]) -> int:
        """Return the number of trials that `nodes` can run at the same time."""
        return sum(_compute_node_capacity(node, self.cpus, self.gpus, self.memory_bytes) for node in nodes)


def allocate_trial_resources(
    nodes: Sequence[NodeResources],
    cpus: float | None,
    gpus: float | None,
    trial_memory_bytes: int,
    expected_trial_count: int | None = None,
) -> TrialResources:
    """Complete a resource request with defaults, and compute how many trials run at the same time.

    Args:
        nodes: The nodes that are available now.
        cpus: CPUs per trial. None selects 1 on a cluster. On a single machine it divides all CPUs between the
            trials that its GPUs and memory allow. If one CPU per trial would leave GPUs idle, it selects a fraction.
        gpus: GPUs per trial. None selects 1 if any node has both a GPU and a CPU, and 0 otherwise.
        trial_memory_bytes: The estimated peak memory of a trial.
        expected_trial_count: None on a single machine. On a cluster, the minimum number of concurrent trials. A
            positive value means that more nodes will join, so a request that no current node satisfies is accepted.

    Raises:
        ClusterError: No node provides the requested CPUs or GPUs.
    """
    if gpus is None:
        gpus = int(any(node.gpu_count and node.cpu_count for node in nodes))
    eligible_nodes = [node for node in nodes if node.gpu_count or not gpus]
    max_cpu_count = max((node.cpu_count for node in eligible_nodes), default=0)

    if not expected_trial_count:
        limit_prefix = "this machine has" if len(nodes) == 1 else f"none of the {len(nodes)} nodes has more than"
        if not eligible_nodes:
            raise ClusterError(f"resources.gpus requests {gpus:g} GPUs per trial, but {limit_prefix} 0 usable GPUs")
        if (cpus or 1) > max_cpu_count:
            raise ClusterError(
                f"resources.cpus requests {cpus or 1:g} CPUs per trial, but {limit_prefix} {max_cpu_count}"
            )

    if cpus is None:
        # One thread per trial has the highest throughput per core. On a single machine, trials also use the cores
        # that would be idle. A node that joins a cluster later may have no such cores.
        cpus = min((_compute_cpus_to_fill_gpus(node, gpus, trial_memory_bytes) for node in eligible_nodes), default=1)
        if cpus == 1 and expected_trial_count is None:
            single_cpu_capacity = _compute_node_capacity(eligible_nodes[0], 1, gpus, trial_memory_bytes)
            cpus = max(max_cpu_count // single_cpu_capacity, 1)
    capacity = sum(_compute_node_capacity(node, cpus, gpus, trial_memory_bytes) for node in nodes)
    return TrialResources(cpus, gpus, max(capacity, expected_trial_count or 0), trial_memory_bytes)


def _compute_cpus_to_fill_gpus(node: NodeResources, gpus: float, trial_memory_bytes: int) -> float:
    """Return the largest number of CPUs per trial, up to 1, at which the CPUs of `node` leave no GPU idle."""
    if not (gpus and node.cpu_count):
        return 1
    trial_count = _compute_node_capacity(node, 1 / _UNITS_PER_RESOURCE, gpus, trial_memory_bytes)
    # Ray fills one GPU before it uses the next, so the last GPU is used once the others are full.
    if node.cpu_count >= trial_count or node.cpu_count > (node.gpu_count - 1) * _count_trials_per_gpu(gpus):
        return 1
    return node.cpu_count * _UNITS_PER_RESOURCE // trial_count / _UNITS_PER_RESOURCE


def _count_trials_per_gpu(gpus: float) -> int:
    return math.floor(1 / gpus + _ROUNDING_TOLERANCE)


def _compute_node_capacity(node: NodeResources, cpus: float, gpus: float, trial_memory_bytes: int) -> int:
    memory_capacity = max(node.memory_bytes // trial_memory_bytes, 1)
    cpu_capacity = math.floor(node.cpu_count / cpus + _ROUNDING_TOLERANCE)
    if not gpus:
        return min(memory_capacity, cpu_capacity)
    return min(memory_capacity, cpu_capacity, node.gpu_count * _count_trials_per_gpu(gpus))
