"""The `Results` class, which presents stored results as pandas frames."""

import copy
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from analysis.results.filters import match_cells
from analysis.results.joined_tables import JoinedTables, read_joined_tables
from analysis.results.rates import compute_rates
from analysis.results.run_collection import RunCollection
from analysis.storage.errors import ResultsError
from analysis.storage.output_directory import Location


class Results:
    """The results of one or more runs. Create it with `load`. Tables and images are read on first use.

    Args:
        runs: The output directories and their typed manifests.
        unfiltered: Rates include the images that a victim misclassifies without a perturbation.

    Attributes:
        output_directory: The first output directory.
        is_subset: The object was returned by `where`.
        selected_indices: The image indices selected by `where`, or None for all.
    """

    def __init__(self, runs: RunCollection, unfiltered: bool) -> None:
        self.runs = runs
        self.output_directory = runs.directories[0]
        self.unfiltered = unfiltered
        self.is_subset = False
        self.selected_indices: set[int] | None = None

    def __repr__(self) -> str:
        return f"analysis.load({', '.join(repr(directory.location) for directory in self.runs.directories)})"

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The content of the first output directory's manifest.json."""
        return self.runs.manifests[0].to_dict()

    @cached_property
    def tables(self) -> JoinedTables:
        """The internal numeric form of the selected rows, from which the metrics are computed."""
        tables = read_joined_tables(self.runs, self.unfiltered)
        if not tables.verdicts_by_victim:
            raise ResultsError(f"{self.output_directory} contains no scored example; run `advsweep run` first")
        return tables

    @property
    def cells(self) -> pd.DataFrame:
        """One row for each cell (grid point)."""
        return self.tables.cells.copy()

    @property
    def victims(self) -> list[str]:
        """The sorted names of the victims that have verdicts."""
        return list(self.tables.verdicts_by_victim)

    @property
    def model_names(self) -> list[str]:
        """The names of the victims, the sources and the members of the sources."""
        cells = self.tables.cells
        members = [name for names in cells["members"] for name in names]
        return list(dict.fromkeys([*self.victims, *cells["source"], *members]))

    @cached_property
    def examples(self) -> pd.DataFrame:
        """One row for each cell, image and target."""
        return self._convert_to_frame(self.read_examples(), key_columns=["example_id"])

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        """One row for each example and victim."""
        row_filter = None
        if self.is_subset:
            example_ids = self.read_examples(["example_id"])[0].combine_chunks()
            row_filter = ds.field("victim").isin(self.victims) & ds.field("example_id").isin(example_ids)
        table = self.runs.read_table("verdicts", row_filter=row_filter)
        return self._convert_to_frame(table, key_columns=["example_id", "victim"])

    def where(
        self, *, indices: Collection[int] | None = None, victims: Collection[str] | None = None, **filters: Any
    ) -> "Results":
        """Return a subset of the results, as in `where(attack="ead", kappa=[10, 20])`.

        Args:
            indices: The image indices to keep. By default, all.
            victims: The victim name or names to keep. By default, all.
            **filters: For a cell column or attack setting, the value or list of values to keep.

        Raises:
            ResultsError: A victim, column or setting is unknown, or no row matches.
        """
        if isinstance(victims, str):
            victims = [victims]
        if unknown_victims := set(victims or ()).difference(self.victims):
            raise ResultsError(f"no victim {unknown_victims.pop()!r} exists; valid names: {', '.join(self.victims)}")
        subset = copy.copy(self)
        for cached_name in ("examples", "verdicts", "_rates"):
            vars(subset).pop(cached_name, None)
        subset.tables = self.tables.select_rows(match_cells(self.tables.cells, filters), indices, victims)
        subset.is_subset = True
        if indices is not None:
            subset.selected_indices = set(indices).intersection(self.selected_indices or indices)
        if not subset.victims:
            raise ResultsError(f"no stored row matches {filters or 'the given indices and victims'}")
        if indices is None and "_rates" in vars(self):
            # The rates of a cell and victim do not depend on the other cells and victims.
            is_selected = self._rates["cell_id"].isin(subset.tables.cells["cell_id"])
            is_selected &= self._rates["victim"].isin(subset.victims)
            vars(subset)["_rates"] = self._rates[is_selected].reset_index(drop=True)
        return subset

    def rates(self, pool_seeds: bool = False) -> pd.DataFrame:
        """Return success rates with 95% confidence intervals, and mean distances, for each cell and victim.

        Args:
            pool_seeds: Combine the cells that differ only in `seed` into one row.
        """
        return compute_rates(self.tables, pool_seeds=True) if pool_seeds else self._rates.copy()

    def images(self, example_ids: Iterable[str]) -> np.ndarray:
        """Return adversarial images, as floats in [0, 1] with shape (example_count, *image_shape).

        Args:
            example_ids: Values of `examples.example_id`, in output order.

        Raises:
            ResultsError: An example has no stored image.
        """
        return self._read_images("images", "example_id", list(example_ids))

    def inputs(self, indices: Iterable[int]) -> np.ndarray:
        """Return clean images, as floats in [0, 1] with shape (index_count, *image_shape).

        Args:
            indices: Dataset indices, in output order.

        Raises:
            ResultsError: An index has no stored image.
        """
        return self._read_images("inputs", "index", [int(index) for index in indices])

    def read_examples(self, columns: list[str] | None = None, row_filter: ds.Expression | None = None) -> pa.Table:
        """Return the selected examples as an Arrow table. An example that two runs share appears twice.

        Args:
            columns: The columns to read. By default, all.
            row_filter: An additional predicate that the rows must satisfy.
        """
        if self.is_subset:
            is_selected = ds.field("cell_id").isin(self.tables.cells["cell_id"].tolist())
            is_selected &= ds.field("index").isin(self.tables.examples["index"].unique())
            row_filter = is_selected if row_filter is None else is_selected & row_filter
        return self.runs.read_table("examples", columns, row_filter)

    @cached_property
    def _rates(self) -> pd.DataFrame:
        return compute_rates(self.tables)

    def _convert_to_frame(self, table: pa.Table, key_columns: list[str]) -> pd.DataFrame:
        frame: pd.DataFrame = table.to_pandas()
        # Only rows of different runs can be duplicates.
        return frame.drop_duplicates(key_columns, ignore_index=True) if len(self.runs.directories) > 1 else frame

    def _read_images(self, table_name: str, key_column: str, keys: list[Any]) -> np.ndarray:
        if not keys:
            return np.empty(0, np.float32)
        images_by_key = dict(self.runs.iterate_images(table_name, key_column, keys))
        if missing_keys := [key for key in keys if key not in images_by_key]:
            raise ResultsError(
                f"{table_name}/ has no {key_column} {missing_keys[0]}. A row with status failed, skipped or error may"
                " have no image, and `store_images` may have omitted it (see the column image_omitted); otherwise,"
                " restore the directory's files"
            )
        return np.stack([images_by_key[key] for key in keys])


def load(*outputs: Location | list[Location], unfiltered: bool | None = None) -> Results:
    """Open the results of one or more runs, which may be unfinished.

    Args:
        *outputs: Output directories, as local paths or S3 URIs, or lists of them.
        unfiltered: Include in the rates the images that a victim misclassifies without a perturbation, as the papers
            do. By default, the value of the `unfiltered` key in the runs' configs.

    Raises:
        ResultsError: A directory contains no readable results, or the runs are inconsistent.
    """
    locations: list[Location] = []
    for output in outputs:
        locations += output if isinstance(output, list) else [output]
    runs = RunCollection(locations)
    if unfiltered is None:
        configured_values = {bool(manifest.unfiltered) for manifest in runs.manifests}
        if len(configured_values) > 1:
            raise ResultsError("the runs have different values of `unfiltered`; pass unfiltered=True or False")
        unfiltered = configured_values.pop()
    return Results(runs, unfiltered)
