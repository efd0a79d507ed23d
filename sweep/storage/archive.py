"""Move rows from the tables to a subdirectory of the output directory. No stored row is ever deleted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from analysis.storage.manifest import Manifest, PlanSummary
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import MANIFEST_FILE_NAME, TABLE_SCHEMAS
from sweep.storage.parts import write_part

# Maps the key columns of a table to a boolean mask.
RowFilter = Callable[[pa.Table], pa.ChunkedArray]

_KEY_COLUMNS = ("example_id", "victim", "index", "dtype")


@dataclass(frozen=True)
class SupersededRows:
    """Stored rows that must be recomputed. An instance is false if there are none.

    Attributes:
        example_ids: Examples that are superseded together with their images and verdicts.
        victim_names: Victims whose verdicts are all superseded.
    """

    example_ids: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))
    victim_names: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(len(self.example_ids) or self.victim_names)

    def select_examples(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return the mask of the superseded `rows` of the `examples` or `images` table."""
        return pc.is_in(rows["example_id"], self.example_ids)

    def select_verdicts(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return the mask of the superseded `rows` of the `verdicts` table."""
        has_superseded_victim = pc.is_in(rows["victim"], pa.array(self.victim_names, pa.string()))
        return pc.or_(self.select_examples(rows), has_superseded_victim)


def create_archive_name(parent_name: str) -> str:
    """Return the name of a new, timestamped subdirectory of `parent_name`."""
    return f"{parent_name}/{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"


def select_all_inputs(rows: pa.Table) -> pa.ChunkedArray:
    """Return a mask that is true for all `rows` of the `inputs` table."""
    return pc.is_valid(rows["index"])


def move_rows(output_directory: OutputDirectory, table_name: str, row_filter: RowFilter, archive_name: str) -> int:
    """Move rows of a table to an archive.

    Args:
        output_directory: Contains the table and the archive.
        table_name: The table to move rows from.
        row_filter: Selects the rows.
        archive_name: The destination subdirectory.

    Returns:
        The number of moved rows.
    """
    masks = _copy_rows(output_directory, table_name, row_filter, archive_name)
    remove_rows(output_directory, table_name, masks)
    return sum(pc.sum(mask).as_py() for mask in masks.values())


def archive_superseded_rows(output_directory: OutputDirectory, manifest: Manifest, superseded: SupersededRows) -> str:
    """Move rows to a new directory under `superseded/` that `analysis.load` can open.

    Args:
        output_directory: Contains the tables and the archive.
        manifest: The manifest that describes the rows.
        superseded: The rows to move. The examples and inputs that they refer to are copied.

    Returns:
        The name of the archive, relative to `output_directory`.
    """
    archive_name = create_archive_name("superseded")
    plan_summary = PlanSummary(target_count=manifest.plan_summary.target_count)
    archive_manifest = replace(manifest, plan_summary=plan_summary, plans=[])
    output_directory.write_file(f"{archive_name}/{MANIFEST_FILE_NAME}", archive_manifest.to_json())

    verdicts = output_directory.read_table("verdicts", ["example_id", "victim"])
    scored_ids = verdicts["example_id"].filter(superseded.select_verdicts(verdicts)).combine_chunks()
    referenced_ids = pa.concat_arrays([scored_ids, superseded.example_ids])
    # Each row is copied before it is removed, so an interruption at any point loses nothing.
    _copy_rows(output_directory, "inputs", select_all_inputs, archive_name)
    _copy_rows(output_directory, "examples", lambda rows: pc.is_in(rows["example_id"], referenced_ids), archive_name)
    image_masks = _copy_rows(output_directory, "images", superseded.select_examples, archive_name)
    move_rows(output_directory, "verdicts", superseded.select_verdicts, archive_name)
    example_masks = compute_part_masks(output_directory, "examples", superseded.select_examples)
    remove_rows(output_directory, "examples", example_masks)
    remove_rows(output_directory, "images", image_masks)
    return archive_name


def compute_part_masks(
    output_directory: OutputDirectory, table_name: str, row_filter: RowFilter
) -> dict[str, pa.ChunkedArray]:
    """Return the row mask of each part that has a selected row. Only the key columns are read."""
    key_columns = [name for name in _KEY_COLUMNS if name in TABLE_SCHEMAS[table_name].names]
    keys_by_part = {
        part: output_directory.read_table(table_name, key_columns, parts=[part])
        for part in output_directory.list_parts(table_name)
    }
    if not keys_by_part:
        return {}
    # The filter is called once for all parts, because each call builds a hash table of the identifiers.
    table_mask = row_filter(pa.concat_tables(keys_by_part.values()))
    masks = {}
    start = 0
    for part, keys in keys_by_part.items():
        part_mask = table_mask[start : start + len(keys)]
        if pc.any(part_mask).as_py():
            masks[part] = part_mask
        start += len(keys)
    return masks


def _copy_rows(
    output_directory: OutputDirectory, table_name: str, row_filter: RowFilter, archive_name: str
) -> dict[str, pa.ChunkedArray]:
    """Copy the selected rows to the archive, and return their mask in each part."""
    masks = compute_part_masks(output_directory, table_name, row_filter)
    for part, mask in masks.items():
        rows = output_directory.read_table(table_name, parts=[part])
        write_part(output_directory, f"{archive_name}/{part}", rows.filter(mask))
    return masks


def remove_rows(output_directory: OutputDirectory, table_name: str, masks: Mapping[str, pa.ChunkedArray]) -> None:
    """Remove the rows of `table_name` that `masks` selects in each part. They must have a copy elsewhere."""
    for part, mask in masks.items():
        if pc.all(mask).as_py():
            output_directory.delete_file(part)
        else:
            rows = output_directory.read_table(table_name, parts=[part])
            write_part(output_directory, part, rows.filter(pc.invert(mask)))
