"""The `sources` and `victims` sections of a config: single models, ensembles, and shorthands for sets of ensembles."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Self

import pydantic

from attacks.core.errors import InputError
from attacks.models.ensemble import Fusion
from sweep.config.grid import parse_axis
from sweep.config.model_catalog import ModelCatalog
from sweep.validation import SettingsModel, define_field, parse_settings, validate_mapping

MAX_SUBSET_COUNT = 1000
_SHORTHAND_KEYS = {"subsets", "sizes", "leave_one_out"}


class ModelGroupSettings(SettingsModel):
    """A source or victim: one model, or an ensemble.

    After construction, `members` is sorted, `weights` is in the same order and sums to 1, and `name` is not empty.
    """

    members: list[str] = define_field(description="The names of the models", expected="a list of model names")
    name: str = define_field("", description="The name in the results; by default the sorted members, joined by `+`")
    fusion: Fusion = define_field(
        "logits", description="Average the `logits` or the `probabilities`, or require the margin on `every` member"
    )
    weights: list[float] | None = define_field(
        None,
        description="The relative weight of each member; by default equal",
        expected="a list with one positive number per member",
    )

    @pydantic.model_validator(mode="after")
    def _validate_and_normalize(self) -> Self:
        if not self.members or len(set(self.members)) < len(self.members):
            raise InputError(f"members must name one or more models, each once, got {self.members}")
        weights = [1.0] * len(self.members) if self.weights is None else self.weights
        if len(weights) != len(self.members) or min(weights) <= 0:
            raise InputError(f"weights must be {len(self.members)} positive numbers, one per member, got {weights}")
        if self.fusion == "every" and self.weights is not None:
            raise InputError("weights have no effect with fusion=every, which computes no average; remove them")
        weights_by_member = dict(sorted(zip(self.members, weights, strict=True)))
        total_weight = sum(weights_by_member.values())
        # The instance is frozen, so attribute assignment is not available.
        vars(self).update(
            members=list(weights_by_member),
            weights=[weight / total_weight for weight in weights_by_member.values()],
            name=self.name or "+".join(weights_by_member),
        )
        return self


def parse_model_groups(section: Any, catalog: ModelCatalog) -> list[ModelGroupSettings]:
    """Return the groups that the `sources` or `victims` section defines, in order and possibly with duplicates.

    Args:
        section: One entry, or a list of entries. An entry is a model name, a list of names, the settings of an
            ensemble, or a shorthand.
        catalog: Resolves the model names.

    Raises:
        InputError: An entry is invalid, or names an unknown model.
    """
    entries = section if isinstance(section, list) else [section]
    groups: list[ModelGroupSettings] = []
    for entry in entries:
        if isinstance(entry, list):
            groups.append(_parse_ensemble({"members": entry}, catalog))
        elif not isinstance(entry, dict):
            groups += [ModelGroupSettings(members=[name]) for name in catalog.resolve_name(entry)]
        elif entry.keys() & _SHORTHAND_KEYS:
            groups += _expand_shorthand(entry, catalog)
        else:
            groups.append(_parse_ensemble(entry, catalog))
    return groups


def deduplicate_groups(groups: list[ModelGroupSettings]) -> list[ModelGroupSettings]:
    """Return the first occurrence of each of `groups`.

    Raises:
        InputError: Two different groups have the same name.
    """
    groups_by_name: dict[str, ModelGroupSettings] = {}
    for group in groups:
        first_group = groups_by_name.setdefault(group.name, group)
        if first_group != group:
            raise InputError(f"two different models or ensembles are named {group.name!r}; set a unique `name` on each")
    return list(groups_by_name.values())


def _resolve_names(names: list[Any], catalog: ModelCatalog) -> list[str]:
    return [model_name for name in names for model_name in catalog.resolve_name(name)]


def _parse_ensemble(entry: dict[str, Any], catalog: ModelCatalog) -> ModelGroupSettings:
    if isinstance(entry.get("members"), list):
        entry = entry | {"members": _resolve_names(entry["members"], catalog)}
    return parse_settings(ModelGroupSettings, entry)


def _expand_shorthand(entry: dict[str, Any], catalog: ModelCatalog) -> Iterator[ModelGroupSettings]:
    """Expand `{subsets: MODELS, sizes: SIZES}` or `{leave_one_out: MODELS}`. Either may have a `fusion`."""
    if "leave_one_out" in entry:
        shorthand_key = "leave_one_out"
        validate_mapping(entry, ["leave_one_out", "fusion"])
    else:
        shorthand_key = "subsets"
        validate_mapping(entry, ["subsets", "fusion", "sizes"])
    model_names = _resolve_names(parse_axis(shorthand_key, entry.get(shorthand_key, [])), catalog)
    model_count = len(model_names)
    if model_count < 2 or len(set(model_names)) < model_count:
        raise InputError(f"{shorthand_key} must name two or more models, each once, got {model_names}")

    valid_sizes = list(range(1, model_count + 1))
    default_sizes = valid_sizes if shorthand_key == "subsets" else [model_count - 1]
    sizes = parse_axis("sizes", entry.get("sizes", default_sizes))
    if any(type(size) is not int or size not in valid_sizes for size in sizes):
        raise InputError(f"sizes must be integers from 1 to {model_count}, got {sizes}")
    subset_count = sum(math.comb(model_count, size) for size in set(sizes))
    if subset_count > MAX_SUBSET_COUNT:
        raise InputError(
            f"{shorthand_key} expands to {subset_count:,} ensembles, and the limit is {MAX_SUBSET_COUNT:,};"
            " list fewer `sizes`"
        )
    for size in sizes:
        for members in itertools.combinations(model_names, size):
            yield _create_subset(list(members), entry.get("fusion", "logits"))


def _create_subset(members: list[str], fusion: Any) -> ModelGroupSettings:
    """Return a group whose name includes a non-default fusion. A single model has no fusion."""
    group = ModelGroupSettings(members=members, fusion=fusion)
    if len(members) == 1:
        return ModelGroupSettings(members=members)
    if group.fusion == "logits":
        return group
    return ModelGroupSettings(members=members, fusion=group.fusion, name=f"{group.name} ({group.fusion})")
