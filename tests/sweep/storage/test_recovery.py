"""Recovery from damaged files and a full disk."""

import errno
import os
import shutil

import pandas as pd
import pytest

import analysis
from analysis.storage.output_directory import OutputDirectory

pytestmark = pytest.mark.usefixtures("skip_figures")

KEY_COLUMNS = {"examples": "example_id", "verdicts": "example_id", "images": "example_id", "inputs": "index"}


@pytest.fixture(scope="module")
def intact_project(shared_project):
    """A sweep computed in two runs, so that each table except `inputs` has two parts."""
    assert shared_project.run("attacks.0.kappa=0").exit_code == 0
    assert shared_project.run().exit_code == 0
    return shared_project


@pytest.fixture
def copied_project(intact_project, project):
    shutil.copytree(intact_project.directory, project.directory, dirs_exist_ok=True)
    return project


def assert_same_results(project, expected_project):
    for table_name, key_column in KEY_COLUMNS.items():
        keys = pd.read_parquet(project.output / table_name)[key_column]
        expected_keys = pd.read_parquet(expected_project.output / table_name)[key_column]
        assert sorted(keys) == sorted(expected_keys)
    expected_counts = analysis.load(expected_project.output).rates()["fooled"]
    assert analysis.load(project.output).rates()["fooled"].equals(expected_counts)


def truncate_content(content):
    return content[:100]


def flip_bit(content):
    damaged_content = bytearray(content)
    damaged_content[40] ^= 1
    return damaged_content


@pytest.mark.parametrize(
    ("table_name", "damage_content"),
    [("examples", truncate_content), ("verdicts", flip_bit), ("images", flip_bit), ("inputs", truncate_content)],
)
def test_damaged_part_is_quarantined_and_recomputed(intact_project, copied_project, table_name, damage_content):
    part = next((copied_project.output / table_name).iterdir())
    part.write_bytes(damage_content(part.read_bytes()))
    with pytest.raises(analysis.ResultsError, match=f"{part.name} is damaged"):
        OutputDirectory(copied_project.output).read_table(table_name)
    assert copied_project.run().exit_code == 0
    assert_same_results(copied_project, intact_project)
    assert len(list(copied_project.output.glob(f"damaged/{table_name}/*"))) == 1


def test_deleted_part_is_recomputed(intact_project, copied_project):
    next((copied_project.output / "examples").iterdir()).unlink()
    assert copied_project.run().exit_code == 0
    assert_same_results(copied_project, intact_project)
    assert not (copied_project.output / "damaged").exists()


@pytest.mark.parametrize("table_name", ["examples", "verdicts"])
def test_run_resumes_after_the_disk_fills_between_two_tables(intact_project, project, table_name, monkeypatch):
    original_fsync = os.fsync

    def fail_to_sync_table(descriptor):
        if any(project.output.glob(f"{table_name}/.*.draft")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original_fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_to_sync_table)
        result = project.run()
    assert result.exit_code == 1
    assert "No space left" in result.stderr
    assert "Traceback" not in result.stderr
    assert any(project.output.glob("images/*"))
    assert not any(project.output.glob(f"{table_name}/*"))
    assert project.run().exit_code == 0
    assert_same_results(project, intact_project)
