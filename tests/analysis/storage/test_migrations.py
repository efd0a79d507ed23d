"""Results that were stored by earlier releases."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import analysis
from analysis.storage.migrations import derive_attack_properties
from analysis.storage.schema import ADDED_COLUMNS, TABLE_SCHEMAS
from tests.analysis.stored_outputs import FORMAT_1_OUTPUT
from tests.analysis.synthetic_results import create_outcome_rows, create_results


@pytest.mark.parametrize(("table_name", "row_count"), [("examples", 212), ("verdicts", 2120), ("inputs", 8)])
def test_format_1_table_opens_in_pandas_polars_and_duckdb(table_name, row_count):
    directory = FORMAT_1_OUTPUT / table_name
    frame = pd.read_parquet(directory)
    assert set(frame) == set(TABLE_SCHEMAS[table_name].names).difference(ADDED_COLUMNS)
    assert len(frame) == len(pl.read_parquet(directory)) == row_count
    assert duckdb.sql(f"select count(*) from '{directory}/*.parquet'").fetchall() == [(row_count,)]


def test_format_1_rates_equal_means_of_counted_verdicts():
    results = analysis.load(FORMAT_1_OUTPUT)
    verdicts = results.verdicts.query("counted").merge(results.examples[["example_id", "cell_id"]])
    expected_rates = verdicts.groupby(["cell_id", "victim"])["fooled"].mean()
    rates = results.rates().set_index(["cell_id", "victim"])["fooled_rate"].sort_index()
    assert rates.tolist() == expected_rates.tolist()


def test_format_1_images_have_stored_distances():
    results = analysis.load(FORMAT_1_OUTPUT)
    examples = results.examples.dropna(subset="l2")
    perturbations = results.images(examples["example_id"]) - results.inputs(examples["index"])
    assert np.allclose(np.linalg.norm(perturbations.reshape(len(examples), -1), axis=1), examples["l2"], atol=1e-5)


@pytest.mark.parametrize(
    ("attack", "setting", "value"), [("pgd", "stop_early", False), ("minnorm", "clean_share", 0.0)]
)
def test_rows_without_added_setting_share_curve_with_newer_rows(attack, setting, value):
    old_rows = create_outcome_rows("10", attack=attack, settings={"kappa": 0.0})
    new_rows = create_outcome_rows("11", attack=attack, settings={"kappa": 1.0, setting: value})
    (curve,) = analysis.curves(create_results(*old_rows, *new_rows).rates())
    assert curve.rows["fooled_rate"].tolist() == [0.5, 1]


def test_renamed_recipe_key_shares_column_with_current_key():
    metadata = {
        "old": {"logit_size": 1.0, "recipe": {"pgd_step": 0.5}},
        "new": {"logit_size": 1.0, "recipe": {"pgd_relative_step_size": 0.25}},
    }
    table = analysis.sources(create_results({"source": "old"}, {"source": "new"}, described=metadata))
    assert table.filter(like="train_").to_dict("list") == {"train_pgd_relative_step_size": [0.25, 0.5]}


@pytest.mark.parametrize(
    ("attack", "settings", "expected_properties"),
    [
        ("cw_l2", {"kappa": 0.0, "search_steps": 9}, (False, None, False, 8)),
        ("ead", {"kappa": 5.0, "search_steps": 10}, (True, None, False, 8)),
        ("lbfgs", {"search_steps": 15}, (False, None, True, 13)),
        ("minnorm", {"kappa": 0.0, "clean_share": 0.5}, (True, None, False, None)),
        ("fgs", {"largest_epsilon": 0.3}, (False, 0.3, False, None)),
        ("user:attack", {"kappa": None, "largest_epsilon": "auto"}, (False, None, False, None)),
    ],
)
def test_attack_properties_are_derived_from_settings(attack, settings, expected_properties):
    assert tuple(derive_attack_properties(attack, settings).to_dict().values()) == (*expected_properties, (), None)
