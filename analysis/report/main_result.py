"""The choice of the table and the figure with which the report opens."""

from collections.abc import Collection, Sequence

from analysis.metrics.victims import drop_ensemble_sources
from analysis.results.results import Results

# For each section that can have the main table, the sections that can have the main figure, in order of preference.
_FIGURE_SECTIONS = {
    "transfer": ("rates", "transfer", "matrix"),
    "accuracy": ("model-curves", "robust-accuracy"),
    "rates": ("model-curves", "rates", "robust-accuracy"),
}


def choose_main_table(results: Results, section_names: Collection[str]) -> str:
    """Return the name of the section with the main table: `transfer`, `accuracy` or `rates`.

    Sources are scored on each other's examples by default, so transfer is the subject only of a sweep that has other
    victims, lists its victims, or has no accuracy table.
    """
    sources = set(results.tables.cells["source"])
    has_other_victims = not sources.issuperset(drop_ensemble_sources(results).victims)
    lists_victims = any(manifest.config.get("victims") for manifest in results.runs.manifests)
    preferred_names = ("transfer", "accuracy") if has_other_victims or lists_victims else ("accuracy", "transfer")
    return next((name for name in preferred_names if name in section_names), "rates")


def choose_main_figure(main_table_name: str, section_names: Sequence[str]) -> str | None:
    """Return the one of `section_names`, the sections that have figures, whose first figure is the main figure."""
    preferred_names = [name for name in _FIGURE_SECTIONS[main_table_name] if name in section_names]
    return next(iter([*preferred_names, *section_names]), None)
