"""The `attacks` and `only` sections of a config."""

import os
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

from analysis.storage.schema import SETTING_COLUMNS
from attacks import ATTACKS, Attack
from attacks.core.errors import InputError
from attacks.core.settings import get_allowed_types
from sweep.config.goals import parse_goals
from sweep.config.grid import MAX_CELL_COUNT, expand_grid, parse_axis
from sweep.config.loader import RawConfig
from sweep.config.search_spaces import Sampler, expand_ranges, is_distribution
from sweep.identity import compute_digest
from sweep.user_code.attack_loader import load_attack
from sweep.validation import add_error_context, create_unknown_name_error, parse_number, validate_mapping

_MIN_SECRET_LENGTH = 8
# These top-level keys are the defaults of every attack that has a setting of the same name.
_SHARED_SETTINGS = ("norm", "epsilon")


@dataclass(frozen=True)
class AttackWithGoals:
    """One grid point of an entry in `attacks`.

    Attributes:
        attack: The attack, with its settings.
        goals: Its goals. An empty list selects `given` if the data has targets, and otherwise `untargeted`.
        redactions: For each setting that may contain a secret, the placeholder that is stored instead of its value.
    """

    attack: Attack
    goals: list[str]
    redactions: dict[str, str]


def parse_attack_entries(
    raw_config: RawConfig, default_goals: list[str], cell_count_per_goal: int, sampler: Sampler
) -> list[AttackWithGoals]:
    """Expand the grids in `attacks`, and keep the attacks that `only` selects.

    Args:
        raw_config: The config.
        default_goals: The top-level goals, for entries without a `goal`.
        cell_count_per_goal: The number of cells for one attack and one goal: sources times seeds.
        sampler: Draws the sampled settings.

    Raises:
        InputError: An entry is invalid, `only` names an absent attack, the sweep exceeds `MAX_CELL_COUNT`, or a
            top-level `norm`, `epsilon` or `num_samples` applies to no entry.
    """
    section = raw_config.values["attacks"]
    entries = section if isinstance(section, list) else [section]
    attack_classes = dict(ATTACKS)
    shared_settings = {
        name: raw_config.values[name] for name in _SHARED_SETTINGS if raw_config.values.get(name) is not None
    }
    unused_names = set(shared_settings)
    has_sampled_setting = False
    grid_points = []
    cell_count = 0
    for entry_index, entry in enumerate(entries):
        with add_error_context(f"attacks.{entry_index}"):
            settings = {"name": entry} if isinstance(entry, str) else validate_mapping(entry)
            if "name" not in settings:
                raise InputError(f"name is required, and is one of {', '.join(ATTACKS)}")
            references = parse_axis("name", settings["name"])
            base_directory = raw_config.get_base_directory("attacks", str(entry_index), "name")
            for reference in references:
                if isinstance(reference, dict | list):
                    raise InputError(f"name must be the name of an attack or file.py:name, got {reference!r}")
                if str(reference) not in attack_classes:
                    attack_classes[str(reference)] = load_attack(reference, base_directory)
            # If a user attack has a parameter named `goal`, the entry's `goal` is its argument.
            has_goal_parameter = any(
                "goal" in get_allowed_types(attack_classes[str(reference)]) for reference in references
            )
            entry_goals = [] if has_goal_parameter else parse_goals(settings.pop("goal", None))
            goals = entry_goals or default_goals
            points = []
            for reference in references:
                allowed_types = get_allowed_types(attack_classes[str(reference)])
                unset_names = allowed_types.keys() - settings.keys()
                defaults = {name: value for name, value in shared_settings.items() if name in unset_names}
                unused_names -= defaults.keys()
                axes, samples = _parse_axes(settings | defaults | {"name": reference}, allowed_types, sampler)
                has_sampled_setting |= any(samples)
                grid = expand_grid(axes, MAX_CELL_COUNT // len(samples))
                points += [point | sample for point in grid for sample in samples]
        cell_count += len(points) * max(len(goals), 1) * cell_count_per_goal
        if cell_count > MAX_CELL_COUNT:
            raise InputError(f"the grid has at least {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}")
        for point in points:
            attack_class = attack_classes[str(point.pop("name"))]
            with add_error_context(f"attacks.{entry_index} ({attack_class.name})"):
                attack = _create_attack(attack_class, point)
            grid_points.append(AttackWithGoals(attack, goals, _redact_settings(raw_config, entry_index, attack)))
    if unused_names:
        name = min(unused_names)
        raise InputError(
            f"{name} has no effect, because every attack sets its own or has no such setting;"
            f" remove it with {name}=null, or set attacks.0.{name}"
        )
    if sampler.sample_count is not None and not has_sampled_setting:
        raise InputError(
            "num_samples has no effect, because no setting is sampled, as in kappa: {uniform: [0, 20]};"
            " remove it with num_samples=null. The number of images is data.count"
        )
    return _select_attacks(grid_points, raw_config.values.get("only"))


def _parse_axes(
    settings: Mapping[str, Any], allowed_types: Mapping[str, tuple[Any, ...]], sampler: Sampler
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the settings of the grid, with ranges expanded, and the joint samples of the others, or one empty one."""
    axes = {}
    sampled_values = {}
    for name, value in settings.items():
        setting_types = allowed_types.get(name, ())
        with add_error_context(name):
            if is_distribution(value, setting_types):
                sampled_values[name] = sampler.draw_values(name, value, setting_types)
            else:
                axes[name] = expand_ranges(value, setting_types)
    samples = [dict(zip(sampled_values, values, strict=True)) for values in zip(*sampled_values.values(), strict=True)]
    return axes, samples or [{}]


def _create_attack(attack_class: type[Attack], values: dict[str, Any]) -> Attack:
    """Check the keys and parse the numbers. The attack validates the values itself."""
    allowed_types = get_allowed_types(attack_class)
    validate_mapping(values, allowed_types)
    for field in fields(attack_class):
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and field.name not in values:
            raise InputError(f"{field.name} is required")
    return attack_class(**{name: parse_number(value, allowed_types[name]) for name, value in values.items()})


def _select_attacks(grid_points: list[AttackWithGoals], only: Any) -> list[AttackWithGoals]:
    if only is None:
        return grid_points
    available_names = dict.fromkeys(point.attack.name for point in grid_points)
    selected_names = parse_axis("only", only)
    with add_error_context("only"):
        for name in selected_names:
            if str(name) not in available_names:
                raise create_unknown_name_error("attack", name, available_names)
    return [point for point in grid_points if point.attack.name in selected_names]


def _redact_settings(raw_config: RawConfig, entry_index: int, attack: Attack) -> dict[str, str]:
    """Return a placeholder for each setting of a user attack whose value may come from the environment.

    A digest in the placeholder distinguishes cells with different values. The numeric settings that analysis requires,
    such as epsilon, are never redacted.
    """
    if type(attack) in ATTACKS.values():
        return {}
    section = raw_config.redacted_values["attacks"]
    entry = section[entry_index] if isinstance(section, list) else section
    # A default value in the user's function may also have been read from the environment.
    environment_values = [value for value in os.environ.values() if len(value) >= _MIN_SECRET_LENGTH]
    placeholders = {}
    for name, value in attack.get_settings().items():
        unresolved_value = entry.get(name) if isinstance(entry, dict) else entry
        is_environment_value = isinstance(value, str) and value in environment_values
        may_be_secret = is_environment_value or raw_config.may_call_resolver(unresolved_value)
        if may_be_secret and name not in SETTING_COLUMNS:
            placeholders[name] = f"<redacted {compute_digest(attack.name, repr(value))[:8]}>"
    return placeholders
