"""Write parts: the Parquet files that together form a table."""

import uuid

import pyarrow as pa

from analysis.storage.integrity import serialize_table
from analysis.storage.output_directory import OutputDirectory

# A part accepts new rows until their uncompressed size reaches this limit.
_MAX_PART_BYTES = 16 * 2**20


def write_part(output_directory: OutputDirectory, name: str, rows: pa.Table) -> None:
    """Create or replace a Parquet file atomically.

    Args:
        output_directory: Receives the file.
        name: The path relative to `output_directory`.
        rows: The complete content of the file.
    """
    output_directory.write_file(name, serialize_table(rows))


class PartBuffer:
    """The rows of a table's newest part. Each write replaces the whole file, so no reader sees a row twice."""

    def __init__(self, table_name: str) -> None:
        self.name = f"{table_name}/part-{uuid.uuid4().hex}.parquet"
        self._chunks: list[pa.Table] = []
        self._byte_count = 0
        self.has_unwritten_rows = False

    @property
    def is_full(self) -> bool:
        """Whether further rows belong in a new part."""
        return self._byte_count >= _MAX_PART_BYTES

    def append_rows(self, rows: pa.Table) -> None:
        """Buffer `rows` until the next `flush`."""
        self._chunks.append(rows)
        self._byte_count += rows.nbytes
        self.has_unwritten_rows = True

    def flush(self, output_directory: OutputDirectory) -> None:
        """Write the part to `output_directory`. It must have rows."""
        rows = pa.concat_tables(self._chunks).combine_chunks()
        write_part(output_directory, self.name, rows)
        self._chunks = [rows]
        self.has_unwritten_rows = False
