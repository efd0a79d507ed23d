"""Attacking a randomized model so that the examples also succeed on random samples that the attack never used."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attacks.core.records import select_by_row
from attacks.core.state import RowState, merge_rows
from attacks.evaluation import evaluate_images
from attacks.models.classifier import VALIDATION_STREAMS, Model
from attacks.runtime.solver import RunnableAttack

# Runs `attacks[i]` on the row whose `row_indices` value is i.
AttackRunner = Callable[[Sequence[RunnableAttack], RowState[Any]], RowState[Any]]

# An example is accepted at this many standard deviations above kappa. A retry targets more, so that few need another.
_ACCEPTED_DEVIATION_COUNT = 2
_TARGET_DEVIATION_COUNT = 3
_MAX_RETRY_COUNT = 6


def attack_randomized_model(
    run_attacks: AttackRunner, attacks: Sequence[RunnableAttack], initial_rows: RowState[Any], classifier: Model
) -> RowState[Any]:
    """Run `attacks[i]` on row i, and repeat it with a larger margin until its success on `classifier` is reliable.

    An example at the boundary of the attack's own samples succeeds on other samples less than half of the time. So
    each example is validated on further samples, which the evaluator does not use either.
    """
    rows = run_attacks(attacks, initial_rows)
    kappas = rows.inputs.clean_images.new_tensor([attack.required_margin for attack in attacks])
    current_attacks = list(attacks)
    is_adjustable = torch.tensor([attack.increase_margin(1) != attack for attack in attacks], device=kappas.device)
    needs_validation = is_adjustable & _find_solved_rows(rows)
    for retry_index in range(_MAX_RETRY_COUNT):
        indices = needs_validation.nonzero()[:, 0]
        if not len(indices):
            break
        deviations, means = torch.std_mean(_sample_margins(rows[indices], classifier), 0)
        forward_pass_count = rows.oracle_state.forward_pass_count + len(VALIDATION_STREAMS) * needs_validation
        rows = replace(rows, oracle_state=replace(rows.oracle_state, forward_pass_count=forward_pass_count))

        # The attack overfits its samples, so only a part of each increment transfers to the validation samples.
        increments = (kappas[indices] + _TARGET_DEVIATION_COUNT * deviations - means) * 1.25**retry_index
        is_unreliable = (means - _ACCEPTED_DEVIATION_COUNT * deviations < kappas[indices]) & increments.isfinite()
        is_retried = torch.zeros_like(needs_validation)
        for index, increment in zip(indices[is_unreliable].tolist(), increments[is_unreliable].tolist(), strict=True):
            stronger_attack = current_attacks[index].increase_margin(increment)
            is_retried[index] = stronger_attack != current_attacks[index]
            current_attacks[index] = stronger_attack
        if not is_retried.any():
            break
        retried_rows = merge_rows([run_attacks(current_attacks, initial_rows[is_retried]), initial_rows[~is_retried]])
        needs_validation = _find_solved_rows(retried_rows)
        rows = _apply_retry(rows, retried_rows, needs_validation)
    return rows


def _find_solved_rows(rows: RowState[Any]) -> Tensor:
    return rows.outcome.has_solution & ~rows.oracle_state.has_non_finite_values


def _apply_retry(rows: RowState[Any], retried_rows: RowState[Any], is_improved: Tensor) -> RowState[Any]:
    """Add the passes of a retry. A row that could not reach the larger margin keeps its previous example."""
    outcome = replace(
        rows.outcome,
        best_images=select_by_row(is_improved, retried_rows.outcome.best_images, rows.outcome.best_images),
        constant=torch.where(is_improved, retried_rows.outcome.constant, rows.outcome.constant),
    )
    oracle_state = replace(
        rows.oracle_state,
        forward_pass_count=rows.oracle_state.forward_pass_count + retried_rows.oracle_state.forward_pass_count,
        backward_pass_count=rows.oracle_state.backward_pass_count + retried_rows.oracle_state.backward_pass_count,
    )
    return replace(rows, outcome=outcome, oracle_state=oracle_state)


def _sample_margins(rows: RowState[Any], classifier: Model) -> Tensor:
    """Return the margin of each row's best image on each validation stream, with shape (stream_count, batch_size)."""
    images = rows.outcome.best_images.reshape(-1, *rows.inputs.image_shape)
    goal = rows.inputs.goal
    margins = [
        evaluate_images(classifier, images, goal.labels, goal.targets, stream_index=stream_index).margin
        for stream_index in VALIDATION_STREAMS
    ]
    return torch.stack(margins)
