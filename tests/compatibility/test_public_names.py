"""Every name that the user documentation specifies. A change here requires an upgrade step in CHANGELOG.md."""

import runpy
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from typer.testing import CliRunner

import analysis
import attacks
import sweep
from analysis import figures
from analysis.export import export
from analysis.report import write_report
from analysis.tables import readable
from sweep.cli import main
from sweep.config.loader import load_config
from sweep.config.settings import parse_sweep_config
from sweep.nets import cw_cifar, cw_mnist, madry_mnist
from tests.linear_models import create_center_batch, create_linear_model

REPOSITORY_ROOT = Path(__file__).parents[2]
FORMAT_1_OUTPUT = REPOSITORY_ROOT / "tests" / "analysis" / "format-1"

TRANSFER_SETTINGS = {"diversity": 0.1, "smoothing": 0.1}
SEARCH_SETTINGS = {"kappa": 0.1, "initial_c": 1, "steps": 30, "abort_early": True}
BUDGET_SETTINGS = {"epsilon": 0.3, "norm": "linf", "loss": "margin", **TRANSFER_SETTINGS}
ITERATION_SETTINGS = {"steps": 5, "step_size": 0.1, "momentum": 0.5}
ATTACK_CASES = {
    "minnorm": ("MinNorm", {"kappa": 0.1, "norm": "elastic", "beta": 0.001, "steps": 30, "clean_share": 0.1}),
    "cw_l2": (
        "CarliniWagnerL2",
        SEARCH_SETTINGS | {"search_steps": 2, "step_size": 0.1, "objective": "f6", "box": "tanh", "restarts": 1},
    ),
    "cw_l0": ("CarliniWagnerL0", SEARCH_SETTINGS | {"largest_c": 2, "step_size": 0.1}),
    "cw_linf": ("CarliniWagnerLinf", SEARCH_SETTINGS | {"largest_c": 2, "step_size": 0.1}),
    "ead": ("EAD", SEARCH_SETTINGS | {"search_steps": 2, "beta": 0.001, "rule": "l1"}),
    "pgd": ("PGD", BUDGET_SETTINGS | ITERATION_SETTINGS | {"restarts": 2, "stop_early": True}),
    "ifgm": ("IFGM", BUDGET_SETTINGS | ITERATION_SETTINGS),
    "fgsm": ("FGSM", BUDGET_SETTINGS),
    "fgs": ("FGS", {"step_size": 0.1, "largest_epsilon": 0.5}),
    "igs": ("IGS", {"step_size": 0.1, "largest_epsilon": 0.5, "extra_steps": 1}),
    "jsma": ("JSMA", {"outputs": "probabilities"}),
    "deepfool": ("DeepFool", {"overshoot": 0.1}),
    "lbfgs": ("LBFGS", SEARCH_SETTINGS | {"search_steps": 2}),
}
PRESET_NAMES = """c-search cw-cifar cw-imagenet cw-mnist cw-objectives cw-temperature cw-transfer
ead-adversarial-training ead-gallery ead-transfer ensembles least-l1-choice least-l1 train-mnist-cw
train-mnist-madry-full train-mnist-madry transfer-kappa"""
MODEL_NAMES = "mnist-cw-a mnist-cw-b mnist-cw-distilled mnist-madry-a mnist-madry-b mnist-madry-c mnist-madry-robust"
COLUMN_NAMES = {
    "examples": """example_id cell_id attack revision source members goal seed levels settings norm kappa beta epsilon
        search_steps initial_c steps index label target status clean_margin margin c gradient_vanished l0 l1 l2 linf
        forward_passes backward_passes""",
    "verdicts": "example_id victim white_box counted clean_prediction prediction margin fooled hit_target error",
    "images": "example_id shape dtype pixels",
    "inputs": "index label digest shape dtype pixels",
}
CONFIG_WITH_EVERY_KEY = """
output: output
data: {source: cifar10, root: cache, split: test, labels: labels.csv, classes: [cat, dog], count: 2, start: 1,
  sample: true, seed: 1, indices: null, resize: 8, crop: 6, interpolation: bicubic, channels: 3,
  layout: channels_last, allow_chance: true}
models:
  loaded: {factory: "sweep.nets:cw_cifar", args: {classes: 2}, weights: w.pt, weights_key: ema, mean: 0.5, std: 0.2,
    size: 32, draws: 2}
  trained:
    factory: "sweep.nets:madry_mnist"
    train: {seed: 1, epochs: 2, batch_size: 4, optimizer: adam, learning_rate: 0.1, schedule: triangle,
      temperature: 2, epsilon: 0.1, pgd_steps: 2, pgd_relative_step_size: 0.5, ramp_epochs: 1, bfloat16: true,
      half: true, data: {source: cifar100}, test: {source: fashion-mnist}}
sources:
  - {members: [loaded, trained], name: mixture, fusion: probabilities, weights: [3, 1]}
  - {subsets: [loaded, trained], sizes: [2], fusion: every}
  - {leave_one_out: [loaded, trained], fusion: logits}
victims: [timm/resnet18, torchvision/resnet18]
attacks: [minnorm, fgsm]
only: [minnorm]
goal: [untargeted, random, all, least_likely, given, 1]
most_targets: 3
seed: [0, 1]
levels: 16
unfiltered: true
published:
  paper: A paper
  table: label,attack,source,size,goal,victim,case,success,fooled,l0,l1,l2,linf,distance,logit_size
resources: {cpus: 1, gpus: 0.5, batch_size: 2, shard_size: 4}
cluster: {address: auto, trials: 2, wait: 60}
"""
CLUSTER_KEYS = {
    "slurm": "kind setup nodes cpus gpus memory hours requeues partition account options",
    "ray-jobs": "kind setup address",
    "kuberay": "kind setup image namespace workers cpus gpus memory head_memory volume mount secret retries",
}


def invoke_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("attack_name", ATTACK_CASES)
def test_attack_has_its_documented_name_settings_and_result_fields(attack_name):
    class_name, settings = ATTACK_CASES[attack_name]
    attack = getattr(attacks, class_name)(**settings)
    config = {"data": "mnist", "sources": ["mnist-cw-a"], "attacks": [{"name": attack_name, **settings}]}
    assert parse_sweep_config(load_config(config)).attacks == [attack]
    assert isinstance(attack, attacks.Attack)
    images, labels = create_center_batch()
    model = attacks.Ensemble([create_linear_model(), create_linear_model(2)])
    result = attack(model=model, images=images, labels=labels, targets=None, levels=256)
    assert result.status == ["success"]
    assert result.success.item()
    assert result.l2.item() > 0
    assert attacks.judge(model, result.images, labels).fooled.item()


def test_documented_config_keys_are_accepted():
    config = parse_sweep_config(load_config(yaml.safe_load(CONFIG_WITH_EVERY_KEY)))
    assert [source.name for source in config.sources] == ["mixture", "loaded+trained (every)", "loaded", "trained"]
    assert [entry.goals for entry in config.attack_entries] == [
        ["untargeted", "random", "all", "least_likely", "given", "1"]
    ]


def test_architectures_return_ten_logits():
    for build_model, shape in {cw_mnist: (1, 28, 28), madry_mnist: (1, 28, 28), cw_cifar: (3, 32, 32)}.items():
        assert build_model()(torch.zeros(1, *shape)).shape == (1, 10)


def test_list_prints_the_documented_presets_models_and_datasets():
    expected_names = f"{PRESET_NAMES} {MODEL_NAMES} mnist, fashion-mnist, cifar10, cifar100 search_steps".split()
    assert set(expected_names) <= set(invoke_command("list").stdout.split())


def test_python_interface_writes_the_documented_files_and_columns(project):
    def brighten_images(model, images, labels, targets, epsilon=0.1):
        return (images + epsilon).clamp(0, 1)

    @dataclass(frozen=True, kw_only=True)
    class UserAttack(attacks.FGSM):
        pass

    brighten_images.revision = 7
    with np.load(project.directory / "data.npz") as arrays:
        np.savez(project.directory / "targeted.npz", images=arrays["images"], labels=arrays["labels"], targets=[1] * 10)
    trained_entry = {"factory": f"{project.directory}/networks.py:build_model", "train": {"epochs": 1}}
    trained_entry["train"]["data"] = project.directory / "data.npz"
    arguments = {
        "config": {
            "output": project.output,
            "data": {"source": project.directory / "targeted.npz"},
            "sources": ["in_memory"],
            "attacks": [{"name": [brighten_images, UserAttack]}],
        },
        "overrides": ["executor=in_process"],
        "models": {"in_memory": create_linear_model(), "trained": trained_entry},
    }
    sweep.dry_run(**arguments)
    assert sweep.train(**arguments) == {"trained": project.output / "models" / "trained.safetensors"}
    results = sweep.run(**arguments)
    assert set(results.examples["status"]) == {"success", "failed", "skipped"}
    assert 7 in set(results.cells["revision"])
    assert set(results.cells["goal"]) == {"given"}
    for table_name, column_names in COLUMN_NAMES.items():
        assert set(column_names.split()) <= set(pd.read_parquet(project.output / table_name))

    selected_results = results.where(revision=7)
    write_report(selected_results)
    for name in ("manifest.json", "curve.png", "report.html", "report"):
        assert (project.output / name).exists()
    export(selected_results, project.directory / "export", "npy")
    assert {path.name for path in (project.directory / "export").iterdir()} == {"attack.npy", "index.csv"}


def test_commands_return_the_documented_exit_statuses(project, monkeypatch):
    Image.fromarray(np.uint8([[128, 128]])).save(project.directory / "image.png")
    (project.directory / "labels.csv").write_text("file,label,target\nimage.png,0,1\n")
    project.config |= {"data": {"source": "labels.csv"}, "attacks": ["fgsm"]}
    assert {"run", "train", "submit", "report", "export", "list"} <= set(invoke_command("--help").stdout.split())
    assert project.run("--dry-run").exit_code == project.run().exit_code == 0
    assert invoke_command("export", project.output, project.directory / "export", "--format", "npy").exit_code == 0
    assert project.run(command="train").exit_code == 2
    for exception, exit_status in {sweep.IncompleteError: 1, sweep.InputError: 2, KeyboardInterrupt: 130}.items():
        monkeypatch.setattr("sweep.api.execute_plan", Mock(side_effect=exception))
        assert project.run().exit_code == exit_status
    with pytest.raises(analysis.ResultsError):
        analysis.load(project.directory)


@pytest.mark.parametrize("kind", CLUSTER_KEYS)
def test_example_cluster_file_has_the_documented_keys(kind, project, monkeypatch):
    monkeypatch.chdir(project.directory)
    del project.config["executor"]
    path = REPOSITORY_ROOT / "clusters" / f"{kind}.yaml"
    assert set(CLUSTER_KEYS[kind].split()) <= yaml.safe_load(path.read_text()).keys()
    submission = sweep.submit(config=project.save_config(), overrides=["output=/data/run"], cluster=path, dry_run=True)
    assert project.run("output=/data/run", "--cluster", str(path), "--dry-run", command="submit").exit_code == 0
    assert "output=/data/run" in submission
    assert path.with_name("aws-launcher.yaml").is_file()


def test_documented_analysis_functions_return_tables_and_figures():
    results = analysis.load(FORMAT_1_OUTPUT, unfiltered=False)
    rates = results.rates(pool_seeds=False)
    expected_columns = {"counted", "images", "misclassified", "skipped", "errors", "vanished", "relative_kappa"}
    expected_columns |= {f"mean_{name}" for name in ("l0", "l1", "l2", "linf", "forward_passes", "backward_passes")}
    for outcome in ("fooled", "hit_target", "success", "source_success"):
        expected_columns |= {outcome, f"{outcome}_rate", f"{outcome}_low", f"{outcome}_high"}
    assert expected_columns <= set(rates)

    selected_results = results.where(victims=["mnist-cw-a"], indices=[0], attack="pgd", source="mnist-cw-a")
    assert (len(selected_results.cells), len(selected_results.examples), len(selected_results.verdicts)) == (2, 2, 2)
    assert (
        selected_results.images(selected_results.examples["example_id"])[0].shape
        == selected_results.inputs([0])[0].shape
    )
    assert selected_results.manifest["format_version"] >= 1

    curves = analysis.curves(rates, "kappa")[:1]
    matrix = analysis.transfer_matrix(results, outcome="fooled", kappa=15)
    accuracy = analysis.robust_accuracy(results, norm="linf", budgets=[0, 0.3])
    assert "note" in accuracy
    front = analysis.pareto_front(results, norm="l2", outcome="fooled")
    sizes = analysis.by_ensemble_size(results.where(kappa=15), outcome="fooled")
    costs = analysis.effort(results.where(attack="cw_l2"))
    for table in (costs, analysis.cases(results)):
        assert {"source_success_rate", "distance_norm"} <= set(table)
        assert not {"success_rate", "distance"} & set(table)
    tables = [
        analysis.transfer_rates(results),
        analysis.least_kappa(results, rate=0.5, outcome="fooled"),
        analysis.compare(results, *results.cells["cell_id"][:2], outcome="fooled"),
        analysis.contributions(results, outcome="fooled"),
        analysis.overlap(results, outcome="fooled"),
        analysis.cases(results),
        analysis.findings(results),
    ]
    assert all(len(table) for table in (*tables, matrix, accuracy, front, sizes, costs))
    assert analysis.beside_published(results).empty
    assert "logit_size" in analysis.sources(results)
    assert "robust %" in readable(accuracy)
    assert "robust_rate" in analysis.to_csv(accuracy)
    assert "toprule" in analysis.to_latex(accuracy)

    published = pd.DataFrame({"label": ["paper"], "victim": ["mnist-cw-a"], "kappa": [0], "success": [50]})
    plots = [
        figures.plot_curves(curves),
        figures.plot_matrix(matrix),
        figures.plot_pareto(front),
        figures.plot_ensemble_size(sizes, "fooled"),
        figures.plot_robust_accuracy(accuracy),
        figures.plot_training(costs.assign(train_epochs=range(len(costs))), "epochs"),
        figures.plot_published(curves, published, "kappa"),
        figures.plot_effort(costs),
    ]
    assert all(plot.axes[0].has_data() for plot in plots)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_documented_development_entry_points_exist(monkeypatch, capsys):
    runpy.run_module("sweep.reference", run_name="__main__")
    assert "## Attack `minnorm`" in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module("tests.benchmarks", run_name="__main__")
    help_text = capsys.readouterr().out
    for name in ("curve", "minnorm", "published", "sparse", "pgd", "step", "commands", "gpu"):
        assert name in help_text
    assert {"--models", "--device", "--alone"} <= set(help_text.split())
    for module_name in ("scale", "analysis_scale"):
        assert runpy.run_module(f"tests.benchmarks.{module_name}")["__doc__"]
    assert {"demo:", "test:"} <= set((REPOSITORY_ROOT / "Makefile").read_text().split())
    project_table = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert {"timm", "jobs"} <= project_table["optional-dependencies"].keys()
    for notebook_path in (REPOSITORY_ROOT / "analysis" / "notebooks").glob("*.ipynb"):
        assert "ADVSWEEP_OUTPUT" in notebook_path.read_text()
