"""The provider for Hugging Face `transformers`, on small local models."""

import numpy as np
import pytest
import torch
from PIL import Image

from attacks import InputError
from sweep.models.builder import load_model
from sweep.models.settings import ModelConfig, ModelSettings
from tests.test_docs import read_first_code_block


def save_model(directory, processor_name="ViTImageProcessor", processor_options=None, is_classifier=True, **options):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], **options)
    model = (transformers.ResNetForImageClassification if is_classifier else transformers.ResNetModel)(config).eval()
    processor = getattr(transformers, processor_name)(**processor_options or {})
    model.save_pretrained(directory / "saved")
    processor.save_pretrained(directory / "saved")
    return model, processor


def load_saved_model(directory):
    return load_model(ModelConfig("model", ModelSettings(factory="transformers/./saved"), directory))


@pytest.mark.parametrize(
    ("processor_name", "processor_options", "expected_resize", "expected_crop"),
    [
        ("ViTImageProcessor", {"size": {"height": 16, "width": 24}}, [16, 24], [16, 24]),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 28}, "image_mean": [0.1, 0.2, 0.3]}, 32, [28, 28]),
        ("DeiTImageProcessor", {}, [256, 256], [224, 224]),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 20}, "crop_size": 16}, 20, [16, 16]),
        ("EfficientNetImageProcessor", {"size": {"height": 16, "width": 16}, "resample": 2}, [16, 16], [16, 16]),
    ],
)
def test_model_has_the_preprocessing_of_its_processor(
    tmp_path, processor_name, processor_options, expected_resize, expected_crop
):
    model, processor = save_model(tmp_path, processor_name, processor_options)
    loaded_model = load_saved_model(tmp_path)
    assert (loaded_model.data_defaults["resize"], loaded_model.data_defaults["crop"]) == (
        expected_resize,
        expected_crop,
    )
    pixels = np.random.default_rng(0).integers(256, size=(*expected_crop, 3), dtype=np.uint8)
    inputs = processor(Image.fromarray(pixels), do_resize=False, do_center_crop=False, return_tensors="pt")
    logits = loaded_model.classifier(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    assert torch.allclose(logits, model(**inputs).logits, atol=1e-5)


def test_background_class_is_removed(tmp_path):
    save_model(tmp_path, id2label=dict(enumerate(["background", *map(str, range(1000))])))
    assert load_saved_model(tmp_path).classifier(torch.rand(1, 3, 8, 8)).shape == (1, 1000)


def test_model_without_a_trained_head_is_rejected(tmp_path):
    save_model(tmp_path, is_classifier=False)
    with pytest.raises(InputError, match="not a trained classifier"):
        load_saved_model(tmp_path)


def test_missing_directory_is_reported(tmp_path):
    with pytest.raises(InputError, match="saved does not exist"):
        load_saved_model(tmp_path)


def test_documented_clip_factory_has_the_logits_of_clip(monkeypatch):
    import transformers

    layers = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=layers, vision_config=layers | {"image_size": 8, "patch_size": 4})
    clip = transformers.CLIPModel(config).eval()
    tokens = {"input_ids": torch.tensor([[1, 2, 49407], [1, 3, 49407]])}
    monkeypatch.setattr(transformers.CLIPModel, "from_pretrained", lambda *_, **__: clip)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: lambda *_, **__: tokens)
    namespace = {}
    exec(read_first_code_block("docs/models.md", "python"), namespace)
    images = torch.rand(3, 3, 8, 8)
    logits = namespace["ZeroShotClassifier"]("name", ["cat", "dog"])(images)
    assert torch.allclose(logits, clip(pixel_values=images, **tokens).logits_per_image, atol=1e-5)


@pytest.mark.usefixtures("skip_figures")
def test_sweep_on_a_transformers_model_runs_and_resumes(project):
    save_model(project.directory, processor_options={"size": {"height": 8, "width": 8}})
    np.savez(project.directory / "data.npz", images=np.zeros((2, 3, 8, 8), np.uint8), labels=[0, 1])
    project.config["models"] = {"linear": "transformers/./saved"}
    project.config["attacks"] = [{"name": "fgsm"}]
    assert project.run().exit_code == 0
    assert "2 already stored" in project.run().stdout
