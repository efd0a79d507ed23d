"""User attacks give reproducible results, and their settings do not leak secrets."""

import json

import numpy as np
import pytest
from omegaconf import OmegaConf

import sweep
from analysis.export import export
from analysis.report import write_report
from analysis.report.sections import create_sections
from sweep.config.loader import load_config

pytestmark = pytest.mark.usefixtures("skip_figures")

RANDOM_ATTACK_SOURCE = """
import random
import numpy as np
import torch

{definition}

def add_noise(model, images, labels, targets, epsilon=0.1):
    with open({log_path!r}, "a") as log_file:
        print(len(images), file=log_file)
    noise = torch.as_tensor({expression}, dtype=torch.float32).reshape(images.shape)
    return (images + epsilon * noise).clamp(0, 1)
"""


@pytest.mark.parametrize(
    ("definition", "expression", "stays_batched"),
    [
        ("", "torch.rand_like(images)", True),
        ("", "torch.empty_like(images).uniform_(-1, 1)", True),
        ("", "torch.randn(images.shape).clamp(-1, 1)", True),
        ("", "torch.randint(1000, images.shape) / 1000", False),
        ("", "np.random.uniform(size=images.shape)", False),
        ("", "[random.random() for _ in range(images.numel())]", False),
        ("", "np.random.default_rng().random(images.shape)", False),
        ("GENERATOR = np.random.default_rng()", "GENERATOR.random(images.shape)", False),
        ("GENERATOR = torch.Generator()", "torch.rand(images.shape, generator=GENERATOR)", False),
    ],
)
def test_random_attack_depends_on_the_seed_and_not_the_shard_size(project, definition, expression, stays_batched):
    log_path = project.directory / "batch_sizes.txt"
    source = RANDOM_ATTACK_SOURCE.format(definition=definition, expression=expression, log_path=str(log_path))
    (project.directory / "noisy.py").write_text(source)
    project.config |= {"attacks": ["noisy.py:add_noise"], "data": {"source": "data.npz", "count": 6}, "seed": [0, 1]}
    perturbations = []
    for shard_size in (1, 6):
        overrides = [f"output={project.directory}/{shard_size}", f"resources.shard_size={shard_size}"]
        results = sweep.run(project.save_config(), overrides)
        examples = results.examples.sort_values(["seed", "index"])
        perturbations.append(results.images(examples["example_id"]) - results.inputs(examples["index"]))
    assert np.array_equal(*perturbations)
    assert len(np.unique(perturbations[0].round(6), axis=0)) == 12
    assert (log_path.read_text().split()[-1] == "6") == stays_batched


def test_environment_values_are_not_written_to_any_output(project, monkeypatch, capsys):
    monkeypatch.setattr("analysis.report.writer.create_sections", lambda results: [next(create_sections(results))])
    (project.directory / "remote.py").write_text(
        "def query_service(model, images, labels, targets, token, pin, epsilon=0.1):\n"
        "    assert token.startswith('Bearer s3cret') and pin == 987654321\n"
        "    return images\n"
    )
    settings = {"token": "Bearer ${oc.env:TOKEN}", "pin": "${oc.decode:${oc.env:PIN}}"}
    project.config["attacks"] = [{"name": "remote.py:query_service", **settings}]
    monkeypatch.setenv("PIN", "987654321")
    for token in ("s3cret-a", "s3cret-b"):
        monkeypatch.setenv("TOKEN", token)
        results = sweep.run(project.save_config())
    assert results.cells["settings"].nunique() == 2
    write_report(results)
    export(results, project.output / "export")
    texts = [capsys.readouterr().out, results.examples.to_csv()]
    texts += [content.decode("latin-1") for content in project.read_output_files().values()]
    assert not [text for text in texts if "s3cret" in text or "987654321" in text]


def test_environment_values_in_a_dict_config_are_not_recorded(monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    parent_config = OmegaConf.create(
        {"token": "${oc.env:TOKEN}", "sweep": {"attacks": [{"key": "${token}"}], "seed": 1}}
    )
    raw_config = load_config(parent_config.sweep, ["seed=2"])
    assert raw_config.values["attacks"] == [{"key": "s3cret"}]
    assert raw_config.redacted_values == {"attacks": [{"key": "${token}"}], "seed": 2}


def test_only_settings_from_the_environment_are_redacted(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret-token")
    (project.directory / "remote.py").write_text(
        "import os\n"
        "def query_service(model, images, labels, targets, alpha, options, epsilon=0.1, token=os.environ['TOKEN']):\n"
        "    return images\n"
    )
    settings = {"epsilon": 0.2, "alpha": "${attacks.0.epsilon}", "options": {"depth": 2}}
    project.config |= {"attacks": [{"name": "remote.py:query_service", **settings}], "seed": "${oc.decode:'1'}"}
    stored_settings = json.loads(sweep.run(project.save_config()).cells["settings"].item())
    assert stored_settings.pop("token").startswith("<redacted")
    assert stored_settings == settings | {"alpha": 0.2, "norm": "linf"}
