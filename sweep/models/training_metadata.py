"""The metadata that identifies how a model's weights were trained. The keys are stored in weights files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from analysis.storage.manifest import CodeRecord
from attacks import Classifier
from sweep.data.settings import DataSettings
from sweep.identity import compute_digest
from sweep.models.settings import ModelSettings
from sweep.training.migrations import convert_to_original_recipe
from sweep.training.settings import TrainingConfig, TrainingRecipe


def create_training_metadata(
    settings: ModelSettings, training: TrainingConfig, classifier: Classifier
) -> dict[str, Any]:
    """Return the settings that determine the trained weights, as they are after a JSON round trip.

    Weights files are distributed, so the result has no directory, and only a digest of the factory's arguments.
    """
    factory = settings.factory
    if isinstance(factory, str):
        factory_name = Path(factory).name if ".py:" in factory else factory
    else:
        factory_name = getattr(factory, "__qualname__", type(factory).__qualname__)
    preprocessing: dict[str, Any] = {"size": classifier.size}
    if classifier.normalizes:
        preprocessing |= {"mean": classifier.mean.tolist(), "std": classifier.std.tolist()}
    metadata = {
        "factory": factory_name,
        "args": compute_digest(repr(sorted((settings.args or {}).items()))),
        "preprocessing": preprocessing,
        "recipe": training.recipe.to_dict(),
        "data": serialize_data_selection(training.train_data),
    }
    return dict(json.loads(json.dumps(metadata)))


def serialize_data_selection(settings: DataSettings) -> dict[str, Any]:
    """Return the non-default `settings` that select the images, with each path reduced to its file name."""
    selection = {}
    for name, value in settings.to_dict().items():
        if name not in ("root", "allow_chance") and value != DataSettings.model_fields[name].default:
            selection[name] = Path(value).name if isinstance(value, str) else value
    return selection


def find_changed_key(stored_metadata: Mapping[str, Any], metadata: Mapping[str, Any]) -> str | None:
    """Return the first key of `metadata` that has a different value in `stored_metadata`, or None."""
    stored_metadata = dict(stored_metadata)
    if stored_recipe := stored_metadata.get("recipe"):
        # A setting that was added after the weights were stored had its default value.
        stored_metadata["recipe"] = TrainingRecipe().to_dict() | stored_recipe
    return next((key for key, value in metadata.items() if stored_metadata.get(key) != value), None)


def compute_checkpoint_digest(metadata: Mapping[str, Any], data_digest: str, code: CodeRecord) -> str:
    """Return the digest in a checkpoint's file name, which prevents a different training run from resuming it.

    Args:
        metadata: The result of `create_training_metadata`.
        data_digest: The digest of the training images and labels.
        code: The record of the model's code.
    """
    recipe = convert_to_original_recipe(metadata["recipe"])
    return compute_digest({**metadata, "recipe": recipe}, data_digest, *code.definition_digests.values())
