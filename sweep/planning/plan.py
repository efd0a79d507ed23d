"""The plan: every row that a config requests, validated and compared with the stored rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from analysis.storage.manifest import Manifest
from sweep.config.settings import SweepConfig
from sweep.data.dataset import Dataset
from sweep.data.image_store import ImageStore
from sweep.models.groups import ResolvedModelGroup
from sweep.planning.cells import Cell, CellRows, create_cells
from sweep.planning.compatibility import (
    AttackRecords,
    find_superseded_rows,
    match_stored_attacks,
    open_verified_images,
    verify_stored_targets,
)
from sweep.planning.goals import compute_goal_rows
from sweep.planning.image_sample import select_stored_images
from sweep.planning.label_offset import check_label_offset
from sweep.planning.model_registry import ModelRegistry, SourceProfile, create_model_registry, profile_sources
from sweep.planning.victims import assign_sources
from sweep.storage.archive import SupersededRows
from sweep.storage.stored_index import SourcesByVictim, StoredRowIndex, read_stored_index
from sweep.validation import add_error_context


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A validated sweep. See `create_plan`.

    Attributes:
        planned_rows: All rows of each cell, including the stored ones.
        missing_rows: The rows that were not stored, or were superseded, at the time of planning.
        image_store: The digests and pixels of the selected and the stored images.
        stored_image_indices: The sorted indices of the images whose clean and adversarial pixels are to be stored.
        sources_by_victim: The sources whose examples each victim scores.
        superseded_rows: The stored rows to archive before the run.
        stored_index: The stored rows at the time of planning, without `superseded_rows`.
        source_profile: Measurements of the sources that have missing rows.
    """

    config: SweepConfig
    dataset: Dataset
    model_registry: ModelRegistry
    attack_records: AttackRecords
    planned_rows: list[CellRows]
    missing_rows: list[CellRows]
    image_store: ImageStore
    stored_image_indices: np.ndarray
    sources_by_victim: SourcesByVictim
    superseded_rows: SupersededRows
    stored_index: StoredRowIndex
    source_profile: SourceProfile

    @property
    def cells(self) -> list[Cell]:
        """The distinct cells of the grid."""
        return [rows.cell for rows in self.planned_rows]

    @property
    def unverified_reasons(self) -> dict[str, str]:
        """What could not be verified about each model or attack whose stored rows are reused, by name."""
        return self.model_registry.unverified_reasons | self.attack_records.unverified_reasons

    def get_victims(self, source_name: str) -> list[ResolvedModelGroup]:
        """Return the victims that score the examples of `source_name`."""
        return [
            victim
            for victim in self.model_registry.victims
            if (source_names := self.sources_by_victim[victim.name]) is None or source_name in source_names
        ]

    def find_missing_rows(self, stored_index: StoredRowIndex) -> list[CellRows]:
        """Return the planned rows that `stored_index` lacks. Complete cells are omitted."""
        return _subtract_stored_rows(self.planned_rows, stored_index, self.dataset, self.model_registry.class_count)


def create_plan(
    config: SweepConfig, stored_index: StoredRowIndex, manifest: Manifest, trained_weight_paths: Mapping[str, Path]
) -> Plan:
    """Load and validate the data, models and attacks of a sweep, and find its missing rows. No output is written.

    Args:
        config: The sweep.
        stored_index: The rows in its output directory.
        manifest: The manifest of its output directory, or an empty one.
        trained_weight_paths: The weights file of each model whose training is complete, by model name.

    Raises:
        InputError: The sweep is invalid, or incompatible with the stored rows.
    """
    with add_error_context("data"):
        dataset = Dataset(config.data, extra_indices=stored_index.image_indices)
    model_registry = create_model_registry(config, dataset, stored_index, manifest, trained_weight_paths)
    # This can change the revision of an attack, so it must precede the computation of cell identifiers.
    attack_records = match_stored_attacks(config.attacks, stored_index, manifest)
    if not stored_index.row_count:
        check_label_offset(dataset, model_registry)
    cells = create_cells(config, dataset, model_registry)
    planned_rows = _expand_cells(cells, dataset, model_registry.class_count, config.max_target_count)
    image_store = open_verified_images(dataset, stored_index, model_registry.sample_images[0])
    stored_image_indices = select_stored_images(config.store_images, dataset, stored_index)

    cell_ids = [cell.id for cell in cells]
    indices_with_images = np.intersect1d(stored_image_indices, dataset.indices)
    sources_by_victim = assign_sources(config, model_registry, stored_index)
    superseded_rows = find_superseded_rows(
        config, stored_index, model_registry, attack_records, cell_ids, indices_with_images, sources_by_victim
    )
    if superseded_rows:
        stored_index = read_stored_index(stored_index.output_directory, superseded_rows)
    missing_rows = _subtract_stored_rows(planned_rows, stored_index, dataset, model_registry.class_count)
    source_attacks = [(rows.cell.source, rows.cell.attack) for rows in missing_rows]
    return Plan(
        config=config,
        dataset=dataset,
        model_registry=model_registry,
        attack_records=attack_records,
        planned_rows=planned_rows,
        missing_rows=missing_rows,
        image_store=image_store,
        stored_image_indices=stored_image_indices,
        sources_by_victim=sources_by_victim,
        superseded_rows=superseded_rows,
        stored_index=stored_index,
        source_profile=profile_sources(model_registry, source_attacks, dataset, manifest.plans),
    )


def count_rows(cell_rows: Iterable[CellRows]) -> int:
    """Return the total number of rows in `cell_rows`."""
    return sum(len(rows.indices) for rows in cell_rows)


def _expand_cells(cells: Sequence[Cell], dataset: Dataset, class_count: int, max_target_count: int) -> list[CellRows]:
    """Return the rows of each cell. Cells with the same goal and seed share their arrays."""
    rows_by_goal_and_seed = {
        (goal, seed): compute_goal_rows(goal, seed, dataset, class_count, max_target_count)
        for goal, seed in dict.fromkeys((cell.goal, cell.seed) for cell in cells)
    }
    return [CellRows(cell, *rows_by_goal_and_seed[cell.goal, cell.seed]) for cell in cells]


def _subtract_stored_rows(
    planned_rows: Sequence[CellRows], stored_index: StoredRowIndex, dataset: Dataset, class_count: int
) -> list[CellRows]:
    missing_rows = []
    for cell, indices, targets in planned_rows:
        stored_indices, stored_targets = stored_index.get_cell_rows(cell.id)
        if len(stored_indices):
            if cell.goal == "given":
                verify_stored_targets(dataset, stored_index, cell.id)
            # Only `all` has several rows per image. For `least_likely`, the planned target is a placeholder.
            if cell.goal == "all":
                is_stored = np.isin(indices * class_count + targets, stored_indices * class_count + stored_targets)
            else:
                is_stored = np.isin(indices, stored_indices)
            indices = indices[~is_stored]
            targets = targets[~is_stored]
        if len(indices):
            missing_rows.append(CellRows(cell, indices, targets))
    return missing_rows
