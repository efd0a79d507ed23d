"""The `models` section of a config, and the lookup of model names."""

import re
from dataclasses import replace
from typing import Any

from attacks.core.errors import InputError
from sweep.config.data import parse_training_data
from sweep.config.grid import expand_grid
from sweep.config.loader import KeyPath, RawConfig
from sweep.config.model_axes import expand_model_axes
from sweep.config.search_spaces import expand_ranges
from sweep.models.bundled import BUNDLED_MODELS, create_bundled_config
from sweep.models.providers import PROVIDERS, find_provider
from sweep.models.settings import ModelConfig, ModelSettings
from sweep.training.settings import TrainingConfig, TrainingRecipe, reject_renamed_keys
from sweep.validation import add_error_context, create_unknown_name_error, parse_settings, validate_mapping

MAX_RECIPE_COUNT = 1000


class ModelCatalog:
    """The models that a config defines or refers to. An entry with a grid defines one model per grid point.

    Args:
        raw_config: The config whose `models` section is parsed.

    Attributes:
        models: The models by name. A bundled or provider model is added when `resolve_name` first receives its name.

    Raises:
        InputError: An entry is invalid, or two models have the same name.
    """

    def __init__(self, raw_config: RawConfig) -> None:
        self.models: dict[str, ModelConfig] = {}
        self._model_names_by_entry: dict[str, list[str]] = {}
        with add_error_context("models"):
            entries = validate_mapping(raw_config.values.get("models") or {})
        for entry_name, entry in entries.items():
            with add_error_context(f"models.{entry_name}"):
                models = _parse_model_entry(raw_config, entry_name, entry)
                for model in models:
                    if model.name in self.models:
                        raise InputError(f"the model name {model.name!r} is defined twice; rename one entry")
                    self.models[model.name] = model
            self._model_names_by_entry[entry_name] = [model.name for model in models]

    def resolve_name(self, name: Any) -> list[str]:
        """Return the keys in `models` that `name` refers to: several for an entry with a grid, and otherwise one.

        Raises:
            InputError: `name` is not the name of an entry, a model, a bundled model or a provider model.
        """
        if not isinstance(name, str | int):
            raise InputError(
                f"expected a model name, got a value of type {type(name).__name__}; define the model under `models`"
            )
        name = str(name)
        if name in self._model_names_by_entry:
            return self._model_names_by_entry[name]
        if name in self.models:
            return [name]
        if find_provider(name) is not None:
            self.models[name] = ModelConfig(name, ModelSettings(factory=name))
        elif name in BUNDLED_MODELS:
            self.models[name] = create_bundled_config(name)
        else:
            provider_patterns = [f"{prefix}NAME" for prefix in PROVIDERS]
            valid_names = [*self._model_names_by_entry, *BUNDLED_MODELS, *provider_patterns]
            raise create_unknown_name_error("model", name, valid_names)
        return [name]


def _parse_model_config(raw_config: RawConfig, key: KeyPath, name: str, entry: Any) -> ModelConfig:
    """Return the config of the `entry` at `key`, without its training and its surrogate."""
    if isinstance(entry, str) or callable(entry):
        entry = {"factory": entry}
    settings = parse_settings(ModelSettings, entry)
    if settings.weights:
        settings = settings.copy_with(weights=str(raw_config.resolve_path(settings.weights, *key, "weights")))
    base_directory = raw_config.get_base_directory(*key, "factory")
    preprocess_directory = None if settings.preprocess is None else raw_config.get_base_directory(*key, "preprocess")
    return ModelConfig(name, settings, base_directory, preprocess_directory=preprocess_directory)


def _parse_surrogate(raw_config: RawConfig, key: KeyPath, entry: Any) -> ModelConfig:
    """Return the surrogate at `key`. `entry` is a model entry, or the name of one, a bundled or a provider model."""
    entries = raw_config.values["models"]
    if isinstance(entry, str | int):
        entry = str(entry)
        if entry in entries:
            key = ("models", entry)
            entry = entries[entry]
        elif not (":" in entry or entry in BUNDLED_MODELS or find_provider(entry)):
            raise create_unknown_name_error("model", entry, [*entries, *BUNDLED_MODELS])
    if isinstance(entry, dict) and expand_model_axes(raw_config, key, entry)[0].settings:
        raise InputError("a surrogate is one model, so its `weights` and `args` cannot be lists or globs")
    config = _parse_model_config(raw_config, key, "surrogate", entry)
    if config.settings.train is not None:
        raise InputError("a surrogate cannot have `train`; train the model first, and then use its file as `weights`")
    if config.settings.surrogate is not None:
        raise InputError("a surrogate cannot have a `surrogate`; name a differentiable model")
    return config


def _parse_model_entry(raw_config: RawConfig, name: str, entry: Any) -> list[ModelConfig]:
    key = ("models", name)
    if not isinstance(entry, dict):
        return _parse_model_variant(raw_config, key, name, entry)
    return [
        replace(config, axis_values=variant.axis_values, entry_name=name if variant.settings else "")
        for variant in expand_model_axes(raw_config, key, entry)
        for config in _parse_model_variant(raw_config, key, name + variant.name_suffix, entry | variant.settings)
    ]


def _parse_model_variant(raw_config: RawConfig, key: KeyPath, name: str, entry: Any) -> list[ModelConfig]:
    """Return the models of an `entry` that has no axis outside its `train` section."""
    config = _parse_model_config(raw_config, key, name, entry)
    settings = config.settings
    if settings.surrogate is not None:
        with add_error_context("surrogate"):
            config = replace(config, surrogate=_parse_surrogate(raw_config, (*key, "surrogate"), settings.surrogate))
    if settings.train is None:
        return [config]
    if not re.fullmatch(r"\w[\w.+=-]*", name):
        raise InputError(
            f"the name of a trained model is used as a file name, so it must consist of letters, digits and"
            f" . _ + = -, got {name!r}"
        )
    with add_error_context("train"):
        variants = _parse_train_section(raw_config, (*key, "train"), settings.train)
    return [replace(config, name=name + suffix, training=training) for suffix, training in variants]


def _parse_train_section(
    raw_config: RawConfig, key: KeyPath, section: dict[str, Any]
) -> list[tuple[str, TrainingConfig]]:
    """Return the model name suffix and the training config of each distinct recipe in the grid."""
    reject_renamed_keys(section)
    recipe_values = validate_mapping(section, [*TrainingRecipe.model_fields, "data", "test"])
    data_section = recipe_values.pop("data", {})
    test_section = recipe_values.pop("test", None)
    train_data, test_data = parse_training_data(raw_config, key, data_section, test_section)
    for name, value in recipe_values.items():
        with add_error_context(name):
            recipe_values[name] = expand_ranges(value, [TrainingRecipe.model_fields[name].annotation])
    axis_names = [name for name, value in recipe_values.items() if isinstance(value, list)]
    recipes = [parse_settings(TrainingRecipe, point) for point in expand_grid(recipe_values, MAX_RECIPE_COUNT)]
    variants = []
    for recipe in dict.fromkeys(recipes):
        suffix = "".join(recipe.format_name_suffix(axis_name) for axis_name in axis_names)
        variants.append((suffix, TrainingConfig(recipe, train_data, test_data)))
    return variants
