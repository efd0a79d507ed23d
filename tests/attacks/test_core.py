"""Margins, ties and random numbers."""

import pytest
import torch

from attacks import judge
from attacks.core.goals import create_goal
from attacks.core.losses import compute_margin
from attacks.core.random_numbers import sample_counter_based_uniform
from attacks.geometry.l2 import sample_l2_ball
from tests.linear_models import create_images, create_linear_model


def test_margin_is_correct_for_negative_logits():
    logits = torch.tensor([[-1.0, -3.0, -5.0]])
    goals = [create_goal(torch.tensor([0]), torch.tensor([target])) for target in (-1, 1, 2)]
    assert [compute_margin(logits, goal).item() for goal in goals] == [-2, -2, -4]


def test_tie_is_not_a_success():
    verdict = judge(create_linear_model(), create_images((0, 1)), torch.tensor([1]), torch.tensor([0]))
    assert verdict.margin.item() == 0
    assert not (verdict.fooled | verdict.hit_target | verdict.meets(torch.zeros(1))).any()


def test_samples_are_uniform():
    samples = sample_counter_based_uniform(torch.arange(100) * 10**15, torch.arange(100) % 7, 40)
    assert samples.histc(10, 0, 1).tolist() == pytest.approx([400] * 10, rel=0.15)
    radii = sample_l2_ball(torch.arange(2000), torch.zeros(1, 2)).norm(dim=1)
    assert radii.max() <= 1
    assert (radii < 0.5).double().mean() == pytest.approx(0.25, abs=0.03)
