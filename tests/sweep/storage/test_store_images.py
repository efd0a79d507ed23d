"""The setting `store_images`, and each consumer of the stored pixels."""

import shutil

import pandas as pd
import pytest
import torch

import analysis
from analysis.export import export
from analysis.report.galleries import create_galleries
from tests.linear_models import create_linear_model

pytestmark = pytest.mark.usefixtures("skip_figures")


@pytest.fixture
def project(project):
    """Two cells of ten rows, which all have an image."""
    torch.save(create_linear_model(2).state_dict(), project.directory / "other.pt")
    project.config["models"]["other"] = {"factory": "networks.py:build_model", "weights": "other.pt"}
    project.config["attacks"] = [{"name": "fgsm", "epsilon": [0.1, 0.2]}]
    return project


def run_and_load(project, *overrides):
    result = project.run(*overrides)
    assert result.exit_code == 0, result.stderr
    return analysis.load(project.output)


def count_stored_pixels(project):
    """Return the number of adversarial images, of clean images, and of clean image digests."""
    directory = analysis.load(project.output).output_directory
    inputs = directory.read_table("inputs").to_pandas()
    return len(directory.read_table("images")), inputs["pixels"].count(), len(inputs)


def test_setting_changes_the_stored_pixels_and_no_rate(project):
    expected_rates = run_and_load(project).rates()
    for setting, expected_counts in [("none", (0, 0, 10)), (3, (6, 3, 10)), (99, (20, 10, 10))]:
        shutil.rmtree(project.output)
        pd.testing.assert_frame_equal(run_and_load(project, f"store_images={setting}").rates(), expected_rates)
        assert count_stored_pixels(project) == expected_counts


@pytest.mark.parametrize("value", ["some", "1.5", "false"])
def test_invalid_value_is_rejected(project, value):
    assert "all, none or a number of images" in project.run(f"store_images={value}").stderr


def test_larger_selection_keeps_the_sample(project):
    run_and_load(project, "store_images=2", "data.count=4")
    run_and_load(project, "store_images=2")
    assert count_stored_pixels(project) == (4, 2, 10)


def test_changed_image_is_detected_without_stored_pixels(project):
    run_and_load(project, "store_images=none")
    assert "different pixels or a different label" in project.run("store_images=none", "data.classes=[1,0]").stderr


def test_sample_is_exported_and_shown(project, tmp_path):
    results = run_and_load(project, "store_images=3")
    assert export(results, tmp_path / "png") == 6
    index = pd.read_csv(tmp_path / "png/index.csv")
    assert index["file"].isna().equals(index["image_omitted"])
    galleries = create_galleries(results, results.cells["cell_id"].tolist())
    assert sum(map(len, galleries.values())) == (index["file"].notna() & (index["l2"] > 0)).sum() > 0
    with pytest.raises(analysis.ResultsError, match="omitted the images of 7 of 10 rows"):
        export(results.where(epsilon=0.1), tmp_path / "npy", "npy")


def test_consumers_of_omitted_images_name_the_setting(project, tmp_path):
    results = run_and_load(project, "store_images=none")
    assert create_galleries(results, results.cells["cell_id"].tolist()) == {}
    for read_pixels in (
        lambda: export(results, tmp_path / "png"),
        lambda: results.images(results.examples["example_id"]),
        lambda: results.inputs([0]),
    ):
        with pytest.raises(analysis.ResultsError, match="store_images"):
            read_pixels()


def test_new_victim_requires_redo_for_omitted_images(project):
    run_and_load(project, "store_images=3")
    stored_files = project.read_output_files()
    assert "needs 14 images" in project.run("store_images=3", "victims=[other]").stderr
    assert project.read_output_files() == stored_files
    results = run_and_load(project, "store_images=3", "victims=[other]", "redo=true")
    assert results.verdicts["prediction"].count() == 40


def test_omitted_images_are_recomputed_only_with_redo(project):
    run_and_load(project, "store_images=3")
    run_and_load(project)
    assert count_stored_pixels(project) == (6, 10, 10)
    results = run_and_load(project, "redo=true")
    assert count_stored_pixels(project) == (20, 10, 10)
    assert not results.examples["image_omitted"].any()
    run_and_load(project, "store_images=none")
    assert count_stored_pixels(project) == (20, 10, 10)


def test_rows_without_verdicts_and_images_are_recomputed(project):
    expected_rates = run_and_load(project, "store_images=3").rates()
    shutil.rmtree(project.output / "verdicts")
    pd.testing.assert_frame_equal(run_and_load(project, "store_images=3").rates(), expected_rates)


def test_damaged_images_recompute_only_the_sample(project):
    run_and_load(project, "store_images=3")
    next((project.output / "images").iterdir()).write_bytes(b"damaged")
    assert "14 already stored, 6 to attack" in project.run("store_images=3").stdout
    assert count_stored_pixels(project) == (6, 3, 10)
