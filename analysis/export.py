"""Export of examples as lossless PNG files, or as the array that Madry's MNIST challenge requires."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from analysis.results.cell_keys import sort_by_cell
from analysis.results.results import Results
from analysis.storage.errors import ResultsError
from analysis.storage.image_codec import compact_image
from analysis.storage.index_ranges import format_index_ranges
from analysis.storage.manifest import PlanRecord
from analysis.storage.output_directory import Location
from analysis.storage.png import encode_png, is_png_shape
from analysis.storage.progress import count_missing_rows
from analysis.tables import to_csv


def export(results: Results, destination: Location, kind: Literal["png", "npy"] = "png") -> int:
    """Write the images of `results`, and `index.csv` with every victim's prediction. A failed export writes no file.

    Args:
        results: The examples to export. For `npy`, they must be one finished cell.
        destination: A new or empty local directory.
        kind: `png` writes a file for each example and clean image. An image that is not 8-bit quantized is written as
            a float32 `.npy` file, because PNG encoding would alter it. `npy` writes `attack.npy`, with shape
            (example_count, feature_count) and in the order of `index.csv`; an example without an image gets the clean
            image. `npy` requires all images, and `png` skips those that `store_images` omitted.

    Returns:
        The number of exported examples.

    Raises:
        ResultsError: `destination` is invalid, stored images are absent, or `results` cannot be written as `kind`.
    """
    directory = Path(destination).expanduser().absolute()
    is_occupied = directory.exists() and (not directory.is_dir() or any(directory.iterdir()))
    if "://" in str(destination) or is_occupied:
        raise ResultsError(f"the destination {destination} must be a new or empty directory on a local file system")
    if kind == "npy" and (cell_count := len(results.tables.cells)) > 1:
        raise ResultsError(f"attack.npy requires one cell, got {cell_count}; select one with a filter such as kappa=20")
    image_shape = results.runs.manifests[0].data.shape
    if kind == "png" and not is_png_shape(image_shape):
        raise ResultsError(f"PNG cannot store images of shape {tuple(image_shape)}; use --format npy")
    examples = _join_predictions(results)
    _check_images_are_present(results, examples, kind)
    if kind == "npy":
        _check_cell_is_finished(results, examples)

    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".") as temporary_name:
        staging_directory = Path(temporary_name)
        if kind == "npy":
            index_table = _write_array(results, examples, staging_directory / "attack.npy", math.prod(image_shape))
        else:
            index_table = _write_image_files(results, examples, staging_directory)
        (staging_directory / "index.csv").write_text(to_csv(index_table), encoding="utf-8")
        for path in list(staging_directory.iterdir()):
            path.rename(directory / path.name)
    return len(index_table) if kind == "npy" else int(index_table["file"].notna().sum())


def _join_predictions(results: Results) -> pd.DataFrame:
    """Return the sorted examples, with a column `prediction:VICTIM` for each victim."""
    predictions = results.verdicts.pivot(index="example_id", columns="victim", values="prediction").astype("Int64")
    examples = sort_by_cell(results.examples, "index", "target").astype({"target": "Int64"})
    return examples.join(predictions.add_prefix("prediction:"), on="example_id")


def _check_images_are_present(results: Results, examples: pd.DataFrame, kind: str) -> None:
    is_omitted = examples["image_omitted"].isin([True])
    has_stored_image = examples["l2"].notna() & ~is_omitted
    if is_omitted.any() and (kind == "npy" or not has_stored_image.any()):
        raise ResultsError(
            f"`store_images` omitted the images of {is_omitted.sum():,} of {len(examples):,} rows. To recompute and"
            " store them, rerun the sweep with `store_images=all redo=true`"
        )
    required_keys = {
        "images": examples["example_id"][has_stored_image],
        "inputs": examples["index"][has_stored_image | (kind == "npy")].drop_duplicates(),
    }
    for table_name, keys in required_keys.items():
        if absent_count := int((~results.runs.has_images(table_name, str(keys.name), keys)).sum()):
            path = results.output_directory.format_path(table_name)
            remedy = "rerun the sweep with `store_images=all`" if table_name == "inputs" else "restore its files"
            raise ResultsError(f"{absent_count:,} images are not in {path}; {remedy}")


def _check_cell_is_finished(results: Results, examples: pd.DataFrame) -> None:
    """Reject an unfinished cell. The array identifies images by row index, so a missing row would shift the others."""
    cell = examples.iloc[0]
    cell_id = cell["cell_id"]
    plans = []
    for directory, manifest in results.runs:
        plans += [replace(plan, cell_ids=[cell_id]) for plan in manifest.plans if cell_id in plan.cell_ids]
        if manifest.plan_summary.format_1_row_count > directory.read_table("examples", []).num_rows:
            # Format 1 has no plan for each cell, but it stores every planned clean image before the first row.
            image_indices = np.unique(directory.read_table("inputs", ["index"])[0].to_numpy())
            plans.append(
                PlanRecord(
                    source=cell["source"],
                    source_digest="",
                    attack=cell["attack"],
                    revision=cell["revision"],
                    cell_ids=[cell_id],
                    index_ranges=format_index_ranges(image_indices),
                    target_count=manifest.plan_summary.target_count if cell["goal"] == "all" else 1,
                )
            )
    if missing_count := count_missing_rows(plans, examples, results.selected_indices).get(cell_id):
        raise ResultsError(
            f"the cell is unfinished: {len(examples):,} of {len(examples) + missing_count:,} rows are stored. Resume"
            " the sweep, select finished images with indices=[...], or export PNG files"
        )


def _write_image_files(results: Results, examples: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Write the adversarial and clean images, and return `examples` with the columns `file` and `clean_file`."""
    target_suffixes = ("-to-" + examples["target"].astype("string")).fillna("")
    stems = examples["cell_id"] + "/" + examples["index"].astype(str) + target_suffixes
    stems_by_id = dict(zip(examples["example_id"], stems, strict=True))
    file_names = {
        example_id: _write_image(directory, stems_by_id[example_id], image)
        for example_id, image in results.runs.iterate_images("images", "example_id", examples["example_id"])
    }
    clean_file_names = {
        image_index: _write_image(directory, f"clean/{image_index}", image)
        for image_index, image in results.runs.iterate_images("inputs", "index", examples["index"])
    }
    file_column = examples["example_id"].map(file_names).rename("file")
    clean_file_column = examples["index"].map(clean_file_names).rename("clean_file")
    return pd.concat([file_column, clean_file_column, examples], axis=1)


def _write_image(directory: Path, stem: str, image: np.ndarray) -> str:
    """Write `image` losslessly, and return the file name relative to `directory`."""
    (directory / stem).parent.mkdir(exist_ok=True)
    image = compact_image(image)
    if image.dtype == np.uint8:
        (directory / f"{stem}.png").write_bytes(encode_png(image))
        return f"{stem}.png"
    np.save(directory / f"{stem}.npy", image)
    return f"{stem}.npy"


def _write_array(results: Results, examples: pd.DataFrame, path: Path, feature_count: int) -> pd.DataFrame:
    """Write one flattened image per example, and return `examples` with the column `row`."""
    array = np.lib.format.open_memmap(path, "w+", np.float32, (len(examples), feature_count))
    # The adversarial images overwrite the clean ones.
    for table_name, key_column in (("inputs", "index"), ("images", "example_id")):
        row_indices_by_key = examples.groupby(key_column).indices
        for key, image in results.runs.iterate_images(table_name, key_column, examples[key_column]):
            array[row_indices_by_key[key]] = image.ravel()
    array.flush()
    return examples.rename_axis("row").reset_index()
