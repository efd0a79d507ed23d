"""The victims that transfer metrics cover."""

from analysis.results.results import Results


def drop_ensemble_sources(results: Results) -> Results:
    """Return `results` without the victims that are ensembles and sources, unless there is no other victim.

    A sweep scores every source on every example, which does not make an ensemble source a target of the evaluation.
    """
    cells = results.tables.cells
    names = set(cells.loc[cells["members"].map(len) > 1, "source"])
    for manifest in results.runs.manifests:
        # A filter may have removed the cells of these sources.
        sources = {plan.source for plan in manifest.plans}
        names.update(name for name, group in manifest.groups.items() if name in sources and len(group.members) > 1)
    victims = [victim for victim in results.victims if victim not in names]
    return results.where(victims=victims) if 0 < len(victims) < len(results.victims) else results
