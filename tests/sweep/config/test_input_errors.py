"""Invalid input exits with status 2 and one message, before any trial starts or any file is written."""

import os

import numpy as np
import pytest
import torch

from sweep.execution.executors import InProcessExecutor
from tests.linear_models import create_affine_model

# Maps each override to the substrings that its error message must contain.
INVALID_OVERRIDES = {
    "victms=[linear]": ["victms", "Did you mean 'victims'"],
    "data.cuont=3": ["data", "cuont", "'count'"],
    "attacks.0.name=cw": ["unknown attack 'cw'", "cw_l2"],
    "attacks.0.name={pgd: 1}": ["attacks.0", "name must be", "{'pgd': 1}"],
    "attacks.0.epsilon=0.3": ["minnorm", "unknown key 'epsilon'"],
    "attacks.0.beta=0.01": ["beta", "elastic"],
    "attacks.0.kappa=[0,-1]": ["kappa", "at least 0", "-1"],
    "attacks.0.kappa=.nan": ["kappa", "finite"],
    "attacks.0.kappa=high": ["kappa", "'high'"],
    "attacks.0.kappa=true": ["kappa", "True"],
    "attacks.0.kappa=[]": ["kappa", "empty"],
    "attacks.0.steps=2.5": ["steps", "integer"],
    "attacks.kappa=5": ["attacks.0.kappa"],
    "attacks.3.kappa=5": ["attacks.3.kappa"],
    "attacks=[{name: pgd, epsilon: 8}]": ["epsilon", "8/255"],
    "attacks=[{name: pgd, epsilon: 1/0}]": ["epsilon", "1/0"],
    "attacks=[{name: 'networks.py:build_model'}]": ["(model, images, labels, targets)"],
    "attacks=[{name: pgd, smoothing: -1}]": ["smoothing"],
    "sources=[{members: [linear], fusion: every, weights: [1]}]": ["weights have no effect"],
    "attacks=[]": ["attacks is required"],
    "sources=[mnist-cw-z]": ["unknown model 'mnist-cw-z'"],
    "sources=[[linear,linear]]": ["each once"],
    "sources=[{members: [linear], weights: [1, 2]}]": ["weights", "1 positive"],
    "victims=[mnist-cw-a]": ["mnist-cw-a", "(1, 1, 2)"],
    "goal=randm": ["goal", "'random'"],
    "goal=2": ["target 2", "0 to 1"],
    "goal=given": ["target column"],
    "seed=-1": ["seed", "-1"],
    "levels=1": ["levels"],
    "data.count=11": ["11", "10 images"],
    "data.indices=[10]": ["10", "10 images"],
    "data={source: mnist, count: 10001}": ["10,001", "10,000"],
    "data.source=missing.npz": ["missing.npz", "does not exist"],
    "data.source=linear.pt": ["linear.pt", ".npz, .parquet, .csv"],
    "data.split=train": ["no split 'train'"],
    "models.linear.weights=missing.pt": ["weights file", "missing.pt does not exist"],
    "models.linear.factory=missing.py:build_model": ["missing.py does not exist"],
    "models.linear.factory=networks.py:biuld": ["biuld"],
    "models.linear.factory=networks.py": ["file.py:name"],
    "models.linear.args={depth: 3}": ["factory failed", "depth"],
    "models.linear.args={class_count: 3}": ["does not match", "size mismatch"],
    "models.linear.std=0": ["std", "above 0"],
    "models.linear.mean=[0.5,0.5,0.5]": ["3 channels", "have 1"],
    "models.linear={factory: 'networks.py:build_softmax_model', weights: null}": ["probabilities"],
    "resources.cpus=4096": ["4096", "this machine has"],
    "output=linear.pt/out": ["linear.pt is a file"],
    "output=${oc.env:NO_SUCH_VARIABLE}": ["NO_SUCH_VARIABLE"],
    "output=gs://bucket/out": ["s3://"],
    "cluster.address=ray://head:10001": ["host:port", "submit"],
    "cluster.address=auto": ["executor=in_process", "executor=ray"],
    "executor=inprocess": ["unknown executor", "Did you mean 'in_process'"],
    "unfiltered=maybe": ["true or false"],
    "sources=[{subsets: [linear]}]": ["two or more models"],
    "sources=[{subsets: [linear, mnist-cw-a], sizes: 3}]": ["sizes", "1 to 2"],
    "only=[cw_l2]": ["only", "unknown attack 'cw_l2'", "minnorm"],
    "attacks.0.goal=randm": ["attacks.0", "'random'"],
    "published={paper: p}": ["published", "table is required"],
    'published={paper: p, table: "label,kapa,l2"}': ["published", "Did you mean 'kappa'"],
    'published={paper: p, table: "kappa,l2"}': ["published", "`label`"],
    "count": ["key=value"],
}


@pytest.fixture(autouse=True)
def forbid_trials(monkeypatch, project):
    monkeypatch.chdir(project.directory)
    monkeypatch.setattr(InProcessExecutor, "run_tasks", lambda *arguments: pytest.fail("a trial was started"))


def assert_input_error(project, overrides, *expected_substrings):
    result = project.run(*overrides)
    assert result.exit_code == 2
    assert len([line for line in result.stderr.splitlines() if not line.startswith("Loading model")]) == 1
    for substring in expected_substrings:
        assert substring in result.stderr
    assert not project.output.exists()


@pytest.mark.parametrize("override", INVALID_OVERRIDES)
def test_invalid_override_is_rejected(project, override):
    assert_input_error(project, [override], *INVALID_OVERRIDES[override])


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")
def test_gpu_request_does_not_fall_back_to_the_cpu(project):
    assert_input_error(project, ["resources.gpus=0.25"], "0.25", "0 usable GPUs")


def test_unavailable_resources_are_rejected_before_ray_starts(project):
    assert_input_error(project, ["executor=ray", "resources.cpus=4096"], "4096", "this machine has")


@pytest.mark.parametrize(
    ("arrays", "expected_substrings"),
    [
        ({"images": np.float32([[-2, 2]]), "labels": [0]}, ["[-2, 2]", "mean", "std"]),
        ({"images": np.float32([[np.nan, 1]]), "labels": [0]}, ["nan"]),
        ({"images": np.float32([[0, 1, 0]]), "labels": [0]}, ["shape (3,)"]),
        ({"images": np.float32([[0, 1]]), "labels": [2]}, ["label 2", "2 classes"]),
        ({"images": np.float32([[0, 1]]), "labels": [-1]}, ["'-1'"]),
        ({"images": np.float32([[0, 1]]), "labels": [0.5]}, ["'0.5'"]),
        ({"images": np.float32([[0, 1]]), "labels": [0, 1]}, ["1 images", "(2,)"]),
        ({"x": np.float32([[0, 1]]), "y": [0]}, ["`images` and `labels`", "x, y"]),
    ],
)
def test_invalid_arrays_are_rejected(project, arrays, expected_substrings):
    np.savez("data.npz", **arrays)
    assert_input_error(project, [], *expected_substrings)


def test_targeted_goal_is_rejected_for_an_untargeted_attack(project):
    assert_input_error(project, ["attacks=[deepfool]", "goal=random"], "deepfool", "no targeted form")


def test_models_with_different_class_counts_are_rejected(project):
    project.config["models"]["three"] = {"factory": "networks.py:build_model", "args": {"class_count": 3}}
    assert_input_error(project, ["victims=[three]"], "three has 3 classes", "linear has 2")


def test_source_with_chance_accuracy_requires_allow_chance(project):
    generator = np.random.default_rng(0)
    np.savez("data.npz", images=generator.random((200, 2), np.float32), labels=generator.integers(2, size=200))
    assert_input_error(project, [], "at chance", "mean", "data.classes")
    assert project.run("data.allow_chance=true", "--dry-run").exit_code == 0


def test_identical_sources_with_different_names_are_rejected(project):
    project.config["models"]["copy"] = dict(project.config["models"]["linear"])
    assert_input_error(project, ["sources=[linear,copy]"], "linear and copy are the same model")


def test_sources_that_differ_only_in_weights_are_accepted(project):
    torch.save(create_affine_model([[0, 0], [3, 4.1]], [0, -4]).state_dict(), "other.pt")
    project.config["models"]["other"] = project.config["models"]["linear"] | {"weights": "other.pt"}
    assert project.run("sources=[linear,other]", "--dry-run").exit_code == 0


def test_oversized_grid_is_rejected_before_expansion(project):
    axes = {name: list(range(1, 200)) for name in ("kappa", "steps", "initial_c", "step_size")}
    project.config["attacks"] = [{"name": "cw_l2", **axes}]
    assert_input_error(project, [], "1,568,239,201", "100,000")


def test_output_directory_with_unrelated_content_is_rejected(project):
    os.makedirs("unrelated/images/cats")
    assert_input_error(project, ["output=unrelated"], "images/", "another output directory")


@pytest.mark.parametrize(
    ("content", "expected_substring"),
    [
        (b"goal: random\ngoal: all\n", "duplicate"),
        (b"data:\n\tcount: 3", "line 2"),
        (b"- a", "mapping"),
        (b"# \xe9\n", "UTF-8"),
    ],
)
def test_malformed_config_file_is_rejected(project, content, expected_substring, monkeypatch):
    (project.directory / "malformed.yaml").write_bytes(content)
    monkeypatch.setattr(project, "save_config", lambda: "malformed.yaml")
    assert_input_error(project, [], "malformed.yaml", expected_substring)
