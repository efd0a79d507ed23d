"""The output of `advsweep rank`."""

import math
from typing import Any

from rich import box
from rich.table import Table

from analysis.metrics.ranking import Ranking
from analysis.results.rates import OUTCOMES
from sweep.console.output import create_console

_THREAT_MODEL_COLUMNS = ("norm", "epsilon", "goal", "levels")


def print_ranking(ranking: Ranking, max_cell_count: int) -> None:
    """Print the first `max_cell_count` cells of `ranking`, and whether its winner is confirmed."""
    cells = ranking.table
    is_rate = ranking.metric in OUTCOMES
    metric_name = f"{ranking.metric} %" if is_rate else f"median {ranking.metric}"
    varying_columns = [name for name in ("source", "goal") if cells[name].nunique() > 1]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("rank", "attack", *varying_columns):
        table.add_column(heading, overflow="fold")
    for heading in ("selection", "confirmation", "winner minus cell"):
        table.add_column(heading, justify="right", overflow="fold")
    for cell in cells.head(max_cell_count).to_dict("records"):
        table.add_row(
            str(cell["rank"]),
            f"{cell['title']}*" if cell["white_box"] else cell["title"],
            *(str(cell[name]) for name in varying_columns),
            _format_value(cell["selection"], is_rate),
            _format_interval(cell, "confirmation", is_rate),
            _format_interval(cell, "difference", is_rate) if cell["rank"] > 1 else "",
        )

    console = create_console()
    console.print(f"{metric_name} on {', '.join(ranking.victims) or 'the source of each cell'}", style="bold")
    console.print(table)
    if cells["white_box"].head(max_cell_count).any():
        console.print("* white-box.")
    if len(cells) > max_cell_count:
        console.print(f"Showing {max_cell_count:,} of {len(cells):,} cells.")
    console.print(
        f"The order is from {len(ranking.selection_indices):,} images. The 95% intervals are from"
        f" {len(ranking.confirmation_indices):,} other images."
    )
    if ranking.excluded_row_count:
        console.print(
            f"Rows excluded because another cell lacks or does not count them: {ranking.excluded_row_count:,}"
        )
    differing_names = [name for name in _THREAT_MODEL_COLUMNS if cells[name].nunique(dropna=False) > 1]
    if differing_names:
        console.print(
            f"The cells differ in {', '.join(differing_names)}, so the order also reflects their threat models. Select"
            f" one with a filter, as in {differing_names[0]}=VALUE."
        )
    tied_count = int((cells["selection"] == cells["selection"][0]).sum())
    if tied_count > 1:
        console.print(f"The first {tied_count:,} cells tie on the selection images, so their order is arbitrary.")
    if ranking.is_confirmed:
        console.print("Confirmed: the winner beats every other cell.")
    else:
        beaten_count = int(cells["is_beaten"].sum())
        console.print(f"Not confirmed: the winner beats {beaten_count:,} of the {len(cells) - 1:,} other cells.")


def _format_interval(cell: dict[Any, Any], name: str, is_rate: bool) -> str:
    value, lower, upper = (_format_value(cell[name + suffix], is_rate) for suffix in ("", "_low", "_high"))
    return f"{value} [{lower}, {upper}]"


def _format_value(value: float, is_rate: bool) -> str:
    if math.isnan(value):
        return "-"
    return f"{100 * value:.1f}" if is_rate else f"{value:.4g}"
