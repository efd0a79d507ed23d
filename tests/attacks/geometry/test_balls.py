"""Projections and minimum-norm moves, against solutions by bisection."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attacks.geometry.balls import BALLS


def sample_problem(seed, feature_count):
    generator = torch.Generator().manual_seed(seed)
    clean_images = (1.4 * torch.rand(3, feature_count, generator=generator) - 0.2).clamp(0, 1).double()
    return clean_images, torch.randn(3, feature_count, generator=generator).double()


@pytest.mark.parametrize("norm", BALLS)
@given(seed=st.integers(0, 10**6), feature_count=st.integers(1, 200), radius=st.floats(0, 5))
def test_projection_is_feasible_and_idempotent(norm, seed, feature_count, radius):
    clean_images, noise = sample_problem(seed, feature_count)
    radii = torch.full((3,), radius, dtype=torch.float64)
    images = BALLS[norm].project(clean_images + noise, clean_images, radii)
    assert (BALLS[norm].compute_norm(images - clean_images) <= radius + 1e-9).all()
    assert torch.equal(images, images.clamp(0, 1))
    assert torch.allclose(BALLS[norm].project(images, clean_images, radii), images, atol=1e-9)


@given(seed=st.integers(0, 10**6), feature_count=st.integers(1, 200), radius=st.floats(0.01, 20))
def test_l1_projection_is_the_soft_threshold_within_the_box(seed, feature_count, radius):
    clean_images, noise = sample_problem(seed, feature_count)
    lower_threshold = torch.zeros(3, 1, dtype=torch.float64)
    for index in range(50):
        threshold = lower_threshold + 8 / 2**index
        expected = (clean_images + noise - noise.clamp(-threshold, threshold)).clamp(0, 1)
        is_outside = (expected - clean_images).abs().sum(1, keepdim=True) > radius
        lower_threshold = torch.where(is_outside, threshold, lower_threshold)
    images = BALLS["l1"].project(clean_images + noise, clean_images, torch.full((3,), radius, dtype=torch.float64))
    assert torch.allclose(images, expected, atol=1e-3)


@pytest.mark.parametrize("norm", BALLS)
@given(seed=st.integers(0, 10**6), gain=st.floats(-3, 3))
def test_smallest_move_reaches_the_gain_within_the_box(norm, seed, gain):
    clean_images, gradient = sample_problem(seed, 100)
    move = BALLS[norm].find_smallest_move(clean_images, gradient, torch.full((3,), gain, dtype=torch.float64))
    assert (move * gradient).sum(1).tolist() == pytest.approx([gain] * 3, abs=1e-3)
    assert torch.allclose(clean_images + move, (clean_images + move).clamp(0, 1))


@pytest.mark.parametrize(("norm", "expected_move"), [("linf", [1 / 14] * 2), ("l2", [0.06, 0.08]), ("l1", [0, 0.125])])
def test_smallest_move_matches_the_closed_form(norm, expected_move):
    move = BALLS[norm].find_smallest_move(torch.full((1, 2), 0.5), torch.tensor([[3.0, 4.0]]), torch.tensor([0.5]))
    assert move[0].tolist() == pytest.approx(expected_move)
