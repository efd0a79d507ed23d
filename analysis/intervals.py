"""Rates and paired differences with 95% confidence intervals. The sampling unit is the image, not the row."""

from statistics import NormalDist

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

_Z_SCORE = NormalDist().inv_cdf(0.975)


def get_rate_columns(name: str) -> list[str]:
    """Return the names of the columns for the rate of `name` and for its lower and upper bound."""
    return [f"{name}_rate", f"{name}_low", f"{name}_high"]


def compute_wilson_interval(rate: ArrayLike, sample_size: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of Wilson's score interval, which has non-zero width at rates of 0 and 1.

    The arguments are broadcast together. The bounds are NaN where `rate` is NaN.
    """
    rate = np.asarray(rate, float)
    sample_size = np.asarray(sample_size, float)
    denominator = sample_size + _Z_SCORE**2
    with np.errstate(divide="ignore", invalid="ignore"):
        center = (sample_size * rate + _Z_SCORE**2 / 2) / denominator
        half_width = _Z_SCORE * np.sqrt(sample_size * rate * (1 - rate) + _Z_SCORE**2 / 4) / denominator
    return np.clip(center - half_width, 0, rate), np.clip(center + half_width, rate, 1)


class GroupedStatistics:
    """Statistics of rows by group. The rows of one image in one group form a cluster, and may be correlated.

    All array arguments have shape (row_count,), and all returned arrays have shape (group_count,).

    Args:
        group_ids: The group of each row, in `range(group_count)`.
        image_indices: The image of each row.
        group_count: The number of groups, including empty ones.

    Attributes:
        row_counts: The number of rows in each group.
        image_counts: The number of distinct images in each group.
    """

    def __init__(self, group_ids: ArrayLike, image_indices: ArrayLike, group_count: int) -> None:
        self._group_ids = np.asarray(group_ids, np.intp)
        self._group_count = group_count
        self.row_counts = np.bincount(self._group_ids, minlength=group_count)
        self.image_counts = self.row_counts

        image_indices = np.asarray(image_indices)
        index_bound = int(image_indices.max(initial=0)) + 1
        cluster_keys = self._group_ids * index_bound + image_indices
        # None if every cluster has one row. A sort detects that faster than factorization does.
        self._cluster_ids = None
        if not np.diff(np.sort(cluster_keys)).all():
            self._cluster_ids, unique_keys = pd.factorize(cluster_keys)
            self._cluster_group_ids = unique_keys // index_bound
            self.image_counts = np.bincount(self._cluster_group_ids, minlength=group_count)

    def count_rows(self, mask: ArrayLike) -> np.ndarray:
        """Return the number of rows in each group for which `mask` is True."""
        return np.bincount(self._group_ids, np.asarray(mask), self._group_count).astype(int)

    def compute_mean(self, values: ArrayLike, mask: ArrayLike | None = None) -> np.ndarray:
        """Return the mean of `values` over each group's rows, or over those in `mask`. NaN if there are none."""
        row_counts = self.row_counts
        if mask is not None:
            values = np.where(mask, values, 0)
            row_counts = self.count_rows(mask)
        with np.errstate(divide="ignore", invalid="ignore"):
            means: np.ndarray = np.bincount(self._group_ids, np.asarray(values), self._group_count) / row_counts
        return means

    def compute_rate(self, name: str, outcomes: ArrayLike) -> dict[str, np.ndarray]:
        """Return the count of True `outcomes` under the key `name`, and the columns `get_rate_columns(name)`."""
        counts = self.count_rows(outcomes)
        with np.errstate(divide="ignore", invalid="ignore"):
            rates = counts / self.row_counts
        lower, upper = compute_wilson_interval(rates, self._compute_effective_sample_size(np.asarray(outcomes)))
        return {name: counts, f"{name}_rate": rates, f"{name}_low": lower, f"{name}_high": upper}

    def compute_difference(self, first_outcomes: ArrayLike, second_outcomes: ArrayLike) -> dict[str, np.ndarray]:
        """Return the first rate minus the second, with Bonett and Price's interval for paired proportions.

        Returns:
            The columns `difference`, `difference_low` and `difference_high`.
        """
        differences = np.asarray(first_outcomes, float) - np.asarray(second_outcomes, float)
        sample_size = self._compute_effective_sample_size(differences)
        # The method adds one observation to each of the two discordant counts.
        first_only_rate = (self.compute_mean(differences == 1) * sample_size + 1) / (sample_size + 2)
        second_only_rate = (self.compute_mean(differences == -1) * sample_size + 1) / (sample_size + 2)
        center = first_only_rate - second_only_rate
        half_width = _Z_SCORE * np.sqrt((first_only_rate + second_only_rate - center**2) / (sample_size + 2))
        return {
            "difference": self.compute_mean(differences),
            "difference_low": (center - half_width).clip(min=-1),
            "difference_high": (center + half_width).clip(max=1),
        }

    def _compute_effective_sample_size(self, values: np.ndarray) -> np.ndarray:
        """Return the number of independent rows whose mean has the same variance as the mean of `values`.

        This is the row count divided by the design effect: the ratio of the variance under resampling of images to
        the variance under resampling of rows. It is clipped to between the image count and the row count.
        """
        if self._cluster_ids is None:
            return self.row_counts
        residuals = values - self.compute_mean(values)[self._group_ids]
        cluster_residuals = np.bincount(self._cluster_ids, residuals)
        row_variation = np.bincount(self._group_ids, residuals**2, self._group_count)
        cluster_variation = np.bincount(self._cluster_group_ids, cluster_residuals**2, self._group_count)
        image_counts = self.image_counts
        with np.errstate(divide="ignore", invalid="ignore"):
            sample_size = self.row_counts * row_variation / cluster_variation * (image_counts - 1) / image_counts
        return np.where(np.isnan(sample_size), image_counts, sample_size).clip(image_counts, self.row_counts)
