"""The reader for a CSV file that lists image files and their labels."""

import csv
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attacks.core.errors import InputError
from sweep.data.collection import ImageCollection
from sweep.data.columns import find_column, find_target_column
from sweep.data.files import has_image_extension, list_visible_entries
from sweep.data.readers.image_files import create_file_collection
from sweep.data.settings import DataSettings

_REQUIRED_COLUMN_ALIASES = {
    "file": ("file", "filename", "filepath", "path", "image", "imageid", "imagename", "imagepath", "img"),
    "label": ("label", "class", "truelabel", "classid", "classindex"),
}
_DELIMITERS = ",;\t|"
_DELIMITER_SAMPLE_LINE_COUNT = 20
# Title rows may precede the header.
_HEADER_SEARCH_ROW_COUNT = 10


class _Row(NamedTuple):
    line_number: int
    values: list[str]


@dataclass(frozen=True)
class _Header:
    """`column_indices` has the keys "file", "label" and, if that column exists, "target"."""

    row_index: int
    column_names: list[str]
    column_indices: dict[str, int]


def read_csv(path: Path, settings: DataSettings) -> ImageCollection:
    """Read the CSV at `path`, whose images are in its own directory or in one subdirectory. No `settings` apply."""
    return read_labeled_files(path, path.parent)


def has_label_header(csv_path: Path) -> bool:
    """Return whether the CSV at `csv_path` has a file column and a label column.

    Raises:
        InputError: The file is unreadable, or its columns are ambiguous.
    """
    return _find_header(_read_rows(csv_path), csv_path) is not None


def read_labeled_files(csv_path: Path, image_directory: Path) -> ImageCollection:
    """Return the images that a CSV lists, in its order.

    Args:
        csv_path: A UTF-8 file with the columns `file`, `label` and optionally `target`.
        image_directory: The file names are relative to this directory, or else to one of its subdirectories.

    Raises:
        InputError: The CSV is unreadable or malformed, or an image is missing or listed twice.
    """
    rows = _read_rows(csv_path)
    header = _find_header(rows, csv_path)
    if header is None:
        first_line = ", ".join(rows[0].values) if rows else "empty"
        raise InputError(
            f"{csv_path} requires a header with the columns `file` and `label`; its first line is {first_line}"
        )
    columns: dict[str, list[str]] = {name: [] for name in header.column_indices}
    file_resolver = _FileResolver(image_directory, preferred_names=(csv_path.stem, "images"))
    column_count = len(header.column_names)
    for line_number, values in rows[header.row_index + 1 :]:
        location = f"{csv_path}, line {line_number}"
        if any(values[column_count:]):
            raise InputError(f"{location}: {len(values)} values for {column_count} columns")
        for name, column_index in header.column_indices.items():
            value = values[column_index] if column_index < len(values) else ""
            if not value:
                raise InputError(f"{location}: the {name} is missing")
            columns[name].append(file_resolver.resolve_path(value, location) if name == "file" else value)
    if not columns["file"]:
        raise InputError(f"{csv_path} lists no images")
    is_hugging_face_layout = csv_path.name == "metadata.csv" and "file_name" in header.column_names
    targets = np.array(columns["target"]) if "target" in columns else None
    return create_file_collection(
        columns["file"], np.array(columns["label"]), targets, applies_exif_orientation=is_hugging_face_layout
    )


def _read_rows(csv_path: Path) -> list[_Row]:
    """Return the non-empty rows, split at the most frequent delimiter."""
    try:
        lines = csv_path.read_text("utf-8-sig").split("\n")
        sample_text = "".join(lines[:_DELIMITER_SAMPLE_LINE_COUNT])
        reader = csv.reader(lines, delimiter=max(_DELIMITERS, key=sample_text.count), skipinitialspace=True)
        rows = [_Row(reader.line_num, [value.strip() for value in values]) for values in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"cannot read {csv_path} ({error}); save it as CSV UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {csv_path}: {error.strerror}") from None
    return [row for row in rows if any(row.values)]


def _find_header(rows: list[_Row], csv_path: Path) -> _Header | None:
    for row_index, row in enumerate(rows[:_HEADER_SEARCH_ROW_COUNT]):
        matches = {
            name: find_column(name, aliases, row.values, csv_path) for name, aliases in _REQUIRED_COLUMN_ALIASES.items()
        }
        if all(matches.values()):
            matches["target"] = find_target_column(row.values, csv_path)
            column_indices = {name: row.values.index(match) for name, match in matches.items() if match}
            return _Header(row_index, row.values, column_indices)
    return None


class _FileResolver:
    """Resolves the file names of a CSV, which may omit their extension, and rejects duplicates.

    The first name determines whether all names are relative to `image_directory` or to one of its subdirectories. If
    several subdirectories contain that file, `preferred_names` selects among them.
    """

    def __init__(self, image_directory: Path, preferred_names: Sequence[str]) -> None:
        self._image_directory = image_directory
        self._preferred_names = preferred_names
        self._resolved_paths: set[str] = set()
        self._paths_by_stem: dict[str, list[str]] = {}
        self._listed_directories: set[str] = set()

    def resolve_path(self, file_name: str, location: str) -> str:
        if not self._resolved_paths and not self._find_paths(self._image_directory, file_name):
            self._image_directory = self._select_subdirectory(file_name, location)
        paths = self._find_paths(self._image_directory, file_name)
        if not paths:
            raise InputError(f"{location}: {file_name!r} is not in {self._image_directory}")
        if len(paths) > 1:
            raise InputError(
                f"{location}: {file_name!r} matches several files in {self._image_directory}; add its extension"
            )
        if paths[0] in self._resolved_paths:
            raise InputError(f"{location}: {file_name!r} is listed twice; list each image once")
        self._resolved_paths.add(paths[0])
        return paths[0]

    def _select_subdirectory(self, file_name: str, location: str) -> Path:
        subdirectories = {
            entry.name: entry
            for entry in list_visible_entries(self._image_directory)
            if entry.is_dir() and self._find_paths(entry, file_name)
        }
        names = [name for name in self._preferred_names if name in subdirectories][:1] or list(subdirectories)
        if len(names) > 1:
            raise InputError(
                f"{location}: {file_name!r} is in the subdirectories {' and '.join(names[:2])} of"
                f" {self._image_directory}; set `source` to one of them and `labels` to the CSV"
            )
        return subdirectories[names[0]] if names else self._image_directory

    def _find_paths(self, directory: Path, file_name: str) -> list[str]:
        path = os.path.join(directory, file_name.replace("\\", "/"))
        if os.path.isfile(path):
            return [path]
        # One listing is faster than testing every extension of every name.
        parent = os.path.dirname(path)
        if parent not in self._listed_directories and os.path.isdir(parent):
            self._listed_directories.add(parent)
            for name in filter(has_image_extension, os.listdir(parent)):
                entry_path = os.path.join(parent, name)
                self._paths_by_stem.setdefault(os.path.splitext(entry_path)[0], []).append(entry_path)
        return self._paths_by_stem.get(path, [])
