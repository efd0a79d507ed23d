"""Every attack at a small size, for the checks that they share."""

import pytest
import torch

import attacks
from attacks.algorithms.fixed_budget.runs import MultiRunAttack
from tests.linear_models import create_test_problem

SEARCH_SETTINGS = {"search_steps": 4, "initial_c": 0.1, "steps": 40, "step_size": 0.05, "abort_early": True}
ATTACK_TABLE = {
    **{f"minnorm-{norm}": attacks.MinNorm(norm=norm, steps=60) for norm in ("l2", "l1", "linf", "l0")},
    "minnorm-elastic": attacks.MinNorm(norm="elastic", beta=0.01, steps=60),
    "cw_l2": attacks.CarliniWagnerL2(**SEARCH_SETTINGS),
    "cw_l0": attacks.CarliniWagnerL0(initial_c=0.75, largest_c=200, steps=30, step_size=0.2),
    "cw_linf": attacks.CarliniWagnerLinf(initial_c=0.5, largest_c=10, steps=40, step_size=0.05, abort_early=True),
    "ead": attacks.EAD(**SEARCH_SETTINGS),
    "lbfgs": attacks.LBFGS(search_steps=5, steps=20, initial_c=10),
    "deepfool": attacks.DeepFool(),
    "jsma": attacks.JSMA(),
    "jsma-f": attacks.JSMA(outputs="probabilities"),
    "fgs": attacks.FGS(),
    "igs": attacks.IGS(step_size=0.02, extra_steps=3),
    "pgd": attacks.PGD(epsilon=0.3, steps=10),
    "pgd-l2-restarts": attacks.PGD(norm="l2", epsilon=2, steps=10, restarts=2, loss="margin", momentum=0.5),
    "maxmargin": attacks.MaxMargin(epsilon=0.3),
    "maxmargin-l2": attacks.MaxMargin(norm="l2", epsilon=2),
    "apgd": attacks.APGD(epsilon=0.3, steps=10),
    "apgd-l1": attacks.APGD(norm="l1", epsilon=12, steps=20, loss="targeted_dlr", target_count=2),
    "fab": attacks.FAB(epsilon=0.3, steps=10, target_count=2),
    "square": attacks.Square(epsilon=0.3, queries=150),
    "autoattack": attacks.AutoAttack(epsilon=0.3),
    # tests/attacks/algorithms/test_transfer.py covers the other methods.
    "transfer": attacks.Transfer(epsilon=0.3, method="ni"),
    "ifgm": attacks.IFGM(epsilon=0.3, steps=10),
    "fgsm": attacks.FGSM(epsilon=0.3),
}

# A value that differs from the table's, for each setting that is not a choice between two values.
ALTERNATIVE_VALUES = {
    "kappa": 1.0,
    "beta": 0.03,
    "epsilon": 0.1,
    "largest_epsilon": 0.03,
    "search_steps": 2,
    "initial_c": 0.7,
    "largest_c": 0.8,
    "steps": 1,
    "extra_steps": 0,
    "step_size": 0.013,
    "overshoot": 0.1,
    "restarts": 3,
    "momentum": 0.9,
    "method": "si",
    "clean_share": 0.5,
    "diversity": 0.7,
    "smoothing": 1.0,
    "objective": "f5",
    "box": "projected",
    "rule": "l1",
}


def create_problem(attack, image_count=7):
    """Return `create_test_problem`, without targets for an attack that has no targeted form."""
    model, images, labels, targets = create_test_problem(image_count)
    return model, images, labels, None if attack.name == "deepfool" else targets


def select_targets(targets, indices):
    return None if targets is None else targets[indices]


def get_result_tensors(result):
    return {name: value for name, value in vars(result).items() if isinstance(value, torch.Tensor)}


def is_single_solver_attack(attack):
    return not isinstance(attack, MultiRunAttack)


def parametrize_attacks(predicate):
    selected_attacks = {name: attack for name, attack in ATTACK_TABLE.items() if predicate(attack)}
    return pytest.mark.parametrize("attack", selected_attacks.values(), ids=selected_attacks)


parametrize_all_attacks = parametrize_attacks(lambda attack: True)
parametrize_minimum_norm_attacks = parametrize_attacks(lambda attack: not attack.has_fixed_budget)
# tests/attacks/algorithms/test_multi_run_attacks.py has the corresponding checks for the other attacks.
parametrize_single_solver_attacks = parametrize_attacks(is_single_solver_attack)
parametrize_linf_budget_attacks = parametrize_attacks(
    lambda attack: is_single_solver_attack(attack) and attack.has_fixed_budget and attack.norm == "linf"
)
# For behaviour that the runner implements once: a minimum-norm solver, a search on c, and a fixed-budget attack.
parametrize_runner_attacks = parametrize_attacks(
    lambda attack: attack in (ATTACK_TABLE["minnorm-l2"], ATTACK_TABLE["lbfgs"], ATTACK_TABLE["pgd"])
)
