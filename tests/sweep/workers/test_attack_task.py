"""Attack tasks on models that are non-finite, randomized, masked or limited by memory."""

import numpy as np
import pytest
import torch
from torch import nn

import analysis
import sweep
from tests.linear_models import create_affine_model, create_linear_model

pytestmark = pytest.mark.usefixtures("skip_figures")


def save_dataset(project, pixels):
    np.savez(project.directory / "data.npz", images=np.float32(pixels), labels=[0] * len(pixels))


def run_sweep(project, model, *overrides):
    return sweep.run(project.save_config(), overrides, models={"linear": model})


def test_non_finite_gradient_is_an_error_and_is_not_counted(project):
    class NonFiniteGradientModel(nn.Module):
        def forward(self, images):
            pixels = images.flatten(1)
            return torch.stack([0 * (pixels[:, 0] - 0.25).abs().sqrt(), pixels @ torch.tensor([3.0, 4.0]) - 4], 1)

    save_dataset(project, [(0.5, 0.5), (0.25, 0.5)])
    results = run_sweep(project, NonFiniteGradientModel(), "attacks=[fgsm]")
    assert results.examples.sort_values("index")["status"].tolist() == ["success", "error"]
    assert results.rates()[["counted", "errors", "fooled_rate"]].values.tolist() == [[1, 1, 1.0]]


def test_rows_with_nan_logits_are_not_robust(project):
    class NanLogitsModel(nn.Sequential):
        def forward(self, images):
            return super().forward(images) + 0 * (0.75 - images[:, :1]).sqrt()

    save_dataset(project, [(0.5, 0.3)] * 3 + [(0.1, 0.1)])
    results = run_sweep(project, NanLogitsModel(*create_linear_model()), "attacks=[{name: fgsm, epsilon: [0.05, 0.3]}]")
    accuracy = analysis.robust_accuracy(results, "linf", [0.05, 0.3])
    assert accuracy[["robust", "left_out"]].values.tolist() == [[4, 0], [1, 3]]


def test_allocation_failure_reduces_the_batch_size(project):
    class MemoryLimitedModel(nn.Sequential):
        def forward(self, images):
            if len(images) > 8:
                torch.empty(2**60)
            return super().forward(images)

    results = run_sweep(project, MemoryLimitedModel(*create_linear_model()), "data.count=8")
    assert results.rates()["fooled"].tolist() == [8, 8]


@pytest.fixture
def randomized_model():
    class RandomizedModel(nn.Sequential):
        def forward(self, images):
            return super().forward(images + 0.05 * torch.randn_like(images))

    return RandomizedModel(*create_linear_model())


def test_randomized_model_requires_draws(project, randomized_model):
    with pytest.raises(sweep.InputError, match=r"randomized.*draws"):
        run_sweep(project, randomized_model)


@pytest.mark.parametrize(
    ("attack", "is_minimum_norm"),
    [("{name: minnorm, norm: linf, steps: 30}", True), ("{name: pgd, steps: 12, stop_early: true}", False)],
    ids=["minnorm", "pgd"],
)
def test_successes_on_a_randomized_model_are_valid_on_independent_samples(
    project, randomized_model, attack, is_minimum_norm
):
    save_dataset(project, [(0.35 + index / 400, 0.4) for index in range(16)])
    results = run_sweep(project, {"factory": randomized_model, "draws": 2}, f"attacks=[{attack}]")
    rates = results.rates()
    assert rates["source_success"].item() == rates["fooled"].item() >= 15
    assert not analysis.robust_accuracy(results, "linf", [1.0])["robust"].item() > 0
    if is_minimum_norm:
        # Without noise, the distance to the decision boundary is at most 0.2.
        assert rates["mean_linf"].item() < 0.3


def test_least_likely_goal_and_logit_size_ignore_masked_classes(project):
    class MaskedModel(nn.Sequential):
        def forward(self, images):
            return nn.functional.pad(super().forward(images), (0, 2), value=-1e9)

    overrides = ["goal=least_likely", "data.count=3", "attacks.0.kappa=0"]
    results = run_sweep(project, MaskedModel(*create_linear_model()), *overrides)
    assert results.examples[["target", "status"]].values.tolist() == [[1, "success"]] * 3
    assert analysis.sources(results)["logit_size"].item() < 1


def test_least_likely_goal_does_not_treat_low_logits_as_masked(project):
    """At (0.5, 0.5) the logits are (0.1, 0, -40, -60): two nearly tied classes, far above the others."""
    model = create_affine_model([[0, 0], [0, 0], [-400, 0], [0, -400]], [0.1, 0, 160, 140])
    save_dataset(project, [(0.5, 0.5)])
    results = run_sweep(project, model, "goal=least_likely", "attacks=[fgsm]")
    assert results.examples["target"].item() == 3
