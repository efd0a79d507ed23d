"""Replaying a plain convolutional network on a CPU, without its Python code and without autograd's graph.

For a small network, those are a large part of a pass. The explicit backward pass can also run on a subset of the rows.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from attacks.models import chain_layers
from attacks.models.autograd import compute_input_gradient
from attacks.models.chain_layers import Layer
from attacks.models.cpu_kernels import is_dense_tensor
from attacks.models.validation import create_noise_images

logger = logging.getLogger(__name__)

_METADATA_FUNCTION_NAMES = frozenset({"__get__", "__len__", "size", "dim", "numel", "is_floating_point"})
_IDENTITY_FUNCTION_NAMES = frozenset({"clone", "contiguous", "float", "to", "dropout", "dropout2d"})
_RESHAPE_FUNCTION_NAMES = frozenset({"flatten", "reshape", "view"})
# Relative to the largest magnitude of the logits or of the gradient.
_TOLERANCE = 1e-5


class LayerChain:
    """A function that equals a model, including its first derivative, as long as `is_applicable`."""

    def __init__(self, model: nn.Module, layers: list[Layer]) -> None:
        self._layers = layers
        self._hook_registries = [
            registry
            for module in model.modules()
            for registry in (
                module._forward_pre_hooks,
                module._forward_hooks,
                module._backward_pre_hooks,
                module._backward_hooks,
            )
        ]

    @property
    def is_applicable(self) -> bool:
        """Whether no module has a hook, which the chain would not call."""
        return not (any(self._hook_registries) or nn.modules.module._has_any_global_hook())

    def __call__(self, images: Tensor) -> Tensor:
        if not images.requires_grad:
            return self.run_forward(images)[0]
        logits: Tensor = _ChainFunction.apply(images, self)
        return logits

    def run_forward(self, images: Tensor) -> tuple[Tensor, "BackwardPass"]:
        """Return the logits of `images`, which must not require a gradient, and their backward pass."""
        features = images
        calls = []
        for layer in self._layers:
            features, saved = layer.run_forward(features)
            calls.append((layer, saved))
        # The last layer may have saved its output.
        return features.clone(), BackwardPass(calls[::-1], images.shape)


@dataclass(frozen=True)
class BackwardPass:
    """Maps a gradient of the logits to that of the images. `calls` has each layer and its saved tensor, last first."""

    calls: list[tuple[Layer, Tensor | None]]
    batch_shape: torch.Size

    def compute_gradient(self, gradient: Tensor) -> Tensor:
        """Return the gradient of all rows."""
        for layer, saved in self.calls:
            gradient = layer.run_backward(gradient, saved)
        return gradient

    def compute_masked_gradient(self, gradient: Tensor, row_mask: Tensor) -> Tensor:
        """Return the gradient of the rows in `row_mask`, and 0 in the others. This invalidates the backward pass."""
        is_selected = row_mask.tolist()
        row_count = sum(is_selected)
        if row_count == len(is_selected):
            return self.compute_gradient(gradient)
        input_gradient = gradient.new_zeros(self.batch_shape)
        if row_count == 0:
            return input_gradient
        # Moving the last selected rows into the gaps copies far less than gathering all of them.
        later_indices = [index for index in range(row_count, len(is_selected)) if is_selected[index]]
        row_indices = [index if is_selected[index] else later_indices.pop() for index in range(row_count)]
        moves = [(index, source_index) for index, source_index in enumerate(row_indices) if index != source_index]
        selection = torch.tensor(row_indices, device=gradient.device)
        gradient = gradient.index_select(0, selection)
        for layer, saved in self.calls:
            if saved is not None:
                for index, source_index in moves:
                    saved[index] = saved[source_index]
                saved = saved[:row_count]
            gradient = layer.run_backward(gradient, saved)
        return input_gradient.index_copy_(0, selection, gradient)


class _ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, chain: LayerChain) -> Tensor:
        logits, context.backward_pass = chain.run_forward(images.detach())
        return logits

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.backward_pass.compute_gradient(gradient), None


def record_layer_chain(model: nn.Module, images: Tensor) -> LayerChain | None:
    """Return the chain that reproduces `model`, or None if there is none.

    Args:
        model: A model inside `use_evaluation_mode`. It must apply convolutions, linear layers, ReLUs, max pooling and
            constant affine maps in one sequence, and must not modify its attributes.
        images: Shape (batch_size, ...). The first is used to test the chain.
    """
    has_convolution = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if not (images.is_cpu and images.dtype == torch.float32 and has_convolution):
        return None
    try:
        with torch.enable_grad():
            chain = _record_chain(model, create_noise_images(images))
            test_images = torch.cat([images[:1], create_noise_images(images)])
            _check_chain(chain, model, test_images)
        _check_independence_of_autograd(model, test_images)
    except Exception as error:
        # An error of the model itself recurs in the attack.
        logger.debug("Running the model through autograd: %r", error)
        return None
    return chain


def _record_chain(model: nn.Module, images: Tensor) -> LayerChain:
    recorder = _LayerRecorder(images.requires_grad_().clone())
    chain = LayerChain(model, recorder.layers)
    if not chain.is_applicable:
        raise NotImplementedError("a module has a hook")
    initial_attributes = _describe_attributes(model)
    with recorder:
        output = model(recorder.features)
    if recorder.unsupported_reason or output is not recorder.features:
        raise NotImplementedError(recorder.unsupported_reason or "the output is not that of the last layer")
    if _describe_attributes(model) != initial_attributes:
        raise NotImplementedError("the model modifies its attributes")
    return chain


def _describe_attributes(model: nn.Module) -> list[Any]:
    """Return values that change if the model counts its calls or stores its activations."""
    values = tree_leaves([vars(module) for module in model.modules()])
    return [
        value if isinstance(value, int | float) else (id(value), getattr(value, "_version", None)) for value in values
    ]


def _check_chain(chain: LayerChain, model: nn.Module, images: Tensor) -> None:
    responses = []
    for function in (model, chain):
        inputs = images.clone().requires_grad_()
        logits = function(inputs.clone())
        responses.append((logits.detach(), compute_input_gradient(logits[:, 0] - logits[:, -1], inputs)))
    for expected, actual in zip(*responses, strict=True):
        if not (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            raise NotImplementedError("the recorded layers do not reproduce the model")


def _check_independence_of_autograd(model: nn.Module, images: Tensor) -> None:
    """The chain also answers queries without a gradient, for which a defence may select other operations."""
    function_names, logits = [], []
    for requires_grad in (True, False):
        with torch.set_grad_enabled(requires_grad):
            inputs = images.clone().requires_grad_(requires_grad).clone()
            with _FunctionNameRecorder() as recorder:
                logits.append(model(inputs))
        function_names.append(recorder.function_names)
    if function_names[0] != function_names[1] or not torch.equal(*logits):
        raise NotImplementedError("the model is a different function without a gradient")


class _FunctionNameRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.function_names: list[str] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function.__name__ not in _METADATA_FUNCTION_NAMES:
            self.function_names.append(function.__name__)
        return function(*args, **kwargs or {})


class _LayerRecorder(TorchFunctionMode):
    """Converts each operation on `features` to a layer. Only tensors that depend on the images require a gradient."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.features = images
        self.layers: list[Layer] = []
        self.unsupported_reason: str | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        variables = [value for value in tree_leaves((args, kwargs)) if getattr(value, "requires_grad", False)]
        output = function(*args, **kwargs)
        is_metadata = function.__name__ in _METADATA_FUNCTION_NAMES and not isinstance(output, Tensor)
        if variables and not is_metadata and not self.unsupported_reason:
            # An exception would pass through the model's code, which could catch it.
            try:
                self._record_operation(function, variables, args, kwargs, output)
            except (NotImplementedError, TypeError) as error:
                self.unsupported_reason = f"{function.__name__}: {error}"
        return output

    def _record_operation(
        self, function: Callable[..., Any], variables: list[Tensor], args: Any, kwargs: dict[str, Any], output: Any
    ) -> None:
        features = self.features
        if len(variables) != 1 or not args or args[0] is not features or not torch.is_grad_enabled():
            raise NotImplementedError("it branches, or is inside an autograd.Function")
        if not isinstance(output, Tensor) or output.shape[:1] != features.shape[:1] or output.dtype != features.dtype:
            raise NotImplementedError("it does not return float32 rows")
        if not all(is_dense_tensor(value) for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)):
            raise NotImplementedError("an operand is sparse, or has a subclass of Tensor")
        self.features = output
        name = function.__name__
        if name in _IDENTITY_FUNCTION_NAMES and torch.equal(output, features):
            return
        previous_layer = self.layers[-1] if self.layers else None
        if name in ("relu", "relu_") and isinstance(previous_layer, chain_layers.Convolution):
            previous_layer.has_relu = True
        elif name in ("relu", "relu_"):
            self.layers.append(chain_layers.ReLU())
        elif name == "max_pool2d" and isinstance(previous_layer, chain_layers.Convolution) and previous_layer.has_relu:
            # The two commute, and after the pooling the ReLU has fewer values to save and to mask.
            previous_layer.has_relu = False
            self.layers += [_create_max_pool(*args, **kwargs), chain_layers.ReLU()]
        elif name in _RESHAPE_FUNCTION_NAMES:
            self.layers.append(chain_layers.Reshape(features.shape[1:], output.shape[1:]))
        elif name in ("add", "sub", "mul", "div") and output.shape == features.shape:
            self.layers.append(_create_arithmetic_layer(function, *args, **kwargs))
        elif name in _LAYER_FACTORIES:
            self.layers.append(_LAYER_FACTORIES[name](*args, **kwargs))
        else:
            raise NotImplementedError("it has no layer")


def _expand_to_pair(value: Any) -> list[int]:
    return [value] * 2 if isinstance(value, int) else list(value) * (2 // len(value))


def _create_arithmetic_layer(function: Callable[..., Tensor], features: Tensor, other: Any) -> Layer:
    if isinstance(other, Tensor) and other.ndim == features.ndim and len(other) != 1:
        raise NotImplementedError("its constant differs between rows")
    slope = 1 / other if function.__name__ == "div" else other if function.__name__ == "mul" else None
    return chain_layers.Affine(lambda values: function(values, other), slope)


def _create_convolution(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Layer:
    if {*_expand_to_pair(stride), *_expand_to_pair(dilation), groups} != {1} or isinstance(padding, str):
        raise NotImplementedError("it has a stride, a dilation, groups or a padding mode")
    return chain_layers.Convolution(features.shape[1:], weight, bias, _expand_to_pair(padding))


def _create_linear_layer(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layer:
    return chain_layers.Linear(weight, bias)


def _create_max_pool(
    features: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Layer:
    pairs = map(_expand_to_pair, (kernel_size, stride or kernel_size, padding, dilation))
    return chain_layers.MaxPool(features.shape[1:], (*pairs, ceil_mode))


def _create_batch_norm(
    features: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Layer:
    if training:
        raise NotImplementedError("it uses batch statistics")
    slope = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    return chain_layers.Affine(
        lambda values: nn.functional.batch_norm(values, running_mean, running_var, weight, bias, eps=eps),
        slope.view(-1, *[1] * (features.ndim - 2)),
    )


_LAYER_FACTORIES: dict[str, Callable[..., Layer]] = {
    "conv2d": _create_convolution,
    "linear": _create_linear_layer,
    "max_pool2d": _create_max_pool,
    "batch_norm": _create_batch_norm,
}
