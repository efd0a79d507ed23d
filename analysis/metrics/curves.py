"""Rates arranged as curves. A curve consists of cells that differ in one setting only."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from analysis.metrics.cell_settings import (
    PRIMARY_SETTINGS,
    STEP_SIZE_INPUTS,
    find_varying_settings,
    is_step_size_derived,
    list_setting_names,
    parse_cell_settings,
)
from analysis.metrics.short_names import ShortNames
from analysis.metrics.titles import find_non_default_settings, format_settings
from analysis.results.natural_order import rank_model_names
from analysis.storage.errors import ResultsError


@dataclass(frozen=True)
class Curve:
    """The rates of one attack, source and goal as a function of one setting.

    Attributes:
        title: The attack, source and goal, and the settings that distinguish the curve from the others.
        axis: The name of the setting, or `relative_kappa`.
        rows: Rows of `Results.rates`, with the value of `axis` in the column `x`. They are sorted by victim
            (white-box victims first) and then by `x`.
    """

    title: str
    axis: str
    rows: pd.DataFrame

    @property
    def targeted(self) -> bool:
        """Whether the goal has a target class."""
        return bool(self.rows["goal"].iloc[0] != "untargeted")

    @property
    def has_several_points(self) -> bool:
        """Whether `axis` has more than one value."""
        return self.rows["x"].nunique() > 1

    def shorten_names(self, names: ShortNames) -> "Curve":
        """Return a copy with short model names in its title and rows.

        Args:
            names: Includes the source and the victims.
        """
        source = self.rows["source"].iloc[0]
        title = self.title.replace(f" from {source}, goal ", f" from {names.short_by_name[source]}, goal ")
        return Curve(title, self.axis, names.shorten_frame(self.rows))


def curves(rates: pd.DataFrame, axis: str | None = None) -> list[Curve]:
    """Split `rates` into curves, without pooling any cells.

    An unbounded cell is a check of the attack, so it is not joined to the curve of the other epsilons.

    Args:
        rates: Rows of `Results.rates`.
        axis: A numeric setting, or `relative_kappa`. Attacks without it are omitted. By default, a setting that varies.

    Raises:
        ResultsError: No attack has the numeric setting `axis`.
    """
    all_curves: list[Curve] = []
    for (attack_name, _), attack_rates in rates.groupby(["attack", "norm"], sort=False, dropna=False):
        all_curves += _iterate_attack_curves(str(attack_name), attack_rates, axis)
    all_curves.sort(key=lambda curve: bool(curve.rows["unbounded"].all()))
    if not all_curves and len(rates):
        setting_names = sorted(list_setting_names(parse_cell_settings(rates)))
        raise ResultsError(f"no attack has a numeric setting {axis!r}; the settings are {', '.join(setting_names)}")
    return all_curves


def _iterate_attack_curves(attack_name: str, rates: pd.DataFrame, axis: str | None) -> Iterator[Curve]:
    settings_by_cell = parse_cell_settings(rates)
    setting_names = list_setting_names(settings_by_cell)
    varying_names = find_varying_settings(settings_by_cell)
    non_default_names = find_non_default_settings(rates)
    numeric_names = [
        name
        for name in setting_names
        if all(type(settings.get(name)) in (int, float) for settings in settings_by_cell.values())
    ]
    axis = axis or _choose_axis(numeric_names, varying_names)
    axis_setting = "kappa" if axis == "relative_kappa" else axis
    if axis_setting not in numeric_names:
        return
    # A step size that is derived from the axis varies along the curve, and must not split it into single points.
    can_be_derived = axis_setting in STEP_SIZE_INPUTS and "step_size" in varying_names
    if can_be_derived and is_step_size_derived(settings_by_cell, axis_setting):
        varying_names.remove("step_size")
        non_default_names.discard("step_size")

    if axis == "relative_kappa":
        rates = rates.assign(x=rates[axis])
    else:
        rates = rates.assign(x=[settings_by_cell[cell_id][axis] for cell_id in rates["cell_id"]])
    primary_names = [name for name in PRIMARY_SETTINGS if any(cell.get(name) for cell in settings_by_cell.values())]
    title_names = {"norm", *primary_names, *varying_names, *non_default_names} - {axis_setting}
    displayed_names = [name for name in setting_names if name in title_names]
    suffixes = {cell_id: format_settings(settings, displayed_names) for cell_id, settings in settings_by_cell.items()}
    group_keys = [rates["cell_id"].map(suffixes), rates["source"], rates["goal"], rates["unbounded"]]
    for (suffix, source, goal, is_unbounded), rows in rates.groupby(group_keys, sort=False):
        rows = rows.sort_values(["white_box", "victim", "x"], ascending=[False, True, True], key=rank_model_names)
        qualifier = ", unbounded" if is_unbounded else ""
        yield Curve(f"{attack_name}{suffix} from {source}, goal {goal}{qualifier}", axis, rows)


def _choose_axis(numeric_names: list[str], varying_names: set[str]) -> str:
    """Prefer a varying setting, then the `PRIMARY_SETTINGS` in order."""
    ranks = {name: rank for rank, name in enumerate(PRIMARY_SETTINGS)}
    return min(numeric_names, key=lambda name: (name not in varying_names, ranks.get(name, len(ranks))))
