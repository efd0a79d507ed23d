"""Paired comparison of two runs, whose attacks, settings or models may differ."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from analysis.metrics.attack_properties import get_distance_norm
from analysis.metrics.cell_settings import AUTOMATIC_SETTINGS, parse_cell_settings
from analysis.metrics.comparison import (
    SIDES,
    check_goals,
    compute_paired_columns,
    get_pairable_verdicts,
    join_verdict_pairs,
)
from analysis.metrics.titles import create_attack_titles, create_cell_titles
from analysis.metrics.validation import check_outcome
from analysis.results.cell_keys import sort_by_cell
from analysis.results.results import Results
from analysis.storage.errors import ResultsError
from analysis.storage.schema import DISTANCE_COLUMNS

_MAX_LISTED_ITEM_COUNT = 3

_Attributes = dict[str, str]


def compare_runs(first: Results, second: Results, outcome: str = "success") -> pd.DataFrame:
    """Compare the corresponding cells of two runs, on the rows that are counted in both.

    Two cells correspond if they agree in attack, source, goal and every setting, except for those in which the runs
    have no common value. This is decided separately for each attack that both runs have. Victims correspond by name,
    and two different sources correspond to each other.

    Args:
        first: The results of one run, or a subset of them.
        second: The results of the other run, which must have the same image at each shared index.
        outcome: `success`, `hit_target` or `fooled`.

    Returns:
        One row for each pair of cells and victim, with the rates `first` and `second`, their `difference` (first minus
        second) and its interval, and the mean distances in the first cell's `distance_norm` over the rows on which
        `both` succeed. A label that differs has the form `a vs b`. `attrs["notes"]` lists what was not compared,
        the unfinished runs, and the models whose weights differ.

    Raises:
        ResultsError: The images differ, the correspondence is ambiguous, or the runs have no row to compare.
    """
    check_outcome(outcome)
    _check_images(first, second)
    pairs = _pair_cells(first, second)
    labels = _label_pairs(first, second, pairs, outcome)
    tables = []
    for first_victim, second_victim, victim_pairs in _pair_victims(first, second, pairs):
        rows = join_verdict_pairs(
            get_pairable_verdicts(first.tables, first_victim, *DISTANCE_COLUMNS),
            get_pairable_verdicts(second.tables, second_victim, *DISTANCE_COLUMNS),
            victim_pairs,
        )
        columns = compute_paired_columns(rows, outcome, len(pairs))
        table = labels.assign(victim=_join_labels(first_victim, second_victim), **columns)
        tables.append(table[table["counted"] > 0])
    if not sum(map(len, tables)):
        raise ResultsError("the corresponding cells of the two runs have no victim and counted image in common")

    table = _select_distances(pd.concat(tables).sort_index(kind="stable").reset_index(drop=True))
    table.attrs["outcome"] = outcome
    table.attrs["notes"] = list(_iterate_notes(first, second, table))
    return table


def _check_images(first: Results, second: Results) -> None:
    first_inputs, second_inputs = (
        results.runs.read_table("inputs", ["index", "label", "digest"]).to_pandas() for results in (first, second)
    )
    inputs = first_inputs.merge(second_inputs, on="index")
    differs = (inputs["digest_x"] != inputs["digest_y"]) | (inputs["label_x"] != inputs["label_y"])
    if differs.any():
        raise ResultsError(
            f"{differs.sum():,} of {len(inputs):,} shared image indices, such as {inputs['index'][differs].min()}, have"
            " different pixels or labels in the two runs; a paired comparison requires the same `data` settings"
        )


def _describe_cells(cells: pd.DataFrame) -> dict[int, _Attributes]:
    """Return the attack, source, goal and settings of each cell, by cell index in display order."""
    cells = sort_by_cell(cells.assign(cell_index=cells.index))
    settings_by_cell = parse_cell_settings(cells)
    attributes_by_cell = {}
    for cell in cells.to_dict("records"):
        values = settings_by_cell[cell["cell_id"]] | {name: cell[name] for name in ("attack", "source", "goal")}
        # An attack with a fixed norm has it as a column only.
        values["norm"] = None if pd.isna(cell["norm"]) else cell["norm"]
        attributes = {name: json.dumps(value) for name, value in values.items() if value is not None}
        attributes_by_cell[cell["cell_index"]] = attributes
    return attributes_by_cell


def _group_cells(attributes_by_cell: dict[int, _Attributes], names: list[str]) -> dict[tuple[Any, ...], list[int]]:
    groups = defaultdict(list)
    for cell_index, attributes in attributes_by_cell.items():
        groups[tuple(map(attributes.get, names))].append(cell_index)
    return groups


def _pair_cells(first: Results, second: Results) -> pd.DataFrame:
    """Return `pair_index`, `first_cell_index` and `second_cell_index`. One cell may be the baseline of several."""
    sides = [_describe_cells(results.tables.cells) for results in (first, second)]
    first_groups, second_groups = (_group_cells(side, ["attack"]) for side in sides)
    # A value that one attack has in both runs must not separate the cells of another attack.
    attack_sides = [
        [{index: sides[0][index] for index in indices}, {index: sides[1][index] for index in second_groups[key]}]
        for key, indices in first_groups.items()
        if key in second_groups
    ]
    records = [pair for candidates in attack_sides or [sides] for pair in _iterate_cell_pairs(candidates)]
    if not records:
        raise ResultsError("no cell of the first run corresponds to a cell of the second; select one cell in each run")
    pairs = pd.DataFrame(records, columns=["first_cell_index", "second_cell_index"])
    return pairs.assign(pair_index=pairs.index)


def _iterate_cell_pairs(sides: list[dict[int, _Attributes]]) -> Iterator[tuple[int, int]]:
    all_names = sorted({name for side in sides for attributes in side.values() for name in attributes})
    # These settings follow from others by default. They identify a cell only where nothing else distinguishes it.
    for derived_name in ("step_size", "levels", *AUTOMATIC_SETTINGS):
        other_names = [name for name in all_names if name != derived_name]
        if all(len(_group_cells(side, other_names)) == len(side) for side in sides):
            all_names = other_names
    key_names = [name for name in all_names if _group_cells(sides[0], [name]).keys() & _group_cells(sides[1], [name])]

    first_groups, second_groups = (_group_cells(side, key_names) for side in sides)
    for key, first_indices in first_groups.items():
        second_indices = second_groups.get(key, [])
        if len(first_indices) > 1 and len(second_indices) > 1:
            names = [name for name in all_names if len({sides[0][index].get(name) for index in first_indices}) > 1]
            raise ResultsError(
                f"{len(first_indices)} cells of the first run each correspond to {len(second_indices)} cells of the"
                f" second, because the runs have no common value of {', '.join(names)}; select one value in either run"
            )
        yield from itertools.product(first_indices, second_indices)


def _label_pairs(first: Results, second: Results, pairs: pd.DataFrame, outcome: str) -> pd.DataFrame:
    first_cells = first.tables.cells.iloc[pairs["first_cell_index"]]
    second_cells = second.tables.cells.iloc[pairs["second_cell_index"]]
    for first_goal, second_goal in zip(first_cells["goal"], second_cells["goal"], strict=True):
        check_goals(first_goal, second_goal, outcome)
    # The titles are created together, so that they show the settings in which the runs differ.
    titles = create_attack_titles(pd.concat([first_cells, second_cells]))
    return pd.DataFrame(
        {
            "first_cell_id": first_cells["cell_id"].tolist(),
            "second_cell_id": second_cells["cell_id"].tolist(),
            "attack": list(map(_join_labels, titles[: len(pairs)], titles[len(pairs) :])),
            **{name: list(map(_join_labels, first_cells[name], second_cells[name])) for name in ("source", "goal")},
            "distance_norm": first_cells["norm"].map(get_distance_norm).tolist(),
        }
    )


def _join_labels(first_label: str, second_label: str) -> str:
    return first_label if first_label == second_label else f"{first_label} vs {second_label}"


def _pair_victims(first: Results, second: Results, pairs: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield the two victims and the `pairs` that are compared on them."""
    first_sources = first.tables.cells["source"].to_numpy()[pairs["first_cell_index"]]
    second_sources = second.tables.cells["source"].to_numpy()[pairs["second_cell_index"]]
    for (first_source, second_source), source_pairs in pairs.groupby([first_sources, second_sources]):
        if first_source != second_source and first_source in first.victims and second_source in second.victims:
            yield str(first_source), str(second_source), source_pairs
    for victim in first.victims:
        if victim in second.victims:
            yield victim, victim, pairs


def _select_distances(table: pd.DataFrame) -> pd.DataFrame:
    """Replace the mean distances in every norm with those in each row's `distance_norm`."""
    norms = table.pop("distance_norm")
    table["distance_norm"] = norms
    for side in SIDES:
        distances = [table.pop(f"{side}_{norm}") for norm in DISTANCE_COLUMNS]
        table[f"{side}_distance"] = np.select([norms == norm for norm in DISTANCE_COLUMNS], distances)
    return table


def _iterate_notes(first: Results, second: Results, table: pd.DataFrame) -> Iterator[str]:
    for side, results, other_results in (("first", first, second), ("second", second, first)):
        if not results.runs.measure_progress().is_complete:
            yield f"The {side} run is unfinished, so n may differ between cells."
        cells = results.tables.cells
        titles = create_cell_titles(cells)
        cell_ids = cells.loc[~cells["cell_id"].isin(table[f"{side}_cell_id"]), "cell_id"]
        if len(cell_ids):
            yield f"Cells of the {side} run that were not compared: {_format_items([titles[key] for key in cell_ids])}."
        if victims := [victim for victim in results.victims if victim not in other_results.victims]:
            yield f"Victims of the {side} run only: {_format_items(victims)}."
        if image_count := len(np.setdiff1d(results.tables.examples["index"], other_results.tables.examples["index"])):
            yield f"Images of the {side} run only, which are excluded: {image_count:,}."
    first_digests, second_digests = (
        {name: group.digest for manifest in results.runs.manifests for name, group in manifest.groups.items()}
        for results in (first, second)
    )
    if names := [name for name, digest in first_digests.items() if second_digests.get(name, digest) != digest]:
        yield f"These names refer to different models in the two runs: {_format_items(names)}."


def _format_items(items: list[str]) -> str:
    remaining_count = len(items) - _MAX_LISTED_ITEM_COUNT
    return "; ".join(items[:_MAX_LISTED_ITEM_COUNT]) + (
        f"; and {remaining_count:,} more" if remaining_count > 0 else ""
    )
