"""`minnorm` against optima that are known in closed form, and on defended models."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from attacks import InputError, MinNorm
from attacks.algorithms.minimum_norm.minnorm import compute_l1_weight
from attacks.algorithms.minimum_norm.minnorm_schedules import SCHEDULES
from tests.bundled_models import load_bundled_model, load_mnist
from tests.linear_models import create_affine_model, create_images, create_linear_model, create_test_problem


@given(
    seed=st.integers(0, 10**6),
    feature_count=st.integers(2, 300),
    deficit_fraction=st.floats(0.01, 0.8),
    beta=st.sampled_from([0, 0.01]),
)
def test_distance_is_optimal_with_active_box_constraints(seed, feature_count, deficit_fraction, beta):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(feature_count, generator=generator)
    image = torch.rand(1, feature_count, generator=generator)
    margin_deficit = deficit_fraction * ((weight > 0).float() - image[0]) @ weight
    model = create_affine_model(torch.stack([0 * weight, weight]), [0, -margin_deficit - image[0] @ weight])
    attack = MinNorm(norm="elastic", beta=beta) if beta else MinNorm()
    l1_weight = compute_l1_weight(torch.tensor(beta), margin_deficit / weight.norm()).item()

    # The optimum is the clamped soft threshold of a multiple of the weights. Bisect that multiple.
    lower_bound, upper_bound = 0.0, 1e4
    for _ in range(60):
        multiple = (lower_bound + upper_bound) / 2
        optimum = nn.functional.softshrink(multiple * weight, l1_weight / 2).clamp(-image[0], 1 - image[0])
        if optimum @ weight > margin_deficit:
            upper_bound = multiple
        else:
            lower_bound = multiple
    result = attack(model, image, torch.tensor([0]))
    expected_distance = optimum.square().sum() + l1_weight * optimum.abs().sum()
    assert (result.l2**2 + l1_weight * result.l1).item() == pytest.approx(expected_distance.item(), rel=0.02)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("attack", [MinNorm(), MinNorm(norm="elastic", beta=0.01)], ids=["l2", "elastic"])
def test_distances_are_invariant_to_the_logit_scale(attack, scale):
    model, images, labels, targets = create_test_problem()
    scaled_result = attack(lambda batch: scale * model(batch), images, labels, targets)
    assert torch.allclose(scaled_result.l2, attack(model, images, labels, targets).l2, rtol=0.01)


@pytest.mark.parametrize("norm", ["l0", "l1", "linf"])
def test_mean_distance_is_invariant_to_the_logit_scale(norm):
    model, images, labels, targets = create_test_problem(40)

    def compute_mean_distance(logit_scale):
        result = MinNorm(norm=norm)(lambda batch: logit_scale * model(batch), images, labels, targets)
        return getattr(result, norm).mean().item()

    expected_distance = compute_mean_distance(1)
    assert compute_mean_distance(1e3) == pytest.approx(expected_distance, rel=0.01)
    assert compute_mean_distance(1e-3) == pytest.approx(expected_distance, rel=0.01)


def test_clean_share_increases_the_required_margin():
    # The clean margins are -0.5 and -4, and each unit of margin needs 0.2 in L2.
    result = MinNorm(kappa=0.25, clean_share=0.5)(
        create_linear_model(), create_images((0.5, 0.5), (0, 0)), torch.tensor([0, 0]), levels=4096
    )
    assert result.margin.tolist() == pytest.approx([0.5, 2.25], rel=0.02)


def test_elastic_net_has_smaller_l1_and_larger_l2():
    arguments = create_test_problem()
    l2_result = MinNorm()(*arguments)
    elastic_result = MinNorm(norm="elastic", beta=0.01)(*arguments)
    assert (elastic_result.l1 < l2_result.l1).all()
    assert (elastic_result.l2 > l2_result.l2).all()


def test_beta_requires_the_elastic_norm():
    with pytest.raises(InputError, match=r"beta.*elastic"):
        MinNorm(norm="l2", beta=0.01)


@pytest.mark.parametrize("name", ["mnist-cw-a", "mnist-cw-distilled", "mnist-madry-robust"])
def test_quantized_examples_succeed_on_defended_models(name):
    images, labels = load_mnist(12)
    result = MinNorm(steps=80)(load_bundled_model(name), images, labels, (labels + 3) % 10, levels=256)
    assert result.success.all()
    assert result.l2.mean() < 3.3


@pytest.mark.parametrize(("norm", "max_distance"), [("l0", 20), ("l1", 12), ("linf", 0.42)])
def test_every_norm_succeeds_on_the_adversarially_trained_model(norm, max_distance):
    images, labels = load_mnist(4)
    result = MinNorm(norm=norm, steps=120)(load_bundled_model("mnist-madry-robust"), images, labels, levels=256)
    assert result.success.all()
    assert getattr(result, norm).mean() < max_distance


@pytest.mark.parametrize("norm", SCHEDULES)
@given(step_count=st.integers(1, 10**6))
def test_phases_add_up_to_the_step_count(norm, step_count):
    steps_per_restart, refinement_step_count = SCHEDULES[norm].divide_steps(step_count)
    assert 0 <= refinement_step_count < step_count
    assert (step_count - refinement_step_count) % steps_per_restart == 0


def test_linear_model_gets_no_additional_restart():
    result = MinNorm()(*create_test_problem())
    # The clean image takes one more gradient.
    assert result.backward_passes.unique().tolist() == [SCHEDULES["l2"].min_step_count + 1]


def create_flat_model():
    """Class 1 needs a sum of 4 in the first 8 pixels, or 0.5 in another, where the gradient starts as zero."""

    def compute_logits(images):
        values = images.flatten(1)
        score = values[:, :8].sum(1) / 4 + 10 * (values[:, 8:] - 0.4).relu().sum(1)
        return torch.stack([torch.ones_like(score), score], 1)

    return compute_logits


@pytest.mark.parametrize(("steps", "is_extended"), [(None, True), (64, False)])
def test_flat_model_gets_additional_restarts_unless_steps_is_given(steps, is_extended):
    result = MinNorm(steps=steps)(create_flat_model(), torch.zeros(1, 1, 4, 4), torch.tensor([0]))
    assert (result.backward_passes.item() > 65) == is_extended
    assert result.backward_passes.item() <= SCHEDULES["l2"].max_step_count + 1


def test_restarts_find_the_minimum_beyond_a_flat_region():
    # The gradient at the clean image leads to a distance of sqrt(2), and one hidden pixel needs about 0.5.
    result = MinNorm()(create_flat_model(), torch.zeros(1, 1, 4, 4), torch.tensor([0]))
    assert result.l2.item() == pytest.approx(0.5, rel=0.02)
