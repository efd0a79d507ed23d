"""The `callbacks` section of a config."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attacks.core.errors import InputError
from sweep.config.loader import RawConfig
from sweep.validation import add_error_context, create_unknown_name_error, validate_mapping

NAMED_CALLBACKS = {
    "tensorboard": "ray.tune.logger:TBXLoggerCallback",
    "csv": "ray.tune.logger:CSVLoggerCallback",
    "json": "ray.tune.logger:JsonLoggerCallback",
    "wandb": "ray.air.integrations.wandb:WandbLoggerCallback",
    "mlflow": "ray.air.integrations.mlflow:MLflowLoggerCallback",
}


@dataclass(frozen=True)
class CallbackConfig:
    """One entry of `callbacks`.

    Attributes:
        reference: The callback's class or factory, as `file.py:name` or `package.module:name`. Empty for `instance`.
        base_directory: The directory against which `reference` is resolved.
        arguments: The keyword arguments of the class or factory.
        instance: The callback, if a Python caller has put it in the config.
    """

    reference: str
    base_directory: Path
    arguments: dict[str, Any] = field(default_factory=dict)
    instance: Any = None


def parse_callbacks(raw_config: RawConfig) -> list[CallbackConfig]:
    """Return the entries of the `callbacks` section of `raw_config`. Nothing is imported.

    Raises:
        InputError: An entry has no valid name.
    """
    section = raw_config.values.get("callbacks") or []
    callbacks = []
    for entry_index, entry in enumerate(section if isinstance(section, list) else [section]):
        base_directory = raw_config.get_base_directory("callbacks", str(entry_index), "name")
        if not isinstance(entry, str | dict):
            callbacks.append(CallbackConfig("", base_directory, instance=entry))
            continue
        with add_error_context(f"callbacks.{entry_index}"):
            arguments = {"name": entry} if isinstance(entry, str) else validate_mapping(entry)
            valid_names = [*NAMED_CALLBACKS, "file.py:name"]
            if "name" not in arguments:
                raise InputError(f"name is required, and is one of {', '.join(valid_names)}")
            name = str(arguments.pop("name"))
            if name not in NAMED_CALLBACKS and ":" not in name:
                raise create_unknown_name_error("callback", name, valid_names)
        callbacks.append(CallbackConfig(NAMED_CALLBACKS.get(name, name), base_directory, arguments))
    return callbacks
