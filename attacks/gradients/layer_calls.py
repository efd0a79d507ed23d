"""Tracing and intercepting the torch functions that a model calls.

Functions are matched instead of modules, so `torch.relu`, a shared `nn.ReLU` and `x + shortcut` need no layer names.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from attacks.gradients.sampling import RowSampler
from attacks.models.classifier import Classifier, Model, find_classifiers
from attacks.models.eager_mode import use_eager_mode
from attacks.models.gradient_adapters import disable_recomputation

CallKind = Literal["relu", "max_pool", "convolution", "linear", "addition", "concatenation", "attention", "softmax"]
# The kind of a call, and the number of earlier calls of that kind in the forward pass.
CallKey = tuple[CallKind, int]

# An exported program calls the aten operators.
_aten = torch.ops.aten
_FUNCTIONS: dict[CallKind, tuple[Any, ...]] = {
    "relu": (
        functional.relu,
        torch.relu,
        torch.relu_,
        Tensor.relu,
        Tensor.relu_,
        functional.relu6,
        _aten.relu.default,
        _aten.relu_.default,
    ),
    "max_pool": (functional.max_pool2d, torch.max_pool2d, _aten.max_pool2d.default),
    "convolution": (functional.conv2d, _aten.conv2d.default),
    "linear": (functional.linear, _aten.linear.default),
    "addition": (
        torch.add,
        Tensor.add,
        Tensor.add_,
        Tensor.__add__,
        Tensor.__iadd__,
        _aten.add.Tensor,
        _aten.add_.Tensor,
    ),
    "concatenation": (torch.cat, torch.concat, _aten.cat.default),
    "attention": (
        functional.scaled_dot_product_attention,
        functional.multi_head_attention_forward,
        _aten.scaled_dot_product_attention.default,
    ),
    "softmax": (functional.softmax, torch.softmax, Tensor.softmax, _aten.softmax.int),
}
_KINDS = {function: kind for kind, functions in _FUNCTIONS.items() for function in functions}
_WEIGHT_KINDS = ("convolution", "linear", "attention")


@dataclass(frozen=True)
class LayerCall:
    """One call in a traced forward pass on a single image.

    Attributes:
        key: Identifies the call in later passes.
        output_shape: Including the batch dimension.
        branch_index: If the call joins a branch with its skip connection, the index of the branch among its operands.
    """

    key: CallKey
    output_shape: tuple[int, ...]
    branch_index: int | None

    @property
    def kind(self) -> CallKind:
        """The kind of the function."""
        return self.key[0]

    @property
    def pixel_count(self) -> int:
        """The height times the width of a feature map, and 1 for any other output."""
        return self.output_shape[2] * self.output_shape[3] if len(self.output_shape) == 4 else 1


@dataclass(frozen=True)
class Invocation:
    """A pending call of `function`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, *leading_args: Any) -> Any:
        """Call the function, with its first arguments replaced by `leading_args`."""
        return self.function(*leading_args, *self.args[len(leading_args) :], **self.kwargs)

    def get_operands(self) -> list[Tensor]:
        """Return the tensors among the arguments, including those in a list."""
        arguments = (*self.args, *self.kwargs.values())
        groups = (argument if isinstance(argument, list | tuple) else [argument] for argument in arguments)
        return [value for group in groups for value in group if isinstance(value, Tensor)]

    def get_kind(self) -> CallKind | None:
        """Return the kind of the call, or None if it has none or does not depend on the images."""
        kind = _KINDS.get(self.function)
        if self.function is functional.hardtanh and self.kwargs.get("min_val") == 0:
            # This is how `nn.ReLU6` is implemented.
            kind = "relu"
        if not (kind and self.args and torch.is_grad_enabled()):
            return None
        return kind if any(operand.requires_grad for operand in self.get_operands()) else None


# Runs instead of a call, and returns its output.
CallHandler = Callable[[Invocation, RowSampler], Any]


class _TracingMode(TorchFunctionMode):
    """Appends each call to `calls`. A tensor's ancestors are the weight layers that it depends on, as a bit set."""

    def __init__(self, calls: list[LayerCall]) -> None:
        super().__init__()
        self._calls = calls
        self._call_counts: Counter[CallKind] = Counter()
        self._ancestors = WeakTensorKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        invocation = Invocation(function, args, kwargs or {})
        kind = invocation.get_kind()
        operands = invocation.get_operands()
        operand_ancestors = [self._ancestors.get(operand, 0) for operand in operands]
        output = invocation.run()
        outputs = [value for value in (output if isinstance(output, tuple) else [output]) if isinstance(value, Tensor)]
        ancestors = 1 << len(self._calls) if kind in _WEIGHT_KINDS else 0
        for value in operand_ancestors:
            ancestors |= value
        for tensor in outputs:
            self._ancestors[tensor] = ancestors
        if kind:
            branch_index = _find_branch_index(kind, operands, operand_ancestors)
            self._calls.append(LayerCall((kind, self._call_counts[kind]), tuple(outputs[0].shape), branch_index))
            self._call_counts[kind] += 1
        return output


def _find_branch_index(kind: CallKind, operands: list[Tensor], ancestors: list[int]) -> int | None:
    if len(operands) < 2 or not all(operand.requires_grad for operand in operands):
        return None
    layer_counts = [value.bit_count() for value in ancestors]
    if kind == "addition" and operands[0].shape == operands[1].shape and layer_counts[0] != layer_counts[1]:
        return layer_counts.index(max(layer_counts))
    # In a dense block, the last operand is computed from the one before it.
    if kind == "concatenation" and layer_counts[-1] > layer_counts[-2] and not ancestors[-2] & ~ancestors[-1]:
        return len(operands) - 1
    return None


class _InterceptionMode(TorchFunctionMode):
    def __init__(self, calls: list[LayerCall], handlers: Mapping[CallKey, CallHandler], sampler: RowSampler) -> None:
        super().__init__()
        self._traced_counts = Counter(call.kind for call in calls)
        self._handlers = handlers
        self._sampler = sampler
        self._call_counts: Counter[CallKind] = Counter()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        disable_recomputation()
        invocation = Invocation(function, args, kwargs or {})
        kind = invocation.get_kind()
        if kind is None or not self._traced_counts[kind]:
            return invocation.run()
        # A randomized model repeats the traced sequence for each image.
        handler = self._handlers.get((kind, self._call_counts[kind] % self._traced_counts[kind]))
        self._call_counts[kind] += 1
        return handler(invocation, self._sampler) if handler else invocation.run()


@dataclass(frozen=True)
class Trace:
    """The calls of one model, or of one member of an ensemble, in the order of execution."""

    classifier: Classifier
    calls: list[LayerCall]


@contextmanager
def _enter_mode_during_forward(classifier: Classifier, create_mode: Callable[[], TorchFunctionMode]) -> Iterator[None]:
    """The mode is entered last, so it sees each call before a mode that substitutes kernels."""
    with ExitStack() as hook_stack, ExitStack() as mode_stack:

        def enter_mode(*_: Any) -> None:
            mode_stack.enter_context(use_eager_mode())
            mode_stack.enter_context(create_mode())

        hook_stack.enter_context(classifier.register_forward_pre_hook(enter_mode))
        hook_stack.enter_context(classifier.register_forward_hook(lambda *_: mode_stack.close(), always_call=True))
        yield


def run_with_gradient(model: Model, image: Tensor) -> None:
    """Call `model` on `image` (1, ...) as a gradient query does. Only such a pass has calls with a kind."""
    with torch.enable_grad():
        model(image.detach().requires_grad_().clone())


def trace_calls(module: nn.Module, image: Tensor) -> list[Trace]:
    """Run `module`, whose parameters are frozen, on `image` (1, ...). Return a trace per innermost `Classifier`."""
    classifiers = [classifier for classifier in find_classifiers(module) if len(find_classifiers(classifier)) == 1]
    traces = [Trace(classifier, []) for classifier in classifiers]
    with ExitStack() as stack:
        for trace in traces:

            def create_mode(calls: list[LayerCall] = trace.calls) -> TorchFunctionMode:
                # An ensemble may contain one classifier twice.
                calls.clear()
                return _TracingMode(calls)

            stack.enter_context(_enter_mode_during_forward(trace.classifier, create_mode))
        run_with_gradient(module, image)
    return traces


@contextmanager
def intercept_calls(trace: Trace, handlers: Mapping[CallKey, CallHandler], sampler: RowSampler) -> Iterator[None]:
    """Replace calls of the traced classifier by their `handlers`, which receive `sampler`, until exit."""
    with _enter_mode_during_forward(trace.classifier, lambda: _InterceptionMode(trace.calls, handlers, sampler)):
        yield
