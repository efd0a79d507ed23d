"""A solver's only access to the model. The oracle counts passes, and confines non-finite values to their rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.goals import Goal
from attacks.core.host_shortcuts import is_host_tensor
from attacks.core.logits import EnsembleLogits, select_worst_case_logits
from attacks.core.losses import Loss, compute_hinge, compute_margin, split_goal_class
from attacks.core.records import concatenate_records, select_by_row
from attacks.core.state import OracleState, RowState
from attacks.models.autograd import compute_input_gradient
from attacks.models.classifier import Model, is_sample_stream_active, use_eot_samples
from attacks.models.layer_chain import LayerChain

# Maps images or a gradient, with shape (batch_size, feature_count), to a tensor of the same shape.
RowTransform = Callable[[RowState[Any], Tensor], Tensor]


@dataclass(frozen=True)
class Query:
    """A request for logits, and for the gradient of a loss.

    Attributes:
        images: Shape (batch_size, feature_count).
        loss: The function to differentiate. A sequence gives one gradient per loss from a single forward pass, and
            None gives no gradient.
        loss_goal: The goal that `loss` receives, by default the row's own. An untargeted row can optimize one class.
        row_mask: The rows that need a response, by default the unfinished rows. The others may receive zeros.
    """

    images: Tensor
    loss: Loss | Sequence[Loss] | None = compute_margin
    loss_goal: Goal | None = None
    row_mask: Tensor | None = None


@dataclass(frozen=True)
class HingeQuery:
    """A request for logits and the gradient of max(margin threshold - margin, 0), along a smooth trajectory.

    Attributes:
        images: Shape (batch_size, feature_count).
        is_first_step: The rows whose trajectory starts at these images, with shape (batch_size,).
    """

    images: Tensor
    is_first_step: Tensor


@dataclass(frozen=True)
class Oracle:
    """Evaluates the model of the search, which need not be the evaluator's model or have its precision.

    Attributes:
        model: Maps images to logits.
        class_count: The number of logits per image.
        levels: The quantization that the results will receive.
        is_randomized: Whether the model samples random numbers.
        eot_sample_count: If set, each query averages this many new samples of a randomized model. Otherwise every
            query has the same samples.
        input_transform: Applied to the images for the gradient only.
        gradient_filter: Applied to each gradient.
        margin_error: If `model` has a reduced precision, the amount by which its margins can differ from float32.
        float32_model: If `model` has a reduced precision, the model that answers a `Query` without a loss. A search
            that compares scores would otherwise stop at the first image whose rounding error is favorable.
        layer_chain: A faster equivalent of `model`, which the queries use while no module has a hook.
        module: The classifier or ensemble whose layers `model` runs, for hooks.
    """

    model: Model
    class_count: int
    levels: int | None
    is_randomized: bool = False
    eot_sample_count: int | None = None
    input_transform: RowTransform | None = None
    gradient_filter: RowTransform | None = None
    margin_error: float = 0.0
    float32_model: Model | None = None
    layer_chain: LayerChain | None = None
    module: nn.Module | None = None

    def evaluate_query[State: RowState[Any]](
        self, state: State, query: Query | HingeQuery
    ) -> tuple[State, Tensor, Tensor]:
        """Run the model on the images of `query`.

        Returns:
            `state` with its `oracle_state` updated; the logits (batch_size, class_count) of the untransformed images;
            and the gradient (batch_size, feature_count), with non-finite values set to 0. For a sequence of losses the
            gradient has shape (loss_count, batch_size, feature_count), and without a loss it is empty.
        """
        if isinstance(query, HingeQuery):
            return self._evaluate_hinge(state, query)
        if query.loss is None:
            oracle = self if self.float32_model is None else replace(self, model=self.float32_model)
            state, logits = oracle.compute_logits(state, query.images, query.row_mask)
            return state, logits, query.images[:, :0]
        losses = [query.loss] if callable(query.loss) else query.loss
        state, logits, gradients = self._compute_gradients(state, query, losses)
        if self.input_transform:
            state, logits = self.compute_logits(state, query.images, query.row_mask)
        if self.gradient_filter:
            gradients = [self.gradient_filter(state, gradient) for gradient in gradients]
        return state, logits, gradients[0] if callable(query.loss) else torch.stack(gradients)

    def compute_logits[State: RowState[Any]](
        self, state: State, images: Tensor, row_mask: Tensor | None = None
    ) -> tuple[State, Tensor]:
        """Return the updated state and the logits of `images`, without a gradient. See `Query` for the arguments."""
        logits = select_worst_case_logits(self._call_model(state, images, row_mask), state.inputs.goal)
        return _record_passes(state, row_mask, logits, [], self._get_sample_count()), logits

    def compute_logits_in_batches[State: RowState[Any]](
        self, state: State, images: Tensor, batch_size: int
    ) -> tuple[State, Tensor]:
        """As `compute_logits`, for more rows than fit in one batch."""
        selections = [slice(start, start + batch_size) for start in range(0, len(state), batch_size)]
        responses = [self.compute_logits(state[selection], images[selection]) for selection in selections]
        oracle_state = concatenate_records([batch_state.oracle_state for batch_state, _ in responses])
        return replace(state, oracle_state=oracle_state), torch.cat([logits for _, logits in responses])

    def _get_sample_count(self) -> int:
        return 1 if self.eot_sample_count is None or is_sample_stream_active() else self.eot_sample_count

    def _compute_output(
        self, state: RowState[Any], images: Tensor, selection: Tensor | slice
    ) -> Tensor | EnsembleLogits:
        if self.layer_chain and self.layer_chain.is_applicable:
            return self.layer_chain(images)
        if self.eot_sample_count is None or is_sample_stream_active():
            return _promote_logits(self.model(images), images.dtype)
        row_seeds = state.inputs.seeds + state.oracle_state.forward_pass_count
        with use_eot_samples(row_seeds[selection], self.eot_sample_count):
            return _promote_logits(self.model(images), images.dtype)

    def _call_model(self, state: RowState[Any], images: Tensor, row_mask: Tensor | None) -> Tensor | EnsembleLogits:
        images = images.reshape(-1, *state.inputs.image_shape)
        if row_mask is None or not is_host_tensor(row_mask) or row_mask.all():
            # The copy protects the solver's state from a model that modifies its input.
            return self._compute_output(state, images.clone(), slice(None))
        row_indices = row_mask.nonzero()[:, 0]
        if not len(row_indices):
            return images.new_zeros(len(images), self.class_count)
        output = self._compute_output(state, images.index_select(0, row_indices), row_indices)
        logits = output.logits if isinstance(output, EnsembleLogits) else output
        logits = logits.new_zeros(*logits.shape[:-2], len(images), self.class_count).index_copy(-2, row_indices, logits)
        return EnsembleLogits(logits) if isinstance(output, EnsembleLogits) else logits

    def _compute_gradients[State: RowState[Any]](
        self, state: State, query: Query, losses: Sequence[Loss]
    ) -> tuple[State, Tensor, list[Tensor]]:
        row_mask = query.row_mask
        if row_mask is not None and is_host_tensor(row_mask) and not row_mask.any():
            logits = query.images.new_zeros(len(state), self.class_count)
            return state, logits, [torch.zeros_like(query.images) for _ in losses]
        goal = state.inputs.goal
        loss_goal = goal if query.loss_goal is None else query.loss_goal
        gradients = []
        with torch.enable_grad():
            images = query.images.detach().requires_grad_()
            model_input = self.input_transform(state, images) if self.input_transform else images
            output = self._call_model(state, model_input, row_mask)
            logits = select_worst_case_logits(output, loss_goal)
            for loss_index, loss in enumerate(losses):
                retain_graph = loss_index < len(losses) - 1
                gradients.append(compute_input_gradient(loss(logits, loss_goal), images, retain_graph))
        logits = (logits if loss_goal is goal else select_worst_case_logits(output, goal)).detach()
        state = _record_passes(state, row_mask, logits, gradients, self._get_sample_count())
        return state, logits, [gradient.nan_to_num(0.0, 0.0, 0.0) for gradient in gradients]

    def _evaluate_hinge[State: RowState[Any]](self, state: State, query: HingeQuery) -> tuple[State, Tensor, Tensor]:
        """Above the threshold the gradient is 0. On a CPU, rows predicted to be there first get only a forward pass."""
        goal = state.inputs.goal
        threshold = state.outcome.margin_threshold
        loss = partial(compute_hinge, margin_threshold=threshold)
        if self.input_transform or not is_host_tensor(query.images):
            return self.evaluate_query(state, Query(query.images, loss))
        if self.layer_chain and self.layer_chain.is_applicable and not self.gradient_filter:
            return _evaluate_hinge_on_chain(self.layer_chain, state, query.images)

        is_active = ~state.outcome.is_done
        is_predicted_flat = (state.oracle_state.predicted_excess_margin > 0) & ~query.is_first_step & is_active
        if is_predicted_flat.any():
            state, forward_logits = self.compute_logits(state, query.images, is_predicted_flat)
            is_flat = is_predicted_flat & (compute_margin(forward_logits, goal) > threshold)
            state, logits, gradient = self.evaluate_query(
                state, Query(query.images, loss, row_mask=is_active & ~is_flat)
            )
            logits = select_by_row(is_flat, forward_logits, logits)
        else:
            state, logits, gradient = self.evaluate_query(state, Query(query.images, loss))

        excess_margin = compute_margin(logits, goal) - threshold
        prediction = 2 * excess_margin - state.oracle_state.excess_margin.masked_fill(query.is_first_step, 0)
        oracle_state = replace(state.oracle_state, excess_margin=excess_margin, predicted_excess_margin=prediction)
        return replace(state, oracle_state=oracle_state), logits, gradient


def _evaluate_hinge_on_chain[State: RowState[Any]](
    chain: LayerChain, state: State, images: Tensor
) -> tuple[State, Tensor, Tensor]:
    """One forward pass serves all rows, and only those at or below the threshold get a backward pass."""
    goal = state.inputs.goal
    logits, backward_pass = chain.run_forward(images.reshape(-1, *state.inputs.image_shape))
    goal_logits, other_logits = split_goal_class(logits, goal)
    highest_other_logits, other_classes = other_logits.max(1, keepdim=True)
    margins = goal.signs * (goal_logits - highest_other_logits[:, 0])
    is_active = ~state.outcome.is_done
    has_gradient = is_active & (margins <= state.outcome.margin_threshold)
    # The hinge falls with the margin, which is the signed difference of these two logits.
    signs = goal.signs.to(logits.dtype)[:, None]
    logit_gradient = torch.zeros_like(logits).scatter_(1, other_classes, signs)
    logit_gradient.scatter_(1, goal.class_indices[:, None], -signs)
    gradient = backward_pass.compute_masked_gradient(logit_gradient, has_gradient).reshape_as(images)
    return _record_passes(state, is_active, logits, [gradient], 1, has_gradient), logits, gradient.nan_to_num(0, 0, 0)


def _promote_logits(output: Tensor | EnsembleLogits, dtype: torch.dtype) -> Tensor | EnsembleLogits:
    """Convert logits of a lower precision to `dtype`, which is that of the solver state."""
    if isinstance(output, EnsembleLogits):
        return EnsembleLogits(output.logits.to(torch.promote_types(output.logits.dtype, dtype)))
    return output if output.dtype == dtype else output.to(torch.promote_types(output.dtype, dtype))


def _record_passes[State: RowState[Any]](
    state: State,
    row_mask: Tensor | None,
    logits: Tensor,
    gradients: list[Tensor],
    sample_count: int,
    has_gradient: Tensor | None = None,
) -> State:
    is_counted = ~state.outcome.is_done if row_mask is None else row_mask
    has_gradient = is_counted if has_gradient is None else has_gradient
    previous = state.oracle_state
    backward_pass_count = previous.backward_pass_count
    # x - x is NaN unless x is finite, and is faster than `isfinite`.
    checksum = (logits - logits).sum(1)
    for gradient in gradients:
        backward_pass_count = backward_pass_count.add(has_gradient, alpha=sample_count)
        checksum = checksum + gradient.sum(1)
    oracle_state = OracleState(
        forward_pass_count=previous.forward_pass_count.add(is_counted, alpha=sample_count),
        backward_pass_count=backward_pass_count,
        has_non_finite_values=previous.has_non_finite_values | (is_counted & (checksum - checksum).isnan()),
        excess_margin=previous.excess_margin,
        predicted_excess_margin=previous.predicted_excess_margin,
    )
    return replace(state, oracle_state=oracle_state)
