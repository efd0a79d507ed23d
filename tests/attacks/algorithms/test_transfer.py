"""The `transfer` attack, and the `method` setting."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import attacks
from attacks import InputError, Transfer
from attacks.core import host_shortcuts
from attacks.gradients.estimator import MethodOracle
from attacks.gradients.methods import PARTS
from attacks.runtime.step_executors import CaptureChecker
from tests.attacks.gradients.networks import create_batch, create_resnet, create_transformer
from tests.bundled_models import load_bundled_model, load_mnist
from tests.linear_models import create_affine_model, create_center_batch, create_linear_model, create_test_problem

REFERENCE_IMAGES = create_batch(4, seed=1)[0]
PASSES_PER_STEP = {"vmi": 21, "si": 5, "admix": 15, "dem": 5, "sia": 20, "bsr": 20}


def create_attack(method, **settings):
    return Transfer(method=method, **{"steps": 2} | settings).with_reference_images(REFERENCE_IMAGES)


def create_model(method):
    return create_transformer() if method == "pna" else create_resnet()


def record_gradient_inputs(model, inputs):
    def call_model(images):
        if images.requires_grad:
            inputs.append(images.detach().clone())
        return model(images)

    return call_model


@pytest.mark.parametrize("method", PARTS)
def test_row_is_independent_of_its_batch_and_counts_every_copy(method):
    images, labels = create_batch()
    model = create_model(method).double()
    attack = create_attack(method, norm="l2", epsilon=1)
    result = attack(model, images.double(), labels)
    single_result = attack(model, images[2:].double(), labels[2:])
    torch.testing.assert_close(single_result.images, result.images[2:], atol=1e-6, rtol=0)
    assert 0 < result.l2.min() <= result.l2.max() <= 1 + 1e-6
    pass_count = 2 * PASSES_PER_STEP.get(method, 1)
    assert result.forward_passes.tolist() == result.backward_passes.tolist() == [pass_count] * 3
    assert attack.estimate_cost().backward_pass_count == pass_count


@pytest.mark.parametrize("method", ["auto+ni+vmi", "admix+ti", "sia+bpa", "bsr+sgm", "cfm+dem", "di+pna+logit"])
def test_step_never_synchronizes_with_the_device(method, monkeypatch):
    run_step = Transfer.run_step
    operations_by_step = []

    def run_checked_step(self, state, oracle):
        # Later steps of the block would be discarded.
        if operations_by_step:
            return state
        with CaptureChecker() as checker:
            state = run_step(self, state, oracle)
        operations_by_step.append(checker.uncapturable_operations)
        return state

    monkeypatch.setattr(host_shortcuts, "_HOST_DEVICE_TYPES", ())
    monkeypatch.setattr(Transfer, "run_step", run_checked_step)
    create_attack(method, steps=1)(create_model("pna" if "pna" in method else method), *create_batch(2))
    assert operations_by_step == [set()]


@pytest.mark.parametrize("method", ["mi", "ni", "si", "ni+si", "logit"])
@pytest.mark.parametrize("targeted", [False, True])
def test_deterministic_method_follows_its_published_update(method, targeted):
    model, images, labels, targets = create_test_problem()
    model, images = model.double(), images.double()
    classes = targets if targeted else labels
    expected = images
    momentum = torch.zeros_like(images)
    for _ in range(6):
        point = (expected + ("ni" in method) * 0.02 * 0.8 * momentum).requires_grad_()
        if method == "logit":
            loss = -model(point).gather(1, classes[:, None]).sum()
        else:
            loss = sum(cross_entropy(model(point / 2**index), classes) for index in range(5 if "si" in method else 1))
        (gradient,) = torch.autograd.grad(-loss if targeted else loss, point)
        momentum = 0.8 * momentum + gradient / (1 if method == "logit" else gradient.abs().mean((1, 2, 3), True))
        expected = (expected + 0.02 * momentum.sign()).clamp(images - 0.1, images + 0.1).clamp(0, 1)
    attack = Transfer(method=method, epsilon=0.1, steps=6, step_size=0.02, momentum=0.8)
    torch.testing.assert_close(attack(model, images, labels, targets if targeted else None).images, expected)


def test_vmi_adds_the_variance_of_the_previous_step():
    model, images, labels, _ = create_test_problem(1)
    inputs = []
    attack = Transfer(method="vmi", epsilon=0.2, steps=2, momentum=0)
    result = attack(record_gradient_inputs(model, inputs), images, labels, batch_size=1)
    points = torch.cat(inputs[-42:]).requires_grad_()
    (gradients,) = torch.autograd.grad(cross_entropy(model(points), labels.expand(42)), points)
    assert (points[1:21] - images).abs().max().item() == pytest.approx(1.5 * 0.2, rel=0.01)
    direction = gradients[21] + gradients[1:21].mean(0) - gradients[0]
    torch.testing.assert_close(result.images[0], (points[21] + 0.1 * direction.sign()).clamp(0, 1))


def test_admix_scales_three_mixtures_with_the_reference_pool():
    images, labels = create_batch(1)
    inputs = []
    create_attack("admix", steps=1)(record_gradient_inputs(create_resnet(), inputs), images, labels, batch_size=1)
    mixtures = torch.cat(inputs[-15:]).unflatten(0, (3, 5)) * 2 ** torch.arange(5).view(5, 1, 1, 1)
    torch.testing.assert_close(mixtures, mixtures[:, :1].expand_as(mixtures))
    distances = torch.cdist(((mixtures[:, 0] - images) / 0.2).flatten(1), REFERENCE_IMAGES.flatten(1))
    assert distances.amin(1).max() < 1e-3


def test_dem_differentiates_the_loss_of_the_mean_logits():
    model, images, labels, _ = create_test_problem(2)
    outputs, output_gradients = [], []

    def call_model(batch):
        logits = model(batch)
        if len(batch) == 10:
            outputs.append(logits.detach())
            logits.register_hook(output_gradients.append)
        return logits

    Transfer(method="dem", steps=1)(call_model, images, labels)
    expected = (outputs[0].view(5, 2, 4).mean(0).softmax(1) - torch.eye(4)[labels]) / 5
    torch.testing.assert_close(output_gradients[0], expected.repeat(5, 1))


def test_cfm_mixes_a_tenth_of_the_rows_with_reference_features_per_channel():
    # The features of the black images are 0, and those of the white reference are 1.
    model = create_affine_model(torch.full((200, 16), 1 / 16), torch.zeros(200))
    outputs = []
    model.register_forward_hook(lambda _, inputs, output: outputs.append(output.detach()))
    attack = Transfer(method="cfm", steps=1).with_reference_images(torch.ones(1, 1, 4, 4))
    labels = torch.zeros(1000, dtype=torch.long)
    attacks.solve(model, [attack] * 1000, torch.zeros(1000, 1, 4, 4), labels, seeds=range(1000), batch_size=1000)
    (ratios,) = [output for output in outputs if len(output) == 1000 and output.max() > 0 and not output.any(1).all()]
    ratios = ratios[ratios.any(1)]
    assert len(ratios) == pytest.approx(100, abs=30)
    assert (ratios.sort(1).values.mean(0) - torch.linspace(0, 0.75, 200)).abs().max() < 0.02


@pytest.mark.parametrize("method", ["admix", "cfm"])
def test_reference_pool_determines_the_result(method):
    attack = create_attack(method, steps=5 if method == "cfm" else 1)
    other_attack = attack.with_reference_images(1 - REFERENCE_IMAGES)
    assert attack == attack.with_reference_images(REFERENCE_IMAGES.clone()) != other_attack
    first_images, other_images = (entry(create_resnet(), *create_batch()).images for entry in (attack, other_attack))
    assert not torch.equal(first_images, other_images)


def test_default_method_depends_on_the_seed_and_takes_more_steps_if_targeted():
    model, images, labels, targets = create_test_problem(2)
    targets[0] = -1
    result = Transfer()(model, images, labels, targets, levels=256)
    assert result.backward_passes.tolist() == [50, 150]
    assert result.linf.tolist() == pytest.approx([16 / 255] * 2)
    assert not torch.equal(*(Transfer(steps=2)(model, images, labels, seed=seed).images for seed in (0, 1)))


def test_default_method_differentiates_at_a_fraction_of_the_perturbation(monkeypatch):
    estimate_gradient = MethodOracle.estimate_gradient
    fractions = []

    def record_fraction(self, state, images, *arguments):
        clean_images = state.inputs.clean_images
        fractions.append((images - clean_images).norm(dim=1) / (state.outcome.best_images - clean_images).norm(dim=1))
        return estimate_gradient(self, state, images, *arguments)

    monkeypatch.setattr(MethodOracle, "estimate_gradient", record_fraction)
    Transfer(steps=2)(create_resnet(), *create_batch(200), batch_size=200)
    torch.testing.assert_close(fractions[1].sort().values, torch.linspace(0.3, 1, 200), atol=0.07, rtol=0)


@pytest.mark.parametrize(("method", "has_black_pixels"), [("warp", True), ("auto", False), ("auto+warp", False)])
def test_default_method_fills_the_background_by_reflection(method, has_black_pixels):
    inputs = []
    attack = Transfer(steps=1, method=method)
    attack(record_gradient_inputs(create_resnet(), inputs), torch.ones(8, 3, 16, 16), torch.zeros(8).long())
    assert (inputs[-1].min() < 0.4) == has_black_pixels


@pytest.mark.parametrize("fusion", ["logits", "probabilities", "every"])
def test_ensemble_of_different_architectures_is_attacked(fusion):
    ensemble = attacks.Ensemble([create_resnet(), create_transformer()], fusion=fusion)
    result = create_attack("auto+cfm", steps=10, epsilon=0.3)(ensemble, *create_batch())
    assert (result.margin > result.clean_margin).all()


def check_pixel_range(images):
    if images.min() < 0 or images.max() > 1:
        raise ValueError("pixels must be in [0, 1]")
    return images


# Each step is undefined for some pixels outside [0, 1]: in its value, in its gradient, by an error, or by an overflow.
RESTRICTED_STEPS = {
    "gamma": lambda images: images**2.2,
    "inverted_gamma": lambda images: (1 - images) ** 2.2,
    "resized_logarithm": lambda images: (nn.functional.avg_pool2d(images, 5, 1, 2) + 0.01).log(),
    "masked_power": lambda images: torch.where(images > 0.04, (images + 0.05) ** 2.4, images),
    "assertion": check_pixel_range,
    "uint8": lambda images: images + ((255 * images).long().byte() / 255 - images).detach(),
}


@pytest.mark.parametrize("step_name", RESTRICTED_STEPS)
def test_model_that_is_undefined_outside_the_pixel_range_receives_clamped_images(step_name):
    resnet, step = create_resnet(), RESTRICTED_STEPS[step_name]
    images, labels = create_batch(2)
    # This model is defined everywhere, and has the gradient at the clamped image.
    reference_model = attacks.Classifier(lambda batch: resnet(step(batch)), preprocess=lambda batch: batch.clamp(0, 1))
    methods = ["auto", "ni", "vmi", "admix"] if step_name == "gamma" else ["auto"]
    for attack in (create_attack(method, epsilon=0.5) for method in methods):
        result = attack(lambda batch: resnet(step(batch)), images, labels)
        assert not result.error.any()
        torch.testing.assert_close(result.images, attack(reference_model, images, labels).images)


@pytest.mark.parametrize("settings", [{"method": "auto"}, {"method": "dem"}, {"diversity": 1}])
def test_minnorm_keeps_transformed_images_in_the_pixel_range(settings):
    resnet = create_resnet()
    images = torch.ones(2, 3, 16, 16).index_fill(3, torch.arange(4), 0)
    attack = attacks.MinNorm(steps=10, **settings)
    result = attack(lambda batch: resnet(check_pixel_range(batch)), images, resnet(images).argmax(1))
    assert (result.backward_passes >= 10).all()
    assert not result.error.any()


def test_transfer_model_clamps_only_for_a_model_that_requires_it():
    resnet = create_resnet()
    images = create_batch()[0].requires_grad_()
    logits = attacks.TransferModel(lambda batch: resnet(batch**2.2), images, "noise")(images)
    assert torch.autograd.grad(logits.sum(), images)[0].isfinite().all()
    inputs = []
    attacks.TransferModel(record_gradient_inputs(resnet, inputs), images, "noise")(images)
    assert inputs[-1].min() < 0


def test_backward_rules_apply_to_a_randomized_model():
    resnet = create_resnet()
    model = attacks.Classifier(lambda images: resnet(images + 0.01 * torch.randn_like(images)), draws=2)
    assert not torch.equal(*(create_attack(method)(model, *create_batch(2)).images for method in ("mi", "silu")))
    with pytest.raises(InputError, match="cfm does not support a model with `draws`"):
        create_attack("cfm")(model, *create_batch(2))


@pytest.mark.parametrize("method", ["silu", "bpa", "sgm", "pna"])
def test_part_that_does_not_fit_the_architecture_is_rejected(method):
    with pytest.raises(InputError, match=f"{method} needs .* but Sequential is not one"):
        create_attack(method)(create_linear_model(), *create_center_batch())


def test_invalid_method_or_input_is_rejected():
    with pytest.raises(InputError, match="unknown part 'dim'; join any of auto, mi"):
        Transfer(method="mi+dim")
    with pytest.raises(InputError, match="di more than once"):
        Transfer(method="di+di")
    with pytest.raises(InputError, match="with_reference_images"):
        Transfer(method="cfm")(create_resnet(), *create_batch())
    with pytest.raises(InputError, match=r"reference images have shape \(3, 16, 16\)"):
        create_attack("admix")(create_linear_model(), *create_center_batch())
    with pytest.raises(InputError, match="a height and a width"):
        Transfer(method="bsr")(nn.Linear(2, 2), torch.rand(1, 2), torch.tensor([0]))


def test_numeric_settings_share_a_batch_and_methods_do_not():
    attack = Transfer(method="di")
    assert attack.batch_key == replace(attack, epsilon=0.1, steps=3, momentum=0.5).batch_key
    assert attack.batch_key != replace(attack, method="ti").batch_key


def test_backward_rules_apply_to_a_plain_sequential_network():
    # The runtime has faster CPU kernels for this kind of model, which must not bypass the rules.
    model = load_bundled_model("mnist-cw-a")
    images, labels = load_mnist(2)
    examples = Transfer(method="silu", norm="l2", epsilon=0.1, steps=1)(model, images, labels).images
    plain_examples = Transfer(method="mi", norm="l2", epsilon=0.1, steps=1)(model, images, labels).images
    assert (examples - plain_examples).flatten(1).norm(dim=1).min() > 0.01


def test_default_method_transfers_better_than_mi_on_digits():
    source, victim = (load_bundled_model(name) for name in ("mnist-cw-b", "mnist-cw-a"))
    images, labels = load_mnist(16)
    default_margin, mi_margin = (
        attacks.judge(victim, attack(source, images, labels).images, labels).margin.mean()
        for attack in (Transfer(epsilon=0.2, steps=20), Transfer(epsilon=0.2, steps=20, method="mi"))
    )
    assert default_margin > mi_margin + 1


@pytest.mark.parametrize(("method", "extra_forward_count"), [("auto", 1), ("di+ti", 1), ("sgm", 0)])
def test_minnorm_reaches_kappa_on_the_untransformed_image(method, extra_forward_count):
    model = create_resnet()
    model[-1].weight.mul_(100)
    images = create_batch(2)[0]
    labels = model(images).argmax(1)
    attack = attacks.MinNorm(kappa=0.5, method=method, steps=40)
    result = attack(model, images, labels)
    assert result.success.all()
    assert not torch.equal(result.images, replace(attack, method=None)(model, images, labels).images)
    assert (result.forward_passes - result.backward_passes).tolist() == [40 * extra_forward_count] * 2


def test_minnorm_rejects_parts_that_change_the_update():
    with pytest.raises(InputError, match="remove mi from method"):
        attacks.MinNorm(method="mi+di")
    with pytest.raises(InputError, match="diversity cannot be combined with method"):
        attacks.MinNorm(method="sgm", diversity=1)


@pytest.mark.parametrize("method", ["warp", "dem"])
def test_minnorm_stops_transforming_a_row_that_is_late_and_unsolved(method):
    resnet = create_resnet()
    is_transformed = []
    iterates = []

    def call_model(images):
        if not images.requires_grad:
            iterates.append(images)
        elif iterates:
            is_transformed.append(bool((images != iterates[-1]).any()))
        return resnet(images)

    attacks.MinNorm(kappa=1000, method=method, steps=20)(call_model, *create_batch(1), batch_size=1)
    assert is_transformed[-20:] == [True] * 14 + [False] * 6
