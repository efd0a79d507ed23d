"""The reader for Parquet files in the Hugging Face layout: an image column of {bytes, path}, and a label column."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from attacks.core.errors import InputError
from sweep.data.collection import ImageCollection
from sweep.data.columns import find_column, find_target_column
from sweep.data.decoding import decode_image
from sweep.data.settings import DataSettings

# Matches the end of stems such as test-00000-of-00002-3f2a9c, part-0-c000.snappy, shard0 and 0000.
_SHARD_SUFFIX_PATTERN = re.compile(r"((^|[-_.]|shard|part|batch|chunk)\d|[0-9a-f]{32}).*")
_MAX_LISTED_FILE_COUNT = 5
_RECORD_BATCH_SIZE = 32
# Threads request images slightly out of order.
_CACHED_BATCH_COUNT = 4
_READ_BUFFER_BYTES = 2**20


def read_parquet(path: Path, settings: DataSettings) -> ImageCollection:
    """Read the Parquet file at `path`. No `settings` apply.

    Raises:
        InputError: The file is unreadable, or lacks a required column.
    """
    return _read_shards([path])


def read_parquet_split(directory: Path, paths: Sequence[Path], split: str) -> ImageCollection:
    """Read the files that have the name of a split in their relative path.

    Args:
        directory: The directory of the dataset.
        paths: All Parquet files in `directory`, in sorted order.
        split: The name of the split.

    Raises:
        InputError: The matching files are not exactly one complete dataset, or one of them is invalid.
    """
    split_pattern = re.compile(rf"(^|[-./]){re.escape(split)}([-./]|$)")
    shard_paths = [path for path in paths if split_pattern.search(path.relative_to(directory).as_posix())]
    if not shard_paths:
        file_names = ", ".join(str(path.relative_to(directory)) for path in paths[:_MAX_LISTED_FILE_COUNT])
        raise InputError(
            f"{directory} has no Parquet files for the split {split!r}; set `split` to match one of {file_names}"
        )
    dataset_names = dict.fromkeys(
        str(path.parent.relative_to(directory) / _SHARD_SUFFIX_PATTERN.sub("", path.stem)) for path in shard_paths
    )
    if len(dataset_names) > 1:
        raise InputError(
            f"{directory} has {len(dataset_names)} datasets for the split {split!r} ({', '.join(dataset_names)});"
            " set `source` to the directory or file of one, or `split` to its full name"
        )
    shard_count_match = re.search(r"-of-(\d+)", shard_paths[0].name)
    if shard_count_match and int(shard_count_match[1]) != len(shard_paths):
        raise InputError(
            f"{shard_paths[0]} is one of {int(shard_count_match[1])} files, but {len(shard_paths)} are present"
        )
    return _read_shards(shard_paths)


def _read_shards(paths: Sequence[Path]) -> ImageCollection:
    try:
        schema = pq.read_schema(paths[0])
        image_column = find_column("image", ("image", "img"), schema.names, paths[0])
        label_column = find_column("label", ("label", "labels", "finelabel"), schema.names, paths[0])
        if not (image_column and label_column and _has_bytes_field(schema.field(image_column).type)):
            raise InputError(
                f"{paths[0]} requires an `image` column of {{bytes, path}} and a `label` column;"
                f" it has {', '.join(schema.names)}"
            )
        target_column = find_target_column(schema.names, paths[0])
        class_columns = [label_column, target_column] if target_column else [label_column]
        table = pa.concat_tables(pq.read_table(path, columns=class_columns) for path in paths)
        image_reader = _ImageColumnReader(paths, image_column)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read Parquet from {paths[0].parent}: {error}") from None
    class_names = _get_declared_class_names(schema, label_column)
    return ImageCollection(
        labels=table[label_column].to_numpy(),
        targets=table[target_column].to_numpy() if target_column else None,
        read_image=image_reader.read_image,
        locate_image=image_reader.locate_image,
        class_count=len(class_names) if class_names else None,
        class_names=class_names,
        is_encoded=True,
    )


def _has_bytes_field(column_type: pa.DataType) -> bool:
    return any(field.name == "bytes" for field in getattr(column_type, "fields", []))


def _get_declared_class_names(schema: pa.Schema, label_column: str) -> list[str] | None:
    """Return the names of the column's `ClassLabel` feature."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    class_names: list[str] | None = features.get(label_column, {}).get("names")
    return class_names or None


class _ImageColumnReader:
    """Decodes images by index. A row group is read in batches from its start, so ascending indices are fastest."""

    def __init__(self, paths: Sequence[Path], image_column: str) -> None:
        self._image_column = image_column
        self._row_groups: list[tuple[Path, int]] = []
        row_counts = []
        for path in paths:
            metadata = pq.read_metadata(path)
            for index_in_file in range(metadata.num_row_groups):
                self._row_groups.append((path, index_in_file))
                row_counts.append(metadata.row_group(index_in_file).num_rows)
        self._start_indices = np.cumsum([0, *row_counts])
        self._reset_stream()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_image_column", "_row_groups", "_start_indices")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # This opens no file. A worker's node may lack the data, which `read_image` then reports.
        vars(self).update(state)
        self._reset_stream()

    def _reset_stream(self) -> None:
        self._lock = Lock()
        # The keys are image indices.
        self._cached_batches: dict[range, pa.Array] = {}
        self._unread_indices = range(0)
        self._unread_batches: Iterator[pa.RecordBatch] = iter(())

    def locate_image(self, index: int) -> tuple[str, str]:
        group_index = self._find_row_group(index)
        path, index_in_file = self._row_groups[group_index]
        return str(path), f"{index_in_file} {index - self._start_indices[group_index]}"

    def read_image(self, index: int, channel_count: int) -> np.ndarray:
        path, _ = self._row_groups[self._find_row_group(index)]
        try:
            with self._lock:
                record = self._read_record(int(index))
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        file = io.BytesIO(record.get("bytes") or b"")
        return decode_image(file, channel_count, f"{index} of {path}", applies_exif_orientation=True)

    def _find_row_group(self, index: int) -> int:
        return int(np.searchsorted(self._start_indices, index, side="right")) - 1

    def _read_record(self, index: int) -> dict[str, Any]:
        while True:
            for indices, records in self._cached_batches.items():
                if index in indices:
                    return records[index - indices.start].as_py() or {}
            if index not in self._unread_indices:
                self._open_row_group(self._find_row_group(index))
            self._read_next_batch()

    def _open_row_group(self, group_index: int) -> None:
        path, index_in_file = self._row_groups[group_index]
        file = pq.ParquetFile(path, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        self._unread_batches = file.iter_batches(
            _RECORD_BATCH_SIZE, [index_in_file], [self._image_column], use_threads=False
        )
        self._unread_indices = range(self._start_indices[group_index], self._start_indices[group_index + 1])

    def _read_next_batch(self) -> None:
        batch = next(self._unread_batches, None)
        if batch is None:
            raise OSError("a row group has fewer rows than its metadata declares")
        self._cached_batches[self._unread_indices[: len(batch)]] = batch[0]
        self._unread_indices = self._unread_indices[len(batch) :]
        if len(self._cached_batches) > _CACHED_BATCH_COUNT:
            del self._cached_batches[next(iter(self._cached_batches))]
