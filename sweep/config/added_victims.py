"""The config of a run that only scores stored examples on additional victims."""

from collections.abc import Mapping, Sequence
from typing import Any

from attacks.core.errors import InputError
from sweep.config.ensembles import deduplicate_groups, parse_model_groups
from sweep.config.execution import parse_execution_settings
from sweep.config.loader import load_config
from sweep.config.model_catalog import ModelCatalog
from sweep.config.settings import SweepConfig
from sweep.data.settings import DataSettings
from sweep.validation import add_error_context, validate_mapping

_OVERRIDABLE_KEYS = ("victims", "models", "executor", "resources", "cluster")


def create_scoring_config(
    output: str, victims: Any, overrides: Sequence[str], models: Mapping[str, Any] | None
) -> SweepConfig:
    """Return a config that has victims, but no sources and no attacks. See `sweep.add_victims` for the arguments.

    Raises:
        InputError: A victim, a model or an override is invalid.
    """
    raw_config = load_config({}, overrides, models)
    victim_sections = [load_config({"victims": victims}).values["victims"], raw_config.values.get("victims")]
    validate_mapping(raw_config.values, _OVERRIDABLE_KEYS)
    raw_config.values["output"] = output
    execution = parse_execution_settings(raw_config)
    model_catalog = ModelCatalog(raw_config)
    with add_error_context("victims"):
        groups = deduplicate_groups(
            [group for section in victim_sections for group in parse_model_groups(section or [], model_catalog)]
        )
    if not groups:
        raise InputError("name at least one victim; `advsweep list` shows the choices")
    for name in (name for group in groups for name in group.members):
        if model_catalog.models[name].training:
            raise InputError(f"the victim {name} has a `train` recipe; train it first, and set its `weights` instead")
    return SweepConfig(
        execution=execution,
        data=DataSettings(source=execution.output_directory.location),
        model_catalog=model_catalog,
        sources=[],
        victims=groups,
        shared_victim_names=frozenset(group.name for group in groups),
        attack_entries=[],
        max_target_count=1,
        seeds=[],
        levels=None,
        precision="float32",
        store_images="all",
        unfiltered=False,
        redo=False,
        callbacks=[],
        redacted_values=raw_config.redacted_values,
    )
