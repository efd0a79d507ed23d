"""The estimate of disk space, and the rejection of a run that cannot fit."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sweep

pytestmark = pytest.mark.usefixtures("skip_figures")


@pytest.fixture(scope="module")
def mnist_run(tmp_path_factory):
    """Return a config without an output, and the bytes that its run stores."""
    config = {
        "executor": "in_process",
        "data": {"source": "mnist", "count": 50},
        "sources": ["mnist-cw-a"],
        "attacks": [{"name": "pgd", "steps": 2, "step_size": 0.03, "epsilon": [0.05, 0.1, 0.2]}],
    }
    output_path = tmp_path_factory.mktemp("mnist") / "out"
    sweep.run(config, [f"output={output_path}"], quiet=True)
    return config, sum(path.stat().st_size for path in output_path.rglob("*") if path.is_file())


def set_free_bytes(monkeypatch, free_bytes, total_bytes=10**12):
    monkeypatch.setattr("sweep.estimation.estimator._DISK_CALIBRATION_SECONDS", 0.5)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=total_bytes, free=free_bytes))


def test_estimate_matches_the_stored_files_and_respects_store_images(mnist_run, tmp_path):
    config, stored_bytes = mnist_run

    def estimate_bytes(store_images):
        return sweep.dry_run(
            config, [f"output={tmp_path}", f"store_images={store_images}"], calibration_seconds=60
        ).disk_bytes

    table_bytes = estimate_bytes("none")
    total_bytes = estimate_bytes("all")
    assert total_bytes == pytest.approx(stored_bytes, rel=0.2)
    assert estimate_bytes(5) - table_bytes == pytest.approx((total_bytes - table_bytes) / 10, rel=0.2)


def test_run_that_cannot_fit_is_rejected_before_it_writes(mnist_run, tmp_path, monkeypatch):
    config, stored_bytes = mnist_run
    set_free_bytes(monkeypatch, stored_bytes // 4)
    with pytest.raises(sweep.InputError, match=r"needs about .* is free\. Set store_images"):
        sweep.run(config, [f"output={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()


def test_run_that_fits_only_after_compression_is_accepted(mnist_run, tmp_path, monkeypatch):
    config, stored_bytes = mnist_run
    set_free_bytes(monkeypatch, stored_bytes)
    assert len(sweep.run(config, [f"output={tmp_path}"], quiet=True).examples) == 150


@pytest.mark.parametrize("has_sample", [False, True])
def test_rows_of_one_image_that_compress_together_are_accepted(project, monkeypatch, has_sample):
    images = np.random.default_rng(0).integers(0, 256, (40, 1, 64, 64), np.uint8)
    np.savez(project.directory / "data.npz", images=images, labels=[0] * 40)
    # Only the first pixel has a gradient.
    layer = torch.nn.Linear(64 * 64, 2).requires_grad_(False)
    layer.weight.zero_()[1, 0] = 1
    layer.bias.copy_(torch.tensor([0, -0.9]))
    project.config["attacks"] = [{"name": "deepfool", "overshoot": [0.02 + index / 100 for index in range(10)]}]
    project.config |= {"levels": 256, "models": {}, "resources": {"batch_size": 8, "shard_size": 400}}
    models = {"linear": torch.nn.Sequential(torch.nn.Flatten(), layer)}
    sweep.run(project.save_config(), models=models, quiet=True)
    stored_bytes = sum(map(len, project.read_output_files().values()))
    set_free_bytes(monkeypatch, stored_bytes)
    output_override = f"output={project.directory / 'second'}"
    if has_sample:
        # The sample keeps the 8 rows of one batch, which belong to 8 images.
        monkeypatch.setattr("sweep.estimation.attack_cost._enlarge_sample", lambda *arguments: arguments[3])
        estimate = sweep.dry_run(project.save_config(), [output_override], models=models)
        assert estimate.disk_bytes == pytest.approx(stored_bytes, rel=0.2)
    else:
        monkeypatch.setattr("sweep.estimation.estimator._DISK_CALIBRATION_SECONDS", 0)
    assert len(sweep.run(project.save_config(), [output_override], models=models, quiet=True).examples) == 400


def test_failed_calibration_does_not_reject_the_run(project, monkeypatch):
    def raise_timeout(*arguments):
        raise sweep.InputError("the model timed out")

    set_free_bytes(monkeypatch, 10**6)
    monkeypatch.setattr("sweep.estimation.estimator.estimate_attack_costs", raise_timeout)
    assert project.run().exit_code == 0


@pytest.mark.parametrize(("free_bytes", "total_bytes"), [(10**7, 10**12), (0, 0)])
def test_ordinary_run_is_not_calibrated(project, monkeypatch, free_bytes, total_bytes):
    set_free_bytes(monkeypatch, free_bytes, total_bytes)
    monkeypatch.setattr("sweep.estimation.estimator.open_calibration", lambda *arguments: pytest.fail("calibrated"))
    assert project.run().exit_code == 0


def test_complete_sweep_needs_no_space(completed_project, monkeypatch):
    set_free_bytes(monkeypatch, 0)
    assert completed_project.run().exit_code == 0


def test_dry_run_reports_the_shortage(project, monkeypatch):
    set_free_bytes(monkeypatch, 1000)
    assert "NOT ENOUGH" in project.run("--dry-run").stdout
