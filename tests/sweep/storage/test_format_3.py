"""Output directories of format 3, whose examples lack `precision` and `image_omitted`."""

import json

import pandas as pd
import pyarrow.parquet as pq
import pytest

import analysis
from analysis.export import export
from analysis.storage.integrity import serialize_table
from analysis.storage.schema import TABLE_SCHEMAS


@pytest.fixture
def format_3_project(completed_project, skip_figures):
    for path in (completed_project.output / "examples").iterdir():
        path.write_bytes(serialize_table(pq.read_table(path).drop_columns(["precision", "image_omitted"])))
    manifest_path = completed_project.output / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    del manifest["planned"]["sources_by_victim"]
    manifest_path.write_text(json.dumps(manifest | {"format_version": 3}))
    return completed_project


def test_images_are_exported(format_3_project, tmp_path):
    assert export(analysis.load(format_3_project.output).where(attack="ifgm"), tmp_path / "export", "npy") == 10


def test_resuming_keeps_the_rows_and_adds_the_columns(format_3_project):
    project = format_3_project
    original_examples = analysis.load(project.output).examples
    project.config["attacks"].append("fgsm")
    stdout = project.run("victims=[shifted,copy,[linear,shifted]]", "store_images=none", "redo=true").stdout
    assert "40 already stored, 10 to attack in 1 trial, and 40 verdicts to add" in stdout
    results = analysis.load(project.output)
    assert results.manifest["format_version"] == 4
    assert all(pq.read_schema(path) == TABLE_SCHEMAS["examples"] for path in (project.output / "examples").iterdir())
    examples = results.examples.query("attack != 'fgsm'").reset_index(drop=True)
    pd.testing.assert_frame_equal(examples, original_examples, check_dtype=False)
    assert results.examples["precision"].count() == results.examples["image_omitted"].sum() == 10
