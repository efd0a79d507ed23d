"""The objectives, the binary search on c and the skipped model passes of `cw_l2`, `ead` and `lbfgs`."""

import math
from dataclasses import replace

import pytest
import torch

import attacks
from attacks import CarliniWagnerL2, solve
from attacks.algorithms.minimum_norm.ead import compute_learning_rate
from attacks.algorithms.minimum_norm.objectives import compute_objective
from attacks.core.goals import create_goal
from tests.attacks.table import (
    ATTACK_TABLE,
    get_result_tensors,
)
from tests.linear_models import create_center_batch, create_linear_model, create_test_problem


class CountingModel:
    def __init__(self, model):
        self.model = model
        self.image_count = 0

    def __call__(self, images):
        self.image_count += len(images)
        return self.model(images)


def test_objectives_match_closed_form_values():
    logits = torch.tensor([[0.6, 0.3, 0.1]]).log()
    goal = create_goal(torch.tensor([0]), torch.tensor([1]))
    expected = {
        "f1": -math.log(0.3) - 1,
        "f2": 0.3,
        "f3": math.log(1 + math.exp(0.3)) - math.log(2),
        "f4": 0.2,
        "f5": -math.log(0.6),
        "f6": math.log(2),
        "f7": math.log(1.5),
    }
    actual = {name: compute_objective(logits, goal, name, torch.zeros(1)).item() for name in expected}
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["f1", "f2", "f3", "f4", "f5", "f6", "f7"])
def test_every_objective_reaches_kappa(name):
    result = attacks.CarliniWagnerL2(objective=name, kappa=0.5, steps=200, initial_c=0.1, search_steps=5)(
        create_linear_model(), *create_center_batch()
    )
    assert result.l2.item() == pytest.approx(0.2, rel=0.05)


def test_ead_learning_rate_decays_as_published():
    learning_rate = compute_learning_rate(torch.tensor([0.01]), torch.tensor([750]), torch.tensor([1000]))
    assert learning_rate.item() == pytest.approx(0.005)


def test_search_multiplies_c_by_ten_then_bisects():
    # The optimum needs c above 0.04: 0.001 and 0.01 fail, and 0.1 succeeds.
    results = [
        CarliniWagnerL2(search_steps=search_steps, steps=200)(create_linear_model(), *create_center_batch())
        for search_steps in (2, 3, 4)
    ]
    assert [result.status[0] for result in results] == ["failed", "success", "success"]
    assert [result.c.item() for result in results[:2]] == pytest.approx([0.01, 0.1])
    # The fourth value is halfway between the last failure and the first success.
    assert results[2].c.item() == pytest.approx(0.055)


@pytest.mark.parametrize("name", ["cw_l2", "ead", "lbfgs"])
@pytest.mark.parametrize("search_lengths", [(3, 1, 5, 3), (2, 9, 10, 11)])
def test_prefix_sharing_saves_passes_and_preserves_results(name, search_lengths):
    model, images, labels, targets = create_test_problem(4)
    model, images = model.double(), images.double()
    # The first image needs no perturbation.
    labels[0], targets[0] = targets[0].item(), labels[0].item()
    cells = [
        replace(ATTACK_TABLE[name], steps=10, search_steps=search_steps, kappa=kappa)
        for search_steps in search_lengths
        for kappa in (0, 0.5)
    ]
    indices = torch.arange(4).repeat(len(cells))
    row_attacks = [cell for cell in cells for _ in range(4)]
    combined_model = CountingModel(model)
    arguments = (images[indices], labels[indices], targets[indices])
    combined_result = solve(combined_model, row_attacks, *arguments, levels=256, batch_size=5)

    separate_model = CountingModel(model)
    for cell_index, cell in enumerate(cells):
        for field_name, expected in get_result_tensors(
            cell(separate_model, images, labels, targets, levels=256)
        ).items():
            actual = getattr(combined_result, field_name).split(4)[cell_index]
            assert torch.allclose(actual, expected, equal_nan=True), field_name
    assert combined_model.image_count < 0.75 * separate_model.image_count


def test_searches_with_restarts_do_not_share_prefixes():
    model, images, labels, targets = create_test_problem(1)
    model, images = model.double(), images.double()
    cells = [
        replace(ATTACK_TABLE["cw_l2"], search_steps=search_steps, restarts=restart_count)
        for search_steps in (2, 4)
        for restart_count in (1, 2)
    ]
    indices = [0] * len(cells)
    combined_result = solve(model, cells, images[indices], labels[indices], targets[indices])
    expected_images = torch.cat([cell(model, images, labels, targets).images for cell in cells])
    assert torch.allclose(combined_result.images, expected_images)


def test_error_after_a_shared_prefix_affects_only_longer_searches():
    def call_non_finite_model(images):
        return torch.where(images.flatten(1)[:, :1] > 0.53, torch.nan, create_linear_model()(images))

    cells = [attacks.CarliniWagnerL2(search_steps=search_steps, steps=100) for search_steps in (1, 4, 6)]
    images, labels = create_center_batch()
    assert solve(call_non_finite_model, cells, images[[0] * 3], labels[[0] * 3]).status == ["failed", "error", "error"]


def test_ead_skips_a_constant_that_cannot_exceed_the_threshold():
    result = attacks.EAD(beta=0.01, search_steps=3)(create_linear_model(), *create_center_batch())
    assert (result.status, result.backward_passes.item()) == (["failed"], 4)
    assert result.c.item() == pytest.approx(0.1)


def test_inactive_hinge_needs_no_backward_pass():
    result = attacks.CarliniWagnerL2(search_steps=1, initial_c=10, abort_early=False)(
        create_linear_model(), *create_center_batch()
    )
    assert result.success.item()
    assert result.backward_passes.item() < 200
    assert result.forward_passes.item() > 1000


def test_restart_never_increases_the_distance():
    arguments = create_test_problem(20)
    attack = CarliniWagnerL2(steps=30, initial_c=1, search_steps=3)
    single_run_distances = attack(*arguments).l2
    restarted_distances = replace(attack, restarts=2)(*arguments).l2
    assert not (restarted_distances > single_run_distances).any()
    assert (restarted_distances < single_run_distances).any()
