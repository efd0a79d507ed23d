"""Galleries that show adversarial examples next to their clean images."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow.dataset as ds

from analysis.results.results import Results
from analysis.storage.png import is_png_shape

# By cell identifier, pairs of a caption and a uint8 image of shape (channel_count, height, 3 * width).
Galleries = dict[str, list[tuple[str, np.ndarray]]]

_MAX_RELATIVE_LINF_DIFFERENCE = 0.05
# Only the first images are searched, so that the cost does not grow with the size of the sweep.
_CANDIDATE_IMAGES_PER_ENTRY = 20


def create_galleries(results: Results, cell_ids: list[str], entry_count: int = 6) -> Galleries:
    """Return, for each of `cell_ids`, its first `entry_count` examples that have a non-zero perturbation.

    An entry shows the clean image, the adversarial image and the perturbation. The perturbation is scaled so that zero
    is gray and the maximum magnitude is black or white. Cells without such an example are omitted.
    """
    if not _has_displayable_images(results):
        return {}
    rows = _keep_first_images(_read_candidates(results, cell_ids, entry_count), entry_count)
    clean_images = results.inputs(rows["index"])
    adversarial_images = results.images(rows["example_id"])
    galleries: Galleries = {cell_id: [] for cell_id in cell_ids}
    for row, clean_image, image in zip(rows.to_dict("records"), clean_images, adversarial_images, strict=True):
        caption = f"{_describe_image(row)}: {row['status']}, L2 {row['l2']:.3g}, Linf {row['linf']:.3g}"
        scaled_perturbation = 0.5 + (image - clean_image) / (2 * row["linf"])
        galleries[row["cell_id"]].append((caption, _concatenate_panels(clean_image, image, scaled_perturbation)))
    return {cell_id: entries for cell_id, entries in galleries.items() if entries}


def create_equal_linf_galleries(results: Results, cell_ids: list[str], entry_count: int = 6) -> Galleries:
    """Return, for each elastic-net cell in `cell_ids`, up to `entry_count` comparisons with a fixed-budget attack.

    An entry shows the clean image, the elastic-net example, and a fixed-budget example of almost the same Linf norm.
    """
    cells = results.tables.cells
    elastic_ids = cells.loc[cells["cell_id"].isin(cell_ids) & (cells["norm"] == "elastic"), "cell_id"].tolist()
    fixed_budget_ids = cells.loc[cells["epsilon"].notna() & (cells["norm"] == "linf"), "cell_id"].tolist()
    if not (elastic_ids and fixed_budget_ids and _has_displayable_images(results)):
        return {}
    pairs = _read_candidates(results, elastic_ids, entry_count).merge(
        _read_candidates(results, fixed_budget_ids, entry_count),
        on=["source", "index", "label", "target"],
        suffixes=("", "_other"),
    )
    pairs["linf_difference"] = (pairs["linf_other"] / pairs["linf"] - 1).abs()
    pairs = pairs[pairs["linf_difference"] <= _MAX_RELATIVE_LINF_DIFFERENCE]
    pairs = pairs.sort_values(["index", "linf_difference", "attack_other"], ascending=[True, True, False])
    pairs = _keep_first_images(pairs, entry_count)

    clean_images = results.inputs(pairs["index"])
    elastic_images = results.images(pairs["example_id"])
    fixed_budget_images = results.images(pairs["example_id_other"])
    galleries: Galleries = {}
    for row, *panels in zip(pairs.to_dict("records"), clean_images, elastic_images, fixed_budget_images, strict=True):
        caption = (
            f"{_describe_image(row)}: {row['attack']} Linf {row['linf']:.3g}, L1 {row['l1']:.3g};"
            f" {row['attack_other']} Linf {row['linf_other']:.3g}, L1 {row['l1_other']:.3g}"
        )
        galleries.setdefault(row["cell_id"], []).append((caption, _concatenate_panels(*panels)))
    return galleries


def _has_displayable_images(results: Results) -> bool:
    return is_png_shape(results.runs.manifests[0].data.shape)


def _read_candidates(results: Results, cell_ids: list[str], entry_count: int) -> pd.DataFrame:
    """Return the examples on the first images that have a non-zero perturbation and stored pixels."""
    image_indices = np.unique(results.tables.examples["index"])
    image_indices = image_indices[results.runs.has_images("inputs", "index", image_indices)]
    image_indices = image_indices[: _CANDIDATE_IMAGES_PER_ENTRY * entry_count]
    row_filter = ds.field("cell_id").isin(cell_ids) & ds.field("index").isin(image_indices) & (ds.field("l2") > 0)
    columns = ["example_id", "cell_id", "attack", "source", "index", "label", "target", "status", "l1", "l2", "linf"]
    rows: pd.DataFrame = results.read_examples(columns, row_filter).to_pandas()
    has_images = results.runs.has_images("images", "example_id", rows["example_id"])
    return rows[has_images].sort_values(["index", "target"])


def _keep_first_images(rows: pd.DataFrame, image_count: int) -> pd.DataFrame:
    """Return the first row for each of the first `image_count` images of each cell."""
    return rows.drop_duplicates(["cell_id", "index"]).groupby("cell_id").head(image_count)


def _concatenate_panels(*panels: np.ndarray) -> np.ndarray:
    image: np.ndarray = np.rint(255 * np.concatenate(panels, axis=2).clip(0, 1)).astype(np.uint8)
    return image


def _describe_image(row: dict[Any, Any]) -> str:
    description = f"Image {row['index']}, label {row['label']}"
    return description if np.isnan(row["target"]) else f"{description}, target {row['target']:.0f}"
