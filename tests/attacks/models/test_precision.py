"""Reduced precision. The CPU has autocast too, so these tests run the real 16-bit passes on every device."""

import logging
from dataclasses import replace

import pytest
import torch
from torch import nn

import attacks
from attacks.core.goals import create_goal
from attacks.core.losses import compute_signed_cross_entropy
from attacks.models import precision
from attacks.models.evaluation_mode import use_evaluation_mode
from attacks.models.float32_format import use_float32_format
from tests.attacks.table import create_problem, parametrize_all_attacks
from tests.linear_models import create_center_batch, create_linear_model, create_test_problem


@pytest.fixture(autouse=True)
def emulate_gpu_precisions(monkeypatch, caplog):
    monkeypatch.setitem(precision._AUTO_PRECISIONS, "cpu", precision._AUTO_PRECISIONS["cuda"])
    caplog.set_level(logging.INFO, "attacks")


def is_reduced(images):
    return torch.is_autocast_enabled(images.device.type)


@parametrize_all_attacks
def test_auto_is_as_strong_as_float32(attack, device):
    model, images, labels, targets = create_problem(attack)
    arguments = (model.to(device), images.to(device), labels, targets)
    expected = attack(*arguments, precision="float32")
    result = attack(*arguments)
    assert set(expected.precision) == {"float32"}
    assert ("float16" in result.precision) == (attack.name not in ("lbfgs", "fgsm", "fgs", "square"))
    assert (result.success >= expected.success).all()
    if not attack.has_fixed_budget:
        norm = attack.norm.replace("elastic", "l1")
        distances, expected_distances = (getattr(entry, norm)[expected.success] for entry in (result, expected))
        # Rounding changes the trajectory as another seed would, and one pixel is a large part of an L0 distance.
        assert distances.mean() <= (1.1 if norm == "l0" else 1.02) * expected_distances.mean()


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize(("norm", "expected_distance"), [("l2", 0.3), ("linf", 1.5 / 7), ("l1", 0.375)])
def test_finish_reaches_the_float32_optimum(name, norm, expected_distance, device):
    images, labels = create_center_batch()
    attack = attacks.MinNorm(norm=norm, kappa=1)
    result = attack(create_linear_model().to(device), images.to(device), labels, precision=name)
    assert (result.status, result.precision) == (["success"], [name])
    assert 1 <= result.margin.item() < 1.003
    assert getattr(result, norm).item() == pytest.approx(expected_distance, rel=0.005)


@pytest.mark.parametrize(
    ("corrupt_logits", "expected_message"),
    [
        (lambda logits: logits.half() * 1e5, "overflow"),
        (lambda logits: (logits + 3000).half().float() - 3000, "a margin differs"),
        (lambda logits: logits.detach() + 0.1 * (logits - logits.detach()), "the gradients differ"),
        (lambda logits: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_auto_falls_back_and_logs_the_reason(corrupt_logits, expected_message, caplog):
    model, *arguments = create_test_problem()

    def call_model(images):
        return corrupt_logits(model(images).float()) if is_reduced(images) else model(images)

    attack = attacks.PGD(steps=3)
    result = attack(call_model, *arguments)
    assert set(result.precision) == {"float32"}
    assert torch.equal(result.images, attack(model, *arguments, precision="float32").images)
    assert expected_message in caplog.text


@pytest.mark.parametrize("attack", [attacks.MinNorm(steps=20), attacks.PGD(steps=10), attacks.MaxMargin()], ids=repr)
@pytest.mark.parametrize("error", [torch.nan, 1000.0])
def test_row_that_the_comparison_cannot_predict_is_repeated(attack, error):
    """The reduced precision agrees near the clean images, and further away overflows or claims a success."""
    model = create_linear_model()
    images, labels = create_center_batch()

    def call_model(batch):
        is_corrupted = (batch - 0.5).flatten(1).abs().amax(1, keepdim=True) > 0.01
        offsets = torch.where(is_corrupted & is_reduced(batch), batch.new_tensor([0, error]), 0)
        return model(batch) + offsets

    expected = attack(model, images, labels, precision="float32")
    result = attack(call_model, images, labels)
    assert result.status == ["success"]
    if result.precision == ["float32"]:
        assert torch.equal(result.images, expected.images)
        assert result.forward_passes > expected.forward_passes
    else:
        assert attack.has_fixed_budget and error == 1000


def test_only_near_misses_of_a_fixed_budget_are_repeated():
    images, labels = create_center_batch()
    cells = [attacks.PGD(epsilon=epsilon, steps=10) for epsilon in (0.03, 1 / 14 - 1e-5, 0.1)]
    result = attacks.solve(create_linear_model(), cells, images.repeat(3, 1, 1, 1), labels.repeat(3))
    assert result.status == ["failed", "failed", "success"]
    assert result.precision == ["float16", "float32", "float16"]


@pytest.mark.parametrize("fusion", ["logits", "every"])
def test_gradient_of_a_confident_softmax_does_not_underflow(fusion, device):
    model = attacks.Ensemble([create_linear_model(30)] * 2, fusion=fusion).to(device)
    images, labels = (values.to(device) for values in create_center_batch())
    gradients = []
    with precision.ReducedPrecision("float16", gradient_scale=1.0).use_model(model) as reduced_model:
        for current_model in (model, reduced_model):
            inputs = images.clone().requires_grad_()
            output = current_model(inputs)
            logits = output.logits[0] if fusion == "every" else output
            gradients.extend(
                torch.autograd.grad(1e-6 * compute_signed_cross_entropy(logits, create_goal(labels)), inputs)
            )
    assert 0 < gradients[0].abs().max() < 1e-9
    assert torch.allclose(*gradients, rtol=0.01, atol=0)


def test_large_gradients_do_not_overflow():
    result = attacks.MinNorm()(create_linear_model(1000), *create_center_batch())
    assert (result.status, result.precision) == (["success"], ["float16"])


def test_result_records_the_precision_that_was_used():
    model, images, labels, targets = create_test_problem(2)
    attack = attacks.PGD(steps=2, epsilon=0.001)
    assert attack(model, images, labels, precision="tf32").precision == ["float32"] * 2
    assert attack(model, images, labels, precision="bfloat16").precision == ["bfloat16"] * 2
    assert attack(model, images, labels, torch.stack([labels[0], targets[1]])).precision == ["float32", "float16"]
    assert replace(attack, steps=1)(model, images, labels).precision == ["float32"] * 2
    assert attack(attacks.Classifier(model, draws=2), images, labels).precision == ["float32"] * 2
    assert attack(model.double(), images.double(), labels).precision == ["float64"] * 2


def test_unknown_precision_is_rejected():
    with pytest.raises(attacks.InputError, match=r"precision must be auto or .*, got 'fp16'"):
        attacks.PGD()(*create_test_problem(), precision="fp16")


def test_tf32_applies_to_the_search_only(device):
    if device.type != "cuda":
        pytest.skip("requires a GPU")
    model, images, labels, _ = (value.to(device) for value in create_test_problem())
    formats = []
    model.register_forward_hook(lambda *_: formats.append(torch.backends.cudnn.conv.fp32_precision))
    assert "tf32" in attacks.PGD(steps=3)(model, images, labels, precision="tf32").precision
    assert "tf32" in formats
    assert formats[-1] == "ieee"


def test_float32_format_keeps_both_sets_of_flags_readable_and_restores_them():
    def read_flags():
        backends = torch.backends
        return backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, backends.cudnn.conv.fp32_precision

    initial_flags = read_flags()
    with use_evaluation_mode(nn.Identity(), torch.zeros(1, 1)):
        with use_float32_format("tf32"):
            assert read_flags() == (True, True, "tf32")
        assert read_flags() == (False, False, "ieee")
    assert read_flags() == initial_flags
