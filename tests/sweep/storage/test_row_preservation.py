"""No command deletes a stored row, and an unfinished output is never presented as complete."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import analysis
from analysis.export import export
from sweep.cli import main
from sweep.storage.writer import OutputWriter
from tests.linear_models import create_linear_model

pytestmark = pytest.mark.usefixtures("skip_figures")


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setattr("analysis.report.writer.create_sections", lambda *arguments: iter([]))
    torch.save(create_linear_model(2).state_dict(), project.directory / "other.pt")
    project.config["models"]["other"] = {"factory": "networks.py:build_model", "weights": "other.pt"}
    project.config["attacks"] = [{"name": "fgsm", "epsilon": 0.2}]
    return project


@pytest.fixture
def project_without_images(project):
    """Eight of ten rows are stored, and their `images` table has been moved out of the output directory."""
    assert project.run("data.count=8").exit_code == 0
    shutil.move(project.output / "images", project.directory / "moved-images")
    return project


@pytest.fixture
def interrupted_project(project, monkeypatch):
    """Four of ten rows are stored."""
    append_tables = OutputWriter.append_tables

    def interrupt_at_fifth_row(writer, tables):
        if "examples" in tables and tables["examples"]["index"][0].as_py() >= 4:
            raise KeyboardInterrupt
        append_tables(writer, tables)

    with monkeypatch.context() as patch:
        patch.setattr(OutputWriter, "append_tables", interrupt_at_fifth_row)
        assert project.run("resources.shard_size=2").exit_code == 130
    return project


def restore_images(project):
    shutil.copytree(project.directory / "moved-images", project.output / "images", dirs_exist_ok=True)


def run_report(project):
    """Return the stdout of `advsweep report`, and the page with normalized whitespace."""
    stdout = CliRunner().invoke(main, ["report", str(project.output)], catch_exceptions=False).stdout
    return stdout, " ".join((project.output / "report.html").read_text().split())


@pytest.mark.parametrize(
    ("override", "expected_text"),
    [("models.linear.weights=mistyped.pt", "mistyped.pt"), ("victims=[other]", "needs 8 images")],
)
def test_rejected_run_changes_no_file(project_without_images, override, expected_text):
    next((project_without_images.output / "inputs").iterdir()).write_bytes(b"damaged")
    stored_files = project_without_images.read_output_files()
    result = project_without_images.run(override)
    assert result.exit_code == 2
    assert expected_text in result.stderr
    assert project_without_images.read_output_files() == stored_files


def test_output_without_images_can_be_extended_and_reported(project_without_images):
    project = project_without_images
    assert "8 already stored, 2 to attack" in project.run().stdout
    assert analysis.load(project.output).rates()[["counted", "fooled"]].values.tolist() == [[8, 4]]
    _, page = run_report(project)
    assert "Complete: 10 rows" in page


def test_export_rejects_an_output_without_images(project_without_images, tmp_path):
    results = analysis.load(project_without_images.output)
    for export_format in ("png", "npy"):
        with pytest.raises(analysis.ResultsError, match="8 images are not in"):
            export(results, tmp_path / export_format, export_format)


def test_restored_images_are_scored_on_a_new_victim(project_without_images):
    project = project_without_images
    assert project.run().exit_code == 0
    restore_images(project)
    assert project.run("victims=[other]").exit_code == 0
    assert len(analysis.load(project.output).verdicts) == 20


def test_redo_regenerates_images_that_a_new_victim_needs(project_without_images):
    assert project_without_images.run("victims=[other]", "redo=true").exit_code == 0
    results = analysis.load(project_without_images.output)
    assert len(results.images(results.examples["example_id"])) == 10
    assert len(results.verdicts) == 20


def test_images_restored_after_redo_are_scored_once(project_without_images):
    project = project_without_images
    assert project.run("victims=[other]", "redo=true").exit_code == 0
    restore_images(project)
    assert project.run("victims=[[linear,other]]").exit_code == 0
    assert len(pd.read_parquet(project.output / "verdicts")) == 30


def test_rows_without_examples_are_moved_and_not_deleted(project):
    assert project.run().exit_code == 0
    shutil.rmtree(project.output / "examples")
    assert project.run("data.count=2").exit_code == 0
    (archive_directory,) = (project.output / "orphaned").iterdir()
    for table_name in ("images", "verdicts", "inputs"):
        assert len(pd.read_parquet(archive_directory / table_name)) == 10
        assert len(pd.read_parquet(project.output / table_name)) == 2


@pytest.mark.parametrize(
    ("override", "expected_text"),
    [("data.count=2", "4 of 10 rows"), ("data.start=7", "7 of 10 rows"), ("attacks.0.epsilon=0.1", "14 of 20 rows")],
)
def test_unfinished_plan_is_reported_after_a_smaller_run(interrupted_project, override, expected_text):
    assert interrupted_project.run(override).exit_code == 0
    stdout, page = run_report(interrupted_project)
    assert "Unfinished" in stdout
    assert f"Unfinished: {expected_text}" in page

    assert interrupted_project.run().exit_code == 0
    _, page = run_report(interrupted_project)
    assert "Complete" in page


def test_missing_verdicts_of_an_earlier_victim_are_reported(project):
    assert project.run("victims=[other]", "data.count=5").exit_code == 0
    assert project.run().exit_code == 0
    _, page = run_report(project)
    assert "they lack 5 verdicts" in page


def test_array_export_rejects_an_unfinished_cell(interrupted_project, tmp_path):
    assert interrupted_project.run("data.count=2").exit_code == 0
    results = analysis.load(interrupted_project.output)
    with pytest.raises(analysis.ResultsError, match="4 of 10 rows"):
        export(results, tmp_path / "export", "npy")
    assert export(results.where(indices=range(4)), tmp_path / "export", "npy") == 4
    assert np.load(tmp_path / "export" / "attack.npy").shape == (4, 2)
