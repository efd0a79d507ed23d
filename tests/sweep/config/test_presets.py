"""Every preset can be planned at full size and run at a minimal size. Synthetic files replace the large datasets."""

import importlib
import inspect
import io
import re
import struct

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

import analysis
import sweep
from analysis.report import write_report
from analysis.report.galleries import create_equal_linf_galleries
from attacks import ATTACKS
from attacks.core.settings import get_allowed_types
from sweep.config.loader import PRESETS, load_config
from sweep.config.model_catalog import ModelCatalog
from tests.bundled_models import load_bundled_model, load_mnist

TRAINING_PRESETS = [name for name in PRESETS if name.startswith("train-")]
SWEEP_PRESETS = [name for name in PRESETS if name not in TRAINING_PRESETS]
MINIMAL_ATTACK_SETTINGS = {
    "steps": 3,
    "search_steps": 2,
    "initial_c": 10,
    "largest_c": 20,
    "largest_epsilon": 0.01,
    "extra_steps": 0,
}
MINIMAL_TRAINING_SETTINGS = {"epochs": 1, "ramp_epochs": 0, "pgd_steps": 1, "data": {"count": 16}, "test": {"count": 4}}
# Each value of these settings selects different code, so their axes are not reduced.
CATEGORICAL_SETTINGS = ("objective", "box", "norm", "method")
EXPECTED_REPORT_FIGURES = {"cw-temperature": "sources-1.png", "cw-transfer": "published-1.png"}

SMALL_MODEL_SOURCE = """
from torch import nn

def build_model(class_count=10, **architecture_arguments):
    return nn.Sequential(nn.AdaptiveAvgPool3d((1, 7, 7)), nn.Flatten(), nn.Linear(49, class_count))

class ResidualBlock(nn.Sequential):
    def forward(self, features):
        return (features + super().forward(features)).relu()

def build_resnet():
    blocks = [ResidualBlock(nn.Conv2d(3, 3, 1), nn.ReLU()) for _ in range(2)]
    return nn.Sequential(*blocks, build_model(1000))
"""


def write_mnist_files(root):
    """Write the bundled images in torchvision's IDX layout, repeated to the size of the real test split."""
    raw_directory = root / "MNIST/raw"
    raw_directory.mkdir(parents=True)
    images, labels = load_mnist(1000)
    tensors = {"images-idx3": (255 * images[:, 0]).round(), "labels-idx1": labels}
    for split, repetition_count in {"train": 1, "t10k": 10}.items():
        for file_kind, tensor in tensors.items():
            values = torch.cat([tensor.byte()] * repetition_count).numpy()
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            (raw_directory / f"{split}-{file_kind}-ubyte").write_bytes(header + values.tobytes())


def write_random_cifar_files(directory):
    directory.mkdir()
    generator = np.random.default_rng(0)
    for split in ("train", "test"):
        records = []
        for pixels in generator.integers(256, size=(1000, 32, 32, 3), dtype=np.uint8):
            content = io.BytesIO()
            Image.fromarray(pixels).save(content, "png")
            records.append({"bytes": content.getvalue(), "path": None})
        pd.DataFrame({"img": records, "label": np.arange(1000) % 10}).to_parquet(directory / f"{split}.parquet")


def write_nips_files(directory):
    """Write tiny images in the layout of the NIPS 2017 set, whose classes count from 1."""
    (directory / "images").mkdir(parents=True)
    image_ids = [f"id{index:04}" for index in range(1000)]
    all_pixels = np.random.default_rng(0).integers(256, size=(1000, 4, 4, 3), dtype=np.uint8)
    for image_id, pixels in zip(image_ids, all_pixels, strict=True):
        Image.fromarray(pixels).save(directory / "images" / f"{image_id}.png")
    classes = np.random.default_rng(0).permutation(1000) + 1
    columns = {"ImageId": image_ids, "TrueLabel": classes, "TargetClass": np.roll(classes, 1)}
    pd.DataFrame(columns).to_csv(directory / "images.csv", index=False)


@pytest.fixture(scope="module")
def small_model_factory(tmp_path_factory):
    source_path = tmp_path_factory.mktemp("models") / "small.py"
    source_path.write_text(SMALL_MODEL_SOURCE)
    return f"{source_path}:build_model"


@pytest.fixture(scope="module")
def offline_overrides(tmp_path_factory, small_model_factory):
    """Return, for each preset, the overrides that replace its downloads with local files."""
    root = tmp_path_factory.mktemp("data")
    write_mnist_files(root)
    write_random_cifar_files(root / "cifar")
    cifar_overrides = [f"data.source={root}/cifar", "data.allow_chance=true"]
    imagenet_model = f"{{factory: '{small_model_factory}', args: {{class_count: 1000}}}}"
    write_nips_files(root / "nips")
    nips_overrides = [
        f"data.source={root}/nips",
        "data.allow_chance=true",
        "data.resize=[16, 16]",
        f"models.small={{factory: '{small_model_factory.replace('build_model', 'build_resnet')}'}}",
        "sources=[small]",
        "victims=[small]",
    ]
    return {preset: [f"data.root={root}"] for preset in PRESETS} | {
        "imagenet-transfer": nips_overrides,
        "imagenet-transfer-kappa": nips_overrides,
        "cw-cifar": cifar_overrides,
        "cw-imagenet": [*cifar_overrides, f"models.small={imagenet_model}", "sources=[small]"],
    }


@pytest.fixture(autouse=True)
def skip_slow_initialization(monkeypatch):
    """Skip the weight initialization that dominates the construction of Madry's architecture. No test depends on it."""
    monkeypatch.setattr(torch.nn.init, "trunc_normal_", lambda tensor, **options: tensor)


def load_preset(preset):
    """Load `preset` with a value for `data.source`, which the ImageNet presets require."""
    return load_config(preset, ["data.source=mnist"])


def reduce_axes(settings):
    """Keep only the first and last value of each axis that is not categorical."""
    return {
        name: [value[0], value[-1]] if isinstance(value, list) and name not in CATEGORICAL_SETTINGS else value
        for name, value in settings.items()
    }


def format_override(key, value):
    list_yaml = yaml.safe_dump([value], default_flow_style=True).strip()
    return f"{key}={list_yaml.removeprefix('[').removesuffix(']')}"


def create_minimal_overrides(preset, small_model_factory):
    """Return overrides for one image, reduced axes, few steps, and small models to train."""
    config = load_preset(preset).values
    attacks = []
    for entry in config["attacks"]:
        settings = {"name": entry} if isinstance(entry, str) else entry
        for name in np.atleast_1d(settings["name"]).tolist():
            setting_names = get_allowed_types(ATTACKS[name])
            minimal_settings = {key: value for key, value in MINIMAL_ATTACK_SETTINGS.items() if key in setting_names}
            attacks.append(reduce_axes(settings) | minimal_settings | {"name": name})
    values = {
        "data.count": 1,
        "data.allow_chance": True,
        "most_targets": 2,
        "attacks": attacks,
        "executor": "in_process",
    }
    for name, model in config.get("models", {}).items():
        values[f"models.{name}.train"] = reduce_axes(model["train"]) | MINIMAL_TRAINING_SETTINGS
        values[f"models.{name}.factory"] = small_model_factory
    return [format_override(key, value) for key, value in values.items()]


@pytest.mark.parametrize("preset", SWEEP_PRESETS)
def test_preset_is_planned_at_full_size(preset, offline_overrides, small_model_factory, tmp_path, capsys):
    config = load_preset(preset).values
    overrides = [*offline_overrides[preset], f"output={tmp_path}"]
    # The size of a grid does not depend on the training data or the architecture, which are slow to load.
    for name in config.get("models", {}):
        overrides += [
            f"models.{name}.train.data.count=16",
            f"models.{name}.train.test.count=16",
            f"models.{name}.factory={small_model_factory}",
        ]
    sweep.dry_run(preset, overrides, calibration_seconds=0)
    summary = re.match(r"(\d+) cells, ([\d,]+) rows: 0 already stored", capsys.readouterr().out)
    cell_count = int(summary[1])
    row_count = int(summary[2].replace(",", ""))
    assert row_count >= cell_count * config["data"]["count"]


@pytest.mark.parametrize("preset", SWEEP_PRESETS)
def test_preset_runs_at_minimal_size(preset, offline_overrides, small_model_factory, tmp_path, skip_figures):
    minimal_overrides = create_minimal_overrides(preset, small_model_factory)
    results = sweep.run(preset, [*offline_overrides[preset], *minimal_overrides, f"output={tmp_path}"])
    assert len(results.cells) == results.manifest["planned"]["cells"]
    assert not results.rates()["errors"].any()
    if "published" in results.manifest["config"]:
        assert len(analysis.beside_published(results)) > 0
    if preset in EXPECTED_REPORT_FIGURES:
        write_report(results.where(attack=results.cells["attack"][0]))
        assert (tmp_path / "report" / EXPECTED_REPORT_FIGURES[preset]).exists()


@pytest.mark.parametrize("preset", TRAINING_PRESETS)
def test_every_model_of_a_training_preset_has_a_recipe(preset):
    models = ModelCatalog(load_config(preset)).models.values()
    assert models
    assert all(model.training for model in models)


def test_architectures_accept_the_arguments_in_the_presets():
    models = [model for preset in SWEEP_PRESETS for model in ModelCatalog(load_preset(preset)).models.values()]
    assert models
    for model in models:
        module_name, _, function_name = model.settings.factory.partition(":")
        build_model = getattr(importlib.import_module(module_name), function_name)
        assert inspect.signature(build_model).bind(**model.settings.args or {})


@pytest.fixture(scope="module")
def gallery_results(tmp_path_factory):
    """Return the results of a small sweep with the structure of ead-gallery."""
    config = {
        "output": tmp_path_factory.mktemp("gallery"),
        "executor": "in_process",
        "data": {"source": "mnist", "count": 3},
        "sources": ["mnist-cw-a"],
        "attacks": [
            {"name": "minnorm", "norm": "elastic", "steps": 30},
            {"name": "fgsm", "epsilon": np.arange(1, 21) / 20},
        ],
    }
    return sweep.run(config)


def test_gallery_pairs_an_elastic_example_with_the_fixed_budget_example_of_nearest_linf(gallery_results):
    (examples,) = create_equal_linf_galleries(gallery_results, gallery_results.cells["cell_id"].tolist()).values()
    assert examples
    for _, image_row in examples:
        clean_image, elastic_image, fgsm_image = np.split(image_row.astype(int), 3, axis=2)
        elastic_perturbation = np.abs(elastic_image - clean_image)
        fgsm_perturbation = np.abs(fgsm_image - clean_image)
        assert fgsm_perturbation.max() == pytest.approx(elastic_perturbation.max(), rel=0.05)
        assert fgsm_perturbation.sum() > 3 * elastic_perturbation.sum()


def test_logit_size_is_the_mean_absolute_clean_logit(gallery_results):
    logits = load_bundled_model("mnist-cw-a")(torch.tensor(gallery_results.inputs(range(3))))
    expected_logit_size = logits.abs().mean().item()
    assert analysis.sources(gallery_results)["logit_size"].item() == pytest.approx(expected_logit_size, rel=1e-4)
