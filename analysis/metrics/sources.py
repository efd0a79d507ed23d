"""Metadata of the attacked models: their logit size and training settings."""

import pandas as pd

from analysis.results.natural_order import rank_model_names
from analysis.results.results import Results
from analysis.storage.manifest import ModelMetadata
from analysis.storage.migrations import migrate_recipe


def get_model_metadata(results: Results) -> dict[str, ModelMetadata]:
    """Return the metadata of all runs, by model name."""
    return {name: metadata for manifest in results.runs.manifests for name, metadata in manifest.model_metadata.items()}


def sources(results: Results) -> pd.DataFrame:
    """Describe the models that are members of a source.

    Args:
        results: The results whose sources are described.

    Returns:
        One row for each model, with its name (`source`), its `logit_size`, and a column `train_NAME` for each training
        setting that differs between the models.
    """
    member_names = {name for members in results.tables.cells["members"] for name in members}
    models = {name: metadata for name, metadata in get_model_metadata(results).items() if name in member_names}
    recipes = pd.DataFrame([migrate_recipe(metadata.recipe) for metadata in models.values()])
    non_empty_recipes = recipes.dropna(how="all")
    varying_names = [name for name in recipes if non_empty_recipes[name].nunique(dropna=False) > 1]
    training_settings = recipes[varying_names].add_prefix("train_")
    table = pd.DataFrame({"source": list(models), "logit_size": [metadata.logit_size for metadata in models.values()]})
    sort_columns = [*training_settings.columns, "source"]
    return table.join(training_settings).sort_values(sort_columns, key=rank_model_names, ignore_index=True)
