"""The batch size estimator. It divides a memory budget by the bytes per row, and on a GPU also measures throughput."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from attacks.core.logits import average_member_logits
from attacks.models.autograd import compute_input_gradient
from attacks.models.classifier import Model, find_classifiers
from attacks.models.timing import measure_seconds

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 30 * 2**20
_MIN_CPU_BATCH_SIZE = 4
_SOLVER_IMAGE_COPY_COUNT = 16
# Without a gradient, the activations cannot be measured. They are assumed to be the size of this many images.
_FORWARD_IMAGE_COPY_COUNT = 120
# Some CUDA kernels have one block per row, and a grid dimension is limited to 65,535.
_MAX_GPU_BATCH_SIZE = 2**15
# A smaller batch has more overhead in the solver, so it is selected only if the model is this much faster with it.
_MIN_THROUGHPUT_GAIN = 1.1
_MIN_MEASURED_BATCH_COUNT = 8
# Only torch's own CUDA allocator raises a specific error type. The libraries allocate handles and workspaces, and cuDNN
# reports that it has no algorithm when none of their workspaces can be allocated.
_ALLOCATION_ERROR_MESSAGES = (
    "out of memory",
    "can't allocate",
    "_ALLOC_FAILED",
    "ALLOCATION_FAILED",
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "CUDNN_STATUS_NOT_INITIALIZED",
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
)

# For each model and image shape, the batch size above which throughput falls, or None if there is none.
_throughput_limits: WeakKeyDictionary[nn.Module, dict[torch.Size, int | None]] = WeakKeyDictionary()


def estimate_batch_size(row_bytes: int, gpu_bytes: int | None = None) -> int:
    """Return the number of rows of `row_bytes` that fit in a third of `gpu_bytes`, or else in a CPU's cache."""
    if gpu_bytes is None:
        return min(max(_CPU_CACHE_BYTES // row_bytes, _MIN_CPU_BATCH_SIZE), 1024)
    return min(max(gpu_bytes // 3 // row_bytes, 1), _MAX_GPU_BATCH_SIZE)


def measure_row_bytes(model: Model, images: Tensor) -> int:
    """Return the bytes per row of an attack: the activations saved for the backward pass, and the solver state.

    Args:
        model: A model inside `use_evaluation_mode`.
        images: Shape (batch_size, ...). Only the first is used.
    """

    def measure_saved_bytes(image_count: int) -> int:
        bytes_by_address = {}

        def record_tensor(tensor: Tensor) -> Tensor:
            bytes_by_address[tensor.data_ptr()] = tensor.nbytes
            # A saved output would refer to its own node, and the garbage collector cannot free that cycle.
            return tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            model(images[[0] * image_count].requires_grad_().clone())
        return sum(bytes_by_address.values())

    activation_bytes = 0
    # A model outside torch rejects an input that requires a gradient. Any other error recurs in the attack.
    with suppress(Exception):
        # The difference excludes the weights.
        activation_bytes = measure_saved_bytes(3) - measure_saved_bytes(2)
    if activation_bytes <= 0:
        activation_bytes = _FORWARD_IMAGE_COPY_COUNT * images[0].nbytes
    return activation_bytes + _SOLVER_IMAGE_COPY_COUNT * images[0].nbytes


def measure_pass_seconds(model: Model, images: Tensor, batch_size: int) -> float:
    """Return the seconds per row of a forward and a backward pass, or of a forward pass if there is no gradient.

    Args:
        model: A model inside `use_evaluation_mode`.
        images: Shape (row_count, ...). They are repeated as needed.
        batch_size: The number of rows per pass.
    """
    batch = images[torch.arange(batch_size, device=images.device) % len(images)]

    def run_passes() -> None:
        with torch.enable_grad():
            inputs = batch.detach().requires_grad_()
            compute_input_gradient(average_member_logits(model(inputs.clone())), inputs)

    try:
        return measure_seconds(run_passes, images.device) / batch_size
    except Exception as error:
        if _is_out_of_memory_error(error):
            raise
        # The attack may need no gradient. If it does, the error recurs there.
        return measure_seconds(lambda: model(batch.clone()), images.device) / batch_size


def _find_throughput_limit(model: Model, images: Tensor, max_batch_size: int) -> int | None:
    """Halve the batch size while that is faster per row. A GPU can have slow kernels for very large tensors."""
    batch_size = max_batch_size
    seconds = measure_pass_seconds(model, images, batch_size)
    while batch_size > 1:
        smaller_batch_seconds = measure_pass_seconds(model, images, batch_size // 2)
        if _MIN_THROUGHPUT_GAIN * smaller_batch_seconds > seconds:
            break
        batch_size //= 2
        seconds = smaller_batch_seconds
    return batch_size if batch_size < max_batch_size else None


def _limit_by_throughput(model: Model, images: Tensor, batch_size: int) -> int:
    """Measure once per model, and only if there are enough batches to amortize the measurement."""
    # A randomized model evaluates one image at a time.
    if not isinstance(model, nn.Module) or any(classifier.draws for classifier in find_classifiers(model)):
        return batch_size
    limits = _throughput_limits.setdefault(model, {})
    image_shape = images.shape[1:]
    if image_shape not in limits and len(images) >= _MIN_MEASURED_BATCH_COUNT * batch_size:
        limits[image_shape] = retry_with_smaller_batch(partial(_find_throughput_limit, model, images), batch_size)
    return min(limits.get(image_shape) or batch_size, batch_size)


def _get_available_gpu_bytes(device: torch.device, gpu_fraction: float = 1.0) -> int | None:
    if device.type != "cuda":
        return None
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return min(free_bytes + cached_bytes, int(gpu_fraction * total_bytes))


def choose_attack_batch_size(
    model: Model, images: Tensor, requested_batch_size: int | None = None, gpu_fraction: float = 1.0, divisor: int = 1
) -> int:
    """Return the batch size for attacking `images` (row_count, ...) on their device, from 1 to row_count.

    Args:
        model: A model inside `use_evaluation_mode`.
        images: The rows to attack.
        requested_batch_size: Replaces the estimate.
        gpu_fraction: The fraction of the GPU that this process may use.
        divisor: Reduces the result, for a retry after a worker ran out of memory.
    """
    batch_size = requested_batch_size
    if not batch_size and images.is_cpu and len(images) <= _MIN_CPU_BATCH_SIZE:
        batch_size = len(images)
    if not batch_size:
        row_bytes = measure_row_bytes(model, images)
        if not images.is_cuda:
            # More threads shorten the model's pass but not the solver's update, so a step needs more rows.
            row_bytes = int(row_bytes / torch.get_num_threads() ** 0.5)
        gpu_bytes = _get_available_gpu_bytes(images.device, gpu_fraction)
        batch_size = estimate_batch_size(row_bytes, gpu_bytes)
        # On a CPU, a timing would make the batch size, and so the rounding errors, differ between runs.
        if gpu_bytes is not None:
            batch_size = _limit_by_throughput(model, images, batch_size)
    return max(min(batch_size, len(images)) // divisor, 1)


def choose_scoring_batch_size(images: Tensor) -> int:
    """Return the batch size for forward passes on `images` (row_count, ...), without calling the model."""
    return estimate_batch_size(_FORWARD_IMAGE_COPY_COUNT * images[0].nbytes, _get_available_gpu_bytes(images.device))


def retry_with_smaller_batch[Value](function: Callable[[int], Value], batch_size: int) -> Value:
    """Return `function(batch_size)`, halving `batch_size` after each out-of-memory error until it is 1."""
    while True:
        try:
            return function(batch_size)
        except (MemoryError, RuntimeError) as error:
            if batch_size == 1 or not _is_out_of_memory_error(error):
                raise
        # The retry is outside the handler, because the traceback holds the tensors of the failed call.
        batch_size //= 2
        # cuBLAS and cuDNN cannot use the memory that torch's allocator has cached.
        torch.cuda.empty_cache()
        logger.info("Retrying with batch_size=%d after an allocation error", batch_size)


def _is_out_of_memory_error(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return any(message in str(error) for message in _ALLOCATION_ERROR_MESSAGES)
