"""Computing a gradient with the parts of a method."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.errors import InputError
from attacks.core.goals import Goal
from attacks.core.losses import Loss
from attacks.core.records import concatenate_records
from attacks.core.state import RowState
from attacks.gradients.backward_rules import Handlers
from attacks.gradients.feature_mixup import create_mixing_handlers, select_mixed_calls
from attacks.gradients.filters import convolve_gaussian_kernel
from attacks.gradients.input_transforms import TransformContext
from attacks.gradients.layer_calls import Trace, intercept_calls, trace_calls
from attacks.gradients.methods import Method
from attacks.gradients.sampling import RowSampler
from attacks.models.classifier import Model
from attacks.models.oracle import Oracle, Query

# Stream 0 is the attack's own.
_LAYER_STREAM = 1
_FIRST_TRANSFORM_STREAM = 2


@dataclass(frozen=True)
class BoundMethod:
    """A method with the handlers for one model, as returned by `bind_method`."""

    method: Method
    handlers: list[tuple[Trace, Handlers]]
    reference_images: Tensor | None

    def transform_images(
        self, images: Tensor, seeds: Tensor, counters: Tensor, radius: Tensor, copy_index: int
    ) -> Tensor:
        """Return copy `copy_index` of `images`. See `RowSampler` and `TransformContext` for the other arguments."""
        transforms = self.method.transforms
        for transform_index, transform in enumerate(transforms):
            # Copies that differ only in later transforms share this one's samples, as Admix's five scales do.
            prefix_index = copy_index // math.prod(later.copy_count for later in transforms[transform_index + 1 :])
            stream_index = _FIRST_TRANSFORM_STREAM + prefix_index * len(transforms) + transform_index
            sampler = RowSampler(seeds, counters, stream_index)
            context = TransformContext(sampler, prefix_index % transform.copy_count, radius, self.reference_images)
            images = transform.apply(images, context)
        return images

    @contextmanager
    def intercept_layers(self, seeds: Tensor, counters: Tensor) -> Iterator[None]:
        """Apply the backward rules and the feature mixup until exit. See `RowSampler` for the arguments."""
        sampler = RowSampler(seeds, counters, _LAYER_STREAM)
        with ExitStack() as stack:
            for trace, handlers in self.handlers:
                stack.enter_context(intercept_calls(trace, handlers, sampler))
            yield


def bind_method(
    method: Method, module: nn.Module | None, image: Tensor, reference_images: Tensor | None
) -> BoundMethod:
    """Find the calls of a model that `method` changes.

    Args:
        method: The method.
        module: A classifier or ensemble inside `use_evaluation_mode`, if `method` changes layers.
        image: A model input, with shape (1, ...).
        reference_images: The reference pool, if `method` needs one.

    Raises:
        InputError: A part does not fit the model, or a member of the ensemble.
    """
    if not method.changes_layers:
        return BoundMethod(method, [], reference_images)
    assert module is not None
    handlers_by_trace = []
    for trace in trace_calls(module, image):
        handlers: Handlers = {}
        for rule in method.backward_rules:
            rule_handlers = rule.create_handlers(trace)
            if rule.requirement and not rule_handlers:
                raise InputError(f"{rule.requirement}, but {_describe_model(trace)} is not one; use another method")
            handlers |= rule_handlers
        if method.mixes_features:
            keys = select_mixed_calls(trace, tuple(image.shape[1:]))
            if not keys:
                raise InputError(f"cfm needs linear or convolutional layers, but {_describe_model(trace)} calls none")
            assert reference_images is not None
            handlers |= create_mixing_handlers(trace, keys, module, reference_images)
        if handlers:
            handlers_by_trace.append((trace, handlers))
    return BoundMethod(method, handlers_by_trace, reference_images)


def _describe_model(trace: Trace) -> str:
    model = trace.classifier.model
    return getattr(model, "__name__", type(model).__name__)


@dataclass(frozen=True, kw_only=True)
class MethodOracle(Oracle):
    """An oracle that can also estimate a gradient with `bound_method`. Its other queries are unchanged.

    Attributes:
        bound_method: The method.
        gradient_model: Replaces `model` in those estimates.
    """

    bound_method: BoundMethod
    gradient_model: Model

    def estimate_gradient[State: RowState[Any]](
        self, state: State, images: Tensor, loss: Loss, radius: Tensor, is_untransformed: Tensor | None = None
    ) -> tuple[State, Tensor, Tensor]:
        """Average the gradient of `loss` over the transformed copies of `images`, and smooth it.

        Copies run one after another, so they need no more memory than a plain gradient.

        Args:
            state: The solver state.
            images: Shape (batch_size, feature_count).
            loss: The function to differentiate.
            radius: The typical change of one pixel, which scales the noise, with shape (batch_size,).
            is_untransformed: The rows whose copies skip the input transforms, with shape (batch_size,).

        Returns:
            As `evaluate_query`, with the logits of the first copy.
        """
        method = self.bound_method.method
        seeds = state.inputs.seeds
        counters = state.oracle_state.backward_pass_count
        images = images.detach().reshape(-1, *state.inputs.image_shape).requires_grad_()
        gradient = torch.zeros_like(images)
        copy_logits = []
        for copy_index in range(method.copy_count):
            # The transforms are differentiated separately, in the solver's precision and not in the model's.
            with torch.enable_grad():
                copies = self.bound_method.transform_images(images, seeds, counters, radius, copy_index)
                if is_untransformed is not None:
                    views = copies.reshape(method.view_count, len(state), -1)
                    copies = torch.where(is_untransformed[:, None], images.flatten(1), views).flatten(0, 1)
            state, logits, copy_gradient = self._evaluate_views(state, copies.detach().flatten(1), loss)
            gradient += torch.autograd.grad(copies, images, copy_gradient.reshape(copies.shape))[0]
            copy_logits.append(logits)
        if method.kernel_size:
            gradient = convolve_gaussian_kernel(gradient, method.kernel_size)
        return state, copy_logits[0], gradient.flatten(1) / method.copy_count

    def _evaluate_copy[State: RowState[Any]](self, state: State, query: Query) -> tuple[State, Tensor, Tensor]:
        with self.bound_method.intercept_layers(state.inputs.seeds, state.oracle_state.backward_pass_count):
            return replace(self, model=self.gradient_model).evaluate_query(state, query)

    def _evaluate_views[State: RowState[Any]](
        self, state: State, images: Tensor, loss: Loss
    ) -> tuple[State, Tensor, Tensor]:
        """Differentiate `loss` of the mean logits of the batches in `images` (view_count * batch_size, ...)."""
        view_count = self.bound_method.method.view_count
        if view_count == 1:
            return self._evaluate_copy(state, Query(images, loss))

        def split_views(values: Tensor) -> Tensor:
            return torch.unflatten(values, 0, (view_count, len(state)))

        def compute_fused_loss(logits: Tensor, _: Goal) -> Tensor:
            return loss(split_views(logits).mean(0), state.inputs.goal).repeat(view_count) / view_count

        view_state = concatenate_records([state.drop_solver_variables()] * view_count)
        view_state, logits, gradient = self._evaluate_copy(view_state, Query(images, compute_fused_loss))
        previous, current = state.oracle_state, view_state.oracle_state.map_tensors(split_views)
        oracle_state = replace(
            previous,
            forward_pass_count=_sum_increments(previous.forward_pass_count, current.forward_pass_count),
            backward_pass_count=_sum_increments(previous.backward_pass_count, current.backward_pass_count),
            has_non_finite_values=current.has_non_finite_values.any(0),
        )
        return replace(state, oracle_state=oracle_state), split_views(logits).mean(0), gradient


def _sum_increments(previous_counts: Tensor, view_counts: Tensor) -> Tensor:
    return previous_counts + (view_counts - previous_counts).sum(0)
