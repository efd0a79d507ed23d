"""Temporary changes that make a module deterministic, frozen and differentiable with respect to its input."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_HALF_DTYPES = (torch.float16, torch.bfloat16)
# A subclass with its own `forward` may depend on the training mode in other ways.
_RECURRENT_FORWARD_METHODS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


class ModuleFreezer:
    """Puts modules in evaluation mode, with frozen tensors that autograd accepts and that have at least 32 bits.

    Args:
        stack: Reverts every change when it is closed.
        dtype: The type to which 16-bit tensors are converted.
    """

    def __init__(self, stack: ExitStack, dtype: torch.dtype) -> None:
        self._stack = stack
        self._dtype = dtype
        self._frozen_modules: set[nn.Module] = set()
        # Keyed by the original tensor, so that tied weights remain tied.
        self._converted_tensors: dict[Tensor, Tensor] = {}

    def freeze_module(self, module: nn.Module) -> None:
        """Freeze `module` and its submodules. A forward pre-hook may call this method."""
        if module not in self._frozen_modules:
            # In a hook, it can run inside a function mode, which would apply the changes to converted tensors.
            with torch._C.DisableTorchFunction():
                self._freeze_new_module(module)

    def move_buffers(self, module: nn.Module, device: torch.device) -> None:
        """Move the buffers of `module`, but not those of its submodules, to `device`."""
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.device != device:
                self._override_attribute(module, name, buffer.to(device))

    def _freeze_new_module(self, module: nn.Module) -> None:
        submodules = list(module.modules())
        self._frozen_modules.update(submodules)
        self._enter_evaluation_mode(module, submodules)
        for submodule in submodules:
            self._convert_tensors(submodule)
            if getattr(type(submodule), "forward", None) in _RECURRENT_FORWARD_METHODS:
                # cuDNN differentiates a recurrent layer only in training mode, which differs by its dropout alone.
                self._override_attribute(submodule, "dropout", 0.0)
                self._override_attribute(submodule, "training", True)
        for parameter in module.parameters():
            self._override_attribute(parameter, "requires_grad", False)

    def _override_attribute(self, owner: Any, name: str, value: Any) -> None:
        self._stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _enter_evaluation_mode(self, module: nn.Module, submodules: list[nn.Module]) -> None:
        training_flags = [getattr(submodule, "training", False) for submodule in submodules]
        if not any(training_flags):
            return
        for submodule in submodules:
            # torch.export fixes the mode in the graph, and replaces these methods by ones that raise an error.
            if isinstance(submodule, torch.fx.GraphModule) and "train" in vars(submodule):
                self._override_attribute(submodule, "train", partial(nn.Module.train, submodule))
                self._override_attribute(submodule, "eval", partial(nn.Module.eval, submodule))
        # A second parent of a shared layer would overwrite its mode, so the flags are also restored last.
        for submodule, is_training in zip(submodules, training_flags, strict=True):
            self._stack.callback(setattr, submodule, "training", is_training)
        # `train` is recursive, so parents must be restored before their children.
        for submodule, is_training in reversed(list(zip(submodules, training_flags, strict=True))):
            self._stack.callback(submodule.train, is_training)
        module.eval()

    def _convert_tensors(self, module: nn.Module) -> None:
        """Replace the module's own 16-bit tensors, and those that were created in inference mode, by copies."""
        for name, value in [*vars(module).items(), *module._buffers.items(), *module._parameters.items()]:
            if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
                continue
            if value.dtype not in _HALF_DTYPES and not value.is_inference():
                continue
            if value not in self._converted_tensors:
                tensor = value.detach().to(self._dtype if value.dtype in _HALF_DTYPES else value.dtype, copy=True)
                is_parameter = isinstance(value, nn.Parameter)
                self._converted_tensors[value] = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
            self._override_attribute(module, name, self._converted_tensors[value])
