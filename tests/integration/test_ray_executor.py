"""Sweeps and training through Ray Tune. The tests share one Ray instance."""

import os
from dataclasses import replace

import pandas as pd
import pytest
from torch import nn

import sweep
from clusters.connection.local import start_local_ray
from sweep.workers.device import get_local_resources
from tests.linear_models import create_linear_model

USER_ATTACK_SOURCE = """
import os

def brighten_images(model, images, labels, targets, epsilon):
    from increments import SCALE

    with open({log_path!r}, "a") as log_file:
        print(os.getpid(), file=log_file)
    return (images + SCALE * epsilon).clamp(0, 1)
"""


@pytest.fixture(scope="module", autouse=True)
def shared_ray():
    with start_local_ray(replace(get_local_resources(), cpu_count=1)):
        yield


def test_both_executors_train_and_store_the_same_results(project, monkeypatch):
    """Covers training, an in-memory module, an ensemble, a user attack with a deferred import, and adding a victim."""
    log_path = project.directory / "process_ids.txt"
    (project.directory / "attacks.py").write_text(USER_ATTACK_SOURCE.format(log_path=str(log_path)))
    (project.directory / "increments.py").write_text("SCALE = 0.5")
    project.config["models"]["trained"] = {
        "factory": "networks.py:build_model",
        "train": {"epochs": 2, "data": "data.npz"},
    }
    project.config["sources"] = [["linear", "trained"]]
    project.config["data"]["allow_chance"] = True
    project.config["attacks"].append({"name": "attacks.py:brighten_images", "epsilon": 0.2})
    monkeypatch.setattr("sweep.execution.sweep_driver._MAX_IN_PROCESS_SCORING_PIXEL_COUNT", 0)
    verdicts = {}
    process_ids = {}
    for executor in ("ray", "in_process"):
        overrides = [f"executor={executor}", f"output={project.directory / executor}"]
        sweep.run(project.save_config(), overrides)
        models = {"in_memory": create_linear_model(2)}
        results = sweep.run(project.save_config(), [*overrides, "victims=[in_memory]"], models=models)
        verdicts[executor] = results.verdicts.sort_values(["example_id", "victim"], ignore_index=True)
        process_ids[executor] = set(map(int, log_path.read_text().split()))
        log_path.unlink()
    assert len(verdicts["ray"]) == 3 * 10 * 4
    pd.testing.assert_frame_equal(verdicts["ray"], verdicts["in_process"], atol=1e-3)
    assert process_ids["in_process"] == {os.getpid()}
    assert os.getpid() not in process_ids["ray"]


def test_task_is_retried_after_an_exception(project, capsys):
    driver_process_id = os.getpid()
    marker_path = project.directory / "failed"

    class FailingOnceModel(nn.Sequential):
        def forward(self, images):
            # The batch size estimator uses at most 3 images, and ignores errors.
            is_attack_step = images.requires_grad and len(images) > 3
            if os.getpid() != driver_process_id and is_attack_step and not marker_path.exists():
                marker_path.touch()
                raise RuntimeError("first attempt")
            return super().forward(images)

    examples = sweep.run(project.save_config(), models={"linear": FailingOnceModel(*create_linear_model())}).examples
    assert "RuntimeError: first attempt" in capsys.readouterr().out
    assert len(examples) == examples["example_id"].nunique() == 20


def test_killed_worker_is_replaced_and_reduces_the_batch_size(project, capsys):
    driver_process_id = os.getpid()

    class MemoryLimitedModel(nn.Sequential):
        def forward(self, images):
            if os.getpid() != driver_process_id and len(images) > 3 and images.requires_grad:
                os._exit(1)
            return super().forward(images)

    overrides = ["attacks.0.steps=20", "attacks.0.kappa=0"]
    results = sweep.run(project.save_config(), overrides, models={"linear": MemoryLimitedModel(*create_linear_model())})
    assert "its node crashed" in capsys.readouterr().out
    assert results.rates()["fooled"].tolist() == [8]


def test_write_error_in_the_driver_stops_the_trials(project, monkeypatch):
    def append_tables(writer, tables):
        if "examples" in tables:
            raise OSError("No space left on device")

    monkeypatch.setattr("sweep.storage.writer.OutputWriter.append_tables", append_tables)
    result = project.run()
    assert result.exit_code == 1
    assert "No space left" in result.stderr
