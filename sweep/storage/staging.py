"""Encode large parts outside the driver's thread. A staged part is invisible until the driver moves it to its table."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import pyarrow as pa

from analysis.storage.errors import ResultsError
from analysis.storage.integrity import serialize_table
from analysis.storage.output_directory import OutputDirectory

STAGING_DIRECTORY_NAME = ".staging"
# Fewer bytes are buffered by the driver, so that they do not become many small files.
MIN_STAGED_BYTES = 4 * 2**20
_MAX_STAGED_PART_BYTES = 64 * 2**20


@dataclass(frozen=True)
class EncodedPart:
    """A Parquet file that is not yet in its table.

    Attributes:
        table_name: The destination table.
        identifier: Makes the file's name unique.
        content: The file, or None if it has been written to `staged_name`.
    """

    table_name: str
    identifier: str
    content: bytes | None

    @property
    def staged_name(self) -> str:
        """The name of the file in the output directory before the commit."""
        return f"{STAGING_DIRECTORY_NAME}/{self.identifier}"

    @property
    def committed_name(self) -> str:
        """The name of the file in the output directory after the commit."""
        return f"{self.table_name}/part-{self.identifier}.parquet"


@dataclass(frozen=True)
class StagingArea:
    """The staging directory of one run.

    Attributes:
        location: The path or URI of the output directory.
        marker_name: A file that the driver creates. A node that cannot see it does not share the driver's storage.
    """

    location: str
    marker_name: str = field(default_factory=lambda: f"{STAGING_DIRECTORY_NAME}/run-{uuid.uuid4().hex}")

    def encode_parts(self, table_name: str, rows: pa.Table) -> list[EncodedPart]:
        """Return `rows` as parts of `table_name`. They are staged if this process can write to the directory."""
        row_count = max(len(rows) * _MAX_STAGED_PART_BYTES // rows.nbytes, 1)
        chunks = (rows.slice(start, row_count) for start in range(0, len(rows), row_count))
        return [self._stage_part(table_name, serialize_table(chunk)) for chunk in chunks]

    def _stage_part(self, table_name: str, content: bytes) -> EncodedPart:
        staged_part = EncodedPart(table_name, uuid.uuid4().hex, None)
        if output_directory := _open_shared_directory(self):
            # If the error is not specific to this node, the driver has it too and reports it.
            with suppress(OSError):
                output_directory.write_file(staged_part.staged_name, content)
                return staged_part
        return EncodedPart(table_name, staged_part.identifier, content)


@lru_cache(maxsize=1)
def _open_shared_directory(staging_area: StagingArea) -> OutputDirectory | None:
    with suppress(OSError, ResultsError):
        output_directory = OutputDirectory(staging_area.location)
        if output_directory.exists(staging_area.marker_name):
            return output_directory
    return None


def delete_staged_files(output_directory: OutputDirectory) -> None:
    """Delete the staging directory. Its parts belong to no stored row."""
    for file_name in output_directory.list_file_sizes(STAGING_DIRECTORY_NAME):
        output_directory.delete_file(file_name)
    if output_directory.path:
        with suppress(OSError):
            (output_directory.path / STAGING_DIRECTORY_NAME).rmdir()
