"""The estimates of a dry run, compared with the stored results of real runs. The benchmark compares their times."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import analysis
import sweep
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.run_log import SHARDS_DIRECTORY, read_log_table
from sweep.estimation.attack_groups import create_attack_groups
from sweep.estimation.estimator import _compute_makespan
from sweep.storage.parts import write_part
from tests.cluster_files import submit_project
from tests.linear_models import create_linear_model
from tests.sweep.training.conftest import training_project as training_project

pytestmark = pytest.mark.usefixtures("skip_figures")

ATTACKS_SOURCE = """
import random, time

def sleep_randomly(model, images, labels, targets, epsilon=0.1, steps=100):
    time.sleep(0.2 + 1e-6 * random.random())
    model(images)
    return images

def loop_forever(model, images, labels, targets, epsilon=0.1, steps=1000):
    while True:
        model(images)

def raise_error(model, images, labels, targets, epsilon=0.1):
    raise ValueError("no such layer")
"""


def estimate_project(project, *overrides, calibration_seconds=5):
    return sweep.dry_run(project.save_config(), overrides, calibration_seconds=calibration_seconds)


def sum_stored_passes(project):
    return tuple(analysis.load(project.output).examples[["forward_passes", "backward_passes"]].sum())


@pytest.mark.parametrize(
    "attack",
    [
        {"name": "minnorm", "kappa": [0, 0.2]},
        {"name": "cw_l2", "steps": 30, "search_steps": [2, 3]},
        {"name": "maxmargin", "epsilon": [0.01, 0.3]},
        {"name": "pgd", "epsilon": 0.3, "stop_early": True},
    ],
    ids=lambda attack: attack["name"],
)
def test_passes_of_an_adaptive_attack_are_measured(project, attack):
    project.config["attacks"] = [attack]
    attack_item, scoring_item = estimate_project(project, calibration_seconds=60).items
    assert not project.output.exists()
    row_count = len(sweep.run(project.save_config(), quiet=True).examples)
    assert attack_item.basis == "sample"
    assert (attack_item.forward_pass_count, attack_item.backward_pass_count) == sum_stored_passes(project)
    assert scoring_item.forward_pass_count == row_count + 10


def test_long_attack_is_stopped_and_scales_with_its_steps(project, capsys):
    project.config["attacks"] = [{"name": "pgd", "epsilon": 0.1, "steps": [10**5, 10**6]}]
    estimate = estimate_project(project, calibration_seconds=0.5)
    assert estimate.items[0].basis == "partial sample"
    assert estimate.backward_pass_count == pytest.approx(10 * 1_100_000, rel=0.01)
    assert estimate.seconds - estimate.startup_seconds > 10
    assert "assumes that they take all their steps" in capsys.readouterr().out


def test_groups_beyond_the_time_limit_are_extrapolated(project):
    project.config["attacks"] = [{"name": "pgd", "epsilon": 0.1, "steps": 50, "norm": ["l2", "linf"]}]
    attack_item, _ = estimate_project(project, calibration_seconds=1e-9).items
    assert (attack_item.basis, attack_item.backward_pass_count) == ("extrapolated", 20 * 50)


def test_user_function_that_never_returns_is_stopped(project):
    (project.directory / "functions.py").write_text(ATTACKS_SOURCE)
    project.config["attacks"] = [{"name": "functions.py:loop_forever"}]
    attack_item, _ = estimate_project(project, calibration_seconds=0.3).items
    assert (attack_item.basis, attack_item.forward_pass_count) == ("extrapolated", 10 * 1000)


def test_randomized_user_function_is_estimated_from_finished_rows(project):
    (project.directory / "functions.py").write_text(ATTACKS_SOURCE)
    project.config["attacks"] = [{"name": "functions.py:sleep_randomly"}]
    np.savez(project.directory / "data.npz", images=np.zeros((100, 1, 1, 2), np.float32), labels=[0] * 100)
    attack_item, _ = estimate_project(project, calibration_seconds=3).items
    assert (attack_item.basis, attack_item.forward_pass_count, attack_item.backward_pass_count) == ("sample", 100, 0)
    assert 100 * 0.2 <= attack_item.trial_seconds < 100 * 0.4


def test_model_that_rejects_large_batches_is_timed(project):
    class LimitedModel(torch.nn.Sequential):
        def forward(self, images):
            if len(images) > 20:
                raise RuntimeError("the batch is too large")
            return super().forward(images)

    del project.config["models"]
    project.config["attacks"] = [{"name": "pgd", "epsilon": 0.1, "steps": 3}]
    estimate = sweep.dry_run(project.save_config(), models={"linear": LimitedModel(create_linear_model())})
    assert (estimate.items[0].basis, estimate.backward_pass_count) == ("sample", 10 * 3)


def test_failing_sample_is_reported(project):
    (project.directory / "functions.py").write_text(ATTACKS_SOURCE)
    project.config["attacks"] = [{"name": "functions.py:raise_error"}]
    result = project.run("--dry-run")
    assert result.exit_code == 0
    assert "failed: ValueError: no such layer" in result.stdout


def test_complete_sweep_costs_nothing(completed_project, capsys):
    estimate = estimate_project(completed_project)
    assert (estimate.row_count, estimate.forward_pass_count, estimate.disk_bytes) == (0, 0, 0)
    assert "Nothing is left" in capsys.readouterr().out


def test_new_victim_costs_one_pass_per_example_and_image(completed_project):
    completed_project.config["models"]["new"] = completed_project.config["models"]["shifted"] | {"mean": 0.1}
    stored_files = completed_project.read_output_files()
    estimate = estimate_project(completed_project, "victims=[new]")
    assert (estimate.forward_pass_count, estimate.backward_pass_count) == (40 + 10, 0)
    assert completed_project.read_output_files() == stored_files


def test_stored_rows_give_the_passes_of_the_missing_rows(project):
    sweep.run(project.save_config(), ["data.count=8"], quiet=True)
    attack_item, _ = estimate_project(project).items
    assert attack_item.basis == "stored rows"
    assert attack_item.forward_pass_count == round(sum_stored_passes(project)[0] / 4)


def test_gpu_hours_come_only_from_stored_shard_times(project):
    sweep.run(project.save_config(), ["data.count=4"], quiet=True)
    project.config["resources"] = {"gpus": 0}
    assert estimate_project(project).gpu_hours == {}
    directory = OutputDirectory(project.output)
    shards = read_log_table(directory, SHARDS_DIRECTORY)
    gpu_shards = shards.to_pandas().assign(device="Test GPU", gpus=0.5, seconds=lambda rows: 3600.0 * rows["row_count"])
    write_part(directory, f"{SHARDS_DIRECTORY}/gpu.parquet", shards.from_pandas(gpu_shards, shards.schema))
    assert estimate_project(project).gpu_hours == {"Test GPU": pytest.approx(12 * 0.5)}
    project.config["attacks"].append({"name": "fgsm", "epsilon": 0.1})
    assert estimate_project(project).gpu_hours == {}


def test_training_is_included(training_project):
    estimate = estimate_project(training_project, "models.network.train={epsilon: 0.1, pgd_steps: 4}")
    training_item = estimate.items[0]
    assert training_item.label == "training network"
    assert training_item.backward_pass_count == 8 * 300 * (1 + 4) + 100 * 40
    assert training_item.trial_seconds > 0
    assert not training_project.output.exists()


def test_calibration_preserves_the_state_of_the_caller(project):
    model = create_linear_model().train()
    del project.config["models"]
    random_state = torch.get_rng_state()
    sweep.dry_run(project.save_config(), ["resources.cpus=1"], models={"linear": model})
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--dry-run", "--calibration-seconds=-1"],
        ["--dry-run", "--calibration-seconds=nan"],
        ["--calibration-seconds=1"],
    ],
)
def test_invalid_calibration_time_is_rejected(project, arguments):
    result = project.run(*arguments)
    assert result.exit_code == 2
    assert "calibration" in result.stderr
    assert not project.output.exists()


@pytest.mark.parametrize("kind", ["slurm", "kuberay"])
def test_submission_prints_the_estimate_to_standard_error(project, kind):
    cluster_changes = {"gpus": 0} | ({"mount": str(project.directory)} if kind == "kuberay" else {})
    result = submit_project(
        project, kind, f"output={project.output}", cluster_changes=cluster_changes, calibration_seconds=1
    )
    assert "Model passes" in result.stderr
    assert "if they are as fast as this machine's" in result.stderr
    assert result.stdout.startswith(("#!", "apiVersion"))


def test_job_is_rendered_if_its_data_exists_only_on_the_cluster(project):
    overrides = [f"output={project.output}", f"data.source={project.directory.parent / 'absent.npz'}"]
    result = submit_project(project, "ray-jobs", *overrides, calibration_seconds=1)
    assert result.exit_code == 0
    assert "No estimate" in result.stderr


def test_sample_has_distinct_missing_rows(project, monkeypatch):
    plans = []
    monkeypatch.setattr("sweep.api.estimate_sweep", lambda plan, *arguments: plans.append(plan))
    monkeypatch.setattr("sweep.api.print_estimate", lambda estimate: None)
    sweep.run(project.save_config(), ["data.count=3", "attacks.0.kappa=0"], quiet=True)
    estimate_project(project)
    (group,) = create_attack_groups(plans[0])
    missing_rows = {(0, index) for index in range(3, 10)} | {(1, index) for index in range(10)}
    for row_count in range(1, 20):
        rows = group.sample_rows(row_count)
        sampled_rows = set(zip(rows.cell_indices, rows.indices, strict=True))
        assert len(sampled_rows) == min(row_count, 17)
        assert sampled_rows <= missing_rows


@given(st.lists(st.floats(0, 100), min_size=1), st.integers(1, 8))
def test_makespan_is_within_its_known_bounds(task_seconds, worker_count):
    makespan = _compute_makespan(task_seconds, worker_count)
    mean_load = np.sum(task_seconds) / worker_count
    assert max(mean_load, *task_seconds) - 1e-6 <= makespan <= mean_load + max(task_seconds) + 1e-6
