"""Divide the rows of a task into chunks that fit in the memory of its worker."""

import math

import torch

from clusters.resources import TrialResources

# An attack holds about this many float32 copies of a chunk's images, in addition to the state of the current batch.
_IMAGE_COPY_COUNT = 20
_MAX_GPU_MEMORY_FRACTION = 0.125
# These limit the host memory.
_MAX_CPU_PIXEL_COUNT = 2 * 2**20
_MAX_GPU_PIXEL_COUNT = 128 * 2**20
_MAX_CPU_ROW_COUNT = 8192


def get_trial_gpu_bytes(device: torch.device, resources: TrialResources) -> int | None:
    """Return the memory of `device` that a trial with `resources` may use, or None if it is not a GPU."""
    if device.type != "cuda":
        return None
    return int(resources.gpus * torch.cuda.get_device_properties(device).total_memory)


def split_into_chunks(row_count: int, pixel_count: int, batch_size: int, gpu_bytes: int | None) -> list[slice]:
    """Return consecutive ranges of rows. Each except the last is a whole number of batches.

    Args:
        row_count: The number of rows of the task.
        pixel_count: The number of values in one image.
        batch_size: The number of rows per model pass.
        gpu_bytes: The GPU memory that the trial may use, or None on a CPU.
    """
    if gpu_bytes is None:
        max_row_count = min(_MAX_CPU_PIXEL_COUNT // pixel_count, _MAX_CPU_ROW_COUNT)
    else:
        max_pixel_count = _MAX_GPU_MEMORY_FRACTION * gpu_bytes / (_IMAGE_COPY_COUNT * torch.float32.itemsize)
        max_row_count = int(min(max_pixel_count, _MAX_GPU_PIXEL_COUNT)) // pixel_count
    batch_count = math.ceil(row_count / batch_size)
    chunk_count = math.ceil(batch_count / max(max_row_count // batch_size, 1))
    chunk_size = math.ceil(batch_count / chunk_count) * batch_size
    return [slice(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size)]
