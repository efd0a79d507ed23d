"""Compatibility with recipes that were stored with fewer settings, or under earlier names."""

from collections.abc import Mapping
from typing import Any

# The current name of each renamed setting, by its original name.
RENAMED_SETTINGS = {"pgd_step": "pgd_relative_step_size"}
# A checkpoint's file name includes these settings only if they are not at their default, which is 0 or false.
_ADDED_SETTINGS = ("weight_decay", "crop_padding", "flip")

_ORIGINAL_NAMES = {current_name: original_name for original_name, current_name in RENAMED_SETTINGS.items()}


def migrate_recipe(stored_recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored_recipe` with the current setting names."""
    return {RENAMED_SETTINGS.get(name, name): value for name, value in stored_recipe.items()}


def get_original_name(setting_name: str) -> str:
    """Return the first name that a setting had.

    Model names and checkpoint file names are derived from it, so that a rename does not cause retraining.
    """
    return _ORIGINAL_NAMES.get(setting_name, setting_name)


def convert_to_original_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return `recipe` as the first version that could express it stored it."""
    return {get_original_name(name): value for name, value in recipe.items() if value or name not in _ADDED_SETTINGS}
