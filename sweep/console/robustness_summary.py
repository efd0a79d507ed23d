"""The robustness table and the findings at the end of a run."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from analysis.metrics.robustness_table import list_notes
from analysis.tables import readable

_MAX_MESSAGES_PER_KIND = 6


def print_robustness_table(console: Console, table: pd.DataFrame) -> None:
    """Print the result of `analysis.compute_robustness_table`, followed by its notes."""
    formatted_table = readable(table.drop(columns="note"))
    console_table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in formatted_table.columns:
        console_table.add_column(heading, justify="left" if heading == "model" else "right", overflow="fold")
    for row in formatted_table.itertuples(index=False):
        console_table.add_row(*row)
    console.print("\nRobust accuracy", style="bold")
    console.print(console_table)
    for note in list_notes(table):
        console.print(note, soft_wrap=True)
    console.print("\nBrackets are 95% confidence intervals. The worst case is per image, over all attacks and sources.")


def print_findings(console: Console, findings: pd.DataFrame) -> None:
    """Print the result of `analysis.findings`, grouped by kind and next step."""
    if findings.empty:
        console.print("No findings, which does not prove robustness.")
    for (kind, next_step), rows in findings.groupby(["kind", "next_step"], sort=False):
        console.print(f"Finding: {kind!s}", style="bold", soft_wrap=True)
        for message in rows["message"].head(_MAX_MESSAGES_PER_KIND):
            console.print(f"  {message}", soft_wrap=True)
        if len(rows) > _MAX_MESSAGES_PER_KIND:
            console.print(f"  `advsweep report` lists all {len(rows):,}.")
        console.print(f"  {next_step!s}", soft_wrap=True)
