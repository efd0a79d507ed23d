"""The config of a sweep, validated as far as possible without loading models or data."""

from dataclasses import dataclass
from typing import Any, Literal

from attacks import Attack
from attacks.core.errors import InputError
from attacks.models.precision import Precision
from sweep.config.attack_entries import AttackWithGoals, parse_attack_entries
from sweep.config.callbacks import CallbackConfig, parse_callbacks
from sweep.config.data import parse_data_settings
from sweep.config.ensembles import ModelGroupSettings, deduplicate_groups, parse_model_groups
from sweep.config.execution import ExecutionSettings, parse_execution_settings
from sweep.config.goals import parse_goals
from sweep.config.grid import parse_axis
from sweep.config.loader import RawConfig
from sweep.config.model_catalog import ModelCatalog
from sweep.config.published import PublishedSettings
from sweep.config.search_spaces import MAX_VALUE_COUNT, Sampler, expand_ranges
from sweep.data.settings import DataSettings
from sweep.validation import MAX_SEED, SettingsModel, add_error_context, define_field, parse_integer, parse_settings

_REQUIRED_KEYS = ("data", "sources", "attacks")

StoreImages = int | Literal["all", "none"]


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """The validated config of a sweep.

    Attributes:
        execution: Where the sweep runs and is stored.
        data: The images to attack.
        model_catalog: Every model that the config defines or refers to.
        sources: The distinct groups to attack.
        victims: The distinct groups to evaluate on. They include every source and every member of a source.
        shared_victim_names: The victims that score the examples of every source. With `cross_scoring: false`, the
            others score only the examples of the sources that they are or belong to.
        attack_entries: Each grid point of each attack, with its goals.
        max_target_count: The maximum number of targets per image for the goal `all` (config key `most_targets`).
        seeds: The distinct seeds.
        levels: The number of quantization levels, "auto", or None for no quantization.
        precision: The precision of the search. It is not part of a row's identifier.
        store_images: "all", "none", or the number of images whose clean and adversarial pixels are stored.
        unfiltered: Whether rates count the images that a victim misclassifies before the attack.
        redo: Whether to recompute the rows of a changed model or attack.
        callbacks: The logger callbacks.
        redacted_values: The config as it is stored in the manifest.
    """

    execution: ExecutionSettings
    data: DataSettings
    model_catalog: ModelCatalog
    sources: list[ModelGroupSettings]
    victims: list[ModelGroupSettings]
    shared_victim_names: frozenset[str]
    attack_entries: list[AttackWithGoals]
    max_target_count: int
    seeds: list[int]
    levels: int | Literal["auto"] | None
    precision: Precision
    store_images: StoreImages
    unfiltered: bool
    redo: bool
    callbacks: list[CallbackConfig]
    redacted_values: dict[str, Any]

    @property
    def attacks(self) -> list[Attack]:
        """The attack of each element of `attack_entries`."""
        return [entry.attack for entry in self.attack_entries]


class _ScalarSettings(SettingsModel):
    """The top-level keys that are neither sections nor grid axes."""

    most_targets: int = define_field(
        100,
        description="The maximum number of targets per image",
        at_least=1,
        at_most=10**6,
        expected="an integer from 1 to 1,000,000",
    )
    num_samples: int | None = define_field(
        None, description="The number of joint draws of the sampled settings", at_least=1, at_most=MAX_VALUE_COUNT
    )
    sample_seed: int = define_field(0, description="The seed of those draws", at_least=0, at_most=MAX_SEED)
    levels: int | Literal["auto"] | None = define_field(
        "auto",
        description="The number of quantization levels",
        at_least=2,
        at_most=2**16,
        expected="an integer from 2 to 65,536, auto or null",
    )
    precision: Precision = define_field("auto", description="The precision of the search")
    store_images: StoreImages = define_field(
        "all",
        description="The images whose pixels are stored",
        at_least=0,
        expected="all, none or a number of images",
    )
    cross_scoring: bool = define_field(True, description="Score the examples of each source on the other sources")
    unfiltered: bool = define_field(False, description="Count images that are misclassified before the attack")
    redo: bool = define_field(False, description="Recompute the rows of a changed model or attack")


def parse_sweep_config(raw_config: RawConfig) -> SweepConfig:
    """Validate `raw_config` and expand its grids. User attacks are imported, but no model or data is loaded.

    Raises:
        InputError: The config is invalid. The message names the key.
    """
    values = raw_config.values
    execution = parse_execution_settings(raw_config)
    for key in _REQUIRED_KEYS:
        if not values.get(key):
            raise InputError(f"{key} is required; `advsweep list` shows the choices")

    model_catalog = ModelCatalog(raw_config)
    with add_error_context("sources"):
        sources = parse_model_groups(values["sources"], model_catalog)
    with add_error_context("victims"):
        listed_victims = parse_model_groups(values.get("victims") or [], model_catalog)
    source_members = [ModelGroupSettings(members=[name]) for source in sources for name in source.members]

    default_goals = parse_goals(values.get("goal"))
    with add_error_context("seed"):
        seed_axis = expand_ranges(values.get("seed", 0), (int,))
    seed_values = parse_axis("seed", seed_axis)
    seeds = [parse_integer("seed", value, minimum=0, maximum=MAX_SEED) for value in seed_values]
    scalar_settings = _ScalarSettings(**{key: values[key] for key in _ScalarSettings.model_fields if key in values})
    with add_error_context("data"):
        data = parse_data_settings(raw_config, {("data",): values["data"]})
    sampler = Sampler(scalar_settings.num_samples, scalar_settings.sample_seed)
    attack_entries = parse_attack_entries(raw_config, default_goals, len(sources) * len(seeds), sampler)
    if values.get("published") is not None:
        with add_error_context("published"):
            published = parse_settings(PublishedSettings, values["published"])
            published.check_table([entry.attack for entry in attack_entries])

    victims = deduplicate_groups([*sources, *source_members, *listed_victims])
    shared_victims = victims if scalar_settings.cross_scoring else listed_victims
    return SweepConfig(
        execution=execution,
        data=data,
        model_catalog=model_catalog,
        sources=deduplicate_groups(sources),
        victims=victims,
        shared_victim_names=frozenset(victim.name for victim in shared_victims),
        attack_entries=attack_entries,
        max_target_count=scalar_settings.most_targets,
        seeds=list(dict.fromkeys(seeds)),
        levels=scalar_settings.levels,
        precision=scalar_settings.precision,
        store_images=scalar_settings.store_images,
        unfiltered=scalar_settings.unfiltered,
        redo=scalar_settings.redo,
        callbacks=parse_callbacks(raw_config),
        redacted_values=raw_config.redacted_values,
    )
