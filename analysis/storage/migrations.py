"""Rules for data stored by earlier releases. Readers apply them in memory.

This is the only module of `analysis` that refers to individual attacks. Its rules describe existing data, so they do
not change when an attack is added or modified.
"""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from analysis.storage.manifest import AttackPropertiesRecord, Manifest
from analysis.storage.output_directory import OutputDirectory

# The settings that earlier releases did not store, with the values that their rows were computed with.
_ADDED_SETTINGS: dict[str, dict[str, object]] = {"pgd": {"stop_early": False}, "minnorm": {"clean_share": 0.0}}
_RENAMED_RECIPE_KEYS = {"pgd_step": "pgd_relative_step_size"}
# With this many search steps or more, the last step repeats an earlier constant.
_MIN_REPEATING_SEARCH_STEP_COUNT = 10


def add_missing_settings(attack_name: str, settings_json: str) -> str:
    """Return a cell's `settings_json`, extended with the settings that were added after it was stored."""
    settings = json.loads(settings_json)
    added_settings = _ADDED_SETTINGS.get(attack_name, {})
    missing_settings = {name: value for name, value in added_settings.items() if name not in settings}
    return json.dumps(settings | missing_settings) if missing_settings else settings_json


def migrate_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored training `recipe` with the current names of its settings."""
    return {_RENAMED_RECIPE_KEYS.get(name, name): value for name, value in recipe.items()}


def derive_attack_properties(attack_name: str, settings: Mapping[str, Any]) -> AttackPropertiesRecord:
    """Return the properties of a cell that has no entry in `Manifest.attack_properties`."""
    # A user attack can have settings with these names and other types.
    numeric_settings = {name: value for name, value in settings.items() if isinstance(value, int | float)}
    update_count = None
    if "search_steps" in numeric_settings:
        search_step_count = int(numeric_settings["search_steps"])
        update_count = search_step_count - (2 if search_step_count >= _MIN_REPEATING_SEARCH_STEP_COUNT else 1)
    return AttackPropertiesRecord(
        requires_margin=numeric_settings.get("kappa", 0) > 0 or numeric_settings.get("clean_share", 0) > 0,
        search_limit=numeric_settings.get("largest_epsilon"),
        constant_weights_distance=attack_name == "lbfgs",
        constant_update_count=update_count,
    )


def find_weight_sharing_pairs(manifest: Manifest) -> list[tuple[str, str]]:
    """Return each (source, victim) that shares weights but no model, such as a model and a defence that wraps it."""
    digests = {name: (set(group.weights_digests), set(group.model_digests)) for name, group in manifest.groups.items()}
    return [
        (source, victim)
        for source, (source_weights, source_models) in digests.items()
        for victim, (victim_weights, victim_models) in digests.items()
        if source_weights & victim_weights and not source_models & victim_models
    ]


def correct_white_box(verdicts: pa.Table, directory: OutputDirectory, manifest: Manifest) -> pa.Table:
    """Return `verdicts` with `white_box` cleared where format 1 set it only because of shared weights.

    A table of a later format, or without that column, is returned unchanged.
    """
    if manifest.format_version > 1 or "white_box" not in verdicts.column_names:
        return verdicts
    for source, victim in find_weight_sharing_pairs(manifest):
        example_ids = directory.read_table("examples", ["example_id"], pc.field("source") == source)[0].combine_chunks()
        is_affected = pc.and_(pc.equal(verdicts["victim"], victim), pc.is_in(verdicts["example_id"], example_ids))
        white_box = pc.and_not(verdicts["white_box"], is_affected)
        verdicts = verdicts.set_column(verdicts.column_names.index("white_box"), "white_box", white_box)
    return verdicts
