"""Cells: the points of a sweep's grid."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from analysis.storage.image_codec import convert_to_float
from analysis.storage.schema import SETTING_COLUMNS
from attacks import Attack
from attacks.algorithms.method_attack import MethodAttack
from attacks.core.errors import InputError
from attacks.gradients.reference_pool import ReferencePool
from attacks.models.evaluation_mode import use_evaluation_mode
from sweep.config.attack_entries import AttackWithGoals
from sweep.config.settings import SweepConfig
from sweep.data.dataset import Dataset
from sweep.data.readers.torchvision import BUNDLED_IMAGE_COUNT
from sweep.data.settings import NAMED_DATASETS
from sweep.identity import compute_digest
from sweep.models.groups import ResolvedModelGroup
from sweep.planning.model_registry import ModelRegistry
from sweep.validation import add_error_context
from sweep.workers.messages import TaskCell

MAX_ROW_COUNT = 50_000_000
_UINT8_LEVEL_COUNT = 256
_REFERENCE_IMAGE_COUNT = 16


@dataclass(frozen=True)
class Cell:
    """One grid point.

    Attributes:
        attack: The attack with its settings.
        source: The attacked model or ensemble.
        goal: The name of a goal, or a class index as a string.
        seed: Seeds the targets and the attack.
        levels: The number of quantization levels, or None.
        redactions: The placeholder that is stored and printed instead of each setting that may contain a secret.
    """

    attack: Attack
    source: ResolvedModelGroup
    goal: str
    seed: int
    levels: int | None
    redactions: Mapping[str, str] = field(default_factory=dict, compare=False)

    @cached_property
    def id(self) -> str:
        """The stored `cell_id`."""
        # Defaults are omitted, so that a setting added by a later release changes no stored identifier.
        attack_identity = [self.attack.name, self.attack.revision, self._get_non_default_settings()]
        return compute_digest(attack_identity, self.source.digest, self.goal, self.seed, self.levels)

    @cached_property
    def task_cell(self) -> TaskCell:
        """The form of this cell that is sent to workers."""
        return TaskCell(attack=self.attack, seed=self.seed, columns=self._create_columns(), description=str(self))

    def __str__(self) -> str:
        settings = ", ".join(
            f"{name} {self.redactions.get(name, value)}" for name, value in self._get_non_default_settings().items()
        )
        return (
            f"{self.attack.name} ({settings or 'defaults'}) from {self.source.name}, goal {self.goal}, seed {self.seed}"
        )

    def _get_non_default_settings(self) -> dict[str, object]:
        defaults = {setting.name: setting.default for setting in fields(self.attack)}
        return {name: value for name, value in self.attack.get_settings().items() if value != defaults[name]}

    def _create_columns(self) -> dict[str, Any]:
        settings = {**self.attack.get_settings(), **self.redactions}
        return {
            "cell_id": self.id,
            "attack": self.attack.name,
            "revision": self.attack.revision,
            "source": self.source.name,
            "members": self.source.members,
            "goal": self.goal,
            "seed": self.seed,
            "levels": self.levels,
            **{name: settings.get(name, getattr(self.attack, name, None)) for name in SETTING_COLUMNS},
            "settings": json.dumps(settings, default=repr),
        }


class CellRows(NamedTuple):
    """Rows of one cell: their image indices and targets, both with shape (row_count,)."""

    cell: Cell
    indices: np.ndarray
    targets: np.ndarray


def create_cells(config: SweepConfig, dataset: Dataset, model_registry: ModelRegistry) -> list[Cell]:
    """Return the distinct cells of the grid.

    Args:
        config: Provides the attacks, goals, seeds and levels.
        dataset: Its targets, if any, are the default goal.
        model_registry: Provides the sources and the image format.

    Raises:
        InputError: An attack does not support its goal, the image shape, a source's architecture or `levels`, or there
            are too many rows.
    """
    default_goals = ["given" if dataset.has_targets else "untargeted"]
    sample_images = model_registry.sample_images
    entries = _add_reference_pool(config.attack_entries, dataset)
    for entry in entries:
        is_targeted = (entry.goals or default_goals) != ["untargeted"]
        with add_error_context(entry.attack.name):
            entry.attack.check_task(sample_images.shape[1:], targeted=is_targeted)
            if levels := _choose_levels(config, entry.attack, sample_images):
                entry.attack.check_levels(levels)
    _check_architectures([entry.attack for entry in entries], model_registry)

    target_count = compute_target_count(config, model_registry)
    rows_per_image = sum(
        target_count if goal == "all" else 1 for entry in entries for goal in entry.goals or default_goals
    )
    row_count = len(model_registry.sources) * len(config.seeds) * rows_per_image * len(dataset.indices)
    if row_count > MAX_ROW_COUNT:
        raise InputError(
            f"the sweep has {row_count:,} rows, and the limit is {MAX_ROW_COUNT:,}; reduce data.count or split the grid"
        )

    cells_by_id = {}
    for entry in entries:
        levels = _choose_levels(config, entry.attack, sample_images)
        for source, goal, seed in itertools.product(model_registry.sources, entry.goals or default_goals, config.seeds):
            attack = entry.attack
            if isinstance(attack, MethodAttack):
                attack = attack.resolve_defaults(targeted=goal != "untargeted")
            cell = Cell(attack, source, goal, seed, levels, entry.redactions)
            cells_by_id[cell.id] = cell
    return list(cells_by_id.values())


def _add_reference_pool(entries: list[AttackWithGoals], dataset: Dataset) -> list[AttackWithGoals]:
    """Give the attacks that need one a seeded sample of the split, which does not depend on the selected images."""
    attacks = [entry.attack for entry in entries]
    if not any(isinstance(attack, MethodAttack) and attack.needs_reference_images for attack in attacks):
        return entries
    # A later MNIST image would require a download.
    candidate_count = BUNDLED_IMAGE_COUNT if dataset.settings.source in NAMED_DATASETS else dataset.split_size
    # NumPy guarantees the stream of RandomState across versions, so a stored cell keeps its pool.
    indices = np.random.RandomState(0).permutation(candidate_count)[:_REFERENCE_IMAGE_COUNT]
    with add_error_context("the reference images of admix and cfm"):
        pool = ReferencePool(torch.from_numpy(dataset.read_images(np.sort(indices))))
    return [
        replace(entry, attack=replace(attack, reference_pool=pool)) if isinstance(attack, MethodAttack) else entry
        for entry, attack in zip(entries, attacks, strict=True)
    ]


def _check_architectures(attacks: list[Attack], model_registry: ModelRegistry) -> None:
    attacks_by_method = {
        attack.get_method(): attack
        for attack in attacks
        if isinstance(attack, MethodAttack) and attack.get_method().changes_layers
    }
    if not attacks_by_method:
        return
    image = torch.tensor(convert_to_float(model_registry.sample_images))
    source_names = {digest: source.name for source in model_registry.sources for digest in source.model_digests}
    for digest, source_name in source_names.items():
        classifier = model_registry.classifiers[digest]
        with use_evaluation_mode(classifier, image):
            for attack in attacks_by_method.values():
                with add_error_context(f"{attack.name} from {source_name}"):
                    attack.check_model(classifier, image)


def compute_target_count(config: SweepConfig, model_registry: ModelRegistry) -> int:
    """Return the number of targets per image under `goal: all`, given `config` and the classes of `model_registry`."""
    return min(model_registry.class_count - 1, config.max_target_count)


def _choose_levels(config: SweepConfig, attack: Attack, sample_images: np.ndarray) -> int | None:
    if config.levels != "auto":
        return config.levels
    if sample_images.dtype == np.uint8 and not attack.is_weakened_by_quantization(_UINT8_LEVEL_COUNT):
        return _UINT8_LEVEL_COUNT
    return None
