"""The batch size estimator on a GPU, whose memory and timings are simulated."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from attacks.models import batch_size
from attacks.models.evaluation_mode import use_evaluation_mode
from tests.linear_models import create_test_problem


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
    ],
)
def test_allocation_error_halves_the_batch_size(message):
    def run_batch(row_count):
        if row_count > 10:
            raise RuntimeError(message)
        return row_count

    assert batch_size.retry_with_smaller_batch(run_batch, 64) == 8


def test_other_cuda_error_is_not_retried():
    row_counts = []

    def run_batch(row_count):
        row_counts.append(row_count)
        raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(RuntimeError, match="assert"):
        batch_size.retry_with_smaller_batch(run_batch, 64)
    assert row_counts == [64]


@pytest.mark.parametrize(("row_count", "expected_batch_size"), [(10**6, 256), (2000, 1024)])
def test_gpu_batch_size_follows_memory_and_throughput(row_count, expected_batch_size, monkeypatch):
    model, images, _, _ = create_test_problem()
    timed_batch_sizes = []

    def simulate_timing(model, images, current_batch_size):
        timed_batch_sizes.append(current_batch_size)
        return max(current_batch_size / 256, 1)

    gpu_bytes = 3 * 1024 * batch_size.measure_row_bytes(model, images)
    monkeypatch.setattr(batch_size, "_get_available_gpu_bytes", lambda *arguments: gpu_bytes)
    monkeypatch.setattr(batch_size, "measure_pass_seconds", simulate_timing)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    for _ in range(2):
        assert batch_size.choose_attack_batch_size(model, images[:1].expand(row_count, 3, 6, 6)) == expected_batch_size
    assert timed_batch_sizes == ([1024, 512, 256, 128] if expected_batch_size == 256 else [])


@pytest.mark.parametrize("is_differentiable", [True, False])
def test_pass_is_timed_with_or_without_a_gradient(is_differentiable, device):
    model, images, _, _ = (value.to(device) for value in create_test_problem())
    row_counts = []

    def call_model(batch):
        row_counts.append(len(batch))
        return model(batch if is_differentiable else batch.detach())

    with use_evaluation_mode(model, images):
        assert batch_size.measure_pass_seconds(call_model, images, 20) > 0
    assert set(row_counts) == {20}


def test_model_whose_backward_pass_fails_is_timed():
    images = torch.rand(2, 4)
    with torch.no_grad():
        assert batch_size.measure_pass_seconds(lambda batch: batch.sigmoid().mul_(2), images, 20) > 0


def test_measuring_the_activations_frees_them():
    storages = []

    def call_model(images):
        features = images.relu()
        storages.append(StorageWeakRef(features.untyped_storage()))
        return features

    assert batch_size.measure_row_bytes(call_model, torch.rand(2, 4)) == 17 * 16
    gc.collect()
    assert [storage.expired() for storage in storages] == [True, True]
