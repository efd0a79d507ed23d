"""Models in the forms that users have give the same results as a plain float32 module."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from attacks import PGD, Classifier, DeepFool, Ensemble, InputError, MinNorm, Transfer, judge
from attacks.models.evaluation_mode import use_evaluation_mode
from tests.linear_models import create_affine_model, create_center_batch, create_images, create_linear_model
from tests.model_forms import MODEL_FORMS, Wrapper, call_with_cudnn_flags, create_quantized_model

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
# 16 bits cannot represent these pixels.
IMAGES = create_images((0.5, 0.5), (0.4321, 0.5123), (0.1234, 0.7891))
LABELS = torch.zeros(3, dtype=torch.long)
MARGINS = create_linear_model()(IMAGES)[:, 1].detach()


@pytest.mark.parametrize("form", MODEL_FORMS)
def test_model_form_has_the_exact_margin_and_distance(form, device):
    if device.type != "cpu" and form.startswith(("exported", "inference_mode")):
        pytest.skip("the form has tensors that `to` does not move")
    model = MODEL_FORMS[form]()
    model = model if device.type == "cpu" else model.to(device)
    result = MinNorm(steps=40)(model, IMAGES.to(device), LABELS.to(device))
    assert result.clean_margin.tolist() == pytest.approx(MARGINS.tolist(), abs=1e-6)
    assert result.l2.tolist() == pytest.approx((-MARGINS / 5).tolist(), rel=0.01)


@pytest.mark.parametrize("form", ["reentrant_checkpoint", "float16_with_cast", "features_first"])
def test_model_form_works_as_a_surrogate_and_as_an_ensemble_member(form):
    model = create_linear_model()
    defended_model = Classifier(lambda images: model(images.detach()), surrogate=MODEL_FORMS[form]())
    result = DeepFool()(Ensemble([defended_model, MODEL_FORMS[form]()]), *create_center_batch())
    assert result.l2.item() == pytest.approx(0.1, rel=0.03)


@pytest.mark.parametrize("form", ["float16", "inference_mode", "recurrent", "exported_inside_wrapper"])
def test_model_is_restored(form):
    model = MODEL_FORMS[form]()

    def describe_model():
        modules = [(module.training, getattr(module, "dropout", None)) for module in model.modules()]
        return modules, [(id(tensor), tensor.dtype, tensor.requires_grad) for tensor in model.parameters()]

    original_description = describe_model()
    PGD(steps=1)(model, *create_center_batch())
    assert describe_model() == original_description


def test_mode_of_a_shared_layer_is_restored():
    shared_layer = nn.Dropout()
    model = nn.Sequential(nn.Sequential(shared_layer), nn.Sequential(shared_layer, create_linear_model()))
    shared_layer.eval()
    judge(model, IMAGES, LABELS)
    assert [module for module in model.modules() if not module.training] == [shared_layer]


def test_buffers_of_a_wrapper_follow_the_images_to_their_device(monkeypatch):
    # The meta device has no autocast.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    classifier = Classifier(create_linear_model().to("meta"), mean=[0.5], std=[0.2])
    model = Ensemble([classifier])
    images = IMAGES.to("meta")
    with use_evaluation_mode(model, images):
        assert model(images).shape == (3, 2)
        assert all(buffer.is_meta for buffer in model.buffers())
    assert all(buffer.is_cpu for buffer in model.buffers())


def test_recurrent_layer_is_in_the_mode_that_cudnn_differentiates():
    layer = nn.LSTM(2, 2, num_layers=2, dropout=0.5).eval()
    with use_evaluation_mode(layer, torch.zeros(1, 1, 2)):
        assert (layer.training, layer.dropout) == (True, 0)


def test_model_cannot_enable_tf32_through_cudnn_flags():
    precisions = []

    class RecordingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.neg:
                precisions.append(torch.backends.cudnn.conv.fp32_precision)
            return super().__torch_function__(function, types, args, kwargs)

    def record_precision(model, images):
        torch.neg(torch.zeros(1).as_subclass(RecordingTensor))
        return model(images)

    judge(Wrapper(call_with_cudnn_flags, Wrapper(record_precision)), *create_center_batch())
    assert set(precisions) == {"ieee"}


def test_deliberate_rounding_to_16_bits_is_kept():
    model = Wrapper(lambda model, images: model(images.bfloat16().float()))
    assert torch.equal(judge(model, IMAGES, LABELS).margin, model(IMAGES)[:, 1])


def create_two_head_model(create_output):
    heads = nn.ModuleList([create_affine_model(torch.ones(6, 2), torch.arange(6)), create_linear_model()])
    return Wrapper(lambda heads, images: create_output(heads[0](images), heads[1](images)), heads)


@pytest.mark.parametrize(
    ("create_output", "logits_key"),
    [(lambda other, logits: (other, logits), 1), (lambda other, logits: {"a": {"b": logits}, "c": other}, "a.b")],
)
def test_ambiguous_output_requires_logits_key(create_output, logits_key):
    model = create_two_head_model(create_output)
    with pytest.raises(InputError, match=f"Set `logits_key` to.* {logits_key}"):
        judge(model, IMAGES, LABELS)
    assert torch.equal(judge(Classifier(model, logits_key=logits_key), IMAGES, LABELS).margin, MARGINS)
    with pytest.raises(InputError, match=r"logits_key is 'missing'.*of shape"):
        judge(Classifier(model, logits_key="missing"), IMAGES, LABELS)


def test_normalized_embedding_is_not_taken_for_the_logits():
    model = create_two_head_model(lambda logits, embedding: (nn.functional.normalize(embedding), logits))
    assert judge(model, IMAGES, LABELS).prediction.tolist() == [5, 5, 5]


def test_first_of_several_heads_is_the_default():
    model = create_two_head_model(lambda embedding, logits: (logits, embedding))
    assert torch.equal(judge(model, IMAGES, LABELS).margin, MARGINS)


@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [
        (lambda logits: logits[:, 1:].sigmoid(), "sigmoid"),
        (lambda logits: 1 / (1 + (-logits[:, 1].detach()).exp()), "sigmoid"),
        (lambda logits: logits.argmax(1), "must return logits"),
        (lambda logits: {"loss": logits.sum()}, "must return logits"),
    ],
)
def test_output_that_is_not_a_logit_is_rejected(transform, expected_message):
    with pytest.raises(InputError, match=expected_message):
        judge(Wrapper(lambda model, images: transform(model(images))), IMAGES, LABELS)


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Tanh(), create_affine_model([[0.1, 0.1]], [0.5])),
        Wrapper(lambda model, images: model(images.detach()), create_affine_model([[0.1, 0.1]], [0.5])),
    ],
)
def test_logit_between_0_and_1_is_accepted(model):
    assert judge(model, IMAGES, LABELS).prediction.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("background_class", "padding"), [(0, (1, 0)), (-1, (0, 1))])
def test_background_class_is_removed(background_class, padding):
    model = Wrapper(lambda model, images: nn.functional.pad(model(images), padding, value=9))
    result = MinNorm()(Classifier(model, background_class=background_class), *create_center_batch())
    assert result.l2.item() == pytest.approx(0.1, rel=0.01)


def test_imagenet_model_with_an_undeclared_background_class_is_rejected():
    model = create_affine_model(torch.eye(1001, 4).roll(1, 0), torch.zeros(1001))
    with pytest.raises(InputError, match=r"label plus 1 for 4 of 4.*background_class"):
        PGD()(model, torch.eye(4), torch.arange(4))


@pytest.mark.parametrize(
    ("transform", "pixel", "expected_distance"),
    [
        # The boundary 3a + 4b = 4 is nearest at sqrt(a) = 0.532 and sqrt(b) = 0.601.
        (torch.sqrt, 0.0, 0.459),
        (lambda images: (1 - images).sqrt(), 1.0, 0.459),
        # The unused branch of `where` makes the gradient NaN.
        (lambda images: torch.where(images < 2, images, images ** (1 / 2.4)), 0.0, 0.8),
    ],
)
def test_infinite_gradient_at_the_edge_of_the_box_is_replaced(transform, pixel, expected_distance):
    model = Wrapper(lambda model, images: model(transform(images)))
    images = create_images((pixel, pixel))
    result = MinNorm()(model, images, LABELS[:1])
    assert result.status == ["success"]
    assert result.clean_margin.item() == -4
    assert result.l2.item() == pytest.approx(expected_distance, rel=0.02)


def test_transfer_noise_outside_the_box_is_not_an_error_under_a_square_root():
    model = Wrapper(lambda model, images: model(images.sqrt()))
    result = Transfer(method="noise", epsilon=0.5)(model, create_images((0.0, 0.0)), LABELS[:1])
    assert result.status == ["success"]


@pytest.mark.filterwarnings("ignore")
def test_quantized_model_is_evaluated_on_the_cpu(device):
    model = create_quantized_model()
    classifier = Classifier(model).to(device)
    margins = judge(classifier, IMAGES.to(device), LABELS.to(device)).margin
    assert torch.equal(margins.cpu(), model(IMAGES).diff()[:, 0])
    assert all(tensor.is_cpu for tensor in classifier.to("meta").model.buffers())


def test_classifier_detects_a_change_of_its_model():
    classifier = Classifier(create_linear_model())
    judge(classifier, IMAGES, LABELS)
    classifier.model = copy.deepcopy(MODEL_FORMS["features_first"]())
    assert torch.equal(judge(classifier, IMAGES, LABELS).margin, MARGINS)


def test_function_of_several_half_precision_modules_leaves_them_unchanged():
    modules = [create_affine_model(torch.eye(2), [0, 0]).half(), create_linear_model().half()]
    margins = judge(lambda images: modules[1](modules[0](images.half())), IMAGES, LABELS).margin
    assert torch.equal(margins, MARGINS)
    assert all(module[1].weight.requires_grad and module[1].weight.dtype == torch.half for module in modules)


def test_float_model_that_is_prepared_for_quantization_is_moved_to_the_device():
    model = create_linear_model()
    model.append(torch.ao.nn.quantized.FloatFunctional())
    assert Classifier(model).to("meta").model[1].weight.is_meta
