"""Titles that distinguish cells in tables, figures and messages."""

import json
from collections.abc import Collection
from typing import Any

import pandas as pd

from analysis.metrics.cell_settings import (
    AUTOMATIC_SETTINGS,
    PRIMARY_SETTINGS,
    STEP_SIZE_INPUTS,
    SettingsByCell,
    count_distinct_cells,
    find_varying_settings,
    is_step_size_derived,
    list_setting_names,
    parse_cell_settings,
)
from analysis.notation import format_number

# A title shows these settings whenever they vary.
_PROBLEM_SETTINGS = (*PRIMARY_SETTINGS, "norm", "seed", "levels")


def create_attack_titles(table: pd.DataFrame, omitted_settings: Collection[str] = ()) -> list[str]:
    """Return, for each row of `table`, its attack's name with its non-default and its distinguishing settings.

    Args:
        table: Has the columns of a cell. Without `non_default_settings`, only the distinguishing settings are shown.
        omitted_settings: The settings that no title shows.
    """
    titles = [""] * len(table)
    # The table may have no `cell_id` column, so each row is identified by its index.
    table = table.assign(cell_id=range(len(table))).reset_index(drop=True)
    for attack_name, rows in table.groupby("attack"):
        settings_by_row = parse_cell_settings(rows)
        setting_names = [name for name in list_setting_names(settings_by_row) if name not in omitted_settings]
        chosen_names = _choose_settings(settings_by_row, setting_names, find_non_default_settings(rows))
        for row_index, settings in settings_by_row.items():
            names = [
                name
                for name in setting_names
                if name in chosen_names or (name in PRIMARY_SETTINGS and settings.get(name))
            ]
            titles[row_index] = f"{attack_name}{format_settings(settings, names)}"
    if "epsilon" not in omitted_settings:
        for row_index in table.index[has_reduced_epsilon(table)]:
            titles[row_index] += f", effective epsilon {format_number(table['effective_epsilon'][row_index], 4)}"
    return titles


def find_non_default_settings(cells: pd.DataFrame) -> set[str]:
    """Return the settings that are not the default in some of `cells`, except the `AUTOMATIC_SETTINGS`."""
    if "non_default_settings" not in cells:
        return set()
    joined_names = cells["non_default_settings"].dropna().unique()
    return {name for names in joined_names for name in names.split(",")} - {"", *AUTOMATIC_SETTINGS}


def _choose_settings(settings_by_row: SettingsByCell, names: list[str], non_default_names: set[str]) -> set[str]:
    """Return the non-default settings, and all that vary if those do not distinguish the rows."""
    varying_names = find_varying_settings(settings_by_row)
    if "step_size" in varying_names and any(
        name in varying_names and is_step_size_derived(settings_by_row, name) for name in STEP_SIZE_INPUTS
    ):
        varying_names.remove("step_size")
        # A title that omits an input covers several step sizes.
        if varying_names.intersection(STEP_SIZE_INPUTS).difference(names):
            non_default_names = non_default_names - {"step_size"}
    chosen_names = (non_default_names | varying_names.intersection(_PROBLEM_SETTINGS)).intersection(names)
    all_names = chosen_names | varying_names.intersection(names)
    is_sufficient = count_distinct_cells(settings_by_row, chosen_names) == count_distinct_cells(
        settings_by_row, all_names
    )
    return chosen_names if is_sufficient else all_names


def create_cell_titles(cells: pd.DataFrame) -> dict[str, str]:
    """Return a title with the attack, settings, source and goal for each `cell_id` in `cells`."""
    rows = zip(cells["cell_id"], create_attack_titles(cells), cells["source"], cells["goal"], strict=True)
    return {cell_id: f"{attack_title} from {source}, goal {goal}" for cell_id, attack_title, source, goal in rows}


def has_reduced_epsilon(cells: pd.DataFrame) -> pd.Series:
    """Return, for each row of `cells`, whether quantization made its budget smaller than its epsilon."""
    if "effective_epsilon" not in cells:
        return pd.Series(False, cells.index)
    return cells["effective_epsilon"] < cells["epsilon"]


def format_settings(settings: dict[str, Any], names: list[str]) -> str:
    """Return the `settings` in `names` as a title suffix, such as ` (kappa 20, steps 100)`, or an empty string."""
    if not names:
        return ""
    return f" ({', '.join(f'{name} {_format_setting_value(settings.get(name))}' for name in names)})"


def _format_setting_value(value: object) -> str:
    if isinstance(value, float):
        return format_number(value)
    return value if isinstance(value, str) else json.dumps(value)
