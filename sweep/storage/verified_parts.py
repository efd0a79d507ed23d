"""The record of the large pixel parts that are known to be intact, so that resuming does not read them again."""

import json
from collections.abc import Collection
from contextlib import suppress

from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import PIXEL_TABLE_NAMES, VERIFIED_PARTS_FILE_NAME
from sweep.storage.file_version import get_file_version

# A smaller part is verified in every run.
_MIN_RECORDED_PART_BYTES = 2**20


class VerifiedParts:
    """The file version of each part at the time at which a run wrote or verified it.

    The record only saves time. Without it every part is verified, and a reader always verifies the pixels it reads.

    Args:
        output_directory: Contains the parts and the record.
    """

    def __init__(self, output_directory: OutputDirectory) -> None:
        self._output_directory = output_directory
        self._stored_versions: dict[str, list[int]] = {}
        with suppress(OSError, ValueError, TypeError):
            self._stored_versions = dict(json.loads(output_directory.read_file(VERIFIED_PARTS_FILE_NAME)))
        self._versions = self._list_versions()

    def is_unchanged(self, part: str) -> bool:
        """Return whether `part` had its recorded version when this instance was created."""
        return part in self._versions and self._versions[part] == self._stored_versions.get(part)

    def update_record(self, written_parts: Collection[str]) -> None:
        """Store the record. Each part that existed when this instance was created must be verified or removed.

        Args:
            written_parts: The parts that this run has written since the last call.
        """
        self._versions = {
            part: version
            for part, version in self._list_versions().items()
            if part in written_parts or self._versions.get(part) == version
        }
        if self._versions != self._stored_versions:
            self._output_directory.write_file(VERIFIED_PARTS_FILE_NAME, json.dumps(self._versions).encode())
            self._stored_versions = self._versions

    def _list_versions(self) -> dict[str, list[int]]:
        local_path = self._output_directory.path
        return {
            part: list(get_file_version(local_path / part) if local_path else version)
            for table_name in PIXEL_TABLE_NAMES
            for part, version in self._output_directory.list_file_versions(table_name).items()
            if part.endswith(".parquet") and version[0] >= _MIN_RECORDED_PART_BYTES
        }
