"""Comparison of the stored rows with all plans of an output directory."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from analysis.storage.index_ranges import parse_index_ranges
from analysis.storage.manifest import Manifest, PlanRecord
from analysis.storage.output_directory import OutputDirectory


@dataclass(frozen=True)
class Progress:
    """Counts of stored and missing rows and verdicts.

    A verdict is missing if a victim that was planned, or that has any verdict, has not scored a stored row. With
    `cross_scoring: false`, only the rows of the victim's own sources count.
    """

    row_count: int
    verdict_count: int
    missing_row_count: int
    missing_verdict_count: int

    @property
    def is_complete(self) -> bool:
        """Whether no row and no verdict is missing."""
        return not (self.missing_row_count or self.missing_verdict_count)


def count_missing_rows(
    plans: Iterable[PlanRecord], examples: pd.DataFrame, indices: Collection[int] | None = None
) -> dict[str, int]:
    """Return the number of planned rows that are absent from `examples`, by cell identifier.

    Args:
        plans: They may overlap. An image then needs the largest of its planned target counts.
        examples: Has the columns `cell_id` and `index`.
        indices: If given, only these images are counted.
    """
    requests_by_cell = defaultdict(list)
    for plan in plans:
        planned_indices = parse_index_ranges(plan.index_ranges)
        if indices is not None:
            planned_indices = np.intersect1d(planned_indices, list(indices)).astype(int)
        for cell_id in plan.cell_ids:
            requests_by_cell[cell_id].append((planned_indices, plan.target_count))

    stored_indices = examples["index"].to_numpy()
    row_indices_by_cell: Mapping[Any, Any] = examples.groupby("cell_id", observed=True).indices
    missing_counts = {}
    for cell_id, requests in requests_by_cell.items():
        image_count = 1 + max(planned_indices.max(initial=0) for planned_indices, _ in requests)
        expected_counts = np.zeros(image_count, int)
        for planned_indices, target_count in requests:
            expected_counts[planned_indices] = np.maximum(expected_counts[planned_indices], target_count)
        stored_counts = np.bincount(stored_indices[row_indices_by_cell.get(cell_id, [])], minlength=image_count)
        missing_counts[cell_id] = int((expected_counts - stored_counts[:image_count]).clip(min=0).sum())
    return missing_counts


def find_unscored_examples(
    directory: OutputDirectory, victim_name: str | None, source_names: Collection[str] | None
) -> pa.ChunkedArray:
    """Return the identifiers of the examples in `directory` that have no verdict of `victim_name`.

    Args:
        directory: Contains the examples and verdicts.
        victim_name: The victim, or None for one that has no valid verdicts.
        source_names: The sources whose examples are considered, or None for all.
    """
    source_filter = None if source_names is None else pc.field("source").isin(pa.array(source_names, pa.string()))
    example_ids = directory.read_table("examples", ["example_id"], source_filter)[0]
    if victim_name is None:
        return example_ids
    scored_ids = directory.read_table("verdicts", ["example_id"], pc.field("victim") == victim_name)[0]
    return example_ids.filter(pc.invert(pc.is_in(example_ids, scored_ids.combine_chunks())))


def measure_progress(directory: OutputDirectory, manifest: Manifest, examples: pd.DataFrame | None = None) -> Progress:
    """Return the progress of `directory` against all plans in its `manifest`.

    `examples`, if given, has the columns `cell_id` and `index` of all its examples, which are then not read again.
    """
    verdict_counts = dict.fromkeys(manifest.plan_summary.victims, 0) | directory.count_verdicts()
    if examples is None:
        examples = directory.read_table("examples", ["cell_id", "index"], dictionary_columns=["cell_id"]).to_pandas()
    row_count = len(examples)
    missing_row_count = sum(count_missing_rows(manifest.plans, examples).values())
    missing_verdict_counts = {name: max(row_count - count, 0) for name, count in verdict_counts.items()}
    for victim_name, source_names in manifest.plan_summary.sources_by_victim.items():
        if missing_verdict_counts.get(victim_name):
            missing_verdict_counts[victim_name] = len(find_unscored_examples(directory, victim_name, source_names))
    return Progress(
        row_count=row_count,
        verdict_count=sum(verdict_counts.values()),
        missing_row_count=max(missing_row_count, manifest.plan_summary.format_1_row_count - row_count),
        missing_verdict_count=sum(missing_verdict_counts.values()),
    )
