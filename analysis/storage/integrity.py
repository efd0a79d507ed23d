"""Parquet files that contain a digest of their own bytes. Page checksums cover neither the footer nor page headers."""

import hashlib

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from analysis.storage.schema import ADDED_COLUMNS

_DIGEST_KEY = "advsweep.digest"
_DIGEST_PREFIX = b"advsweep-sha256:"
_DIGEST_LENGTH = 32


def serialize_table(table: pa.Table) -> bytes:
    """Return `table` as a Parquet file, with the file's digest in its key-value metadata."""
    stream = pa.BufferOutputStream()
    small_columns = [name for name in table.column_names if name != "pixels"]
    with pq.ParquetWriter(
        stream,
        table.schema,
        compression="zstd",
        write_page_checksum=True,
        write_statistics=small_columns,
        use_dictionary=small_columns if "pixels" in table.column_names else True,
    ) as writer:
        writer.write_table(table)
        placeholder = b"0" * _DIGEST_LENGTH
        writer.add_key_value_metadata({_DIGEST_KEY: _DIGEST_PREFIX + placeholder})
    content: bytes = stream.getvalue().to_pybytes()
    offset = content.rindex(_DIGEST_PREFIX) + len(_DIGEST_PREFIX)
    view = memoryview(content)
    return b"".join([view[:offset], _compute_digest(content, offset), view[offset + _DIGEST_LENGTH :]])


def verify_file(content: bytes, schema: pa.Schema) -> None:
    """Verify the Parquet file `content` against its digest and `schema`, of which `ADDED_COLUMNS` may be absent.

    Raises:
        OSError, pyarrow.ArrowException, ValueError: The file is damaged.
    """
    file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
    absent_names = set(ADDED_COLUMNS).difference(file.schema_arrow.names)
    if not file.schema_arrow.equals(pa.schema(field for field in schema if field.name not in absent_names)):
        raise ValueError("its schema differs from the table's schema")
    if stored_digest := (file.metadata.metadata or {}).get(_DIGEST_KEY.encode()):
        offset = content.rindex(stored_digest) + len(_DIGEST_PREFIX)
        if stored_digest != _DIGEST_PREFIX + _compute_digest(content, offset):
            raise ValueError("its content does not match its digest")
    else:
        _verify_footer_against_data(file)


def _compute_digest(content: bytes, digest_offset: int) -> bytes:
    """Return the digest of `content`, excluding the bytes at `digest_offset` that store the digest."""
    checksum = hashlib.sha256(memoryview(content)[:digest_offset])
    checksum.update(memoryview(content)[digest_offset + _DIGEST_LENGTH :])
    return checksum.hexdigest()[:_DIGEST_LENGTH].encode()


def _verify_footer_against_data(file: pq.ParquetFile) -> None:
    """Verify a format 1 file, which has no digest, by comparing its footer's redundant values with the data."""
    row_groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    if sum(row_group.num_rows for row_group in row_groups) != file.metadata.num_rows:
        raise ValueError("its row counts are inconsistent")
    for group_index, row_group in enumerate(row_groups):
        table = file.read_row_group(group_index)
        table.validate()
        if len(table) != row_group.num_rows:
            raise ValueError("its row counts are inconsistent")
        for column_index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
            chunk = row_group.column(column_index)
            # Arrow aborts the process when it reads the statistics of a chunk with the wrong type.
            if chunk.physical_type != file.schema.column(column_index).physical_type:
                raise ValueError(f"its column {name} has the wrong physical type")
            if not _are_statistics_consistent(chunk.statistics, column):
                raise ValueError(f"the statistics of its column {name} do not match the data")


def _are_statistics_consistent(statistics: pq.Statistics | None, column: pa.ChunkedArray) -> bool:
    if statistics is None or pa.types.is_list(column.type):
        return True
    if statistics.has_null_count and statistics.null_count != column.null_count:
        return False
    extremes = pc.min_max(column).as_py()
    return not statistics.has_min_max or (statistics.min, statistics.max) == (extremes["min"], extremes["max"])
