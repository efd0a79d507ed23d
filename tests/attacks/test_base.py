"""The contract of `Attack`: typed state, a pure update, declared access and cost, and a separate evaluator."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pytest
import torch

import attacks
from attacks import Ensemble, InputError, MinNorm, solve
from attacks.algorithms.fixed_budget.base import BudgetAttack
from attacks.base import AttackProperties
from attacks.core.goals import create_goal
from attacks.geometry.linf import compute_linf_bounds, take_signed_step
from attacks.models.oracle import Query
from attacks.runtime.quantization_repair import RepairSolver
from tests.attacks.compilation import assert_update_compiles
from tests.attacks.table import (
    ATTACK_TABLE,
    create_problem,
    parametrize_single_solver_attacks,
)
from tests.linear_models import create_affine_model, create_center_batch, create_linear_model, create_test_problem


@dataclass(frozen=True, kw_only=True)
class SingleStepAttack(BudgetAttack):
    """Takes one signed step towards `class_index`, whatever the goal of the row."""

    name: ClassVar[str] = "single_step"
    class_index: int = 1

    def estimate_step_count(self):
        return 1

    def initialize_state(self, rows, oracle):
        return rows

    def create_query(self, state):
        labels = state.inputs.goal.labels
        return Query(
            state.inputs.clean_images, loss_goal=create_goal(labels, torch.full_like(labels, self.class_index))
        )

    def update_state(self, state, logits, gradient):
        epsilon = state.parameters.epsilon[:, None]
        bounds = compute_linf_bounds(state.inputs.clean_images, epsilon)
        images = take_signed_step(state.inputs.clean_images, gradient, epsilon, *bounds)
        all_rows = torch.ones_like(state.outcome.is_done)
        outcome = replace(state.outcome, best_images=images, has_solution=all_rows, is_done=all_rows)
        return replace(state, outcome=outcome)


def create_three_class_model():
    """From (0.5, 0.5), class 1 is reached by increasing the first pixel, and class 2 by increasing the second."""
    return create_affine_model([[0, 0], [1, 0], [0, 1]], [0, -0.6, -0.7])


@pytest.mark.parametrize("setting_name", ["target", "targets", "label", "seed", "outcome", "inputs"])
def test_subclass_setting_does_not_overwrite_the_state(setting_name):
    namespace = {"__annotations__": {setting_name: int}, setting_name: 2}
    subclass = dataclass(frozen=True, kw_only=True)(type("Subclass", (attacks.PGD,), namespace))
    arguments = create_test_problem()
    assert torch.equal(subclass(steps=5)(*arguments).images, attacks.PGD(steps=5)(*arguments).images)


@pytest.mark.parametrize("hook_name", ["step", "start", "most_steps"])
def test_subclass_that_overrides_a_renamed_hook_is_rejected(hook_name):
    with pytest.raises(InputError, match=f"{hook_name}.*renamed"):
        type("Subclass", (attacks.PGD,), {hook_name: lambda self: None})


@pytest.mark.parametrize("fusion", ["logits", "every"])
def test_solver_target_is_separate_from_the_goal(fusion):
    model = Ensemble([create_three_class_model(), create_three_class_model()], fusion=fusion)
    images, labels = create_center_batch()
    result = SingleStepAttack(class_index=2)(model, images, labels)
    assert result.images.flatten().tolist() == pytest.approx([0.5, 0.8])
    assert result.margin.item() == pytest.approx(0.1)
    assert SingleStepAttack(class_index=2)(model, images, labels, torch.tensor([1])).status == ["failed"]


def test_settings_that_are_not_row_parameters_do_not_share_a_batch():
    images, labels = create_center_batch()
    cells = [SingleStepAttack(class_index=1), SingleStepAttack(class_index=2)]
    result = solve(create_three_class_model(), cells, images[[0, 0]], labels[[0, 0]])
    assert result.images.flatten().tolist() == pytest.approx([0.8, 0.5, 0.5, 0.8])


def test_attack_with_score_access_never_requests_a_gradient():
    class BrighteningAttack(SingleStepAttack):
        model_access = "scores"

        def create_query(self, state):
            return Query(state.inputs.clean_images, loss=None)

        def update_state(self, state, logits, gradient):
            return super().update_state(state, logits, torch.ones_like(state.inputs.clean_images))

    def call_numpy_model(images):
        return create_linear_model()(torch.from_numpy(images.numpy()))

    result = BrighteningAttack()(call_numpy_model, *create_center_batch())
    assert (result.status, result.backward_passes.item()) == (["success"], 0)
    assert BrighteningAttack().estimate_cost().backward_pass_count == 0


@pytest.mark.parametrize(
    "attack",
    [
        MinNorm(steps=20),
        MinNorm(steps=20, diversity=0.5),
        attacks.IFGM(epsilon=0.01, steps=20),
        attacks.EAD(steps=20, search_steps=2, beta=0),
        attacks.LBFGS(steps=10, search_steps=2),
        attacks.FGS(largest_epsilon=0.05),
    ],
    ids=lambda attack: attack.name,
)
def test_estimated_cost_matches_a_row_that_does_not_stop_early(attack):
    result = attack(create_linear_model(), *create_center_batch())
    cost = attack.estimate_cost()
    # Initialization adds up to two passes.
    assert 0 <= result.forward_passes.item() - cost.forward_pass_count <= 2
    assert 0 <= result.backward_passes.item() - cost.backward_pass_count <= 2


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (MinNorm(), AttackProperties(requires_margin=False)),
        (MinNorm(clean_share=0.1), AttackProperties(requires_margin=True)),
        (attacks.EAD(kappa=1), AttackProperties(requires_margin=True, constant_update_count=8)),
        (attacks.LBFGS(), AttackProperties(False, constant_weights_distance=True, constant_update_count=13)),
        (attacks.IGS(largest_epsilon=0.2), AttackProperties(requires_margin=False, search_limit=0.2)),
    ],
)
def test_properties_are_derived_from_the_settings(attack, expected):
    assert attack.get_properties() == expected


def test_evaluation_model_decides_success():
    surrogate = create_linear_model()
    shifted_model = create_affine_model([[0, 0], [3, 4]], [0, -4.5])
    result = attacks.FGSM(epsilon=0.1)(surrogate, *create_center_batch(), evaluation_model=shifted_model)
    assert result.status == ["failed"]
    assert (result.clean_margin.item(), result.margin.item()) == pytest.approx((-1.0, -0.3))


def test_search_can_use_a_lower_precision_than_the_evaluator():
    model, *arguments = create_test_problem()

    def call_in_bfloat16(images):
        with torch.autocast("cpu", torch.bfloat16):
            return model(images)

    result = MinNorm(kappa=1, steps=30)(call_in_bfloat16, *arguments, evaluation_model=model)
    verdict = attacks.judge(model, result.images, *arguments[1:])
    assert result.success.any()
    assert torch.allclose(result.margin[result.success], verdict.margin[result.success], atol=1e-5)


def test_evaluation_model_with_a_different_class_count_is_rejected():
    with pytest.raises(InputError, match="model has 2 classes, but evaluation_model has 3"):
        MinNorm()(create_linear_model(), *create_center_batch(), evaluation_model=create_three_class_model())


@parametrize_single_solver_attacks
def test_update_is_pure_and_compiles_without_a_graph_break(attack, monkeypatch):
    if attack.name == "pgd":
        attack = replace(attack, stop_early=True)
    assert_update_compiles(type(attack), "update_state", lambda: attack(*create_problem(attack, 2)), monkeypatch)


def test_ead_update_search_compiles(monkeypatch):
    attack = ATTACK_TABLE["ead"]
    assert_update_compiles(attacks.EAD, "update_search", lambda: attack(*create_test_problem(2)), monkeypatch)


@pytest.mark.parametrize("norm", ["linf", "l0"])
def test_quantization_repair_compiles(norm, monkeypatch):
    attack = MinNorm(norm=norm, steps=20)
    assert_update_compiles(
        RepairSolver, "update_state", lambda: attack(*create_test_problem(2), levels=256), monkeypatch
    )
