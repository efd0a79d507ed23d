"""Loading of a config and its overrides into plain values. No other module uses OmegaConf."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from attacks.core.errors import InputError
from sweep.config.search_spaces import convert_tune_domain, is_search_space

PRESETS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "presets").glob("*.yaml"))}

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | DictConfig
KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class RawConfig:
    """A config before validation, as dicts, lists and scalars.

    Attributes:
        name: The stem of the config file, or "sweep" for a mapping.
        values: The config, with its overrides applied and its interpolations resolved.
        redacted_values: The form that is stored with results. Interpolations are unresolved, so that it contains no
            secrets from the environment, and objects are replaced by their type names.
        base_directory: The directory of the config file, or the working directory for a preset or a mapping.
        overridden_keys: The keys whose values come from an override or from the `models` argument.
    """

    name: str
    values: dict[str, Any]
    redacted_values: dict[str, Any]
    base_directory: Path
    overridden_keys: list[KeyPath]

    def get_base_directory(self, *key: str) -> Path:
        """Return the directory that a path at `key` is relative to. For an override, it is the working directory."""
        is_overridden = any(key[: len(prefix)] == prefix for prefix in self.overridden_keys)
        return Path.cwd() if is_overridden else self.base_directory

    def resolve_path(self, value: str, *key: str) -> Path:
        """Return the absolute path for `value`, which the config has at `key`."""
        return self.get_base_directory(*key) / Path(value).expanduser()

    def may_call_resolver(self, redacted_value: Any) -> bool:
        """Return False only if every interpolation in `redacted_value` resolves to literal values of this config."""
        for reference in re.findall(r"\$\{([^}]*)", str(redacted_value)):
            referenced_value: Any = self.redacted_values
            try:
                for key in re.split(r"[.\[]", reference.replace("]", "")):
                    referenced_value = referenced_value[int(key) if isinstance(referenced_value, list) else key]
            except (LookupError, TypeError, ValueError):
                return True
            # In a caller's DictConfig, an apparent self-reference resolves to the same key of its parent config.
            if referenced_value == redacted_value or self.may_call_resolver(referenced_value):
                return True
        return False


def load_config(
    config: ConfigLike, overrides: Sequence[str] = (), models: Mapping[str, Any] | None = None
) -> RawConfig:
    """Load a config, apply its overrides, and resolve its interpolations.

    Args:
        config: The path of a YAML file, the name of a preset, or a mapping.
        overrides: Strings of the form `key=value`.
        models: Entries to add to the `models` section. They may contain modules and functions.

    Raises:
        InputError: The config or an override cannot be read, or an interpolation cannot be resolved.
    """
    name = "sweep"
    base_directory = Path.cwd()
    caller_values = None
    if isinstance(config, Mapping):
        with _convert_read_errors("the config"):
            if isinstance(config, DictConfig):
                # Its interpolations may refer to a parent config, so they are resolved before it is copied.
                caller_values = _convert_to_container(config)
                config = _convert_to_container(config, resolve=True)
            tree = OmegaConf.create(_wrap_dataclasses(_convert_to_plain(config)), flags={"allow_objects": True})
    else:
        with _convert_read_errors(str(config)):
            path = _find_config_file(os.fspath(config))
            with path.open("rb") as file:
                tree = OmegaConf.load(file)
        if not isinstance(tree, DictConfig):
            raise InputError(f"{config} must be a mapping with keys such as `data`, `sources` and `attacks`")
        name = path.stem
        if path not in PRESETS.values():
            base_directory = path.parent

    overridden_keys = _apply_overrides(tree, overrides)
    with _convert_read_errors("the config"):
        values = _convert_to_container(tree, resolve=True, throw_on_missing=True)
    unresolved_values = _convert_to_container(tree)
    if caller_values:
        unresolved_values = _restore_interpolations(unresolved_values, caller_values, config)
    if models:
        overridden_keys += [("models", model_name) for model_name in models]
        _add_models(values, models)
        _add_models(unresolved_values, models)
    # The arguments of a callback may include an API key, and no result depends on them.
    unresolved_values.pop("callbacks", None)
    return RawConfig(name, values, _replace_objects(unresolved_values), base_directory, overridden_keys)


@contextmanager
def _convert_read_errors(input_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException) as error:
        # OmegaConf appends debugging details, which start at full_key.
        message = str(error).split("    full_key")[0]
        hint = ". Save it as UTF-8" if isinstance(error, yaml.reader.ReaderError) else ""
        if "unexpected ':'" in message:
            hint = ". In a mapping, put a space after each colon, as in {range: [0, 4], step: 2}"
        raise InputError(f"cannot read {input_name}: {' '.join(message.split())}{hint}") from None


def _find_config_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    if name not in PRESETS:
        raise InputError(f"there is no config file or preset {name!r}; the presets are {', '.join(PRESETS)}")
    return PRESETS[name]


def _apply_overrides(tree: DictConfig, overrides: Sequence[str]) -> list[KeyPath]:
    """Merge `overrides` into `tree`, and return the keys of the values that they set."""
    overridden_keys: list[KeyPath] = []
    with _convert_read_errors("the overrides"):
        overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    for override in overrides:
        with _convert_read_errors(f"the override {override!r}"):
            _check_override_syntax(override)
            key, _, text = override.partition("=")
            new_value = _convert_to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]
            _clear_replaced_axes(tree, key, new_value)
            tree.merge_with_dotlist([override])
            overridden_keys += _list_leaf_keys(_convert_to_container(OmegaConf.from_dotlist([override])))
    return overridden_keys


def _clear_replaced_axes(tree: DictConfig, key: str, new_value: Any) -> None:
    """Clear each list or search space under `key` that `new_value` replaces. OmegaConf would merge the two, or fail."""
    if not isinstance(new_value, dict | list):
        return
    old_value = OmegaConf.select(tree, key, throw_on_resolution_failure=False)
    if not isinstance(old_value, DictConfig | ListConfig):
        return
    if _is_axis(_convert_to_container(old_value)) and _is_axis(new_value):
        OmegaConf.update(tree, key, None, merge=False)
    elif isinstance(old_value, DictConfig) and isinstance(new_value, dict):
        for child_key, child in new_value.items():
            _clear_replaced_axes(tree, f"{key}.{child_key}", child)


def _is_axis(value: Any) -> bool:
    return isinstance(value, list) or is_search_space(value)


def _check_override_syntax(override: str) -> None:
    key, equals_sign, _ = override.partition("=")
    if not (key and equals_sign):
        raise InputError(f"an override must have the form key=value, as in data.count=50, got {override!r}")
    segments = key.split(".")
    if key.startswith("attacks.") and not segments[1].isdigit():
        raise InputError(f"{key}: attacks is a list, so the key requires an index, as in attacks.0.{segments[-1]}")


def _list_leaf_keys(value: Any, prefix: KeyPath = ()) -> list[KeyPath]:
    if not isinstance(value, dict):
        return [prefix]
    return [leaf_key for key, child in value.items() for leaf_key in _list_leaf_keys(child, (*prefix, key))]


def _add_models(values: dict[str, Any], models: Mapping[str, Any]) -> None:
    entries = values.get("models")
    values["models"] = (entries if isinstance(entries, dict) else {}) | _convert_to_plain(models)


class _OpaqueValue:
    """A wrapper that OmegaConf does not inspect. `_convert_to_plain` removes it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _wrap_dataclasses(value: Any) -> Any:
    """Wrap each dataclass, such as an `Attack` subclass, which OmegaConf would convert to a mapping."""
    if isinstance(value, dict):
        return {key: _wrap_dataclasses(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_wrap_dataclasses(child) for child in value]
    return _OpaqueValue(value) if is_dataclass(value) else value


def _convert_to_container(
    tree: DictConfig | ListConfig, *, resolve: bool = False, throw_on_missing: bool = False
) -> Any:
    return _convert_to_plain(OmegaConf.to_container(tree, resolve=resolve, throw_on_missing=throw_on_missing))


def _convert_to_plain(value: Any) -> Any:
    """Convert mappings, sequences, NumPy values, paths and search spaces to the types that a YAML parser returns."""
    if isinstance(value, _OpaqueValue):
        return value.value
    value = convert_tune_domain(value)
    if isinstance(value, Mapping):
        return {str(key): _convert_to_plain(child) for key, child in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_convert_to_plain(child) for child in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _replace_objects(value: Any) -> Any:
    """Replace each value that JSON cannot represent by its type name."""
    if isinstance(value, dict):
        return {key: _replace_objects(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_replace_objects(child) for child in value]
    return value if isinstance(value, str | int | float | None) else f"<{type(value).__name__}>"


def _restore_interpolations(value: Any, caller_value: Any, resolved_caller_value: Any) -> Any:
    """Return `value` with the interpolations of the caller's DictConfig instead of their results.

    Args:
        value: A part of the config after the overrides.
        caller_value: The same part of the caller's DictConfig, unresolved.
        resolved_caller_value: The same part of the caller's DictConfig, resolved.
    """
    if isinstance(value, dict) and isinstance(caller_value, dict):
        return {
            key: _restore_interpolations(child, caller_value.get(key), resolved_caller_value.get(key))
            for key, child in value.items()
        }
    if isinstance(value, list) and isinstance(caller_value, list) and len(value) == len(caller_value):
        return list(map(_restore_interpolations, value, caller_value, resolved_caller_value))
    # Only a numeric override is recorded, because one that is merged into a mapping may leave a secret in it.
    is_overridden_number = isinstance(value, int | float) and value != resolved_caller_value
    if "${" in str(caller_value) and not is_overridden_number:
        return caller_value
    return value
