"""Make the tables of an output directory consistent after file damage, a driver crash or a format change."""

import logging

import pyarrow as pa
import pyarrow.compute as pc

from analysis.storage.errors import DamagedPartError
from analysis.storage.manifest import Manifest
from analysis.storage.migrations import correct_white_box, find_weight_sharing_pairs
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import TABLE_SCHEMAS
from sweep.storage.archive import create_archive_name, move_rows, select_all_inputs
from sweep.storage.parts import write_part
from sweep.storage.verified_parts import VerifiedParts

logger = logging.getLogger(__name__)

# Verifying more than this causes a noticeable delay, so it is logged.
_MAX_SILENT_VERIFICATION_BYTES = 2**30


def find_damaged_parts(output_directory: OutputDirectory, verified_parts: VerifiedParts) -> set[str]:
    """Return the names of the damaged parts in `output_directory`.

    Every byte is verified, except those of the parts that `verified_parts` knows to be unchanged.
    """
    part_sizes = {}
    for table_name in TABLE_SCHEMAS:
        file_sizes = output_directory.list_file_sizes(table_name)
        for part in output_directory.list_parts(table_name):
            if not verified_parts.is_unchanged(part):
                part_sizes[table_name, part] = file_sizes.get(part, 0)
    if sum(part_sizes.values()) > _MAX_SILENT_VERIFICATION_BYTES:
        logger.info("Verifying %.1f GB of stored results", sum(part_sizes.values()) / 1e9)
    damaged_parts = set()
    for table_name, part in part_sizes:
        try:
            output_directory.verify_part(table_name, part)
        except DamagedPartError:
            damaged_parts.add(part)
    return damaged_parts


def quarantine_damaged_parts(output_directory: OutputDirectory) -> None:
    """Move `output_directory.ignored_parts` to `damaged/`, and delete the temporary files of interrupted writes."""
    for table_name in TABLE_SCHEMAS:
        for file_name in output_directory.list_file_sizes(table_name):
            if file_name.endswith(".parquet.draft"):
                output_directory.delete_file(file_name)
    for part in sorted(output_directory.ignored_parts):
        quarantine_path = f"damaged/{part}.bad"
        output_directory.write_file(quarantine_path, output_directory.read_file(part))
        output_directory.delete_file(part)
        logger.warning(
            "A damaged Parquet file was moved to %s. Its planned rows will be recomputed.",
            output_directory.format_path(quarantine_path),
        )
    output_directory.ignored_parts.clear()


def move_orphaned_rows(output_directory: OutputDirectory) -> None:
    """Move the images and verdicts without an example to `orphaned/`. Recomputing the example would duplicate them."""
    example_ids = output_directory.read_table("examples", ["example_id"])["example_id"].combine_chunks()

    def select_orphaned_rows(rows: pa.Table) -> pa.ChunkedArray:
        return pc.invert(pc.is_in(rows["example_id"], example_ids))

    archive_name = create_archive_name("orphaned")
    moved_row_count = 0
    for table_name in ("verdicts", "images"):
        # One scan of a whole table is much faster than `move_rows`, which reads each part separately.
        if pc.any(select_orphaned_rows(output_directory.read_table(table_name, ["example_id"]))).as_py():
            moved_row_count += move_rows(output_directory, table_name, select_orphaned_rows, archive_name)
    if moved_row_count:
        logger.warning(
            "%s images and verdicts had no example, and were moved to %s",
            f"{moved_row_count:,}",
            output_directory.format_path(archive_name),
        )
    if len(example_ids):
        return
    # A directory without examples may be reused for another dataset. Only the moved rows need the clean images.
    if moved_row_count:
        move_rows(output_directory, "inputs", select_all_inputs, archive_name)
    for part in output_directory.list_parts("inputs"):
        output_directory.delete_file(part)


def add_missing_columns(output_directory: OutputDirectory) -> None:
    """Rewrite each `examples` part that lacks a column, with null values in that column. This is idempotent.

    By default, pandas, Polars and DuckDB take a table's schema from one of its files, so all files need the same one.
    """
    for part in output_directory.list_parts("examples"):
        if output_directory.read_column_names(part) != TABLE_SCHEMAS["examples"].names:
            write_part(output_directory, part, output_directory.read_table("examples", parts=[part]))


def migrate_verdicts(output_directory: OutputDirectory, manifest: Manifest) -> None:
    """Rewrite the verdicts with corrected `white_box` values if `manifest` has format 1. This is idempotent."""
    if manifest.format_version == 1 and find_weight_sharing_pairs(manifest):
        for part in output_directory.list_parts("verdicts"):
            verdicts = output_directory.read_table("verdicts", parts=[part])
            write_part(output_directory, part, correct_white_box(verdicts, output_directory, manifest))
