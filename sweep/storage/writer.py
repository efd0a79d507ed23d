"""Write the tables and the manifest of an output directory. Every file is written atomically."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import pyarrow as pa

from analysis.storage.manifest import Manifest
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.run_log import SHARDS_DIRECTORY
from analysis.storage.schema import FORMAT_VERSION, MANIFEST_FILE_NAME, TABLE_SCHEMAS
from attacks.core.errors import InputError
from sweep.storage import recovery
from sweep.storage.archive import SupersededRows, archive_superseded_rows
from sweep.storage.lock import acquire_output_lock
from sweep.storage.parts import PartBuffer
from sweep.storage.run_log import RunLog
from sweep.storage.staging import EncodedPart, StagingArea, delete_staged_files
from sweep.storage.verified_parts import VerifiedParts

logger = logging.getLogger(__name__)

# A row is committed once it is in `examples`, so its image is written first. Missing verdicts are scored later.
_TABLE_WRITE_ORDER = ("inputs", "images", "examples", "verdicts", SHARDS_DIRECTORY)
# Rows are buffered so that writing takes at most this fraction of the elapsed time, up to the maximum interval.
_MAX_WRITE_TIME_FRACTION = 0.01
_MAX_FLUSH_INTERVAL_SECONDS = 30
_RECORD_INTERVAL_SECONDS = 30
# On S3, moving a file is a copy within the server, which takes up to seconds.
_COMMIT_THREAD_COUNT = 32


class OutputWriter(ExitStack):
    """A context manager that writes to an output directory after `acquire_lock`. On exit it flushes and unlocks.

    The constructor only reads.

    Attributes:
        output_directory: The destination.
        has_manifest: Whether the directory contains a manifest.
        manifest: The stored manifest, or an empty one.
        run_log: Records the state of this run, and its outcome on exit.

    Raises:
        InputError: The directory contains a subdirectory with the name of a table, but no manifest.
    """

    def __init__(self, output_directory: OutputDirectory) -> None:
        super().__init__()
        self.output_directory = output_directory
        self.has_manifest = output_directory.exists(MANIFEST_FILE_NAME)
        self.manifest = output_directory.read_manifest() if self.has_manifest else Manifest()
        if not self.has_manifest:
            for table_name in TABLE_SCHEMAS:
                if output_directory.exists(table_name):
                    raise InputError(
                        f"output {output_directory} contains {table_name}/ but no {MANIFEST_FILE_NAME};"
                        " choose another output directory"
                    )
        self.run_log = RunLog(output_directory)
        self._check_lock: Callable[[], None] | None = None
        self._buffers = {table_name: PartBuffer(table_name) for table_name in _TABLE_WRITE_ORDER}
        self._next_flush_time = 0.0
        self._staged_parts: list[EncodedPart] = []
        self._verified_parts: VerifiedParts | None = None
        self._unrecorded_parts: set[str] = set()
        self._next_record_time = 0.0

    def acquire_lock(self) -> None:
        """Become the only writer, unless this instance already is. No table changes.

        Raises:
            InputError: Another run holds the lock, or has changed the manifest since this instance read it.
        """
        if self._check_lock:
            return
        self._check_lock = self.enter_context(acquire_output_lock(self.output_directory))
        has_manifest = self.output_directory.exists(MANIFEST_FILE_NAME)
        if not self._matches_manifest(self.output_directory.read_manifest() if has_manifest else Manifest()):
            raise InputError(f"another run has just written to {self.output_directory}; rerun the command")
        self.push(lambda error_type, error, traceback: self.run_log.close(error))
        self.callback(self._finish_writing)

    @cached_property
    def staging_area(self) -> StagingArea:
        """The directory to which workers write parts. The first access creates it, and requires the lock."""
        staging_area = StagingArea(self.output_directory.location)
        self.output_directory.write_file(staging_area.marker_name, b"")
        return staging_area

    def ignore_damaged_parts(self) -> None:
        """Hide damaged parts from readers until `repair_tables` moves them."""
        self._verified_parts = VerifiedParts(self.output_directory)
        self.output_directory.ignored_parts |= recovery.find_damaged_parts(self.output_directory, self._verified_parts)

    def repair_tables(self, superseded: SupersededRows) -> None:
        """Migrate the tables, and move damaged, `superseded` and orphaned rows out. Call it after all validation."""
        if not self.has_manifest:
            return
        recovery.quarantine_damaged_parts(self.output_directory)
        delete_staged_files(self.output_directory)
        recovery.add_missing_columns(self.output_directory)
        recovery.migrate_verdicts(self.output_directory, self.manifest)
        if superseded:
            archive_name = archive_superseded_rows(self.output_directory, self.manifest, superseded)
            logger.warning("The superseded rows were moved to %s", self.output_directory.format_path(archive_name))
        recovery.move_orphaned_rows(self.output_directory)
        self._record_verified_parts()

    def write_manifest(self, manifest: Manifest) -> None:
        """Store `manifest` with the current format version, unless it equals the stored one."""
        content = replace(manifest, format_version=FORMAT_VERSION).to_json()
        # Parsing normalizes the values, such as tuples, to the types of a stored manifest.
        manifest = Manifest.from_dict(json.loads(content))
        if not (self.has_manifest and self._matches_manifest(manifest)):
            self.output_directory.write_file(MANIFEST_FILE_NAME, content)
            self.manifest = manifest
            self.has_manifest = True

    def append_tables(self, tables: Mapping[str, pa.Table]) -> None:
        """Buffer the rows in `tables`, which is keyed by table name, and flush if a write is due."""
        for table_name in sorted(tables, key=_TABLE_WRITE_ORDER.index):
            self._buffers[table_name].append_rows(tables[table_name])
        self.flush_if_due()

    def append_parts(self, parts: Iterable[EncodedPart]) -> None:
        """Commit `parts` of the pixel tables in the next flush, before the buffered rows."""
        for part in parts:
            if part.content is not None:
                self.output_directory.write_file(part.staged_name, part.content)
            self._staged_parts.append(replace(part, content=None))

    def flush_if_due(self) -> None:
        """Flush if the flush interval has elapsed or a part is full."""
        if time.monotonic() >= self._next_flush_time or any(buffer.is_full for buffer in self._buffers.values()):
            self.flush()

    def flush(self) -> None:
        """Write all buffered rows.

        Raises:
            OSError: A file cannot be written, or the lock was lost.
        """
        if not (self._staged_parts or any(buffer.has_unwritten_rows for buffer in self._buffers.values())):
            return
        assert self._check_lock, "acquire_lock must be called before rows are written"
        self._check_lock()
        start_time = time.monotonic()
        self._commit_staged_parts()
        for table_name, buffer in self._buffers.items():
            if buffer.has_unwritten_rows:
                buffer.flush(self.output_directory)
                self._unrecorded_parts.add(buffer.name)
            if buffer.is_full:
                self._buffers[table_name] = PartBuffer(table_name)
        if start_time >= self._next_record_time:
            self._record_verified_parts()
        # Arrow's memory pool would otherwise retain the memory of every written part.
        pa.default_memory_pool().release_unused()
        write_seconds = time.monotonic() - start_time
        self._next_flush_time = start_time + min(write_seconds / _MAX_WRITE_TIME_FRACTION, _MAX_FLUSH_INTERVAL_SECONDS)

    def _commit_staged_parts(self) -> None:
        def commit_part(part: EncodedPart) -> None:
            # A flush that failed or was interrupted has moved some of the parts.
            if part.committed_name not in self._unrecorded_parts:
                self.output_directory.move_file(part.staged_name, part.committed_name)
                self._unrecorded_parts.add(part.committed_name)

        with ThreadPoolExecutor(_COMMIT_THREAD_COUNT) as thread_pool:
            list(thread_pool.map(commit_part, self._staged_parts))
        self._staged_parts = []

    def _record_verified_parts(self) -> None:
        if self._verified_parts:
            self._verified_parts.update_record(self._unrecorded_parts)
        self._unrecorded_parts = set()
        self._next_record_time = time.monotonic() + _RECORD_INTERVAL_SECONDS

    def _finish_writing(self) -> None:
        self.flush()
        if self._unrecorded_parts:
            self._record_verified_parts()
        if self._check_lock and "staging_area" in vars(self):
            # If the lock was lost, the files may belong to another run.
            self._check_lock()
            delete_staged_files(self.output_directory)

    def _matches_manifest(self, manifest: Manifest) -> bool:
        # Unlike the records, the dictionaries include unknown keys and compare equal if they contain a parsed NaN.
        return manifest.to_dict() == self.manifest.to_dict()
