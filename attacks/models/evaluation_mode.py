"""Temporarily putting a model in evaluation mode and full precision."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from attacks.core.random_state import preserve_random_state
from attacks.models.classifier import Classifier, Model
from attacks.models.eager_mode import use_eager_mode
from attacks.models.ensemble import Ensemble
from attacks.models.float32_format import use_float32_format
from attacks.models.module_state import ModuleFreezer
from attacks.models.timeout import enforce_timeouts


@contextmanager
def use_evaluation_mode(model: Model, images: Tensor) -> Iterator[None]:
    """Freeze `model` and every module that it calls, and disable TF32 and autocast. Restore everything on exit.

    Args:
        model: A module or function.
        images: Shape (batch_size, ...). The first is passed to the model, to find the modules that it calls.
    """
    with ExitStack() as stack:
        stack.enter_context(enforce_timeouts())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(images.device.type, enabled=False))
        stack.enter_context(use_float32_format("ieee"))
        freezer = ModuleFreezer(stack, images.dtype)

        def prepare_module(module: nn.Module, _: Any = None) -> None:
            freezer.freeze_module(module)
            if isinstance(module, Classifier | Ensemble):
                # A wrapper around a model that is already on a GPU has created its own buffers on the CPU.
                freezer.move_buffers(module, images.device)

        with preserve_random_state(images.device):
            if isinstance(model, nn.Module):
                prepare_module(model)
            _visit_called_modules(model, images, prepare_module)
            if isinstance(model, nn.Module):
                stack.callback(convert_to_channels_last(model, images))
        yield


def _visit_called_modules(model: Model, images: Tensor, visit_module: Callable[[nn.Module, Any], None]) -> None:
    """Call `visit_module` before each module that `model` runs, including those in closures, globals or lists."""
    # If the model fails on these images, the caller's own call raises the error again.
    with (
        suppress(Exception),
        use_eager_mode(),
        # A compiled module warns about a global hook.
        warnings.catch_warnings(action="ignore"),
        register_module_forward_pre_hook(visit_module),
    ):
        model(images[:1].clone())


def convert_to_channels_last(model: nn.Module, images: Tensor) -> Callable[[], None]:
    """Convert the convolution weights to the faster channels-last layout, unless `model` then fails on `images`.

    Returns:
        A function that restores the original weights.
    """
    original_weights = [(weight, weight.data) for weight in model.parameters() if weight.ndim == 4]

    def restore_weights() -> None:
        for weight, original_data in original_weights:
            weight.data = original_data

    for weight, original_data in original_weights:
        weight.data = original_data.to(memory_format=torch.channels_last)
    if any(weight.stride() != original_data.stride() for weight, original_data in original_weights):
        try:
            with torch.no_grad():
                model(images[[0, 0]])
        except Exception:
            # A model that flattens with `view` rejects this layout. Any other error recurs in the caller.
            restore_weights()
    return restore_weights
