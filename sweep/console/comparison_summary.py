"""The tables of `advsweep compare`."""

import pandas as pd
from rich import box
from rich.table import Table

from analysis.results.rates import OUTCOME_NAMES
from analysis.tables import format_percentage, readable, to_latex
from sweep.console.output import create_console

_LABEL_COLUMNS = ("attack", "source", "goal")


def format_comparison_latex(comparison: pd.DataFrame) -> str:
    """Return the rates in the result of `analysis.compare_runs` as LaTeX. A label that all rows share is a note."""
    varying_names = [name for name in _LABEL_COLUMNS if comparison[name].nunique() > 1]
    notes = [
        f"{name.capitalize()}: {comparison[name].iloc[0]}." for name in _LABEL_COLUMNS if name not in varying_names
    ]
    table = comparison[varying_names].assign(**_format_rate_columns(comparison))
    table.attrs["notes"] = [*notes, _create_legend(comparison), *comparison.attrs["notes"]]
    return to_latex(table)


def _create_legend(comparison: pd.DataFrame) -> str:
    return (
        f"{OUTCOME_NAMES[comparison.attrs['outcome']]} over the n rows that both runs count. A - B is in percentage"
        " points, with a paired 95% confidence interval. * White-box in at least one run."
    )


def _format_rate_columns(comparison: pd.DataFrame) -> dict[str, pd.Series]:
    formatted = readable(comparison)
    return {
        "victim": formatted["victim"] + comparison["white_box"].map({True: "*", False: ""}),
        "n": formatted["counted"],
        "A %": comparison["first_rate"].map(format_percentage),
        "B %": comparison["second_rate"].map(format_percentage),
        "A - B": formatted["difference %"],
    }


def print_comparison(comparison: pd.DataFrame) -> None:
    """Print a table for each pair of cells in the result of `analysis.compare_runs`, followed by its notes."""
    console = create_console()
    distances = readable(comparison[["first_distance", "second_distance"]])
    columns = _format_rate_columns(comparison)
    columns |= {"{} A": distances["first distance"], "{} B": distances["second distance"]}
    values = pd.DataFrame(columns).to_numpy()
    pair_keys = ["first_cell_id", "second_cell_id", *_LABEL_COLUMNS, "distance_norm"]
    for (*_, attack, source, goal, norm), rows in comparison.groupby(pair_keys, sort=False):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in columns:
            label = heading.format(str(norm).capitalize())
            table.add_column(label, justify="left" if heading == "victim" else "right", overflow="fold")
        for row in values[rows.index]:
            table.add_row(*row)
        console.print(f"{attack!s} from {source!s}, goal {goal!s}", style="bold", soft_wrap=True)
        console.print(table)
        console.print()
    console.print(f"{_create_legend(comparison)} Distances are means over the rows on which both succeed.")
    for note in comparison.attrs["notes"]:
        console.print(note, soft_wrap=True)
