"""A plan without cells, which scores the stored examples on additional victims."""

import numpy as np

from analysis.storage.manifest import Manifest
from attacks.core.errors import InputError
from sweep.config.settings import SweepConfig
from sweep.data.image_store import ImageStore
from sweep.data.stored_inputs import StoredInputs
from sweep.planning.compatibility import AttackRecords, find_unscorable_rows
from sweep.planning.model_registry import SourceProfile, create_model_registry
from sweep.planning.plan import Plan
from sweep.storage.archive import SupersededRows
from sweep.storage.stored_index import SourcesByVictim, StoredRowIndex


def create_scoring_plan(config: SweepConfig, stored_index: StoredRowIndex, manifest: Manifest) -> Plan:
    """Load and validate the victims of `config` on the stored clean images. No output is written.

    Args:
        config: The result of `create_scoring_config`.
        stored_index: The rows in its output directory.
        manifest: The manifest of its output directory.

    Raises:
        InputError: An image is not stored, or a victim is invalid or has the name of a different stored model.
    """
    output_directory = stored_index.output_directory
    if not stored_index.row_count:
        raise InputError(f"{output_directory.format_path()} contains no example; run `advsweep run` first")
    sources_by_victim: SourcesByVictim = dict.fromkeys(victim.name for victim in config.victims)
    _check_stored_pixels(stored_index, sources_by_victim)
    dataset = StoredInputs(output_directory, manifest.data.class_count)
    model_registry = create_model_registry(config, dataset, stored_index, manifest, trained_weight_paths={})
    if model_registry.changes:
        changes = "; ".join(dict.fromkeys(model_registry.changes.values()))
        raise InputError(f"{output_directory.format_path()} has a victim of the same name, and {changes}. Rename yours")
    return Plan(
        config=config,
        dataset=dataset,
        model_registry=model_registry,
        attack_records=AttackRecords(manifest.attack_revisions, manifest.attack_code, {}, {}),
        planned_rows=[],
        missing_rows=[],
        image_store=ImageStore(dataset, dataset.indices, model_registry.sample_images[0]),
        stored_image_indices=dataset.indices,
        sources_by_victim=sources_by_victim,
        superseded_rows=SupersededRows(),
        stored_index=stored_index,
        source_profile=SourceProfile({}, manifest.model_metadata),
    )


def _check_stored_pixels(stored_index: StoredRowIndex, sources_by_victim: SourcesByVictim) -> None:
    attacked_indices = np.unique(np.concatenate([indices for indices, _ in stored_index.rows_by_cell_id.values()]))
    clean_count = len(np.setdiff1d(attacked_indices, stored_index.indices_with_pixels))
    adversarial_count = max(map(len, find_unscorable_rows(stored_index, sources_by_victim).values()), default=0)
    if clean_count or adversarial_count:
        raise InputError(
            f"a new victim needs every image, but {stored_index.output_directory.format_path()} lacks the pixels of"
            f" {adversarial_count:,} of {stored_index.row_count:,} examples and {clean_count:,} of"
            f" {len(attacked_indices):,} clean images. Unless files were removed, `store_images` omitted them. To"
            " recompute them, run the sweep's config with `store_images=all redo=true`"
        )
