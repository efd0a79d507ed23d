"""Decide which stored rows a sweep can reuse."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.storage.manifest import AttackCodeRecord, Manifest
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import IS_IMAGE_OMITTED
from attacks import Attack
from attacks.core.errors import InputError
from sweep.config.settings import SweepConfig
from sweep.data.dataset import Dataset
from sweep.data.image_store import ImageStore
from sweep.planning.model_registry import ModelRegistry
from sweep.storage.archive import SupersededRows
from sweep.storage.stored_index import SourcesByVictim, StoredRowIndex, read_stored_index
from sweep.user_code.attack_loader import compare_with_stored_attack, get_attack_code_record


@dataclass(frozen=True)
class AttackRecords:
    """The configured and the stored attacks. Each dictionary is keyed by attack name.

    Attributes:
        revisions: The revisions for the manifest.
        code_records: The code records for the manifest.
        changes: How an attack differs from the stored one.
        unverified_reasons: What could not be verified about an attack whose rows are reused.
    """

    revisions: dict[str, int]
    code_records: dict[str, AttackCodeRecord | None]
    changes: dict[str, str]
    unverified_reasons: dict[str, str]


def match_stored_attacks(
    attacks: Collection[Attack], stored_index: StoredRowIndex, manifest: Manifest
) -> AttackRecords:
    """Compare attacks with the stored ones. The class of an unchanged user attack is assigned the stored revision.

    Args:
        attacks: The configured attacks.
        stored_index: An attack counts as stored only if it has rows in this index.
        manifest: The stored manifest.

    Raises:
        InputError: Two different attacks have the same name.
    """
    revisions = {name: manifest.attack_revisions[name] for name in sorted(stored_index.attack_names)}
    code_records = {name: record for name, record in manifest.attack_code.items() if name in revisions}
    changes = {}
    unverified_reasons = {}
    configured_revisions: dict[str, int] = {}
    for attack_class in dict.fromkeys(type(attack) for attack in attacks):
        name = attack_class.name
        if configured_revisions.setdefault(name, attack_class.revision) != attack_class.revision:
            raise InputError(f"two different attacks are both named {name}; rename the file or function of one")
        code_record = get_attack_code_record(attack_class)
        if name in stored_index.attack_names:
            stored_revision = manifest.attack_revisions[name]
            change, reason = compare_with_stored_attack(attack_class, stored_revision, manifest.attack_code.get(name))
            if change:
                changes[name] = f"the attack {name} has changed: {change}"
            elif code_record:
                attack_class.revision = stored_revision
            if reason:
                unverified_reasons[name] = reason
        revisions[name] = attack_class.revision
        code_records[name] = code_record
    return AttackRecords(revisions, code_records, changes, unverified_reasons)


def open_verified_images(dataset: Dataset, stored_index: StoredRowIndex, sample_image: np.ndarray) -> ImageStore:
    """Return the selected and the stored images of `dataset`, which have the shape and dtype of `sample_image`.

    Raises:
        InputError: An image is unreadable, or an image of `stored_index` is absent from the dataset or has changed.
    """
    stored_indices = stored_index.image_indices
    if stored_indices and stored_indices[-1] >= dataset.split_size:
        raise _create_data_change_error(stored_index, f"image {stored_indices[-1]} no longer exists")
    image_store = ImageStore(dataset, np.union1d(dataset.indices, stored_indices).astype(int), sample_image)
    for index, digest in sorted(stored_index.image_digests.items()):
        if image_store.digests[index] != digest:
            raise _create_data_change_error(stored_index, f"image {index} has different pixels or a different label")
    return image_store


def verify_stored_targets(dataset: Dataset, stored_index: StoredRowIndex, cell_id: str) -> None:
    """Check the rows of `cell_id` in `stored_index` against the given targets of `dataset`.

    Raises:
        InputError: A target has changed.
    """
    indices, targets = stored_index.get_cell_rows(cell_id)
    changed_indices = indices[dataset.get_targets(indices) != targets]
    if len(changed_indices):
        raise _create_data_change_error(stored_index, f"image {changed_indices[0]} has a different target")


def _create_data_change_error(stored_index: StoredRowIndex, change: str) -> InputError:
    return InputError(
        f"the data has changed since it was stored in {stored_index.output_directory}: {change}; choose another output"
    )


def find_superseded_rows(
    config: SweepConfig,
    stored_index: StoredRowIndex,
    model_registry: ModelRegistry,
    attack_records: AttackRecords,
    cell_ids: Collection[str],
    indices_with_images: np.ndarray,
    sources_by_victim: SourcesByVictim,
) -> SupersededRows:
    """Return the stored rows that must be recomputed, because a model or attack changed or an image is absent.

    Args:
        config: Its `redo` permits superseding rows.
        stored_index: The stored rows.
        model_registry: Provides the changed models.
        attack_records: Provides the changed attacks.
        cell_ids: The planned cells. Their rows are recomputed without `redo` if their images were in a damaged part.
        indices_with_images: The planned images whose pixels are to be stored. With `redo`, their rows are recomputed if
            an earlier run omitted the pixels.
        sources_by_victim: The verdicts that are required.

    Raises:
        InputError: There are other superseded rows, and `config.redo` is False.
    """
    if not stored_index.row_count:
        return SupersededRows()
    output_directory = stored_index.output_directory
    model_changes = model_registry.changes
    is_changed = _match_any("source", model_changes) | _match_any("attack", attack_records.changes)
    example_ids = _read_example_ids(output_directory, "examples", is_changed)
    if (model_changes or attack_records.changes) and not config.redo:
        changes = "; ".join(dict.fromkeys([*model_changes.values(), *attack_records.changes.values()]))
        verdict_clause = f", and the verdicts of {', '.join(model_changes)}," if model_changes else ""
        raise InputError(
            f"{changes}. Add `redo=true` to move the {len(example_ids):,} affected rows{verdict_clause} to"
            f" {output_directory.format_path('superseded')} and recompute them; all other rows are kept."
            " Or choose another output"
        )
    id_arrays = [example_ids]
    is_planned = _match_any("cell_id", cell_ids)
    if any(part.startswith("images/") for part in output_directory.ignored_parts):
        id_arrays.append(_find_rows_without_images(output_directory, is_planned & ~IS_IMAGE_OMITTED))
    if config.redo:
        needs_image = is_planned & IS_IMAGE_OMITTED & pc.field("index").isin(indices_with_images)
        id_arrays.append(_read_example_ids(output_directory, "examples", needs_image))
    if max(stored_index.verdict_counts.values(), default=0) < stored_index.row_count:
        # The verdicts of these rows were lost in a crash or with a damaged part, and there is no image to score.
        has_verdict = pc.field("example_id").isin(_read_example_ids(output_directory, "verdicts"))
        id_arrays.append(_read_example_ids(output_directory, "examples", IS_IMAGE_OMITTED & ~has_verdict))
    superseded = SupersededRows(pa.concat_arrays(id_arrays).unique(), frozenset(model_changes))

    remaining_index = read_stored_index(output_directory, superseded) if superseded else stored_index
    unscorable_ids_by_victim = find_unscorable_rows(remaining_index, sources_by_victim)
    if not unscorable_ids_by_victim:
        return superseded
    unscorable_ids = pa.concat_arrays(list(unscorable_ids_by_victim.values())).unique()
    if not config.redo:
        is_omitted = IS_IMAGE_OMITTED & pc.field("example_id").isin(unscorable_ids)
        has_omitted_images = len(_read_example_ids(output_directory, "examples", is_omitted)) > 0
        remedy = ", because `store_images` omitted them. Add" if has_omitted_images else ". Restore its files, or add"
        raise InputError(
            f"scoring on {', '.join(unscorable_ids_by_victim)} needs {len(unscorable_ids):,} images that are not in"
            f" {output_directory.format_path('images')}{remedy} `redo=true` to move those rows to"
            f" {output_directory.format_path('superseded')} and recompute them"
        )
    return SupersededRows(pa.concat_arrays([superseded.example_ids, unscorable_ids]), superseded.victim_names)


def find_unscorable_rows(stored_index: StoredRowIndex, sources_by_victim: SourcesByVictim) -> dict[str, pa.Array]:
    """Return, by victim name, the examples that need the victim's verdict but whose image is not stored."""
    unscored_ids = stored_index.find_unscored_examples(sources_by_victim)
    if not unscored_ids:
        return {}
    example_ids = _find_rows_without_images(stored_index.output_directory, pc.scalar(True))
    unscorable_ids = {name: ids.filter(pc.is_in(ids, example_ids)) for name, ids in unscored_ids.items()}
    return {name: ids.combine_chunks() for name, ids in unscorable_ids.items() if len(ids)}


def _find_rows_without_images(output_directory: OutputDirectory, row_filter: pc.Expression) -> pa.Array:
    # An example has distances if and only if the attack produced an image.
    had_image = pc.field("l2").is_valid()
    has_image = pc.field("example_id").isin(_read_example_ids(output_directory, "images"))
    return _read_example_ids(output_directory, "examples", row_filter & had_image & ~has_image)


def _match_any(column: str, values: Collection[str]) -> pc.Expression:
    return pc.field(column).isin(pa.array(list(values), pa.string()))


def _read_example_ids(
    output_directory: OutputDirectory, table_name: str, row_filter: pc.Expression | None = None
) -> pa.Array:
    return output_directory.read_table(table_name, ["example_id"], row_filter)["example_id"].combine_chunks()
