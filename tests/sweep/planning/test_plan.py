"""A run computes exactly the rows that are not yet stored."""

import numpy as np
import pandas as pd
import pytest

import analysis
from sweep.execution.executors import InProcessExecutor
from sweep.planning import model_registry
from tests.project import LABELS, PIXELS

EXTENDED_GRID = ["attacks.0.kappa=[1,10,0.5,0]", "victims=[shifted,copy,[linear,shifted]]"]


def append_image(project):
    images = np.float32([*PIXELS, (0.3, 0.3)])[:, None, None]
    np.savez(project.directory / "data.npz", images=images, labels=[*LABELS, 0])


def test_second_run_starts_no_trial_and_changes_no_file(completed_project, monkeypatch):
    monkeypatch.setattr(InProcessExecutor, "run_tasks", lambda *arguments: pytest.fail("a trial was started"))
    stored_files = completed_project.read_output_files()
    result = completed_project.run("resources.shard_size=7")
    assert "40 already stored, 0 to attack in 0 trials" in result.stdout
    assert completed_project.read_output_files() == stored_files


@pytest.mark.usefixtures("skip_figures")
def test_extended_sweep_adds_only_the_new_rows(completed_project, tmp_path):
    project = completed_project
    stored_ids = set(analysis.load(project.output).examples["example_id"])
    stored_parts = {path: content for path, content in project.read_output_files().items() if path.suffix == ".parquet"}
    append_image(project)
    assert "15 to attack in 2 trials, and 40 verdicts to add" in project.run(*EXTENDED_GRID).stdout
    assert stored_parts.items() <= project.read_output_files().items()
    extended_results = analysis.load(project.output)
    assert len(extended_results.examples) == 55
    assert stored_ids < set(extended_results.examples["example_id"])

    # Identifiers depend only on content, so a single run with different shards stores the same rows.
    assert project.run(*EXTENDED_GRID, f"output={tmp_path / 'single'}", "resources.shard_size=100").exit_code == 0
    keys = ["example_id", "victim"]
    pd.testing.assert_frame_equal(
        extended_results.verdicts.sort_values(keys, ignore_index=True),
        analysis.load(tmp_path / "single").verdicts.sort_values(keys, ignore_index=True),
        atol=0.01,
    )


@pytest.mark.usefixtures("skip_figures")
def test_renamed_source_is_not_attacked_again(completed_project):
    stdout = completed_project.run("sources=[copy]").stdout
    assert " 0 to attack" in stdout
    assert "copy is stored here as linear" in stdout


@pytest.mark.usefixtures("skip_figures")
def test_smaller_run_keeps_the_attack_properties_of_other_cells(completed_project):
    assert completed_project.run("only=ifgm").exit_code == 0
    results = analysis.load(completed_project.output)
    assert results.output_directory.read_manifest().attack_properties.keys() == set(results.cells["cell_id"])


@pytest.mark.usefixtures("skip_figures")
def test_accuracy_is_checked_again_only_for_other_images(completed_project, monkeypatch):
    image_counts = []
    monkeypatch.setattr(model_registry, "check_accuracy", lambda model, images, *_: image_counts.append(len(images)))
    described_models = analysis.load(completed_project.output).manifest["described"]
    assert completed_project.run("attacks=[fgsm]").exit_code == 0
    assert analysis.load(completed_project.output).manifest["described"] == described_models
    append_image(completed_project)
    assert completed_project.run("attacks=[fgsm]").exit_code == 0
    assert image_counts == [11]
