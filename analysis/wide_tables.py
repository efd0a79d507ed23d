"""The layout of a matrix of rates as a paper prints it: one number per entry, marks, means and notes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

WHITE_BOX_MARK = "*"
_OTHER_IMAGES_NOTE = "Not the same images as the unmarked entries."
_BLACK_BOX_MEAN = "black-box mean"
_HELD_OUT_MEAN = "held-out mean"


@dataclass(frozen=True)
class WideTable:
    """A matrix of rates, followed by its columns of means. Each array has shape (row_count, column_count).

    Attributes:
        labels: The columns that identify a row.
        headings: The name of each column of the arrays.
        rates: NaN for an absent entry.
        lower_bounds, upper_bounds: The 95% confidence interval. NaN for a mean.
        counts: The denominator of each rate. NaN for a mean.
        is_white_box: The victim is a member of the source.
        entry_notes: The limitations of each entry, or an empty string.
        notes: The sentences that define the entries and the means.
    """

    labels: pd.DataFrame
    headings: list[str]
    rates: np.ndarray
    lower_bounds: np.ndarray
    upper_bounds: np.ndarray
    counts: np.ndarray
    is_white_box: np.ndarray
    entry_notes: np.ndarray
    notes: list[str]

    def number_entry_notes(self) -> dict[str, int]:
        """Return the footnote number of each distinct entry note."""
        return {note: number for number, note in enumerate(dict.fromkeys(filter(None, self.entry_notes.flat)), 1)}


def create_wide_table(matrix: pd.DataFrame) -> WideTable:
    """Lay out a result of `transfer_matrix`, `compute_transfer_table` or `compute_accuracy_matrix`."""
    rates = pd.DataFrame(matrix["rate"])
    values = rates.to_numpy(float)
    counts = matrix["counted"].to_numpy(float)
    is_white_box: np.ndarray = np.zeros(values.shape, bool)
    entry_notes: np.ndarray = np.full(values.shape, "", object)
    notes = [matrix.attrs["caption"]] if "caption" in matrix.attrs else []
    notes += _describe_counts(counts[~np.isnan(values)])
    means: dict[str, np.ndarray] = {}
    if "note" in matrix:
        entry_notes = matrix["note"].fillna("").to_numpy(object)
    if {"white_box", "image_set"} <= set(matrix.columns.get_level_values(0)):
        is_white_box = matrix["white_box"].isin([True]).to_numpy()
        image_sets = matrix["image_set"].to_numpy(float)
        # The largest set of images has the lowest number.
        entry_notes[image_sets > np.nanmin(image_sets, initial=np.inf)] = _OTHER_IMAGES_NOTE
        masks, mean_notes = _choose_means(is_white_box, list(rates.columns))
        means = {name: _compute_mean(values, image_sets, mask) for name, mask in masks.items()}
        notes += [f"{WHITE_BOX_MARK} White-box."] if is_white_box.any() else []
        notes += mean_notes
        for name, mask in masks.items():
            has_note = (entry_notes[:, : mask.shape[1]].astype(bool) & mask).any(axis=1) & ~np.isnan(means[name])
            entry_notes = np.column_stack([entry_notes, np.where(has_note, _OTHER_IMAGES_NOTE, "").astype(object)])

    def pad_for_means(array: np.ndarray, fill_value: float) -> np.ndarray:
        return np.pad(array, ((0, 0), (0, len(means))), constant_values=fill_value)

    return WideTable(
        labels=matrix.index.to_frame(index=False).astype(str),
        headings=[*map(str, rates.columns), *means],
        rates=np.column_stack([values, *means.values()]),
        lower_bounds=pad_for_means(matrix["low"].to_numpy(float), np.nan),
        upper_bounds=pad_for_means(matrix["high"].to_numpy(float), np.nan),
        counts=pad_for_means(counts, np.nan),
        is_white_box=pad_for_means(is_white_box, False),
        entry_notes=entry_notes,
        notes=notes,
    )


def _describe_counts(counts: np.ndarray) -> list[str]:
    if not len(counts):
        return []
    is_constant = counts.min() == counts.max()
    return [f"n = {counts.min():,.0f}." if is_constant else f"n = {counts.min():,.0f} to {counts.max():,.0f}."]


def _choose_means(is_white_box: np.ndarray, victims: list[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the mask of the entries that each mean covers, by heading, and the notes that define the means."""
    is_black_box = ~is_white_box
    if is_black_box.sum(axis=1).max(initial=0) < 2:
        return {}, []
    is_held_out = is_black_box.all(axis=0)
    masks = {_BLACK_BOX_MEAN: is_black_box}
    definition = "Black-box mean: the unweighted mean of the row, without white-box entries"
    if (is_black_box == is_held_out).all():
        return masks, [f"{definition}."]
    notes = [f"{definition}, so rows with different sources average different victims."]
    if is_held_out.sum() > 1:
        masks[_HELD_OUT_MEAN] = np.broadcast_to(is_held_out, is_black_box.shape)
        names = ", ".join(victim for victim, is_included in zip(victims, is_held_out, strict=True) if is_included)
        notes.append(f"Held-out mean: over the victims that are white-box in no row ({names}).")
    return masks, notes


def _compute_mean(rates: np.ndarray, image_sets: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the mean of each row's entries in `mask`. It is NaN if one is absent, or if their image sets differ."""
    with np.errstate(invalid="ignore"):
        means = np.where(mask, rates, 0).sum(axis=1) / mask.sum(axis=1)
    has_one_image_set = np.where(mask, image_sets, np.inf).min(axis=1) == np.where(mask, image_sets, -1).max(axis=1)
    return np.asarray(np.where(has_one_image_set, means, np.nan))
