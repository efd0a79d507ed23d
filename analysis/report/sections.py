"""The sections of the report, each with a table and its figures."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import pandas as pd
from matplotlib.figure import Figure

from analysis import figures
from analysis.metrics.attack_performance import cases, effort
from analysis.metrics.attack_properties import get_distance_norm
from analysis.metrics.curves import curves
from analysis.metrics.ensembles import by_ensemble_size, contributions, overlap
from analysis.metrics.model_curves import compute_model_curves
from analysis.metrics.published import beside_published, filter_published_rows, read_published_results
from analysis.metrics.robust_accuracy import robust_accuracy
from analysis.metrics.robustness_table import compute_accuracy_matrix, compute_robustness_table
from analysis.metrics.short_names import ShortNames
from analysis.metrics.sources import sources
from analysis.metrics.titles import create_attack_titles
from analysis.metrics.transfer import (
    compute_transfer_table,
    least_kappa,
    pareto_front,
    transfer_matrix,
    transfer_rates,
)
from analysis.metrics.victims import drop_ensemble_sources
from analysis.results.cell_keys import CELL_KEYS, DERIVED_CELL_COLUMNS, group_cells
from analysis.results.results import Results
from analysis.storage.schema import DISTANCE_COLUMNS

MAX_FIGURE_COUNT = 12
_MAX_HEAT_MAP_ENTRY_COUNT = 400
# Attacks with one fixed budget have mean distances within this ratio, which is no trade-off to plot.
_MIN_DISTANCE_RATIO = 1.01
_REQUIRED_TRANSFER_RATES = (0.5, 0.9)


@dataclass(kw_only=True)
class Section:
    """One section of the report.

    Attributes:
        name: The HTML anchor and the stem of the section's file names.
        table: The full table, which is written as CSV.
        displayed_columns: The columns shown in HTML and LaTeX, after those that identify the cell. A name also
            selects the columns `NAME_suffix`. None selects all columns.
        figure_tables: The matrix of each figure, which is written as CSV and LaTeX.
        omitted_figure_titles: The figures that are too many or too large to draw.
    """

    name: str
    title: str
    description: str
    table: pd.DataFrame
    displayed_columns: list[str] | None = None
    figures: list[Figure] = field(default_factory=list)
    figure_tables: list[pd.DataFrame] = field(default_factory=list)
    omitted_figure_titles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def displayed_table(self) -> pd.DataFrame:
        """`table`, restricted to `displayed_columns`."""
        if self.displayed_columns is None:
            return self.table
        columns = [name for name in (*CELL_KEYS, *DERIVED_CELL_COLUMNS) if name in self.table]
        for stem in self.displayed_columns:
            columns += [name for name in self.table.columns if stem in (name, name.rpartition("_")[0])]
        return self.table[list(dict.fromkeys(columns))]


def create_sections(results: Results) -> Iterator[Section]:
    """Yield the sections whose table is not empty for `results`, in page order."""
    names = ShortNames(results.model_names)
    rates = results.rates()
    transfer_results = drop_ensemble_sources(results)
    for section in (
        _create_published_section(results, names),
        _create_transfer_section(transfer_results, names),
        _create_accuracy_section(results),
        _create_robustness_section(results),
        _create_model_curves_section(results),
        _create_rates_section(transfer_results, names, rates),
        _create_minimum_kappa_section(transfer_results),
        _create_matrix_section(transfer_results, names),
        _create_pareto_section(transfer_results, names),
        _create_ensemble_size_section(transfer_results, names),
        _create_contributions_section(transfer_results),
        _create_overlap_section(transfer_results),
        _create_cases_section(results),
        _create_robust_accuracy_section(results, names),
        _create_cost_section(results, names),
        _create_sources_section(results),
    ):
        if len(section.table):
            yield section


def _find_distance_norms(results: Results) -> list[str]:
    used_norms = set(results.tables.cells["norm"].map(get_distance_norm))
    return [norm for norm in DISTANCE_COLUMNS if norm in used_norms]


def _create_figure_titles(table: pd.DataFrame) -> dict[int, str]:
    """Return a title with the attack, settings and goal for each index label of `table`."""
    rows = zip(table.index, create_attack_titles(table), table["goal"], strict=True)
    return {row_index: f"{attack_title}, goal {goal}" for row_index, attack_title, goal in rows}


def _create_published_section(results: Results, names: ShortNames) -> Section:
    paper, published_table = read_published_results(results)
    table = beside_published(results)
    return Section(
        name="published",
        title="Comparison with published results",
        description=f"The columns marked as published were not measured here. They are from {paper.strip()}",
        table=table,
        figures=_plot_published_transfer_rates(results, names, published_table, table),
    )


def _plot_published_transfer_rates(
    results: Results, names: ShortNames, published_table: pd.DataFrame, comparison_table: pd.DataFrame
) -> list[Figure]:
    x_column = next((name for name in ("l1", "kappa") if name in published_table), None)
    if not (len(comparison_table) and x_column and {"victim", "success"} <= set(published_table)):
        return []
    published_points = published_table[published_table[x_column].replace("", None).notna()]
    rates = transfer_rates(results)
    plots = []
    for (source, goal), rows in rates[rates["victim"].isin(published_table["victim"])].groupby(["source", "goal"]):
        is_compared = (comparison_table["source"] == source) & (comparison_table["goal"] == goal)
        points = filter_published_rows(published_points, source=source, size=len(rows["members"].iloc[0]), goal=goal)
        points = points[points["label"].isin(comparison_table.loc[is_compared, "published_as"])]
        if len(points):
            measured_curves = [curve.shorten_names(names) for curve in curves(rows) if x_column in ("l1", curve.axis)]
            title = f"From {names.short_by_name[str(source)]}, goal {goal!s}"
            plots.append(figures.plot_published(measured_curves, points, x_column, title))
    return plots


def _create_robustness_section(results: Results) -> Section:
    table = compute_robustness_table(results)
    return Section(
        name="robustness",
        title="Robust accuracy by attack",
        description=(
            "The accuracy over all images, including the misclassified ones. An attack's column uses only its run on"
            " that model at that budget. The worst case uses every stored example within the budget."
        ),
        table=table,
    )


def _create_transfer_section(results: Results, names: ShortNames) -> Section:
    has_transfer_rates = len(transfer_rates(results)) > 0
    matrix = compute_transfer_table(results) if has_transfer_rates else pd.DataFrame()
    section = Section(name="transfer", title="Success rate by source and victim", description="", table=matrix)
    # The section `matrix` has the same heat map if only the source varies.
    if has_transfer_rates and (matrix.index.nlevels > 1 or len(matrix) == 1):
        if matrix["rate"].size <= _MAX_HEAT_MAP_ENTRY_COUNT:
            section.figures.append(figures.plot_matrix(names.shorten_frame(matrix)))
        else:
            section.omitted_figure_titles.append("The heat map of all cells")
    return section


def _create_accuracy_section(results: Results) -> Section:
    return Section(
        name="accuracy", title="Robust accuracy by budget", description="", table=compute_accuracy_matrix(results)
    )


def _create_rates_section(results: Results, names: ShortNames, table: pd.DataFrame) -> Section:
    """`table` has the rates of all victims. The figures show each cell's source and the victims of `results`."""
    is_targeted = table["hit_target_rate"].notna().any()
    displayed_columns = ["victim", "white_box", *(["hit_target"] if is_targeted else []), "fooled", "source_success"]
    displayed_columns += [f"mean_{norm}" for norm in _find_distance_norms(results)]
    displayed_columns += ["counted", "misclassified"]
    displayed_columns += [name for name in ("skipped", "errors", "vanished") if table[name].any()]
    is_plotted = table["victim"].isin(results.victims) | (table["victim"] == table["source"])
    # Seeds have no order, so a line between them would suggest a trend.
    plotted_curves = [
        curve.shorten_names(names)
        for curve in curves(table[is_plotted])
        if curve.has_several_points and curve.axis != "seed"
    ]
    plotted_cell_count = sum(curve.rows["cell_id"].nunique() for curve in plotted_curves)
    notes = []
    if unplotted_count := table["cell_id"].nunique() - plotted_cell_count:
        notes.append(f"Cells that have no curve, because it would have one point or only seeds: {unplotted_count:,}.")
    population = "all images" if results.unfiltered else "the images that the victim classifies correctly"
    return Section(
        name="rates",
        title="Success rates",
        description=f"Rates are over {population}, including failed attacks. Distances are means over the successes.",
        table=table,
        displayed_columns=displayed_columns,
        figures=[figures.plot_curves([curve]) for curve in plotted_curves[:MAX_FIGURE_COUNT]],
        omitted_figure_titles=[curve.title for curve in plotted_curves[MAX_FIGURE_COUNT:]],
        notes=notes,
    )


def _create_minimum_kappa_section(results: Results) -> Section:
    tables = []
    for required_rate in _REQUIRED_TRANSFER_RATES:
        table = least_kappa(results, required_rate)
        table.insert(2, "required_rate", required_rate)
        tables.append(table)
    has_several_kappas = results.tables.cells["kappa"].nunique() > 1
    return Section(
        name="least-kappa",
        title="Minimum kappa for a transfer rate",
        description=(
            "The minimum stored kappa at which the transfer rate reaches the required rate, and at which its lower"
            " confidence bound does (sure kappa). Kappa is in logit units; relative kappa is divided by the source's"
            " median clean margin."
        ),
        table=pd.concat(tables) if has_several_kappas else pd.DataFrame(),
    )


def _create_matrix_section(results: Results, names: ShortNames) -> Section:
    titles = _create_figure_titles(results.cells)
    cells = results.cells.sort_values(CELL_KEYS)
    groups = [rows for _, rows in cells.groupby(group_cells(cells, "source")) if len(rows) > 1]
    table = transfer_rates(results)
    matrices = []
    for rows in groups[:MAX_FIGURE_COUNT]:
        matrix = transfer_matrix(results, cell_id=rows["cell_id"].tolist())
        # This title also has the settings, such as the seed, that distinguish the matrix from the others.
        title = titles[rows.index[0]]
        matrix.attrs |= {"title": title, "caption": matrix.attrs["caption"].replace(matrix.attrs["title"], title, 1)}
        matrices.append(matrix)
    return Section(
        name="matrix",
        title="Transfer matrices",
        description=(
            "A victim that is a member of the source is white-box, and is excluded from this table. Each figure's"
            " matrix is also a .csv and a .tex file with the figure's name."
        ),
        table=table[table["cell_id"].isin([cell_id for rows in groups for cell_id in rows["cell_id"]])],
        displayed_columns=["victim", "success", "counted"],
        figures=[figures.plot_matrix(names.shorten_frame(matrix)) for matrix in matrices],
        figure_tables=matrices,
        omitted_figure_titles=[titles[rows.index[0]] for rows in groups[MAX_FIGURE_COUNT:]],
    )


def _create_pareto_section(results: Results, names: ShortNames) -> Section:
    tables_by_norm = {norm: pareto_front(results, norm) for norm in _find_distance_norms(results)}
    plots = []
    notes = []
    for norm, table in tables_by_norm.items():
        for goal, rows in names.shorten_frame(table[~table["unbounded"]]).groupby("goal"):
            distances = rows[f"mean_{norm}"]
            if rows["cell_id"].nunique() > 1 and distances.max() > _MIN_DISTANCE_RATIO * distances.min():
                plots.append(figures.plot_pareto(rows, norm, title=f"Goal {goal!s}"))
            else:
                notes.append(f"Goal {goal!s} has no figure in {norm.capitalize()}, because it has only one distance.")
    return Section(
        name="pareto",
        title="Transfer rate and distance: Pareto front",
        description=(
            "The cells that are not dominated in transfer rate and mean distance. The distance norm defines the front."
            " Hollow markers are dominated cells. The figures omit budgets that permit every image."
        ),
        table=pd.concat(table[table["on_front"]].assign(distance_norm=norm) for norm, table in tables_by_norm.items()),
        displayed_columns=[
            "victim",
            "counted",
            "success",
            "distance_norm",
            *(f"mean_{norm}" for norm in tables_by_norm),
        ],
        figures=plots,
        notes=notes,
    )


def _create_ensemble_size_section(results: Results, names: ShortNames) -> Section:
    table = by_ensemble_size(results)
    size_counts = table.groupby([group_cells(table, "source"), table["victim"]])["size"].transform("nunique")
    table = table[size_counts > 1]
    groups = [rows for _, rows in names.shorten_frame(table).groupby(group_cells(table, "source"))]
    titles = _create_figure_titles(table)
    return Section(
        name="ensemble-size",
        title="Ensemble size",
        description="Each row pools the sources of one size.",
        table=table,
        figures=[figures.plot_ensemble_size(rows, title=titles[rows.index[0]]) for rows in groups[:MAX_FIGURE_COUNT]],
        omitted_figure_titles=[titles[rows.index[0]] for rows in groups[MAX_FIGURE_COUNT:]],
    )


def _create_model_curves_section(results: Results) -> Section:
    table = compute_model_curves(results)
    return Section(
        name="model-curves",
        title="Checkpoints and model arguments",
        description="Each source's own robustness, along the `weights` or `args` axis of its entry.",
        table=table,
        figures=[figures.plot_model_curves(table)] if len(table) else [],
    )


def _create_contributions_section(results: Results) -> Section:
    return Section(
        name="contributions",
        title="Contributions of ensemble members",
        description="The transfer rate with and without a member, over the pairs of sources that differ only by it.",
        table=contributions(results),
    )


def _create_overlap_section(results: Results) -> Section:
    table = overlap(results)
    return Section(
        name="overlap",
        title="Overlap between victims",
        description="Of the examples that succeed on either victim, the fraction that succeed on both.",
        table=table[table["either"] > 0] if len(table) else table,
    )


def _create_cases_section(results: Results) -> Section:
    return Section(
        name="cases",
        title="Best, average and worst case",
        description="On the source: each image's minimum-distance target, all targets, and maximum-distance target.",
        table=cases(results),
    )


def _create_robust_accuracy_section(results: Results, names: ShortNames) -> Section:
    cells = results.tables.cells
    plots = []
    tables = []
    notes = []
    for norm in _find_distance_norms(results):
        curve_table = robust_accuracy(results, norm)
        tables.append(robust_accuracy(results, norm, _choose_table_budgets(cells, curve_table, norm)))
        unbounded_budgets = cells.loc[cells["unbounded"] & (cells["norm"] == norm), "effective_epsilon"]
        if len(unbounded_budgets):
            notes.append(f"Budgets in {norm.capitalize()} that permit every image are only in the table.")
        plotted_rows = curve_table[~curve_table["budget"].isin(unbounded_budgets)].dropna(subset="robust_rate")
        if plotted_rows["budget"].nunique() > 1:
            plots.append(figures.plot_robust_accuracy(names.shorten_frame(plotted_rows)))
        else:
            notes.append(f"There is no figure in {norm.capitalize()}, because it would show only the clean accuracy.")
    table = pd.concat(tables)
    return Section(
        name="robust-accuracy",
        title="Robust accuracy",
        description=(
            "The fraction of images that are correctly classified under every stored perturbation within the budget,"
            " from any source and attack. It is an upper bound, and is given only at budgets that an attack tested. At"
            " budget 0 it is the clean accuracy."
        ),
        table=table,
        displayed_columns=[
            "victim",
            "budget",
            "effective_budget",
            "robust",
            "images",
            "left_out",
            "white_box_images",
            "note",
        ],
        figures=plots,
        notes=notes,
    )


def _choose_table_budgets(cells: pd.DataFrame, curve_table: pd.DataFrame, norm: str) -> list[float]:
    """Return 0 and the fixed budgets in `norm`, or, if there are none, 0 and three budgets of the curve."""
    budgets = cells.loc[cells["norm"] == norm, "effective_epsilon"].dropna().unique().tolist()
    if not budgets:
        budgets = curve_table["budget"].drop_duplicates().quantile([0.125, 0.25, 0.5], interpolation="nearest").tolist()
        if norm in ("l1", "l2"):
            budgets = [float(f"{budget:.2g}") for budget in budgets]
    return sorted({0, *budgets})


def _create_cost_section(results: Results, names: ShortNames) -> Section:
    table = effort(results)
    groups = []
    if len(table):
        minimum_norm_rows = table[table["epsilon"].isna() & table["mean_distance"].notna()]
        problems = names.shorten_frame(minimum_norm_rows).groupby(["source", "goal", "distance_norm", "kappa"])
        groups = [rows for _, rows in problems if len(rows) > 1]
    titles = ["From {source}, goal {goal}, kappa {kappa:g}".format_map(rows.iloc[0]) for rows in groups]
    return Section(
        name="effort",
        title="Distance and attack cost",
        description=(
            "Each cell on its own source. The relative distance compares the cells that solve the same problem, on the"
            " common rows that all of them solve. It shows the effect of the search settings."
        ),
        table=table,
        figures=list(map(figures.plot_effort, groups[:MAX_FIGURE_COUNT], titles)),
        omitted_figure_titles=titles[MAX_FIGURE_COUNT:],
    )


def _create_sources_section(results: Results) -> Section:
    table = sources(results)
    return Section(
        name="sources",
        title="Source models",
        description="The logit size is the mean absolute logit on up to 64 clean images. Kappa has the same unit.",
        table=table,
        figures=_plot_training_setting(results, table),
    )


def _plot_training_setting(results: Results, source_table: pd.DataFrame) -> list[Figure]:
    """Return figures only if the sources differ in exactly one training setting, which is numeric."""
    setting_columns = [name for name in source_table.columns if name.startswith("train_")]
    if len(setting_columns) != 1:
        return []
    setting_values = source_table[setting_columns[0]]
    if setting_values.count() < 2 or not pd.api.types.is_numeric_dtype(setting_values):
        return []
    table = effort(results).merge(source_table.dropna())
    return [
        figures.plot_training(rows, setting_columns[0].removeprefix("train_"), f"Goal {goal!s}")
        for (goal, _, _), rows in table.groupby(["goal", "distance_norm", table["epsilon"].isna()])
    ]
