"""The state that every solver has. Tensors have shape (batch_size,) unless their description gives another."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attacks.core.goals import Goal
from attacks.core.host_shortcuts import masked_update
from attacks.core.records import TensorRecord, concatenate_records, select_by_row


@dataclass(frozen=True)
class Inputs(TensorRecord):
    """The problem of each row, which no solver modifies.

    Attributes:
        clean_images: Flattened, with shape (batch_size, feature_count).
        goal: What counts as a success.
        seeds: The source of all randomness in the row.
        image_shape: The shape of one image as the model receives it.
    """

    clean_images: Tensor
    goal: Goal
    seeds: Tensor
    image_shape: tuple[int, ...]

    @property
    def channel_count(self) -> int:
        """The number of values per pixel."""
        return self.image_shape[0] if len(self.image_shape) == 3 else 1


@dataclass(frozen=True)
class Outcome(TensorRecord):
    """The result of each row so far. A solver must not change it once `is_done` is True.

    Attributes:
        best_images: The proposed example, with shape (batch_size, feature_count).
        best_distance: The distance of that example, in the solver's own measure.
        best_margin: Its margin, for the attacks that compare several runs.
        stage_index: The stage that found it, as an index into `Attack.get_stage_names`, or -1.
        has_solution: Whether `best_images` is a proposal. Only the evaluator decides whether it is a success.
        margin_threshold: The margin that an example must exceed: kappa plus a floating-point tolerance.
        constant: The reported value of c, or NaN.
        has_vanished_gradient: Whether the gradient was too small for the attack to proceed.
        is_done: Whether the solver has finished the row.
    """

    best_images: Tensor
    best_distance: Tensor
    best_margin: Tensor
    stage_index: Tensor
    has_solution: Tensor
    margin_threshold: Tensor
    constant: Tensor
    has_vanished_gradient: Tensor
    is_done: Tensor

    def mark_done(self, row_mask: Tensor) -> "Outcome":
        """Return this outcome with the rows of `row_mask` done as well."""
        return replace(self, is_done=self.is_done | row_mask)

    def set_vanished_gradient(self, has_vanished_gradient: Tensor) -> "Outcome":
        """Return this outcome with `has_vanished_gradient` replaced in the unfinished rows."""
        flags = torch.where(self.is_done, self.has_vanished_gradient, has_vanished_gradient)
        return replace(self, has_vanished_gradient=flags)

    def update_best_solution(
        self, images: Tensor, distance: Tensor, is_adversarial: Tensor
    ) -> tuple["Outcome", Tensor]:
        """Store `images` in the unfinished rows where they are adversarial at a smaller `distance`.

        Returns:
            The new outcome, and the mask of the rows that improved.
        """
        is_improved = is_adversarial & (distance < self.best_distance) & ~self.is_done
        return _store_solution(self, is_improved, images, distance), is_improved


@masked_update
def _store_solution(outcome: Outcome, row_mask: Tensor, images: Tensor, distance: Tensor) -> Outcome:
    return replace(
        outcome,
        best_images=select_by_row(row_mask, images, outcome.best_images),
        best_distance=torch.where(row_mask, distance, outcome.best_distance),
        has_solution=outcome.has_solution | row_mask,
    )


@dataclass(frozen=True)
class OracleState(TensorRecord):
    """What the oracle records about each row. Solvers only read it.

    Attributes:
        forward_pass_count: Images evaluated by the model.
        backward_pass_count: Gradients computed.
        has_non_finite_values: Whether any logit or gradient was NaN or infinite. The batch loop ends such a row.
        excess_margin: The margin minus its threshold at the last hinge query.
        predicted_excess_margin: The linear extrapolation of `excess_margin` to the next hinge query.
    """

    forward_pass_count: Tensor
    backward_pass_count: Tensor
    has_non_finite_values: Tensor
    excess_margin: Tensor
    predicted_excess_margin: Tensor


@dataclass(frozen=True)
class RowState[Parameters: TensorRecord](TensorRecord):
    """A batch of rows. A solver's state class extends this with its own variables.

    Attributes:
        row_indices: Identifies each row while rows finish out of order.
        parameters: The attack's numeric settings, one value per row, so that different cells can share a batch.
    """

    row_indices: Tensor
    inputs: Inputs
    parameters: Parameters
    outcome: Outcome
    oracle_state: OracleState

    def __len__(self) -> int:
        return len(self.row_indices)

    def drop_solver_variables(self) -> "RowState[Parameters]":
        """Return a plain `RowState` with the fields that all solvers share."""
        return RowState(self.row_indices, self.inputs, self.parameters, self.outcome, self.oracle_state)


def create_rows(images: Tensor, goal: Goal, seeds: Tensor, has_non_finite_values: Tensor) -> RowState[TensorRecord]:
    """Return the initial rows for `images` (batch_size, ...), with no parameters and no solution."""
    clean_images = images.reshape(len(images), -1)
    zeros = clean_images.new_zeros(len(images))
    zero_counts = torch.zeros_like(goal.labels)
    false_flags = torch.zeros_like(has_non_finite_values)
    return RowState(
        row_indices=torch.arange(len(images), device=images.device),
        inputs=Inputs(clean_images, goal, seeds, tuple(images.shape[1:])),
        parameters=TensorRecord(),
        outcome=Outcome(
            best_images=clean_images,
            best_distance=torch.full_like(zeros, torch.inf),
            best_margin=torch.full_like(zeros, -torch.inf),
            stage_index=torch.full_like(zero_counts, -1),
            has_solution=false_flags,
            margin_threshold=torch.full_like(zeros, torch.nan),
            constant=torch.full_like(zeros, torch.nan),
            has_vanished_gradient=false_flags,
            is_done=false_flags,
        ),
        oracle_state=OracleState(zero_counts, zero_counts, has_non_finite_values, zeros, zeros),
    )


def merge_rows[State: RowState[Any]](states: list[State]) -> State:
    """Return the rows of all `states`, sorted by `row_indices`."""
    state = concatenate_records(states)
    return state[state.row_indices.argsort()]
