import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusters.errors import ClusterError
from clusters.resources import NodeResources, TrialResources, allocate_trial_resources

HEAD_NODE = NodeResources(cpu_count=0, gpu_count=0, memory_bytes=100)
CPU_NODE = NodeResources(cpu_count=32, gpu_count=0, memory_bytes=100)
SMALL_GPU_NODE = NodeResources(cpu_count=4, gpu_count=1, memory_bytes=100)
LARGE_GPU_NODE = NodeResources(cpu_count=64, gpu_count=8, memory_bytes=100)


@pytest.mark.parametrize(
    ("node", "cpus", "gpus", "expected"),
    [
        pytest.param(NodeResources(8, 0, 100), None, None, TrialResources(1, 0, 8), id="one_cpu_per_trial"),
        pytest.param(NodeResources(8, 0, 2), None, None, TrialResources(4, 0, 2), id="limited_by_memory"),
        pytest.param(NodeResources(8, 0, 100), 3, None, TrialResources(3, 0, 2), id="requested_cpus"),
        pytest.param(NodeResources(16, 2, 100), None, None, TrialResources(8, 1, 2), id="one_gpu_per_trial"),
        pytest.param(NodeResources(16, 2, 100), 1, 0.3, TrialResources(1, 0.3, 6), id="fractional_gpu"),
        pytest.param(NodeResources(4, 2, 100), None, 0, TrialResources(1, 0, 4), id="gpus_disabled"),
    ],
)
def test_trial_resources_are_derived_from_the_node_and_the_request(node, cpus, gpus, expected):
    assert allocate_trial_resources([node], cpus, gpus, trial_memory_bytes=1) == expected


def test_error_states_requested_and_available_cpus():
    with pytest.raises(ClusterError, match=r"4 CPUs.*has 2"):
        allocate_trial_resources([NodeResources(2, 0, 100)], cpus=4, gpus=None, trial_memory_bytes=1)


@given(st.integers(1, 256), st.integers(1, 8), st.integers(0, 100), st.none() | st.floats(0.01, 1))
def test_concurrent_trials_never_exceed_the_node(cpu_count, gpu_count, memory_bytes, requested_gpus):
    node = NodeResources(cpu_count, gpu_count, memory_bytes)
    resources = allocate_trial_resources([node], cpus=None, gpus=requested_gpus, trial_memory_bytes=1)
    assert resources.concurrent_trial_count >= 1
    assert resources.concurrent_trial_count * resources.cpus <= cpu_count + 1e-6
    assert resources.concurrent_trial_count * resources.gpus <= gpu_count + 1e-6


@pytest.mark.parametrize(
    ("cpus", "gpus", "expected"),
    [(None, None, TrialResources(1, 1, 1 + 8)), (2, 0.25, TrialResources(2, 0.25, 2 + 32))],
)
def test_capacity_is_summed_over_heterogeneous_nodes(cpus, gpus, expected):
    nodes = [HEAD_NODE, SMALL_GPU_NODE, LARGE_GPU_NODE, CPU_NODE]
    assert allocate_trial_resources(nodes, cpus, gpus, trial_memory_bytes=1, expected_trial_count=0) == expected


def test_capacity_is_recomputed_for_other_nodes():
    resources = TrialResources(cpus=1, gpus=1, concurrent_trial_count=9)
    assert resources.compute_trial_capacity([SMALL_GPU_NODE, SMALL_GPU_NODE]) == 2


def test_gpu_request_is_rejected_on_a_cluster_without_gpus():
    with pytest.raises(ClusterError, match="none of the 2 nodes has more than 0 usable GPUs"):
        allocate_trial_resources([HEAD_NODE, CPU_NODE], None, gpus=1, trial_memory_bytes=1, expected_trial_count=0)


def test_gpu_request_is_accepted_if_more_nodes_are_expected():
    nodes = [HEAD_NODE, CPU_NODE]
    resources = allocate_trial_resources(nodes, None, gpus=1, trial_memory_bytes=1, expected_trial_count=16)
    assert resources == TrialResources(cpus=1, gpus=1, concurrent_trial_count=16)


@given(st.integers(1, 16), st.integers(1, 16), st.sampled_from([None, 0.5, 0.25, 0.3]), st.sampled_from([None, 0]))
def test_default_cpus_leave_no_gpu_idle(cpu_count, gpu_count, gpus, expected_trial_count):
    node = NodeResources(cpu_count, gpu_count, memory_bytes=1000)
    resources = allocate_trial_resources([node], None, gpus, 1, expected_trial_count)
    assert resources.concurrent_trial_count > (gpu_count - 1) * int(1 / resources.gpus)
    assert resources.concurrent_trial_count * resources.cpus <= cpu_count + 1e-6
