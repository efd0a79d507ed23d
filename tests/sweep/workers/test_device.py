import pytest
import torch

from clusters.resources import TrialResources
from sweep.workers.device import check_worker_device


def test_available_device_passes_the_check(device):
    assert (
        check_worker_device(TrialResources(cpus=1, gpus=int(device.type == "cuda"), concurrent_trial_count=1)) is None
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a usable GPU")
def test_missing_gpu_fails_the_check():
    with pytest.raises((RuntimeError, AssertionError), match=r"CUDA|NVIDIA"):
        check_worker_device(TrialResources(cpus=1, gpus=1, concurrent_trial_count=1))
