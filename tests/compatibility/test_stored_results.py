"""Results and weights from a release can be loaded and resumed, and their identifiers are unchanged."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import yaml

import analysis
import sweep
from analysis.export import export
from analysis.storage.manifest import Manifest
from attacks import ATTACKS
from sweep.config.loader import load_config
from sweep.config.settings import parse_sweep_config
from sweep.identity import compute_example_id
from sweep.models.bundled import get_bundled_weights_path
from sweep.planning.plan import create_plan
from sweep.storage.stored_index import read_stored_index

FORMAT_1_OUTPUT = Path(__file__).parents[1] / "analysis" / "format-1"
FORMAT_1_PROJECT = Path(__file__).with_name("format-1-project")
IDENTIFIER_CASES = yaml.safe_load(Path(__file__).with_name("identifiers.yaml").read_text())


@pytest.mark.parametrize("case", IDENTIFIER_CASES, ids=lambda case: case["attack"]["name"])
def test_identifiers_equal_the_released_values(case, tmp_path, monkeypatch):
    if "revision" in case:
        monkeypatch.setattr(ATTACKS[case["attack"]["name"]], "revision", case["revision"])
    values = {"output": tmp_path, "data": {"source": "mnist", "count": 1}, "sources": ["mnist-cw-a"], "levels": 256}
    config = parse_sweep_config(load_config(values | {"attacks": [case["attack"]]} | case.get("config", {})))
    stored_index = read_stored_index(config.execution.output_directory)
    plan = create_plan(config, stored_index, Manifest(), {})
    ((cell, _, (target,)),) = plan.find_missing_rows(stored_index)
    example_id = compute_example_id(cell.id, plan.image_store.digests[0], 0, target)
    assert {"cell_id": cell.id, "example_id": example_id} == case["expected"]


@pytest.mark.parametrize("attack_name", ATTACKS)
def test_identifier_cases_cover_every_setting(attack_name):
    attack_entries = [case["attack"] for case in IDENTIFIER_CASES if case["attack"]["name"] == attack_name]
    covered_keys = {key for entry in attack_entries for key in entry}
    # A sweep derives the reference pool from the data.
    assert covered_keys == {"name", *(field.name for field in fields(ATTACKS[attack_name]))} - {"reference_pool"}


def assert_rows_are_preserved(original, extended):
    for table_name, keys in {"examples": ["example_id"], "verdicts": ["example_id", "victim"]}.items():
        expected = getattr(original, table_name).set_index(keys)
        actual = getattr(extended, table_name).set_index(keys).loc[expected.index, expected.columns]
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
    example_ids = original.examples.dropna(subset="l2")["example_id"]
    assert np.array_equal(extended.images(example_ids), original.images(example_ids))


@pytest.fixture
def format_1_config(tmp_path):
    """Return the last config that wrote the format 1 output, with a copy of that output."""
    config = analysis.load(FORMAT_1_OUTPUT).manifest["config"]
    (model_entry,) = config["models"].values()
    model_entry["weights"] = get_bundled_weights_path("mnist-cw-b")
    output = shutil.copytree(FORMAT_1_OUTPUT, tmp_path / "output")
    return config | {"output": output, "executor": "in_process", "levels": 256}


def test_format_1_output_resumes_and_extends(format_1_config, capsys):
    original = analysis.load(FORMAT_1_OUTPUT)
    sweep.run(format_1_config)
    assert "32 already stored, 0 to attack in 0 trials\n" in capsys.readouterr().out

    format_1_config["victims"].append("mnist-madry-robust")
    extended = sweep.run(format_1_config, ["data.count=9"])
    assert "32 already stored, 4 to attack in 2 trials, and 212 verdicts to add" in capsys.readouterr().out
    assert len(extended.cells) == len(original.cells)
    assert (len(extended.examples), len(extended.verdicts)) == (216, 216 * 11)
    assert_rows_are_preserved(original, extended)


def test_format_1_minnorm_rows_are_not_mixed_with_the_current_revision(format_1_config):
    with pytest.raises(sweep.InputError, match=r"minnorm has changed: its revision is 2, and was 1.*redo=true"):
        sweep.dry_run(format_1_config | {"attacks": ["minnorm"]})


@pytest.fixture
def project_directory(tmp_path):
    """Return a copy of the format 1 project, after the upgrade step for `train.pgd_step`."""
    directory = shutil.copytree(FORMAT_1_PROJECT, tmp_path / "project")
    config_path = directory / "sweep.yaml"
    config_path.write_text(config_path.read_text().replace("pgd_step:", "pgd_relative_step_size:"))
    return directory


def test_format_1_project_with_user_code_resumes_without_training(project_directory, capsys):
    weights_path = Path("output/models/trained.safetensors")
    extended = sweep.run(project_directory / "sweep.yaml", ["data.count=8", "executor=in_process", "levels=256"])
    stdout = capsys.readouterr().out
    assert "18 already stored, 6 to attack" in stdout
    assert "To train" not in stdout
    assert (project_directory / weights_path).read_bytes() == (FORMAT_1_PROJECT / weights_path).read_bytes()
    assert_rows_are_preserved(analysis.load(FORMAT_1_PROJECT / "output"), extended)


def test_format_1_weights_load_with_their_normalization(project_directory):
    model_entry = {"factory": f"{project_directory}/user_code.py:build_model", "args": {"hidden_count": 8}}
    config = {
        "output": project_directory / "new-output",
        "executor": "in_process",
        "data": {"source": project_directory / "test.npz", "count": 6},
        "models": {"loaded": model_entry | {"weights": project_directory / "output/models/trained.safetensors"}},
        "sources": ["loaded"],
        "attacks": ["fgsm"],
    }
    margins, expected_margins = (
        results.examples.groupby("index")["clean_margin"].first().tolist()
        for results in (sweep.run(config), analysis.load(FORMAT_1_PROJECT / "output"))
    )
    assert margins == pytest.approx(expected_margins, abs=1e-5)


def test_default_levels_add_float_cells_and_preserve_quantized_cells(project_directory):
    results = sweep.run(project_directory / "sweep.yaml", ["executor=in_process", "only=pgd"])
    assert_rows_are_preserved(analysis.load(FORMAT_1_PROJECT / "output"), results)
    cells = results.where(epsilon=0.031).cells.sort_values("effective_epsilon")
    assert cells["effective_epsilon"].tolist() == pytest.approx([7 / 255, 0.031])
    assert results.manifest["format_version"] == 4
    assert "format 1" in results.manifest["unverified"]["trained"]


def test_format_1_attack_with_edited_source_is_not_reused(project_directory):
    code_path = project_directory / "user_code.py"
    code_path.write_text(code_path.read_text().replace("images + epsilon", "images - epsilon"))
    with pytest.raises(sweep.InputError, match=r"user_code\.py: brighten_images.*redo=true"):
        sweep.dry_run(project_directory / "sweep.yaml")


def test_format_1_white_box_flags_for_shared_weights_are_corrected(tmp_path):
    """Format 1 marked a victim as white-box if it had the source's weights. The copy gets such a pair."""
    output = shutil.copytree(FORMAT_1_OUTPUT, tmp_path / "output")
    manifest = json.loads((output / "manifest.json").read_text())
    manifest["groups"]["mnist-madry-a"]["weights"] = manifest["groups"]["mnist-cw-a"]["weights"]
    (output / "manifest.json").write_text(json.dumps(manifest))
    for path in (output / "verdicts").iterdir():
        table = pq.read_table(path)
        white_box = pc.or_(table["white_box"], pc.equal(table["victim"], "mnist-madry-a"))
        pq.write_table(table.set_column(2, "white_box", white_box), path)

    results = analysis.load(output).where(source="mnist-cw-a", victims="mnist-madry-a")
    assert not results.rates()["white_box"].any()
    assert not results.verdicts["white_box"].any()
    example_ids = results.examples["example_id"]
    config = {"output": output, "data": {"source": "mnist", "count": 8}, "sources": ["mnist-cw-a"], "levels": 256}
    sweep.run(config | {"attacks": [{"name": "pgd", "epsilon": 0.1}]})
    verdicts = pd.read_parquet(output / "verdicts").query("victim == 'mnist-madry-a'")
    assert not verdicts.loc[verdicts["example_id"].isin(example_ids), "white_box"].any()
    assert verdicts["white_box"].any()


def test_array_export_rejects_a_cell_that_format_1_left_unfinished(project_directory):
    output = project_directory / "output"
    (path,) = (output / "examples").iterdir()
    pq.write_table(pq.read_table(path).filter(pc.field("index") < 4), path)
    with pytest.raises(analysis.ResultsError, match="4 of 6 rows"):
        export(analysis.load(output).where(epsilon=0.2), project_directory / "export", "npy")
