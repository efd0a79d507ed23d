"""A row's result does not depend on its batch, and its passes are counted exactly."""

from dataclasses import replace

import pytest
import torch

from attacks import PGD, solve
from attacks.runtime import batch_loop
from tests.attacks.table import (
    ALTERNATIVE_VALUES,
    create_problem,
    get_result_tensors,
    parametrize_all_attacks,
    parametrize_single_solver_attacks,
    select_targets,
)
from tests.linear_models import create_affine_model, create_center_batch, create_images, create_linear_model


@parametrize_all_attacks
def test_rows_do_not_depend_on_their_batch(attack):
    model, images, labels, targets = create_problem(attack)
    model, images = model.double(), images.double()
    expected = attack(model, images, labels, targets, batch_size=7)
    permutation = torch.tensor([4, 2, 6, 0, 5, 1, 3])
    for batch_size, indices in {3: permutation, 1: permutation[:2]}.items():
        shuffled_result = attack(
            model, images[indices], labels[indices], select_targets(targets, indices), batch_size=batch_size
        )
        assert torch.equal(shuffled_result.success, expected.success[indices])
        assert torch.equal(shuffled_result.backward_passes, expected.backward_passes[indices])
        assert torch.allclose(shuffled_result.images, expected.images[indices], atol=1e-5)


@parametrize_all_attacks
def test_block_length_has_no_effect(attack, monkeypatch):
    model, images, labels, targets = create_problem(attack)
    model, images = model.double(), images.double()
    expected = attack(model, images, labels, targets, levels=256)
    monkeypatch.setattr(batch_loop, "get_block_step_count", lambda images: 13)
    for name, value in get_result_tensors(attack(model, images, labels, targets, levels=256)).items():
        assert torch.allclose(value, getattr(expected, name), equal_nan=True), name


@parametrize_single_solver_attacks
def test_cells_in_one_batch_match_separate_runs(attack):
    model, images, labels, targets = create_problem(attack, 3)
    model, images = model.double(), images.double()
    alternatives = ALTERNATIVE_VALUES | {"steps": 25}
    numeric_names = [name for name, value in attack.get_settings().items() if type(value) in (int, float)]
    other_attack = replace(attack, **{name: alternatives[name] for name in numeric_names})
    if getattr(other_attack, "momentum", 0):
        attack = replace(attack, momentum=0.5)
    if getattr(other_attack, "diversity", 0):
        attack = replace(attack, diversity=0.3, smoothing=0.5)
    repeated_indices = torch.arange(3).repeat_interleave(2)
    combined_result = solve(
        model,
        [attack, other_attack] * 3,
        images[repeated_indices],
        labels[repeated_indices],
        select_targets(targets, repeated_indices),
        batch_size=4,
    )
    for offset, cell in enumerate((attack, other_attack)):
        assert torch.allclose(combined_result.images[offset::2], cell(model, images, labels, targets).images, atol=1e-5)


@parametrize_all_attacks
def test_pass_counts_match_the_model_calls(attack, monkeypatch):
    # This validation runs once per call, and only for attacks that transform the pixels.
    monkeypatch.setattr("attacks.algorithms.method_attack.requires_pixel_range", lambda model, image: False)
    model = create_linear_model()
    pass_counts = {"forward": 0, "backward": 0}

    def count_passes(images):
        pass_counts["forward"] += len(images)
        if images.requires_grad:
            images.register_hook(lambda gradient: pass_counts.update(backward=pass_counts["backward"] + len(gradient)))
        return model(images)

    # Validating the model and evaluating the image before and after are not part of the attack.
    images, labels = create_center_batch()
    assert PGD()(count_passes, images, labels, targets=labels, batch_size=1).status == ["skipped"]
    pass_counts.update({name: -count for name, count in pass_counts.items()})
    result = attack(count_passes, *create_center_batch(), levels=256, batch_size=1)
    assert pass_counts["forward"] == result.forward_passes.item()
    assert pass_counts["backward"] == result.backward_passes.item()


@parametrize_single_solver_attacks
@pytest.mark.parametrize("corrupted_value", ["gradient", "logits"])
def test_non_finite_values_affect_only_their_row(attack, corrupted_value):
    model = create_affine_model([[0, 0, 0], [3, 4, 0]], [0, -4])
    if attack.has_fixed_budget:
        attack = replace(attack, epsilon=0.3)

    def call_corrupted_model(images):
        is_corrupted = images.flatten(1)[:, :1] < 0.35
        if corrupted_value == "logits":
            return torch.where(is_corrupted, torch.nan, model(images))
        if images.requires_grad:
            images.register_hook(lambda gradient: torch.where(is_corrupted[:, None, None], torch.nan, gradient))
        return model(images)

    images = create_images((0.9, 0.2, 0.5), (0.0, 0.1, 0.5), (0.95, 0.1, 0.5))
    labels = torch.zeros(3, dtype=torch.long)
    result = attack(call_corrupted_model, images, labels, levels=256)
    assert result.status == ["success", "error", "success"]
    assert result.images.isfinite().all()
    assert torch.allclose(result.images[::2], attack(model, images[::2], labels[::2], levels=256).images)


@parametrize_single_solver_attacks
def test_state_size_is_constant_across_steps(attack, monkeypatch):
    run_step = type(attack).run_step
    state_sizes = set()

    def run_measured_step(self, state, oracle):
        state = run_step(self, state, oracle)
        assert not any(tensor.requires_grad for tensor in state.get_tensors())
        state_sizes.add(sum(tensor.untyped_storage().nbytes() for tensor in state.get_tensors()))
        return state

    monkeypatch.setattr(type(attack), "run_step", run_measured_step)
    attack(create_linear_model(), *create_center_batch())
    assert len(state_sizes) == 1
