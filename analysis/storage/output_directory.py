"""File and table access for one output directory, on a local disk or on S3."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import fs

from analysis.storage.errors import DamagedPartError, ResultsError
from analysis.storage.integrity import verify_file
from analysis.storage.manifest import Manifest
from analysis.storage.s3 import is_access_denied, open_s3_file_system, parse_s3_uri, retry_transient_errors
from analysis.storage.schema import (
    FORMAT_VERSION,
    MANIFEST_FILE_NAME,
    PIXEL_TABLE_NAMES,
    TABLE_SCHEMAS,
    VERIFIED_PARTS_FILE_NAME,
)

# A local path or an s3:// URI.
Location = str | os.PathLike[str]

# These references keep the downloaded files until the process exits.
_TEMPORARY_DIRECTORIES: list[tempfile.TemporaryDirectory[str]] = []


class OutputDirectory:
    """The directory that holds a sweep's results. The constructor performs no I/O.

    File names are relative to the directory and use `/` as the separator. A part is one Parquet file of a table.

    Args:
        location: A local path, or a URI of the form `s3://bucket/prefix`.

    Attributes:
        location: The absolute path or the URI.
        path: The absolute path, or None on S3.
        ignored_parts: The parts that `list_parts` omits. A run adds damaged parts until its input is validated.

    Raises:
        ResultsError: `location` contains credentials, or is a URI that does not name an S3 bucket.
    """

    def __init__(self, location: Location) -> None:
        self.location = os.fspath(location).rstrip("/") or "/"
        self.path: Path | None = None
        self.ignored_parts: set[str] = set()
        self._verified_file_versions: set[tuple[str, int, int]] = set()
        if "://" in self.location:
            self._root = parse_s3_uri(self.location)
        else:
            self.path = Path(location).expanduser().absolute()
            self.location = self._root = str(self.path)

    def __str__(self) -> str:
        return self.location

    @cached_property
    def _file_system(self) -> fs.FileSystem:
        return fs.LocalFileSystem() if self.path else open_s3_file_system(self.location)

    def format_path(self, name: str = "") -> str:
        """Return the path of the file `name` for messages, relative to the working directory if it is inside it."""
        if not self.path:
            return f"s3://{self._root}/{name}".rstrip("/")
        path = self.path / name
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def exists(self, name: str) -> bool:
        """Return whether the file or subdirectory `name` exists."""
        if self.path:
            return (self.path / name).exists()
        # Under a policy that is limited to a prefix, S3 can deny HeadObject for a missing key instead of reporting it.
        parent_name, _, base_name = name.rpartition("/")
        return any(entry.base_name == base_name or not name for entry in self._list_entries(parent_name))

    def list_file_sizes(self, subdirectory: str) -> dict[str, int]:
        """Return the size in bytes of each file in `subdirectory`, sorted by name. Empty if it does not exist."""
        return {name: size for name, (size, _) in self.list_file_versions(subdirectory).items()}

    def list_file_versions(self, subdirectory: str) -> dict[str, tuple[int, int]]:
        """Like `list_file_sizes`, but return each file's size and its modification time in nanoseconds."""
        files = [entry for entry in self._list_entries(subdirectory) if entry.is_file]
        return dict(sorted((f"{subdirectory}/{file.base_name}", (file.size, file.mtime_ns)) for file in files))

    @retry_transient_errors
    def _list_entries(self, subdirectory: str) -> list[fs.FileInfo]:
        selector = fs.FileSelector(f"{self._root}/{subdirectory}".rstrip("/"), allow_not_found=True)
        return list(self._file_system.get_file_info(selector))

    @retry_transient_errors
    def read_file(self, name: str) -> bytes:
        """Return the content of the file `name`."""
        with (
            self._detect_missing_file(name),
            self._file_system.open_input_stream(f"{self._root}/{name}", compression=None) as file,
        ):
            content: bytes = file.read()
        return content

    @contextmanager
    def _detect_missing_file(self, name: str) -> Iterator[None]:
        """Raise FileNotFoundError if S3 denies access to `name` inside the block because it does not exist."""
        try:
            yield
        except OSError as error:
            if is_access_denied(error) and not self.exists(name):
                raise FileNotFoundError(f"{self.format_path(name)} does not exist") from None
            raise

    @retry_transient_errors
    def write_file(self, name: str, content: bytes | pa.Buffer) -> None:
        """Create or replace the file `name` atomically.

        Raises:
            OSError: The file cannot be written. The message contains its path.
        """
        try:
            if self.path:
                _write_atomically(self.path / name, content)
            else:
                with self._file_system.open_output_stream(f"{self._root}/{name}", compression=None) as file:
                    file.write(content)
        except OSError as error:
            raise OSError(error.errno, f"cannot write {self.format_path(name)}: {error.strerror or error}") from None

    @retry_transient_errors
    def move_file(self, name: str, new_name: str) -> None:
        """Rename the file `name` to `new_name`, replacing any existing file. On S3 this copies and then deletes it."""
        if self.path:
            (self.path / new_name).parent.mkdir(parents=True, exist_ok=True)
        self._file_system.move(f"{self._root}/{name}", f"{self._root}/{new_name}")

    @retry_transient_errors
    def delete_file(self, name: str) -> None:
        """Delete the file `name` if it exists."""
        with suppress(FileNotFoundError), self._detect_missing_file(name):
            self._file_system.delete_file(f"{self._root}/{name}")

    @retry_transient_errors
    def clear_directory(self, name: str) -> None:
        """Delete everything in the subdirectory `name`, if it exists."""
        if self.path:
            self._file_system.delete_dir_contents(f"{self._root}/{name}", missing_dir_ok=True)
            return
        # On S3, `delete_dir_contents` starts with a HeadObject request, which a policy for one prefix can deny.
        selector = fs.FileSelector(f"{self._root}/{name}", allow_not_found=True, recursive=True)
        for entry in self._file_system.get_file_info(selector):
            if entry.is_file:
                self._file_system.delete_file(entry.path)

    def get_local_path(self, name: str) -> Path:
        """Return the local path of the file `name`. On S3, download a copy that exists until the process exits."""
        if self.path:
            return self.path / name
        download_path = self._download_directory / name
        _write_atomically(download_path, self.read_file(name))
        return download_path

    @cached_property
    def _download_directory(self) -> Path:
        directory = tempfile.TemporaryDirectory(prefix="advsweep")
        _TEMPORARY_DIRECTORIES.append(directory)
        return Path(directory.name)

    def read_manifest(self) -> Manifest:
        """Return the parsed manifest.

        Raises:
            ResultsError: The manifest is absent or invalid, or its format version is newer than `FORMAT_VERSION`.
        """
        if not self.exists(MANIFEST_FILE_NAME):
            reason = f"it has no {MANIFEST_FILE_NAME}" if self.exists("") else "no such directory"
            raise ResultsError(f"{self} contains no advsweep results: {reason}")
        try:
            values = json.loads(self.read_file(MANIFEST_FILE_NAME))
            format_version = int(values["format_version"])
            # A newer format may have other records, so it is not parsed.
            if format_version <= FORMAT_VERSION:
                return Manifest.from_dict(values)
        except (ValueError, KeyError, TypeError) as error:
            path = self.format_path(MANIFEST_FILE_NAME)
            raise ResultsError(f"{path} is not an advsweep manifest ({type(error).__name__}: {error})") from None
        raise ResultsError(
            f"{self} has format_version {format_version}, but this release reads versions up to {FORMAT_VERSION};"
            " upgrade advsweep"
        )

    def list_parts(self, table_name: str) -> list[str]:
        """Return the sorted names of a table's Parquet files, excluding hidden files and `ignored_parts`."""
        hidden_prefixes = (f"{table_name}/.", f"{table_name}/_")
        return [
            name
            for name in self.list_file_sizes(table_name)
            if name.endswith(".parquet") and not name.startswith(hidden_prefixes) and name not in self.ignored_parts
        ]

    @retry_transient_errors
    def read_column_names(self, part: str) -> list[str]:
        """Return the names of the columns that are stored in `part`. Only the file's footer is read."""
        with self._file_system.open_input_file(f"{self._root}/{part}") as file:
            return list(pq.read_schema(file).names)

    def verify_part(self, table_name: str, part: str) -> None:
        """Verify the schema and content of `part`, unless its size and modification time were verified before.

        Raises:
            DamagedPartError: The part differs from what was written.
        """
        file_info = retry_transient_errors(self._file_system.get_file_info)(f"{self._root}/{part}")
        file_version = (part, file_info.size, file_info.mtime_ns)
        if file_version in self._verified_file_versions:
            return
        content = self.read_file(part)
        try:
            verify_file(content, TABLE_SCHEMAS[table_name])
        except (OSError, ValueError, pa.ArrowException) as error:
            raise self._create_damage_error(part, error) from None
        self._verified_file_versions.add(file_version)

    def _create_damage_error(self, part: str, error: Exception) -> DamagedPartError:
        # Arrow's messages start with the quoted path and can have several lines.
        reason = str(error).strip().rpartition("': ")[2].partition("\n")[0]
        remedy = "`advsweep run` repairs it"
        if part.startswith(PIXEL_TABLE_NAMES) and self.exists(VERIFIED_PARTS_FILE_NAME):
            # A run does not notice damage that leaves the file's size and timestamps unchanged.
            remedy += f" after you delete {self.format_path(VERIFIED_PARTS_FILE_NAME)}"
        return DamagedPartError(f"{self.format_path(part)} is damaged ({reason}). {remedy}")

    def read_table(
        self,
        table_name: str,
        columns: Sequence[str] | None = None,
        row_filter: ds.Expression | None = None,
        parts: Sequence[str] | None = None,
        dictionary_columns: Sequence[str] = (),
    ) -> pa.Table:
        """Verify and read a table.

        Args:
            table_name: A key of `TABLE_SCHEMAS`.
            columns: The columns to read. By default, all.
            row_filter: The predicate that selects rows. By default, all rows are read.
            parts: The files to read. By default, `list_parts(table_name)`.
            dictionary_columns: The string columns to return dictionary-encoded.

        Raises:
            DamagedPartError: A part differs from what was written.
            ResultsError: `columns` contains an unknown name.
        """
        schema = TABLE_SCHEMAS[table_name]
        if unknown_names := [name for name in columns or () if name not in schema.names]:
            raise ResultsError(
                f"the table {table_name} has no column {unknown_names[0]!r}; its columns are {', '.join(schema.names)}"
            )
        for name in dictionary_columns:
            schema = schema.set(schema.get_field_index(name), pa.field(name, pa.dictionary(pa.int32(), pa.string())))
        file_format = ds.ParquetFileFormat(
            ds.ParquetReadOptions(list(dictionary_columns)),
            default_fragment_scan_options=ds.ParquetFragmentScanOptions(page_checksum_verification=True),
        )

        @retry_transient_errors
        def read_parts(names: Sequence[str]) -> pa.Table:
            dataset = ds.dataset([f"{self._root}/{name}" for name in names], schema, file_format, self._file_system)
            return dataset.to_table(columns=None if columns is None else list(columns), filter=row_filter)

        if parts is None:
            parts = self.list_parts(table_name)
        # Verification reads whole files, which would make a scan of an image table's keys read all of its pixels.
        skips_pixels = "pixels" in schema.names and columns is not None and "pixels" not in columns
        if not skips_pixels:
            for part in parts:
                self.verify_part(table_name, part)
        with suppress(OSError, pa.ArrowException):
            return read_parts(parts)

        # A running sweep may have replaced a part during the read, so each part is retried once.
        tables = []
        for part in parts:
            try:
                tables.append(read_parts([part]))
            except (OSError, pa.ArrowException) as error:
                # If the file is inaccessible, this raises the I/O error, so that it is not reported as damage.
                self.read_file(part)
                raise self._create_damage_error(part, error) from None
        return pa.concat_tables(tables)

    def iterate_matching_rows(self, table_name: str, key_column: str, keys: Iterable[Any]) -> Iterator[pa.Table]:
        """Yield the rows whose `key_column` is in `keys`, one table per part. Other parts only have their keys read."""
        requested_keys = set(keys)
        for part in self.list_parts(table_name):
            stored_keys = self.read_table(table_name, [key_column], parts=[part])[0].to_pylist()
            # Rows are selected by key, not by index, because a running sweep may replace the part between the reads.
            if matching_keys := list(requested_keys.intersection(stored_keys)):
                yield self.read_table(table_name, row_filter=ds.field(key_column).isin(matching_keys), parts=[part])

    def count_verdicts(self) -> dict[str, int]:
        """Return the number of stored verdicts of each victim."""
        victims = self.read_table("verdicts", ["victim"], dictionary_columns=["victim"])["victim"]
        return {entry["values"]: entry["counts"] for entry in victims.value_counts().to_pylist()}


def _write_atomically(path: Path, content: bytes | pa.Buffer) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Parquet readers skip file names that start with a dot.
    temporary_path = path.with_name(f".{path.name}.draft")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
