"""Combined read access to the output directories of several runs."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from analysis.results.run_agreement import check_agreement
from analysis.storage.errors import ResultsError
from analysis.storage.image_codec import decode_images
from analysis.storage.manifest import Manifest
from analysis.storage.migrations import correct_white_box
from analysis.storage.output_directory import Location, OutputDirectory
from analysis.storage.progress import Progress, measure_progress
from analysis.storage.schema import HAS_PIXELS


class RunCollection:
    """One or more output directories that are read as one. Iteration yields (directory, manifest) pairs.

    Args:
        locations: Paths or S3 URIs. Duplicates are ignored.

    Raises:
        ResultsError: `locations` is empty, a manifest cannot be read, or the runs are inconsistent.
    """

    def __init__(self, locations: Sequence[Location]) -> None:
        if not locations:
            raise ResultsError("at least one output directory is required")
        directories_by_location = {directory.location: directory for directory in map(OutputDirectory, locations)}
        self.directories = list(directories_by_location.values())
        self.manifests = [directory.read_manifest() for directory in self.directories]
        if len(self.directories) > 1:
            check_agreement(self.directories, self.manifests)

    def __iter__(self) -> Iterator[tuple[OutputDirectory, Manifest]]:
        return zip(self.directories, self.manifests, strict=True)

    def _sort_runs(self) -> list[tuple[OutputDirectory, Manifest]]:
        return sorted(self, key=lambda run: run[0].location)

    def read_table(
        self,
        table_name: str,
        columns: Sequence[str] | None = None,
        row_filter: ds.Expression | None = None,
        dictionary_columns: Sequence[str] = (),
    ) -> pa.Table:
        """Return the concatenated tables of all runs. The arguments are those of `OutputDirectory.read_table`.

        A row that two runs share appears twice. The row order does not depend on the order of `locations`.
        """
        tables = []
        for directory, manifest in self._sort_runs():
            table = directory.read_table(table_name, columns, row_filter, dictionary_columns=dictionary_columns)
            tables.append(correct_white_box(table, directory, manifest))
        return pa.concat_tables(tables)

    def iterate_images(
        self, table_name: str, key_column: str, keys: Collection[Any]
    ) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield (key, float image) for each stored image whose `key_column` is in `keys`.

        If several runs have a key, the image of the run that is first in `read_table` is yielded last.
        """
        for directory, _ in reversed(self._sort_runs()):
            for rows in directory.iterate_matching_rows(table_name, key_column, keys):
                rows = rows.filter(HAS_PIXELS)
                yield from zip(rows[key_column].to_pylist(), decode_images(rows), strict=True)

    def has_images(self, table_name: str, key_column: str, keys: Collection[Any]) -> np.ndarray:
        """Return a mask of the `keys` whose image is stored. See `store_images`; `images/` may also be moved."""
        stored_keys = self.read_table(table_name, [key_column], HAS_PIXELS)[0]
        is_stored: np.ndarray = pc.is_in(pa.array(keys, stored_keys.type), stored_keys).to_numpy(zero_copy_only=False)
        return is_stored

    def measure_progress(self) -> Progress:
        """Return the counts of stored and missing rows and verdicts, summed over the runs."""
        runs = [measure_progress(directory, manifest) for directory, manifest in self]
        return Progress(
            row_count=sum(run.row_count for run in runs),
            verdict_count=sum(run.verdict_count for run in runs),
            missing_row_count=sum(run.missing_row_count for run in runs),
            missing_verdict_count=sum(run.missing_verdict_count for run in runs),
        )
