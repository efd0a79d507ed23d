"""Torch function modes for a model whose `forward` selects its own precision or tensor types."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attacks.models.gradient_adapters import disable_recomputation

_CAST_METHODS = (Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double)


def _get_tf32_operations() -> tuple[Any, ...]:
    backends: Any = torch.backends
    return backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn


class _PrecisionState(NamedTuple):
    """`autocast_dtype` is None if autocast is disabled. `uses_tf32` has one item per `_get_tf32_operations()`."""

    autocast_dtype: torch.dtype | None
    uses_tf32: tuple[bool, ...]

    @classmethod
    def read_current(cls, device_type: str) -> Self:
        """Return the current state."""
        autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return cls(autocast_dtype, tuple(operation.fp32_precision == "tf32" for operation in _get_tf32_operations()))


class FixedPrecisionMode(TorchFunctionMode):
    """Runs each operation with the autocast and TF32 settings that were active when the mode was created.

    Attributes:
        has_overridden: Whether any operation would otherwise have had different settings.
    """

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type
        self._state = _PrecisionState.read_current(device_type)
        self.has_overridden = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        disable_recomputation()
        current_state = _PrecisionState.read_current(self._device_type)
        if current_state == self._state:
            return function(*args, **kwargs or {})
        self.has_overridden = True
        # The model's own context restores these two on exit.
        torch.set_autocast_enabled(self._device_type, self._state.autocast_dtype is not None)
        if self._state.autocast_dtype is not None:
            torch.set_autocast_dtype(self._device_type, self._state.autocast_dtype)
        if current_state.uses_tf32 == self._state.uses_tf32:
            return function(*args, **kwargs or {})
        operations = _get_tf32_operations()
        model_precisions = [operation.fp32_precision for operation in operations]
        try:
            for operation, uses_tf32 in zip(operations, self._state.uses_tf32, strict=True):
                operation.fp32_precision = "tf32" if uses_tf32 else "ieee"
            return function(*args, **kwargs or {})
        finally:
            for operation, precision in zip(operations, model_precisions, strict=True):
                operation.fp32_precision = precision


class TensorConversionMode(TorchFunctionMode):
    """Replaces every floating-point type by `dtype`, and copies the tensors that were created in inference mode.

    It reaches what `ModuleFreezer` cannot: casts in the model's code, and tensors in closures or global variables.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        disable_recomputation()
        if function in _CAST_METHODS:
            return self._convert_value(args[0]).to(self._dtype)
        keywords = {name: self._convert_value(value) for name, value in (kwargs or {}).items()}
        return function(*map(self._convert_value, args), **keywords)

    def _convert_value(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return self._dtype
        if isinstance(value, Tensor):
            tensor = value.clone() if value.is_inference() else value
            return tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        if type(value) in (list, tuple):
            return type(value)(map(self._convert_value, value))
        return value
