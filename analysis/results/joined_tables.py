"""Cells, examples and verdicts as numeric frames that are joined by row index. All metrics are computed from them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from analysis.results.derived_columns import add_derived_columns
from analysis.results.id_matching import match_ids
from analysis.results.natural_order import sort_naturally
from analysis.results.run_collection import RunCollection
from analysis.storage.migrations import add_missing_settings
from analysis.storage.schema import CELL_COLUMNS, DISTANCE_COLUMNS

# The stored example columns that are loaded, with their in-memory types.
_EXAMPLE_COLUMN_TYPES = {
    **dict.fromkeys(("index", "label", "target"), pa.int32()),
    **dict.fromkeys((*DISTANCE_COLUMNS, "clean_margin", "c", "forward_passes", "backward_passes"), pa.float32()),
    "gradient_vanished": pa.bool_(),
}
_VERDICT_FLAG_COLUMNS = ("white_box", "counted", "fooled", "hit_target", "error")


@dataclass(frozen=True)
class JoinedTables:
    """The deduplicated rows of one or more runs. Every frame has a default range index.

    Attributes:
        cells: The `CELL_COLUMNS` and the `DERIVED_CELL_COLUMNS`.
        examples: The numeric stored columns (`target` is -1 if untargeted), `cell_index` (a row of `cells`), the
            categorical `stage`, and `skipped` and `source_success`, which encode `status`.
        verdicts_by_victim: The boolean stored columns, `example_index` (a row of `examples`), `is_correct` (on the
            clean image), and `success` (`hit_target` if the example has a target, otherwise `fooled`).
    """

    cells: pd.DataFrame
    examples: pd.DataFrame
    verdicts_by_victim: dict[str, pd.DataFrame]

    def join_verdicts(self, victim: str, *example_columns: str) -> pd.DataFrame:
        """Return the verdicts of `victim`, with `cell_index`, `index` and `example_columns` of their examples."""
        verdicts = self.verdicts_by_victim[victim]
        example_indices = verdicts["example_index"].to_numpy()
        joined_columns = {
            name: self.examples[name].to_numpy()[example_indices] for name in ("cell_index", "index", *example_columns)
        }
        return pd.DataFrame({name: verdicts[name] for name in verdicts} | joined_columns, copy=False)

    def iterate_source_verdicts(self, *example_columns: str) -> Iterator[pd.DataFrame]:
        """Yield, for each source that is also a victim, `join_verdicts` restricted to the source's own examples."""
        for source, cells in self.cells.groupby("source"):
            if source in self.verdicts_by_victim:
                verdicts = self.join_verdicts(str(source), *example_columns)
                yield verdicts[verdicts["cell_index"].isin(cells.index)]

    def select_rows(
        self, cell_mask: np.ndarray, image_indices: Collection[int] | None, victims: Collection[str] | None
    ) -> "JoinedTables":
        """Return the rows of the cells in `cell_mask` for `image_indices` and `victims`, where None selects all.

        Cells and victims without remaining rows are dropped, and the row indices are renumbered.
        """
        is_selected = cell_mask[self.examples["cell_index"].to_numpy()]
        if image_indices is not None:
            is_selected &= np.isin(self.examples["index"], list(image_indices))
        examples = self.examples[is_selected].reset_index(drop=True)
        cell_indices = np.unique(examples["cell_index"])
        examples["cell_index"] = cell_indices.searchsorted(examples["cell_index"])

        new_example_indices = is_selected.cumsum() - 1
        verdicts_by_victim = {}
        for victim, verdicts in self.verdicts_by_victim.items():
            if victims is not None and victim not in victims:
                continue
            verdicts = verdicts[is_selected[verdicts["example_index"]]].reset_index(drop=True)
            if len(verdicts):
                example_indices = new_example_indices[verdicts["example_index"]]
                verdicts_by_victim[victim] = verdicts.assign(example_index=example_indices)
        return JoinedTables(self.cells.iloc[cell_indices].reset_index(drop=True), examples, verdicts_by_victim)


def read_joined_tables(runs: RunCollection, unfiltered: bool) -> JoinedTables:
    """Read and join the tables of `runs`. If `unfiltered`, `counted` includes images that a victim misclassifies."""
    # A sweep writes verdicts last. Reading them first ensures that each has its example, even during a run.
    verdict_columns = ["example_id", "victim", "clean_prediction", *_VERDICT_FLAG_COLUMNS]
    verdict_table = runs.read_table("verdicts", verdict_columns, dictionary_columns=["victim"])
    example_columns = ["example_id", "cell_id", "status", "stage", *_EXAMPLE_COLUMN_TYPES]
    example_table = runs.read_table("examples", example_columns, dictionary_columns=["cell_id", "status", "stage"])
    is_first_occurrence, example_indices = match_ids(example_table["example_id"], verdict_table["example_id"])

    # Each table is released as early as possible to limit the peak memory.
    example_table = example_table.drop_columns("example_id")
    verdict_table = verdict_table.drop_columns("example_id")
    if not is_first_occurrence.all():
        example_table = example_table.filter(is_first_occurrence)
    examples, cell_ids = _convert_examples(example_table)
    del example_table

    cells = add_derived_columns(_read_cells(runs, cell_ids), examples, runs)
    return JoinedTables(cells, examples, _split_verdicts(verdict_table, example_indices, examples, unfiltered))


def _convert_examples(table: pa.Table) -> tuple[pd.DataFrame, list[str]]:
    """Return the `examples` frame, and the cell identifier for each value of its `cell_index`."""
    cell_ids = table["cell_id"].to_pandas().array.remove_unused_categories()
    statuses = table["status"].to_pandas().array
    arrays = {name: table[name].cast(column_type, safe=False) for name, column_type in _EXAMPLE_COLUMN_TYPES.items()}
    arrays["target"] = arrays["target"].fill_null(-1)
    columns = {name: array.to_numpy() for name, array in arrays.items()}
    columns["cell_index"] = cell_ids.codes.astype(np.int32)
    columns["stage"] = table["stage"].to_pandas().array
    columns["skipped"] = statuses == "skipped"
    columns["source_success"] = statuses == "success"
    return pd.DataFrame(columns, copy=False), list(cell_ids.categories)


def _read_cells(runs: RunCollection, cell_ids: list[str]) -> pd.DataFrame:
    """Return the `CELL_COLUMNS` of `cell_ids`, in that order, from the first stored row of each cell."""
    missing_ids = set(cell_ids)
    tables = [pa.schema(CELL_COLUMNS).empty_table()]
    for directory in runs.directories:
        for part in directory.list_parts("examples"):
            if not missing_ids:
                break
            id_table = directory.read_table("examples", ["cell_id"], parts=[part], dictionary_columns=["cell_id"])
            stored_ids = id_table[0].to_pandas()
            new_ids = stored_ids[stored_ids.isin(missing_ids)].drop_duplicates()
            if len(new_ids):
                table = directory.read_table("examples", list(CELL_COLUMNS), parts=[part])
                tables.append(table.take(new_ids.index.to_numpy()))
                missing_ids -= set(new_ids)
    cells: pd.DataFrame = pa.concat_tables(tables).to_pandas()
    cells["settings"] = list(map(add_missing_settings, cells["attack"], cells["settings"]))
    return cells.set_index("cell_id").loc[cell_ids].reset_index()


def _split_verdicts(
    table: pa.Table, example_indices: np.ndarray, examples: pd.DataFrame, unfiltered: bool
) -> dict[str, pd.DataFrame]:
    """Return `verdicts_by_victim`. `example_indices` has the row of `examples` for each verdict, or -1."""
    victims = table["victim"].to_pandas().array
    flags = {name: table[name].fill_null(False).to_numpy() for name in _VERDICT_FLAG_COLUMNS}
    clean_predictions = table["clean_prediction"].fill_null(-1).cast(pa.int32()).to_numpy()
    order = victims.codes.argsort(kind="stable")
    victim_codes = np.arange(len(victims.categories), dtype=victims.codes.dtype)
    end_offsets = victims.codes[order].searchsorted(victim_codes, "right")

    verdicts_by_victim = {}
    for victim, verdict_indices in zip(victims.categories, np.split(order, end_offsets[:-1]), strict=False):
        # The assignment is in reverse order, so each example keeps its first verdict. The extra last element
        # receives the verdicts without an example.
        verdict_by_example = np.full(len(examples) + 1, -1)
        verdict_by_example[example_indices[verdict_indices[::-1]]] = verdict_indices[::-1]
        scored_indices = np.flatnonzero(verdict_by_example[:-1] >= 0)
        verdict_indices = verdict_by_example[scored_indices]

        columns = {"example_index": scored_indices.astype(np.int32)}
        columns |= {name: values[verdict_indices] for name, values in flags.items()}
        columns["is_correct"] = clean_predictions[verdict_indices] == examples["label"].to_numpy()[scored_indices]
        is_untargeted = examples["target"].to_numpy()[scored_indices] < 0
        columns["success"] = np.where(is_untargeted, columns["fooled"], columns["hit_target"])
        if unfiltered:
            columns["counted"] = ~(columns["error"] | examples["skipped"].to_numpy()[scored_indices])
        verdicts_by_victim[victim] = pd.DataFrame(columns, copy=False)
    return {victim: verdicts_by_victim[victim] for victim in sort_naturally(verdicts_by_victim)}
