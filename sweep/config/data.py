"""The `data` section of a config, and the training and test data that models derive from it."""

from collections.abc import Mapping
from typing import Any

from sweep.config.loader import KeyPath, RawConfig
from sweep.data.settings import CLASS_KEYWORDS, NAMED_DATASETS, DataSettings
from sweep.validation import add_error_context, parse_settings, validate_mapping

_PATH_KEYS = ("source", "root", "labels", "classes")
# These select the images to attack, so training does not inherit them.
_SELECTION_KEYS = ("split", "start", "count", "sample", "indices")


def parse_data_settings(raw_config: RawConfig, sections: Mapping[KeyPath, Any]) -> DataSettings:
    """Merge sections of a config into data settings with absolute paths.

    Args:
        raw_config: Determines the directory that each path is relative to.
        sections: Maps the key of each section to its value: a mapping, or a string that stands for `source`. Later
            sections take precedence.

    Raises:
        InputError: A section or a setting is invalid.
    """
    merged_values = {}
    for section_key, section in sections.items():
        for name, value in _expand_shorthand(section).items():
            if _is_path(name, value):
                value = str(raw_config.resolve_path(value, *section_key, name))
            merged_values[name] = value
    return parse_settings(DataSettings, merged_values)


def parse_training_data(
    raw_config: RawConfig, train_key: KeyPath, data_section: Any, test_section: Any
) -> tuple[DataSettings, DataSettings | None]:
    """Return the training data and the test data of a model. The test data is None if the config implies none.

    Both inherit from the top-level `data`. By default they are its `train` split and its `test` split.

    Args:
        raw_config: The config.
        train_key: The key of the model's `train` section.
        data_section: The value of `train.data`.
        test_section: The value of `train.test`, or None.

    Raises:
        InputError: A section or a setting is invalid.
    """
    with add_error_context("data"):
        sweep_section = _expand_shorthand(raw_config.values.get("data") or {})
        data_section = _expand_shorthand(data_section)
        inherited_values = {name: value for name, value in sweep_section.items() if name not in _SELECTION_KEYS}
        if "source" in data_section:
            inherited_values.pop("labels", None)
        # Data without splits rejects `split: train`, so the attacked images are never the default training data.
        has_own_path = "source" in data_section and str(data_section["source"]) not in NAMED_DATASETS
        default_values = inherited_values if has_own_path else inherited_values | {"split": "train"}
        train_data = parse_data_settings(raw_config, {("data",): default_values, (*train_key, "data"): data_section})
    with add_error_context("test"):
        if test_section is not None:
            sections = {("data",): inherited_values, (*train_key, "test"): test_section}
            return train_data, parse_data_settings(raw_config, sections)
        if train_data.split == "train":
            return train_data, train_data.copy_with(split="test", start=0, count=None, sample=None, indices=None)
        if sweep_section:
            return train_data, parse_data_settings(raw_config, {("data",): sweep_section})
        return train_data, None


def _expand_shorthand(section: Any) -> dict[str, Any]:
    return {"source": section} if isinstance(section, str) else validate_mapping(section)


def _is_path(name: str, value: Any) -> bool:
    if name not in _PATH_KEYS or not isinstance(value, str):
        return False
    is_keyword = (name == "source" and value in NAMED_DATASETS) or (name == "classes" and value in CLASS_KEYWORDS)
    return not is_keyword
