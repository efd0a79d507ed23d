"""Loading models from factories and providers."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from attacks import InputError
from sweep.models.builder import load_model
from sweep.models.providers import PROVIDERS
from sweep.models.providers.base import ProviderModel
from sweep.models.settings import ModelConfig, ModelSettings
from sweep.user_code.serialization import copy_object
from tests.linear_models import create_affine_model, create_center_batch, create_linear_model


def load_classifier(factory, **settings):
    return load_model(ModelConfig("model", ModelSettings(factory=factory, **settings))).classifier


def test_error_in_a_user_file_names_the_file_and_line(tmp_path):
    (tmp_path / "networks.py").write_text("\nimport no_such_package")
    with pytest.raises(InputError, match=r"no_such_package.*networks.py, line 2"):
        load_classifier(f"{tmp_path}/networks.py:build_model")


@pytest.mark.parametrize(
    "wrap_model",
    [
        nn.DataParallel,
        lambda model: nn.Sequential(model[0], nn.utils.parametrizations.weight_norm(model[1])),
        lambda model: model.double(),
    ],
)
def test_wrapped_module_can_be_serialized(wrap_model):
    classifier = load_classifier(lambda: wrap_model(create_affine_model([[1, 1], [3, 4]], [-1, -4])))
    images, _ = create_center_batch()
    assert copy_object(classifier)(images)[0].tolist() == pytest.approx([0, -0.5], abs=1e-6)


@pytest.mark.parametrize(
    "wrap_logits",
    [
        lambda logits: (logits, None),
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: {"logits": logits},
        lambda logits: namedtuple("Output", "loss logits")(None, logits),
        lambda logits: logits.squeeze(),
    ],
)
def test_logits_are_extracted_from_the_output(wrap_logits):
    model = create_linear_model()
    classifier = load_classifier(lambda: lambda images: wrap_logits(model(images)))
    images, _ = create_center_batch()
    assert classifier(images).tolist() == [[0, -0.5]]


def test_classifier_resizes_and_normalizes_its_input():
    classifier = load_classifier(nn.Flatten, mean=[0.5, 0, 0.25], std=[0.5, 2, 1], size=[1, 1])
    assert classifier(torch.ones(1, 3, 4, 4))[0].tolist() == pytest.approx([1, 0.5, 0.75])


def test_registered_provider_supplies_the_module_and_preprocessing(monkeypatch):
    def load_custom_model(name, arguments, pretrained):
        assert (name, arguments, pretrained) == ("group/flatten", {"start_dim": 1}, True)
        module = nn.Flatten(**arguments)
        return ProviderModel(module=module, mean=[0.5], std=[0.25], size=1, resize=2, interpolation="lanczos")

    monkeypatch.setitem(PROVIDERS, "custom/", load_custom_model)
    model = load_model(ModelConfig("model", ModelSettings(factory="custom/group/flatten", args={"start_dim": 1})))
    assert model.classifier(torch.ones(1, 1, 2, 2)).tolist() == [[0, 2]]
    assert model.data_defaults == {"resize": 2, "crop": 1, "interpolation": "bilinear"}


@pytest.fixture
def skip_downloads(monkeypatch):
    """Keep the random initial weights of a pretrained model, so that nothing is downloaded."""
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *arguments, **keywords: None)
    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", lambda *arguments, **keywords: None)
    monkeypatch.setattr(nn.Module, "load_state_dict", lambda *arguments, **keywords: None)


@pytest.mark.usefixtures("skip_downloads")
@pytest.mark.parametrize(
    ("name", "size", "mean", "std"),
    [
        ("timm/test_resnet.r160_in1k", 160, [0.5] * 3, [0.5] * 3),
        ("timm/resnet10t.c3_in1k", 176, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ("torchvision/squeezenet1_1", 224, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ],
)
def test_pretrained_model_applies_its_published_preprocessing(name, size, mean, std):
    classifier = load_classifier(name)
    images = torch.rand(1, 3, size, size)
    normalized_images = (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    assert classifier.size == (size, size)
    assert torch.allclose(classifier(images), classifier.model(normalized_images))


def test_provider_architecture_with_user_weights_requires_explicit_preprocessing(tmp_path):
    import timm

    weights_path = str(tmp_path / "weights.pt")
    torch.save(timm.create_model("test_resnet").state_dict(), weights_path)
    with pytest.raises(InputError, match=r"set mean, std, size.*size: \[160, 160\]"):
        load_classifier("timm/test_resnet", weights=weights_path)
    with pytest.raises(InputError, match="set size as"):
        load_classifier("timm/test_resnet", weights=weights_path, mean=0, std=1)
    classifier = load_classifier("timm/test_resnet", weights=weights_path, mean=0, std=1, size=32)
    images = torch.rand(1, 3, 32, 32)
    assert torch.equal(classifier(images), classifier.model(images))


def test_googlenet_with_user_weights_requires_transform_input(tmp_path):
    import torchvision

    arguments = {"init_weights": False, "aux_logits": False}
    torch.save(torchvision.models.googlenet(**arguments).state_dict(), tmp_path / "weights.pt")
    settings = {"weights": str(tmp_path / "weights.pt"), "mean": 0, "std": 1, "size": 64}
    with pytest.raises(InputError, match=r"set args\.transform_input"):
        load_classifier("torchvision/googlenet", **settings, args=arguments)
    classifier = load_classifier("torchvision/googlenet", **settings, args=arguments | {"transform_input": True})
    assert classifier.model.transform_input
