"""The settings of a table's cells, and which of them vary."""

import json
from collections import defaultdict
from typing import Any

import pandas as pd

# The settings that are preferred as the x-axis of a curve, in order. A title shows them unless they are zero.
PRIMARY_SETTINGS = ("kappa", "epsilon", "beta")
# The settings that a step size can be derived from.
STEP_SIZE_INPUTS = ("epsilon", "steps")
# The settings that a sweep adds for some methods. A title shows them only if no other setting distinguishes two cells.
AUTOMATIC_SETTINGS = ("reference_pool",)

SettingsByCell = dict[Any, dict[str, Any]]


def parse_cell_settings(table: pd.DataFrame) -> SettingsByCell:
    """Return the attack settings, `seed` and `levels` for each `cell_id` in `table`."""
    cells = table.drop_duplicates("cell_id")
    settings_by_cell = {}
    for cell in cells[["cell_id", "settings", "seed", "levels"]].to_dict("records"):
        levels = None if pd.isna(cell["levels"]) else int(cell["levels"])
        settings_by_cell[cell["cell_id"]] = json.loads(cell["settings"]) | {"seed": cell["seed"], "levels": levels}

    # By default, a sweep quantizes only the epsilons that are multiples of 1/255. That must not split their curve.
    unquantized_settings = set(cells.loc[cells["levels"].isna(), "settings"])
    if unquantized_settings and "effective_epsilon" in cells:
        is_lossless = (cells["levels"] == 256) & (cells["norm"] == "linf")
        is_lossless &= cells["effective_epsilon"] == cells["epsilon"]
        for cell_id in cells.loc[is_lossless & ~cells["settings"].isin(unquantized_settings), "cell_id"]:
            settings_by_cell[cell_id]["levels"] = None
    return settings_by_cell


def list_setting_names(settings_by_cell: SettingsByCell) -> list[str]:
    """Return the names of all settings, in order of first occurrence."""
    return list(dict.fromkeys(name for settings in settings_by_cell.values() for name in settings))


def find_varying_settings(settings_by_cell: SettingsByCell) -> set[str]:
    """Return the names of the settings that differ between cells, except `AUTOMATIC_SETTINGS` that follow from them."""
    names = {
        name for name in list_setting_names(settings_by_cell) if count_distinct_cells(settings_by_cell, {name}) > 1
    }
    for name in names.intersection(AUTOMATIC_SETTINGS):
        chosen_names = names.difference(AUTOMATIC_SETTINGS)
        chosen_count = count_distinct_cells(settings_by_cell, chosen_names)
        if count_distinct_cells(settings_by_cell, chosen_names | {name}) == chosen_count:
            names.remove(name)
    return names


def count_distinct_cells(settings_by_cell: SettingsByCell, names: set[str]) -> int:
    """Return the number of distinct combinations of values of the settings `names`."""
    return len({tuple(str(settings.get(name)) for name in names) for settings in settings_by_cell.values()})


def is_step_size_derived(settings_by_cell: SettingsByCell, input_name: str) -> bool:
    """Return whether `step_size * steps / epsilon` is constant where only `input_name` and `step_size` vary."""
    ratios_by_group = defaultdict(set)
    for settings in settings_by_cell.values():
        if settings.get("epsilon") and settings.get("steps") and settings.get("step_size") is not None:
            group_key = str([value for name, value in settings.items() if name not in ("step_size", input_name)])
            ratio = settings["step_size"] * settings["steps"] / settings["epsilon"]
            ratios_by_group[group_key].add(f"{ratio:.9g}")
    return bool(ratios_by_group) and all(len(ratios) == 1 for ratios in ratios_by_group.values())
