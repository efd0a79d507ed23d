"""The `stage` column, and files that were stored without it."""

import shutil

import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import analysis
from analysis.storage.integrity import serialize_table
from analysis.storage.schema import TABLE_SCHEMAS

STAGED_ATTACK = {"name": "autoattack", "version": "rand", "epsilon": 0.065}


@pytest.fixture(params=["with-digest", "without-digest"])
def legacy_project(completed_project, request, skip_figures):
    """Return a project whose `examples` files have no `stage` column."""
    for path in (completed_project.output / "examples").iterdir():
        table = pq.read_table(path).drop_columns("stage")
        if request.param == "with-digest":
            path.write_bytes(serialize_table(table))
        else:
            pq.write_table(table, path)
    return completed_project


def test_stage_is_stored_for_successes(project, skip_figures):
    project.config["attacks"] = [STAGED_ATTACK]
    assert project.run().exit_code == 0
    stages = analysis.load(project.output).examples.sort_values("index")["stage"].fillna("null")
    assert stages.tolist() == ["null", *["apgd-ce"] * 3, *["null"] * 4, "clean", "clean"]


def test_resumed_output_has_one_schema_and_keeps_its_rows(legacy_project):
    original_examples = analysis.load(legacy_project.output).examples
    assert original_examples["stage"].isna().all()
    legacy_project.config["attacks"].append(STAGED_ATTACK)
    assert "40 already stored, 10 to attack" in legacy_project.run().stdout
    directory = legacy_project.output / "examples"
    assert all(pq.read_schema(path).equals(TABLE_SCHEMAS["examples"]) for path in directory.iterdir())
    assert pd.read_parquet(directory)["stage"].count() == pl.read_parquet(directory)["stage"].count() == 5
    assert duckdb.sql(f"select count(stage) from '{directory}/*.parquet'").fetchall() == [(5,)]
    examples = analysis.load(legacy_project.output).examples.query("attack != 'autoattack'")
    pd.testing.assert_frame_equal(examples.reset_index(drop=True), original_examples, check_dtype=False)


def test_directory_with_both_schemas_is_readable(legacy_project):
    directory = legacy_project.output / "examples"
    backup_directory = shutil.copytree(directory, legacy_project.directory / "backup")
    legacy_project.config["attacks"].append(STAGED_ATTACK)
    assert legacy_project.run().exit_code == 0
    shutil.copytree(backup_directory, directory, dirs_exist_ok=True)

    results = analysis.load(legacy_project.output)
    assert results.examples["stage"].count() == results.tables.examples["stage"].count() == 5
    assert pd.read_parquet(directory, schema=TABLE_SCHEMAS["examples"])["stage"].count() == 5
    relation = duckdb.read_parquet(f"{directory}/*.parquet", union_by_name=True)
    assert relation.aggregate("count(*), count(stage)").fetchall() == [(50, 5)]
    assert "50 already stored, 0 to attack" in legacy_project.run().stdout
