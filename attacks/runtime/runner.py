"""From images and attacks to results: validate, group, attack, quantize and evaluate."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attacks.core.errors import InputError
from attacks.core.goals import UNTARGETED, Goal
from attacks.core.logits import average_member_logits
from attacks.core.random_numbers import compute_row_seeds
from attacks.core.records import TensorRecord, select_by_row
from attacks.core.state import RowState, create_rows, merge_rows
from attacks.evaluation import Verdict, check_inputs, compute_distances, compute_output, create_verdict
from attacks.models.batch_size import choose_attack_batch_size, retry_with_smaller_batch
from attacks.models.classifier import Model, find_classifiers
from attacks.models.cpu_kernels import enable_cpu_kernels
from attacks.models.layer_chain import record_layer_chain
from attacks.models.oracle import Oracle
from attacks.models.precision import (
    COMPARISON_ROW_COUNT,
    Precision,
    ReducedPrecision,
    check_precision,
    choose_reduced_precision,
    create_float32_model,
)
from attacks.models.validation import check_background_class, use_classifier, use_gradients
from attacks.runtime.float32_finish import find_inconclusive_rows, replace_repeated_rows
from attacks.runtime.fused_update import use_work_plan
from attacks.runtime.randomized_models import attack_randomized_model
from attacks.runtime.result import Result
from attacks.runtime.solver import ProgressCallback, RunnableAttack

logger = logging.getLogger(__name__)


def solve(
    model: Model,
    attacks: Sequence[RunnableAttack],
    images: Tensor,
    labels: Tensor,
    targets: Tensor | None = None,
    *,
    seeds: Sequence[int] | None = None,
    levels: int | None = None,
    batch_size: int | None = None,
    progress: ProgressCallback | None = None,
    evaluation_model: Model | None = None,
    precision: Precision = "auto",
    planned_row_count: int | None = None,
) -> Result:
    """Run a separate attack on each image. Rows whose attacks differ only in numeric settings share batches.

    Args:
        model: The model that the attacks query. It maps images to logits.
        attacks: One attack per image.
        images: Floats in [0, 1] on the model's device, with shape (row_count, ...).
        labels: Class indices, with shape (row_count,).
        targets: Class indices, where -1 marks an untargeted row. By default all rows are untargeted.
        seeds: One seed per image, by default 0.
        levels: Quantize the examples to this many levels; 256 is 8 bits. By default they remain floats.
        batch_size: Rows per step. By default it is estimated from the model's memory use.
        progress: Called after each block of steps with the number of rows times the number of steps.
        evaluation_model: The model that decides success, if `model` is a surrogate or has a lower precision.
        precision: Of the search: `float32`, `tf32`, `float16` or `bfloat16`. `auto` is float32 on a CPU, and on a GPU
            the fastest that agrees with float32 on these images. Success is always decided in float32.
        planned_row_count: The number of rows like these that this process will attack in all its calls, by default
            only these. On a GPU, it decides whether the time to compile the solver's update is amortized.

    Returns:
        The example, status, distances and cost of each row.

    Raises:
        InputError: An argument or a model is invalid, or an attack does not support the images or the goal.
    """
    if not len(images) or len(attacks) != len(images):
        raise InputError(f"there must be one attack for each of 1 or more images, got {len(attacks)} for {len(images)}")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size must be at least 1, got {batch_size}")
    check_precision(precision)
    images, goal = check_inputs(images, labels, targets)
    _check_attacks(attacks, images, goal, levels)
    raise_malloc_trim_threshold()

    with ExitStack() as stack:
        search_classifier = evaluation_classifier = stack.enter_context(use_classifier(model, images))
        stack.enter_context(use_gradients(search_classifier, images))
        if evaluation_model is not None:
            evaluation_classifier = stack.enter_context(use_classifier(evaluation_model, images))
        batch_size = choose_attack_batch_size(search_classifier, images, batch_size)

        clean_output = compute_output(evaluation_classifier, images, batch_size)
        clean_verdict = create_verdict(clean_output, goal)
        class_count = average_member_logits(clean_output).shape[1]
        check_background_class(clean_verdict.prediction, goal.labels, class_count)
        if evaluation_model is not None:
            _check_class_count(search_classifier, images, class_count)

        row_seeds = compute_row_seeds(images, goal.targets, seeds or [0] * len(images))
        initial_rows = create_rows(images, goal, row_seeds, has_non_finite_values=~clean_verdict.finite)
        fast_model = enable_cpu_kernels(search_classifier, images)
        oracle = Oracle(fast_model, class_count, levels, _is_randomized(search_classifier), module=search_classifier)
        oracle = replace(oracle, layer_chain=record_layer_chain(search_classifier, images))
        call_count = max((planned_row_count or 0) / len(images), 1)
        search = _Search(oracle, batch_size, progress, call_count)
        if oracle.is_randomized or _is_randomized(evaluation_classifier):
            if precision not in ("auto", "float32"):
                logger.info("Not searching in %s: the model is randomized", precision)
        elif any(attack.supports_reduced_precision for attack in set(attacks)):
            choose_precision = partial(choose_reduced_precision, search_classifier, images, goal, precision)
            reduced_precision = retry_with_smaller_batch(choose_precision, min(COMPARISON_ROW_COUNT, batch_size))
            search = replace(search, reduced_precision=reduced_precision)

        if _is_randomized(evaluation_classifier):
            rows = attack_randomized_model(search.run_attacks, attacks, initial_rows, evaluation_classifier)
        else:
            rows = search.run_attacks(attacks, initial_rows)
        verdict = _evaluate_rows(evaluation_classifier, rows, batch_size)
        precisions = [str(images.dtype).removeprefix("torch.")] * len(images)
        if search.reduced_precision:
            # Selecting rows by the verdict of another model would let the attack query that model.
            own_verdict = verdict if evaluation_model is None else _evaluate_rows(search_classifier, rows, batch_size)
            rows, precisions, has_changed = _repeat_inconclusive_rows(
                search, search.reduced_precision, attacks, initial_rows, rows, own_verdict
            )
            if has_changed:
                verdict = _evaluate_rows(evaluation_classifier, rows, batch_size)
    return _create_result(attacks, rows, clean_verdict, verdict, precisions)


def raise_malloc_trim_threshold() -> None:
    """Stop glibc from returning each step's activations to the system, which causes page faults in the next step.

    glibc retains up to twice the size of the largest freed block below 32 MiB. This block's pages are never written.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _check_attacks(attacks: Sequence[RunnableAttack], images: Tensor, goal: Goal, levels: int | None) -> None:
    for attack, is_targeted in set(zip(attacks, (goal.targets != UNTARGETED).tolist(), strict=True)):
        if levels is not None:
            attack.check_levels(levels)
        attack.check_task(tuple(images.shape[1:]), is_targeted)


def _check_class_count(search_classifier: Model, images: Tensor, expected_count: int) -> None:
    class_count = average_member_logits(compute_output(search_classifier, images[:1])).shape[1]
    if class_count != expected_count:
        raise InputError(f"model has {class_count} classes, but evaluation_model has {expected_count}")


def _is_randomized(model: nn.Module) -> bool:
    return any(classifier.draws for classifier in find_classifiers(model))


def _evaluate_rows(classifier: Model, rows: RowState[Any], batch_size: int) -> Verdict:
    images = rows.outcome.best_images.reshape(-1, *rows.inputs.image_shape)
    return create_verdict(compute_output(classifier, images, batch_size), rows.inputs.goal)


def _find_attackable_rows(rows: RowState[Any]) -> Tensor:
    return (rows.inputs.goal.labels != rows.inputs.goal.targets) & ~rows.oracle_state.has_non_finite_values


@dataclass(frozen=True)
class _Search:
    """How one call runs its attacks. The process is expected to make `call_count` similar calls."""

    oracle: Oracle
    batch_size: int
    progress: ProgressCallback | None
    call_count: float
    reduced_precision: ReducedPrecision | None = None

    def run_attacks(self, attacks: Sequence[RunnableAttack], rows: RowState[Any]) -> RowState[Any]:
        """Run `attacks[i]` on the row whose `row_indices` value is i, in groups that can share a batch."""
        row_attacks = [attacks[row_index] for row_index in rows.row_indices.tolist()]
        batch_keys = {attack: (attack.batch_key, self.uses_reduced_precision(attack)) for attack in set(row_attacks)}
        step_counts = {attack: attack.estimate_step_count() for attack in batch_keys}
        is_targeted = (rows.inputs.goal.targets != UNTARGETED).tolist()
        is_attackable = _find_attackable_rows(rows)
        groups = defaultdict(list)
        for index in is_attackable.nonzero()[:, 0].tolist():
            groups[batch_keys[row_attacks[index]], is_targeted[index]].append(index)

        finished_groups = [rows[~is_attackable]]
        for indices in groups.values():
            group_attacks = [row_attacks[index] for index in indices]
            group = rows[torch.tensor(indices, device=rows.row_indices.device)]
            group = replace(group, parameters=create_parameters(group_attacks, group.inputs.clean_images))
            run_group = partial(self._run_group, group_attacks[0], group)
            with use_work_plan(group_attacks[0], self.call_count * sum(map(step_counts.__getitem__, group_attacks))):
                group = retry_with_smaller_batch(run_group, min(self.batch_size, len(group)))
            finished_groups.append(replace(group, parameters=rows.parameters))
        return merge_rows(finished_groups)

    def uses_reduced_precision(self, attack: RunnableAttack) -> bool:
        """Return whether the search of `attack` runs below float32."""
        return self.reduced_precision is not None and attack.supports_reduced_precision

    def _run_group(self, attack: RunnableAttack, rows: RowState[Any], batch_size: int) -> RowState[Any]:
        oracle = self.oracle
        if self.reduced_precision and attack.supports_reduced_precision:
            margin_error = self.reduced_precision.margin_error
            with self.reduced_precision.use_model(oracle.module or oracle.model) as model:
                float32_model = create_float32_model(oracle.model)
                reduced_oracle = replace(
                    oracle, model=model, margin_error=margin_error, float32_model=float32_model, layer_chain=None
                )
                rows = attack.run_rows(rows, attack.wrap_oracle(reduced_oracle), batch_size, self.progress)
            rows = attack.finish_solutions(rows, oracle, margin_error, batch_size)
        else:
            rows = attack.run_rows(rows, attack.wrap_oracle(oracle), batch_size, self.progress)
        return attack.quantize_solutions(rows, oracle, oracle.levels, batch_size) if oracle.levels else rows


def _repeat_inconclusive_rows(
    search: _Search,
    precision: ReducedPrecision,
    attacks: Sequence[RunnableAttack],
    initial_rows: RowState[Any],
    rows: RowState[Any],
    verdict: Verdict,
) -> tuple[RowState[Any], list[str], bool]:
    """Repeat in float32 the rows whose failure `precision` may have caused.

    Returns:
        The rows, the precision of each, and whether any row was repeated.
    """
    is_reduced_by_attack = {attack: search.uses_reduced_precision(attack) for attack in set(attacks)}
    is_reduced = rows.outcome.is_done.new_tensor([is_reduced_by_attack[attack] for attack in attacks])
    is_reduced &= _find_attackable_rows(initial_rows)
    kappas, has_fixed_budget = _get_success_criteria(attacks, rows)
    is_repeated = is_reduced & find_inconclusive_rows(rows, verdict, kappas, has_fixed_budget, precision.margin_error)
    if repeated_count := int(is_repeated.sum()):
        logger.info("Repeating %d of %d rows in float32: inconclusive in %s", repeated_count, len(rows), precision.name)
        repeated_rows = replace(search, reduced_precision=None).run_attacks(attacks, initial_rows[is_repeated])
        rows = replace_repeated_rows(rows, repeated_rows, is_repeated)
    precisions = [precision.name if is_kept else "float32" for is_kept in (is_reduced & ~is_repeated).tolist()]
    return rows, precisions, repeated_count > 0


def _get_success_criteria(attacks: Sequence[RunnableAttack], rows: RowState[Any]) -> tuple[Tensor, Tensor]:
    """Return each row's kappa, and whether its attack has a fixed budget."""
    kappas = rows.inputs.clean_images.new_tensor([attack.required_margin for attack in attacks])
    return kappas, torch.tensor([attack.has_fixed_budget for attack in attacks], device=kappas.device)


def create_parameters(attacks: Sequence[RunnableAttack], images: Tensor) -> TensorRecord:
    """Return the `parameter_type` record with one row per attack. Floats have the type of `images`."""
    values_by_attack = {attack: attack.get_row_parameters() for attack in set(attacks)}
    row_values = [values_by_attack[attack] for attack in attacks]
    parameter_type = attacks[0].parameter_type
    tensors = {}
    for parameter in fields(parameter_type):
        values = [parameters[parameter.name] for parameters in row_values]
        dtype = images.dtype if isinstance(values[0], float) else None
        tensors[parameter.name] = torch.tensor(values, dtype=dtype, device=images.device)
    return parameter_type(**tensors)


def _get_stages(attacks: Sequence[RunnableAttack], stage_indices: Tensor) -> list[str | None]:
    names_by_attack = {attack: dict(enumerate(attack.get_stage_names())) for attack in set(attacks)}
    return [names_by_attack[attack].get(index) for attack, index in zip(attacks, stage_indices.tolist(), strict=True)]


def _create_result(
    attacks: Sequence[RunnableAttack],
    rows: RowState[Any],
    clean_verdict: Verdict,
    verdict: Verdict,
    precisions: list[str],
) -> Result:
    inputs = rows.inputs
    is_skipped = inputs.goal.labels == inputs.goal.targets
    has_error = (rows.oracle_state.has_non_finite_values | ~verdict.finite) & ~is_skipped
    kappas, has_fixed_budget = _get_success_criteria(attacks, rows)
    is_success = rows.outcome.has_solution & verdict.meets(kappas) & ~has_error
    has_image = is_success | (has_fixed_budget & ~is_skipped & ~has_error)

    batch_shape = (len(rows), *inputs.image_shape)
    images = select_by_row(has_image, rows.outcome.best_images, inputs.clean_images).reshape(batch_shape)
    measurements = compute_distances(images, inputs.clean_images.reshape(batch_shape)) | {"margin": verdict.margin}
    return Result(
        images=images,
        has_image=has_image,
        success=is_success,
        skipped=is_skipped,
        error=has_error,
        clean_margin=clean_verdict.margin,
        c=rows.outcome.constant,
        gradient_vanished=rows.outcome.has_vanished_gradient & ~is_success & ~has_error,
        forward_passes=rows.oracle_state.forward_pass_count,
        backward_passes=rows.oracle_state.backward_pass_count,
        stage=_get_stages(attacks, rows.outcome.stage_index.masked_fill(~is_success, -1)),
        precision=precisions,
        **{name: values.masked_fill(~has_image, torch.nan) for name, values in measurements.items()},
    )
