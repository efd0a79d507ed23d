"""The base of the attacks that measure robust accuracy: a sequence of runs, which a row leaves at its first success."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from attacks.algorithms.fixed_budget.base import BudgetAttack
from attacks.base import Attack
from attacks.core.goals import UNTARGETED, Goal
from attacks.core.logits import compute_logit_range, compute_margin_threshold
from attacks.core.losses import compute_logit_difference, compute_margin
from attacks.core.records import TensorRecord, select_by_row
from attacks.core.settings import define_setting
from attacks.core.state import OracleState, Outcome, RowState
from attacks.geometry.balls import BALLS, Ball, BallNorm
from attacks.models.classifier import VALIDATION_STREAMS, use_sample_stream
from attacks.models.oracle import Oracle, Query
from attacks.runtime.batch_loop import run_solver
from attacks.runtime.quantization import quantize_within_budget
from attacks.runtime.runner import create_parameters
from attacks.runtime.solver import ProgressCallback

# On a randomized model, a row stops only this many standard deviations beyond the decision boundary.
_REQUIRED_DEVIATION_COUNT = 3
# A prime, which separates the seeds of successive runs of a row.
_RUN_SEED_STRIDE = 1_000_003


def define_eot_samples_setting() -> Any:
    """Return the dataclass field for `eot_samples`."""
    description = "For a randomized model, the new samples that each step averages. It is independent of `draws`"
    return define_setting(20, doc=description, at_least=1, at_most=10**4)


@dataclass(frozen=True)
class RunParameters(TensorRecord):
    """The radius of a run, the class towards which it moves each row, and the range of the row's clean logits."""

    epsilon: Tensor
    target_classes: Tensor
    logit_range: Tensor


@dataclass(frozen=True)
class RunSolver[State: RowState[RunParameters]](ABC):
    """One run. It starts at `outcome.best_images`, and leaves its best iterate there, with minus its score as distance.

    Attributes:
        norm: The norm of the budget.
        levels: The quantization that an iterate must have to count as a success.
        step_count: The length of the run.
    """

    norm: BallNorm
    levels: int | None
    step_count: int

    @property
    def ball(self) -> Ball:
        """The feasible set."""
        return BALLS[self.norm]

    @abstractmethod
    def initialize_state(self, rows: RowState[RunParameters], oracle: Oracle) -> State:
        """See `Attack.initialize_state`."""

    @abstractmethod
    def create_query(self, state: State) -> Query:
        """See `Attack.create_query`."""

    @abstractmethod
    def update_state(self, state: State, logits: Tensor, gradient: Tensor) -> State:
        """See `Attack.update_state`."""

    def run_step(self, state: State, oracle: Oracle) -> State:
        """See `Attack.run_step`."""
        return self.update_state(*oracle.evaluate_query(state, self.create_query(state)))

    def restart_finished_rows(self, state: State, oracle: Oracle) -> State:
        """A run has no restarts: the attack starts another run."""
        return state

    def quantize_images(self, rows: RowState[RunParameters], images: Tensor) -> Tensor:
        """Return the feasible `images` as they would be stored."""
        return quantize_within_budget(images, rows.inputs.clean_images, rows.parameters.epsilon, self.norm, self.levels)

    def quantize_feasible_images(self, rows: RowState[RunParameters], images: Tensor, is_feasible: Tensor) -> Tensor:
        """As `quantize_images`, but rows outside the budget are unchanged."""
        return select_by_row(is_feasible, self.quantize_images(rows, images), images) if self.levels else images


def compute_target_margin(logits: Tensor, goal: Goal, target_classes: Tensor) -> Tensor:
    """Return the logit of `target_classes` minus that of the label, or the row's own margin if it has a target."""
    logit_differences = compute_logit_difference(logits, goal, target_classes)
    return torch.where(goal.targets == UNTARGETED, logit_differences, compute_margin(logits, goal))


def record_iterate(
    outcome: Outcome, images: Tensor, margins: Tensor, scores: Tensor, is_feasible: Tensor | bool = True
) -> tuple[Outcome, Tensor]:
    """Keep the feasible `images` with the highest score, and finish each row at its first success.

    Returns:
        The new outcome, and the mask of the rows that improved.
    """
    is_success = (margins > outcome.margin_threshold) & is_feasible
    distance = (-scores).masked_fill(is_success, -torch.inf)
    outcome, is_improved = outcome.update_best_solution(images, distance, ~margins.isnan() & is_feasible)
    best_margin = torch.where(is_improved, margins, outcome.best_margin)
    return replace(outcome, best_margin=best_margin, is_done=outcome.is_done | is_success), is_improved


def ignore_infeasible_errors[State: RowState[Any]](
    state: State, previous: RowState[Any], is_feasible: Tensor | bool
) -> State:
    """Discard the non-finite values since `previous` in the rows whose query was outside the budget."""
    has_error = previous.oracle_state.has_non_finite_values | (state.oracle_state.has_non_finite_values & is_feasible)
    return replace(state, oracle_state=replace(state.oracle_state, has_non_finite_values=has_error))


def record_gradient(outcome: Outcome, gradient: Tensor) -> Outcome:
    """Clear `has_vanished_gradient`, which a run starts with, in the rows where `gradient` is nonzero."""
    return outcome.set_vanished_gradient(outcome.has_vanished_gradient & (gradient.abs().amax(1) == 0))


class RunSequence:
    """The rows of an attack between its runs. A row is done after a success or a non-finite value.

    Attributes:
        rows: For each row, the feasible image with the largest margin so far, and the passes of all its runs.
        clean_logits: Shape (row_count, class_count).
        stage_index: Stored in the rows that the next runs solve.
    """

    def __init__(
        self,
        rows: RowState[Any],
        attack: "MultiRunAttack",
        oracle: Oracle,
        batch_size: int,
        progress: ProgressCallback | None,
    ) -> None:
        self.oracle = oracle
        self.batch_size = batch_size
        self.stage_index = 1
        self._progress = progress
        images = quantize_within_budget(
            rows.inputs.clean_images, rows.inputs.clean_images, rows.parameters.epsilon, attack.norm, oracle.levels
        )
        self.rows = rows
        self.clean_logits = self._compute_logits(images)
        margins = compute_margin(self.clean_logits, rows.inputs.goal)
        no_gradient = torch.zeros_like(images[:, :1])
        lowest_logit, highest_logit = compute_logit_range(self.clean_logits, margins, no_gradient)
        self._logit_range = highest_logit - lowest_logit
        threshold = compute_margin_threshold(0.0, self.clean_logits, margins, no_gradient)
        if oracle.is_randomized:
            threshold = threshold + _REQUIRED_DEVIATION_COUNT * self._measure_margin_deviation(images)
        is_success = margins > threshold
        outcome = replace(
            rows.outcome,
            best_images=images,
            best_margin=margins,
            has_solution=torch.ones_like(is_success),
            margin_threshold=threshold,
            stage_index=rows.outcome.stage_index.masked_fill(is_success, 0),
            has_vanished_gradient=torch.full_like(is_success, attack.model_access == "gradients"),
            is_done=is_success | self.rows.oracle_state.has_non_finite_values,
        )
        # Runs write their results into these copies.
        self.rows = replace(self.rows, outcome=outcome.clone(), oracle_state=self.rows.oracle_state.clone())
        self._ball = BALLS[attack.norm]
        self._run_counts = torch.zeros_like(rows.row_indices)

    def _compute_logits(self, images: Tensor) -> Tensor:
        self.rows, logits = self.oracle.compute_logits_in_batches(self.rows, images, self.batch_size)
        return logits

    def _measure_margin_deviation(self, images: Tensor) -> Tensor:
        """Return the standard deviation of the difference between an EOT estimate and the evaluator's margin."""
        goal = self.rows.inputs.goal
        evaluated_margins = []
        estimated_margins = []
        for stream_index in VALIDATION_STREAMS:
            estimated_margins.append(compute_margin(self._compute_logits(images), goal))
            with use_sample_stream(stream_index):
                evaluated_margins.append(compute_margin(self._compute_logits(images), goal))
        return torch.stack(evaluated_margins).std(0).hypot(torch.stack(estimated_margins).std(0))

    def find_remaining_indices(self) -> Tensor:
        """Return the indices of the rows that are not done."""
        return (~self.rows.outcome.is_done).nonzero()[:, 0]

    def rank_target_classes(self, max_count: int) -> Tensor:
        """Return the most likely wrong classes, with shape (row_count, count). Targeted rows have only their target."""
        goal = self.rows.inputs.goal
        # The runner never mixes targeted and untargeted rows.
        if goal.targets[0] != UNTARGETED:
            return goal.targets[:, None]
        wrong_logits = self.clean_logits.scatter(1, goal.labels[:, None], -torch.inf)
        return wrong_logits.topk(min(max_count, self.oracle.class_count - 1)).indices

    def run(
        self,
        solver: RunSolver[Any],
        indices: Tensor,
        target_classes: Tensor | None = None,
        initial_images: Tensor | Callable[[RowState[RunParameters]], Tensor] | None = None,
        radius_multiplier: float = 1.0,
    ) -> Outcome:
        """Run `solver` on the rows at `indices`, and keep its images where they have a larger margin.

        Args:
            solver: The algorithm.
            indices: Rows that are not done, with shape (run_row_count,). There must be at least one.
            target_classes: Shape (run_row_count,).
            initial_images: Shape (run_row_count, feature_count), or a function of the run's rows, whose seeds differ
                in every run. By default the clean images.
            radius_multiplier: Enlarges the budget. The images of such a run are only returned, and never kept.

        Returns:
            The outcome of this run.
        """
        rows = self.rows[indices]
        is_feasible = radius_multiplier == 1
        self._run_counts[indices] += 1
        run_rows = replace(
            rows,
            inputs=replace(rows.inputs, seeds=rows.inputs.seeds + _RUN_SEED_STRIDE * self._run_counts[indices]),
            parameters=RunParameters(
                radius_multiplier * rows.parameters.epsilon,
                rows.inputs.goal.class_indices if target_classes is None else target_classes,
                self._logit_range[indices],
            ),
        )
        if callable(initial_images):
            initial_images = initial_images(run_rows)
        infinity = torch.full_like(rows.outcome.best_distance, torch.inf)
        outcome = replace(
            rows.outcome,
            best_images=rows.inputs.clean_images if initial_images is None else initial_images,
            best_distance=infinity,
            best_margin=-infinity,
            margin_threshold=rows.outcome.margin_threshold if is_feasible else infinity,
        )
        run_rows = run_solver(solver, replace(run_rows, outcome=outcome), self.oracle, self.batch_size, self._progress)
        run_rows = ignore_infeasible_errors(run_rows, rows, is_feasible)
        outcome = run_rows.outcome
        margins = outcome.best_margin if is_feasible else -infinity
        self._merge_rows(indices, outcome.best_images, margins, outcome.has_vanished_gradient, run_rows.oracle_state)
        return run_rows.outcome

    def record_images(self, indices: Tensor, images: Tensor, margins: Tensor, oracle_state: OracleState) -> None:
        """Keep unquantized `images`, which the caller evaluated, in the rows at `indices` where they are valid."""
        rows = self.rows[indices]
        is_valid = self._ball.compute_norm(images - rows.inputs.clean_images) <= rows.parameters.epsilon
        margins = margins.masked_fill(~is_valid | (self.oracle.levels is not None), -torch.inf)
        self._merge_rows(indices, images, margins, rows.outcome.has_vanished_gradient, oracle_state)

    def run_attack(self, attack: Attack, indices: Tensor) -> Tensor:
        """Run a single-solver attack on the rows at `indices`, count its passes, and return its unchecked images."""
        rows = self.rows[indices]
        clean_images = rows.inputs.clean_images
        outcome = replace(rows.outcome, best_images=clean_images)
        parameters = create_parameters([attack] * len(rows), clean_images)
        attack_rows = replace(rows, parameters=parameters, outcome=outcome)
        attack_rows = attack.run_rows(attack_rows, self.oracle, self.batch_size, self._progress)
        attack_rows = ignore_infeasible_errors(attack_rows, rows, is_feasible=False)
        no_margins = torch.full_like(outcome.best_margin, -torch.inf)
        self._merge_rows(indices, clean_images, no_margins, outcome.has_vanished_gradient, attack_rows.oracle_state)
        return attack_rows.outcome.best_images

    def finish_rows(self, indices: Tensor) -> None:
        """End the attack on the rows at `indices`. It was conclusive, so none is reported as a vanished gradient."""
        self.rows.outcome.is_done[indices] = True
        self.rows.outcome.has_vanished_gradient[indices] = False

    def _merge_rows(
        self, indices: Tensor, images: Tensor, margins: Tensor, has_vanished_gradient: Tensor, oracle_state: OracleState
    ) -> None:
        outcome = self.rows.outcome[indices]
        is_improved = margins > outcome.best_margin
        outcome = replace(
            outcome,
            best_images=select_by_row(is_improved, images, outcome.best_images),
            best_margin=torch.where(is_improved, margins, outcome.best_margin),
            stage_index=outcome.stage_index.masked_fill(is_improved, self.stage_index),
            has_vanished_gradient=has_vanished_gradient,
            is_done=(margins > outcome.margin_threshold) | oracle_state.has_non_finite_values,
        )

        def write_rows(all_values: Tensor, values: Tensor) -> Tensor:
            return all_values.index_copy_(0, indices, values)

        self.rows.outcome.map_tensors(write_rows, outcome)
        self.rows.oracle_state.map_tensors(write_rows, oracle_state)


@dataclass(frozen=True, kw_only=True)
class MultiRunAttack(BudgetAttack):
    """A fixed-budget attack that consists of runs of `RunSolver`s. Only `epsilon` varies within a batch."""

    norm: BallNorm = define_setting("linf", doc="The norm of the budget: `linf`, `l2` or `l1`")  # type: ignore[assignment]

    @abstractmethod
    def run_sequence(self, sequence: RunSequence) -> None:
        """Apply this attack's runs to the rows of `sequence` that are not done."""

    def run_rows(
        self, rows: RowState[Any], oracle: Oracle, batch_size: int, progress: ProgressCallback | None
    ) -> RowState[Any]:
        sequence = RunSequence(rows, self, oracle, batch_size, progress)
        self.run_sequence(sequence)
        return sequence.rows

    def wrap_oracle(self, oracle: Oracle) -> Oracle:
        return replace(oracle, eot_sample_count=getattr(self, "eot_samples", None) if oracle.is_randomized else None)

    def is_weakened_by_quantization(self, levels: int) -> bool:
        # Robust accuracy is defined on floats, and the worst case can lie between the grid points.
        return True

    def quantize_solutions(self, rows: RowState[Any], oracle: Oracle, levels: int, batch_size: int) -> RowState[Any]:
        # The runs evaluate only quantized images.
        return rows

    def _reject_solver_hook(self, *arguments: Any) -> NoReturn:
        raise TypeError(f"{self.name} has no single solver; its runs implement the solver hooks")

    initialize_state = create_query = update_state = _reject_solver_hook  # type: ignore[assignment]
