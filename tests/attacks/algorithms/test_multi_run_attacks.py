"""`maxmargin`, `autoattack` and its stages."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from attacks import APGD, FAB, AutoAttack, Classifier, MaxMargin, MinNorm, Square, judge, solve
from attacks.algorithms.fixed_budget import maxmargin
from attacks.algorithms.fixed_budget.apgd import APGDSolver, compute_apgd_loss
from attacks.algorithms.fixed_budget.fab import FABSolver
from attacks.algorithms.fixed_budget.margin_ascent import MarginAscentSolver
from attacks.algorithms.fixed_budget.square import SquareSolver, create_pattern
from attacks.core.goals import create_goal
from attacks.geometry.balls import BALLS
from tests.attacks.compilation import assert_update_compiles
from tests.bundled_models import load_bundled_model, load_mnist
from tests.linear_models import (
    create_affine_model,
    create_center_batch,
    create_images,
    create_linear_model,
    create_test_problem,
)

SMALL_ATTACKS = {
    "maxmargin": MaxMargin(),
    "apgd-ce": APGD(steps=30),
    "apgd-dlr": APGD(steps=30, loss="dlr"),
    "apgd-t": APGD(steps=30, loss="targeted_dlr"),
    "fab": FAB(steps=20),
    "square": Square(queries=120),
}
parametrize_small_attacks = pytest.mark.parametrize("attack", SMALL_ATTACKS.values(), ids=SMALL_ATTACKS)


@parametrize_small_attacks
@pytest.mark.parametrize(("norm", "min_distance"), [("linf", 1 / 14), ("l2", 0.1), ("l1", 0.125)])
def test_success_begins_at_the_closed_form_distance(attack, norm, min_distance):
    # Square's patterns do not contain the optimal direction of two pixels.
    ratio = 1.4 if attack.name == "square" and norm != "linf" else 1.02
    cells = [replace(attack, norm=norm, epsilon=factor * min_distance) for factor in (0.99, ratio)]
    images, labels = create_center_batch()
    result = solve(create_linear_model(), cells, images[[0, 0]], labels[[0, 0]])
    assert result.status == ["failed", "success"]
    assert not result.gradient_vanished.any()


@parametrize_small_attacks
@pytest.mark.parametrize(("class_count", "image_shape"), [(2, (3, 4, 9)), (3, (1, 11, 5)), (40, (30,))])
def test_any_class_count_and_image_shape(attack, class_count, image_shape):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(4, *image_shape, generator=generator)
    weight = torch.randn(class_count, images[0].numel(), generator=generator)
    model = create_affine_model(weight, -weight.sum(1) / 2)
    attack = replace(attack, norm="l2", epsilon=1.5)
    assert attack(model, images, model(images).argmax(1)).success.all()


@parametrize_small_attacks
def test_misclassified_image_costs_one_forward_pass(attack):
    result = attack(create_linear_model(), create_images((1, 1)), torch.tensor([0]))
    assert (result.status, result.linf.item(), result.forward_passes.item()) == (["success"], 0, 1)


@parametrize_small_attacks
def test_success_with_levels_is_on_the_grid(attack):
    # The boundary is at level 100.3, so only level 101 succeeds.
    model = create_affine_model([[0], [255]], [0, -100.3])
    result = replace(attack, epsilon=1 / 255)(model, create_images((100 / 255,)), torch.tensor([0]), levels=256)
    assert result.success.item()
    assert 255 * result.images.item() == pytest.approx(101)


@parametrize_small_attacks
def test_non_finite_logits_affect_only_their_row(attack):
    images = create_images((0.2, 0.8), (0.9, 0.2))

    def call_corrupted_model(batch):
        is_corrupted = (batch.flatten(1)[:, :1] < 0.5) & (batch != images[0]).flatten(1).any(1, keepdim=True)
        return create_linear_model()(batch).masked_fill(is_corrupted, torch.nan)

    result = replace(attack, epsilon=0.1)(call_corrupted_model, images, torch.tensor([0, 0]))
    assert result.status == ["error", "success"]


@parametrize_small_attacks
def test_masked_classes_change_no_status(attack):
    model, images, labels, _ = create_test_problem()
    attack = replace(attack, epsilon=0.04)
    result = attack(lambda batch: nn.functional.pad(model(batch), (0, 2), value=-1e9), images, labels)
    assert result.status == attack(model, images, labels).status


def test_dlr_losses_match_their_definitions():
    logits = torch.tensor([[5.0, 3.0, 1.0, 0.0, -4.0]])
    compute_loss = partial(compute_apgd_loss, logits, create_goal(torch.tensor([0])), target_classes=torch.tensor([4]))
    assert compute_loss(name="dlr").item() == pytest.approx(-2 / 4)
    assert compute_loss(name="targeted_dlr").item() == pytest.approx(-9 / 4.5)


def test_apgd_halves_its_step_size_at_the_published_checkpoints(monkeypatch):
    update_state = APGDSolver.update_state
    reduction_steps = []

    def record_reduction(solver, state, *arguments):
        next_state = update_state(solver, state, *arguments)
        if next_state.step_size < state.step_size:
            reduction_steps.append(state.step_index.item())
        return next_state

    monkeypatch.setattr(APGDSolver, "update_state", record_reduction)
    APGD(epsilon=0.01)(create_linear_model(), *create_center_batch())
    assert reduction_steps == [22, 41, 57, 70, 80, 87, 93, 99]


def test_square_pattern_has_two_opposite_peaks():
    pattern = create_pattern(5, 5, order=2)
    assert pattern.norm().item() == pytest.approx(1)
    assert (pattern.argmax().item(), pattern.argmin().item()) == (7, 17)


def test_square_respects_its_query_budget_without_a_gradient():
    def call_numpy_model(images):
        return create_linear_model()(torch.from_numpy(images.numpy()))

    result = Square(epsilon=0.01, queries=77)(call_numpy_model, *create_center_batch())
    assert (result.forward_passes.item(), result.backward_passes.item()) == (77, 0)


def test_autoattack_stores_the_stage_of_each_success():
    images = create_images((1, 1), (0.45, 0.45))
    labels = torch.tensor([0, 0])
    assert AutoAttack(epsilon=0.13)(create_linear_model(), images, labels).stage == ["clean", "apgd-ce"]
    # The cross-entropy of these logits has no gradient.
    assert AutoAttack(epsilon=0.13)(create_linear_model(1e6), images, labels).stage == ["clean", "apgd-t"]


def test_autoattack_falls_back_to_square_without_a_gradient():
    model = create_affine_model([[0] * 30, [1] * 30], [0, -17.2])
    images = torch.full((1, 1, 1, 30), 0.5)
    result = AutoAttack(epsilon=0.1)(lambda batch: model((batch * 20).round() / 20), images, torch.tensor([0]))
    assert result.stage == ["square"]


def test_zero_gradient_is_not_reported_as_robustness():
    model = create_linear_model()
    for attack in (APGD(epsilon=0.01, steps=5), FAB(epsilon=0.01, steps=5)):
        result = attack(lambda images: model((4 * images).round() / 4), *create_center_batch())
        assert result.gradient_vanished.item()


def test_maxmargin_dismisses_a_distant_linear_boundary_after_the_screen():
    result = MaxMargin(epsilon=0.02)(create_linear_model(), *create_center_batch())
    assert (result.status, result.forward_passes.item(), result.backward_passes.item()) == (["failed"], 3, 2)


def test_maxmargin_does_not_trust_a_small_gradient():
    """The gradient predicts a distance of 50, but the margin has a step at 0.05."""

    def call_model(images):
        values = images.flatten(1).mean(1)
        margins = 0.01 * values + (values.detach() > 0.55) - 0.5
        return torch.stack([torch.zeros_like(margins), margins], 1)

    assert MaxMargin(epsilon=0.1)(call_model, *create_center_batch()).success.item()


def test_maxmargin_uses_random_search_where_gradients_are_shattered():
    model = load_bundled_model("mnist-cw-a")
    images, labels = load_mnist(3)
    result = MaxMargin(epsilon=0.3)(lambda batch: model(batch + 0.01 * torch.sin(1e4 * batch)), images, labels)
    assert result.success.all()


def test_maxmargin_finds_the_nearest_class_beyond_the_nine_most_likely():
    weight = torch.zeros(30, 2)
    weight[20, 0] = 100
    model = create_affine_model(weight, -torch.arange(30.0) - 0.5 * weight[:, 0])
    assert MaxMargin(epsilon=0.22)(model, *create_center_batch()).success.item()


def test_epsilon_grid_shares_passes_and_changes_no_result():
    model, images, labels, _ = create_test_problem()
    model, images = model.double(), images.double()
    gradient_counts = []

    def count_gradients(batch):
        if batch.requires_grad:
            batch.register_hook(lambda gradient: gradient_counts.append(len(gradient)))
        return model(batch)

    cells = [MaxMargin(epsilon=epsilon) for epsilon in (0.002, 0.005, 0.2, 0.3)]
    indices = torch.arange(7).repeat(len(cells))
    result = solve(count_gradients, [cell for cell in cells for _ in range(7)], images[indices], labels[indices])
    separate_results = [cell(model, images, labels) for cell in cells]
    assert torch.allclose(result.images, torch.cat([separate.images for separate in separate_results]))
    assert torch.equal(result.backward_passes, torch.cat([separate.backward_passes for separate in separate_results]))
    assert sum(gradient_counts) < 0.5 * result.backward_passes.sum()


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_maxmargin_succeeds_just_above_the_minnorm_distance(norm):
    model, images, labels, _ = create_test_problem(20)
    distances = getattr(MinNorm(norm=norm)(model, images, labels), norm)
    cells = [MaxMargin(norm=norm, epsilon=1.03 * distance) for distance in distances.tolist()]
    assert solve(model, cells, images, labels).success.all()


def test_effort_increases_the_passes_of_a_close_row():
    arguments = (create_linear_model(), *create_center_batch())
    low_cost, high_cost = (MaxMargin(epsilon=0.07, effort=effort)(*arguments).backward_passes for effort in (1, 3))
    assert high_cost > 2 * low_cost


@pytest.fixture
def noisy_classifier():
    model = create_linear_model()
    noise_batches = []

    def call_noisy_model(images):
        noise = 0.02 * torch.randn_like(images)
        # Model validation differentiates single images.
        if images.requires_grad and len(images) > 1:
            noise_batches.append(noise)
        return model(images + noise)

    return Classifier(call_noisy_model, draws=1), noise_batches


def test_eot_uses_a_new_batch_of_samples_at_each_step(noisy_classifier):
    classifier, noise_batches = noisy_classifier
    result = APGD(epsilon=0.01, steps=4, eot_samples=6)(classifier, *create_center_batch(), batch_size=1)
    assert [len(noise) for noise in noise_batches] == [6] * 5
    assert len(torch.cat(noise_batches).unique()) == 6 * 5 * 2
    assert result.backward_passes.item() == 6 * 5


@pytest.mark.parametrize("attack", [MaxMargin(), AutoAttack(version="rand")], ids=lambda attack: attack.name)
def test_examples_succeed_on_new_samples_of_a_randomized_model(attack, noisy_classifier):
    classifier, _ = noisy_classifier
    images = torch.linspace(0.4, 0.5, 12).reshape(-1, 1, 1, 1).repeat(1, 1, 1, 2)
    labels = torch.zeros(12, dtype=torch.long)
    result = attack(classifier, images, labels)
    assert judge(classifier, result.images, labels).fooled.all()
    assert torch.equal(attack(classifier, images[5:7], labels[5:7]).images, result.images[5:7])


@pytest.mark.parametrize(
    ("solver_class", "attack"),
    [
        (APGDSolver, APGD(epsilon=0.01, steps=2)),
        (APGDSolver, APGD(norm="l1", epsilon=0.01, steps=2)),
        (FABSolver, FAB(epsilon=0.01, steps=2)),
        (SquareSolver, Square(epsilon=0.01, queries=3)),
        (SquareSolver, Square(norm="l2", epsilon=0.01, queries=3)),
        (MarginAscentSolver, MaxMargin(norm="l2", epsilon=0.09)),
    ],
)
def test_update_is_pure_and_compiles_without_a_graph_break(solver_class, attack, monkeypatch):
    arguments = (create_linear_model(), *create_center_batch())
    assert_update_compiles(solver_class, "update_state", lambda: attack(*arguments), monkeypatch)


@pytest.mark.parametrize(
    "attack",
    [
        MaxMargin(norm="l2", epsilon=0.09),
        MaxMargin(norm="l1", epsilon=0.1),
        FAB(epsilon=0.06, steps=5),
        APGD(norm="l1", epsilon=0.1, steps=10),
    ],
    ids=lambda attack: f"{attack.name}-{attack.norm}",
)
def test_non_finite_logits_outside_the_budget_are_not_an_error(attack):
    def call_bounded_model(images):
        distances = (images.flatten(1) - 0.5).norm(BALLS[attack.norm].order, dim=1, keepdim=True)
        return create_linear_model()(images).masked_fill(distances > 1.01 * attack.epsilon, torch.nan)

    assert attack(call_bounded_model, *create_center_batch()).status == ["failed"]


def test_failure_after_a_full_random_search_counts_as_robust(monkeypatch):
    monkeypatch.setattr(maxmargin, "_FULL_SQUARE_QUERY_COUNT", 60)
    model = create_linear_model()
    result = MaxMargin(epsilon=0.01)(lambda images: model((4 * images).round() / 4), *create_center_batch())
    assert (result.status, result.gradient_vanished.item()) == (["failed"], False)


def test_noisy_eot_estimate_does_not_stop_a_row_early():
    model = create_linear_model()
    classifier = Classifier(lambda images: model(images + 0.1 * torch.randn_like(images)), draws=30)
    images = torch.linspace(0.4, 0.5, 12).reshape(-1, 1, 1, 1).repeat(1, 1, 1, 2)
    result = APGD(epsilon=0.3, steps=10, eot_samples=1)(classifier, images, torch.zeros(12, dtype=torch.long))
    assert result.success.all()
