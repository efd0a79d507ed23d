"""Loading and validating a sweep's models, and matching them with the models of the stored rows."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from analysis.storage.image_codec import convert_to_float
from analysis.storage.index_ranges import format_index_ranges
from analysis.storage.manifest import Manifest, ModelMetadata, ModelRecord, PlanRecord
from attacks import Attack, Classifier
from attacks.core.errors import InputError
from attacks.models.validation import BACKGROUND_CLASS_HINT
from sweep.config.ensembles import ModelGroupSettings
from sweep.config.settings import SweepConfig
from sweep.console.model_loading import show_model_loading
from sweep.data.dataset import Dataset
from sweep.identity import compute_digest
from sweep.models.builder import load_model
from sweep.models.bundled import is_bundled_config
from sweep.models.checks import (
    check_accuracy,
    check_class_order,
    measure_attack_row_bytes,
    measure_logit_size,
    select_evenly_spaced,
    validate_gradient,
)
from sweep.models.fingerprint import compute_fingerprint
from sweep.models.groups import ResolvedModelGroup
from sweep.models.preprocessing import infer_preprocessing, read_input_images
from sweep.models.records import assign_digests, find_changed_models
from sweep.models.settings import ModelConfig
from sweep.models.stored_verdicts import describe_verdict_mismatch
from sweep.storage.stored_index import StoredRowIndex
from sweep.training.migrations import migrate_recipe
from sweep.user_code.code_digest.record import describe_unverifiable_code
from sweep.user_code.serialization import SerializedObject, serialize_object
from sweep.validation import add_error_context

_PROFILE_IMAGE_COUNT = 64


@dataclass(frozen=True, kw_only=True)
class ModelRegistry:
    """The validated models of a sweep.

    Attributes:
        sources: In the order of the config. A source that is stored under another name has that name.
        victims: In the order of the config. They include the sources and their members.
        groups: The victims and the unchanged stored groups, by name.
        changes: For each stored group that is no longer the same, a description of the change.
        unverified_reasons: What could not be verified about each model that is reused without a comparable code digest.
        records: The manifest's model records, by model name.
        classifiers: By model digest.
        class_count: The number of classes, which is the same for all models.
        sample_images: The first image of the dataset, with shape (1, ...), in the dataset's dtype.
        weight_bytes: The total size of the models' state dicts.
        stored_metadata: The manifest's metadata of the unchanged models, by model name.
        recipes: The training settings of each model that has a recipe, by model name.
        axis_metadata: For each model on a `weights` or `args` axis, those fields of `ModelMetadata`, by model name.
        untrained_names: The models that have a recipe and only their initial weights.
    """

    sources: list[ResolvedModelGroup]
    victims: list[ResolvedModelGroup]
    groups: dict[str, ResolvedModelGroup]
    changes: dict[str, str]
    unverified_reasons: dict[str, str]
    records: dict[str, ModelRecord]
    classifiers: dict[str, Classifier]
    class_count: int
    sample_images: np.ndarray
    weight_bytes: int
    stored_metadata: dict[str, ModelMetadata]
    recipes: dict[str, dict[str, Any]]
    axis_metadata: dict[str, dict[str, Any]]
    untrained_names: set[str]


@dataclass(frozen=True)
class SourceProfile:
    """Measurements of the sources that have rows to attack.

    Attributes:
        row_bytes: The activation memory for one row, by source digest.
        model_metadata: The manifest's metadata of these sources' members and of the stored models, by model name.
    """

    row_bytes: dict[str, int]
    model_metadata: dict[str, ModelMetadata]


@dataclass(frozen=True)
class _LoadedModels:
    """`classifiers` and `records` are by model name."""

    classifiers: dict[str, Classifier]
    records: dict[str, ModelRecord]
    class_count: int
    sample_images: np.ndarray
    weight_bytes: int


def create_model_registry(
    config: SweepConfig,
    dataset: Dataset,
    stored_index: StoredRowIndex,
    manifest: Manifest,
    trained_weight_paths: Mapping[str, Path],
) -> ModelRegistry:
    """Load and validate the source and victim models of a sweep, and compare them with the stored ones.

    Args:
        config: The sweep.
        dataset: Its images. The first model determines the decoding settings that are unset.
        stored_index: The rows in the output directory.
        manifest: The manifest of the output directory.
        trained_weight_paths: Maps model names to weights files. A model with a recipe and no entry is validated with
            its initial weights.

    Raises:
        InputError: A model is invalid or cannot be distinguished from a stored one, the models have different class
            counts, or two sources are the same model.
    """
    # A name is bound to its model only by stored rows.
    bound_names = {*stored_index.source_names, *stored_index.verdict_counts}
    stored_groups = {
        name: ResolvedModelGroup.from_record(record) for name, record in manifest.groups.items() if name in bound_names
    }
    stored_records = {name: manifest.models[name] for group in stored_groups.values() for name in group.members}
    catalog = config.model_catalog.models
    recipes = {name: model.training.recipe.to_dict() for name, model in catalog.items() if model.training}
    untrained_names = recipes.keys() - trained_weight_paths.keys()

    model_configs = {name: catalog[name] for group in config.victims for name in group.members}
    with show_model_loading(len(model_configs)) as start_model:
        models = _load_models(list(model_configs.values()), dataset, trained_weight_paths, start_model)
    for name, classifier in models.classifiers.items():
        if name not in stored_records and name not in untrained_names:
            with add_error_context(f"model {name}"):
                check_class_order(classifier, dataset, models.class_count)

    model_changes, unverified_reasons = _compare_with_stored_models(config, dataset, models, stored_records)
    records = assign_digests(stored_records, models.records, model_changes)
    victims = [_resolve_group(group, records) for group in config.victims]
    changes = _find_changed_groups(stored_groups, victims, model_changes)
    groups = {name: group for name, group in stored_groups.items() if name not in changes}
    groups |= {victim.name: victim for victim in victims}
    sources = [groups[group.name] for group in config.sources]
    _check_distinct_sources(sources)
    stored_sources = [groups[name] for name in stored_index.source_names if name not in changes]
    axis_metadata: dict[str, dict[str, Any]] = {
        name: {"axis_values": model.axis_values, "entry_name": model.entry_name}
        for name, model in model_configs.items()
        if model.axis_values
    }
    return ModelRegistry(
        sources=_apply_stored_names(sources, stored_sources),
        victims=victims,
        groups=groups,
        changes=changes,
        unverified_reasons=unverified_reasons,
        records=records,
        classifiers={records[name].digest: classifier for name, classifier in models.classifiers.items()},
        class_count=models.class_count,
        sample_images=models.sample_images,
        weight_bytes=models.weight_bytes,
        stored_metadata={
            name: replace(metadata, recipe=migrate_recipe(metadata.recipe), **axis_metadata.get(name, {}))
            for name, metadata in manifest.model_metadata.items()
            if name in stored_records and name not in model_changes
        },
        recipes=recipes,
        axis_metadata=axis_metadata,
        untrained_names=untrained_names,
    )


def _load_models(
    model_configs: list[ModelConfig],
    dataset: Dataset,
    trained_weight_paths: Mapping[str, Path],
    start_model: Callable[[str], None],
) -> _LoadedModels:
    first_name = model_configs[0].name
    classifiers = {}
    records = {}
    weight_bytes = 0
    for config in model_configs:
        name = config.name
        start_model(name)
        with add_error_context(f"model {name}"):
            model = load_model(config, trained_weight_paths.get(name))
        if name == first_name:
            infer_preprocessing(dataset, model)
            sample_images = dataset.read_images(dataset.indices[:1])
        with add_error_context(f"model {name}"):
            inputs = torch.from_numpy(convert_to_float(sample_images))
            fingerprint = compute_fingerprint(model.classifier, inputs, config.base_directory)
        if name == first_name:
            class_count = fingerprint.class_count
            dataset.check_class_count(name, class_count)
        elif fingerprint.class_count != class_count:
            hint = ""
            if abs(fingerprint.class_count - class_count) == 1:
                larger_name = name if fingerprint.class_count > class_count else first_name
                hint = f". If {larger_name} has a background class, {BACKGROUND_CLASS_HINT}"
            raise InputError(
                f"{name} has {fingerprint.class_count} classes and {first_name} has {class_count};"
                f" all models must have the same classes{hint}"
            )
        record = fingerprint.record
        if config.training and name not in trained_weight_paths:
            # Recipes that start from equal weights still produce different models.
            record = replace(
                record,
                digest=compute_digest(record.digest, name),
                content_digest=compute_digest(record.content_digest, name),
            )
        classifiers[name] = model.classifier
        records[name] = record
        weight_bytes += fingerprint.weight_bytes
    return _LoadedModels(classifiers, records, class_count, sample_images, weight_bytes)


def _compare_with_stored_models(
    config: SweepConfig, dataset: Dataset, models: _LoadedModels, stored_records: Mapping[str, ModelRecord]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the changes and the unverified reasons, by model name. Without code digests, verdicts are compared."""
    changes = find_changed_models(stored_records, models.records)
    unverified_reasons = {}
    output_directory = config.execution.output_directory
    for name in sorted((stored_records.keys() & models.records.keys()) - changes.keys()):
        record = models.records[name]
        assert record.code and record.logit_scale is not None
        stored_code = stored_records[name].code
        reason = describe_unverifiable_code(stored_code, record.code)
        if not reason or is_bundled_config(config.model_catalog.models[name]):
            continue
        classifier = models.classifiers[name]
        if mismatch := describe_verdict_mismatch(name, classifier, record.logit_scale, output_directory, dataset):
            changes[name] = mismatch
        else:
            unchecked_properties = "its code" if stored_code else "its code and gradient"
            unverified_reasons[name] = (
                f"{reason}. Its weights, preprocessing, logits and sampled verdicts match;"
                f" {unchecked_properties} could not be checked"
            )
    return changes, unverified_reasons


def _resolve_group(group: ModelGroupSettings, records: Mapping[str, ModelRecord]) -> ResolvedModelGroup:
    model_digests = [records[name].digest for name in group.members]
    ensemble_weights = group.weights or []
    if len(model_digests) == 1:
        digest = model_digests[0]
    else:
        formatted_weights = [f"{weight:.9g}" for weight in ensemble_weights]
        digest = compute_digest(sorted(zip(model_digests, formatted_weights, strict=True)), group.fusion)
    return ResolvedModelGroup(
        name=group.name,
        digest=digest,
        members=group.members,
        model_digests=model_digests,
        weights_digests=[records[name].weights_digest for name in group.members],
        ensemble_weights=ensemble_weights,
        fusion=group.fusion,
    )


def _find_changed_groups(
    stored_groups: Mapping[str, ResolvedModelGroup],
    victims: Iterable[ResolvedModelGroup],
    model_changes: Mapping[str, str],
) -> dict[str, str]:
    changes = {}
    for name, group in stored_groups.items():
        if changed_member := next((member for member in group.members if member in model_changes), None):
            changes[name] = f"the model {changed_member} has changed: {model_changes[changed_member]}"
    for victim in victims:
        if victim.name in stored_groups and stored_groups[victim.name].digest != victim.digest:
            changes.setdefault(victim.name, f"the members, weights or fusion of {victim.name} have changed")
    return changes


def _check_distinct_sources(sources: Iterable[ResolvedModelGroup]) -> None:
    names_by_digest: dict[str, str] = {}
    for source in sources:
        first_name = names_by_digest.setdefault(source.digest, source.name)
        if first_name != source.name:
            raise InputError(f"the sources {first_name} and {source.name} are the same model")


def _apply_stored_names(
    sources: Iterable[ResolvedModelGroup], stored_sources: Collection[ResolvedModelGroup]
) -> list[ResolvedModelGroup]:
    """Give each source the name under which it is stored, so that all rows of a cell have the same source name."""
    stored_sources_by_digest = {source.digest: source for source in stored_sources}
    renamed_sources = []
    for source in sources:
        stored_source = stored_sources_by_digest.get(source.digest, source)
        renamed_sources.append(replace(source, name=stored_source.name, members=stored_source.members))
    return renamed_sources


def profile_sources(
    registry: ModelRegistry,
    source_attacks: Collection[tuple[ResolvedModelGroup, Attack]],
    dataset: Dataset,
    stored_plans: Iterable[PlanRecord],
) -> SourceProfile:
    """Check that the sources can be attacked, and measure their memory use and logit size on a sample of `dataset`.

    Args:
        registry: Provides the classifiers.
        source_attacks: The source and the attack of each cell that has rows to attack.
        dataset: The images.
        stored_plans: If they have all these sources on the same images, accuracy and logit size are not measured again.

    Raises:
        InputError: A member of a source has no gradient although one of its attacks needs it, or its clean accuracy
            is at chance.
    """
    sources_by_digest = {source.digest: source for source, _ in source_attacks}
    gradient_attack_names = {
        digest: attack.name
        for source, attack in source_attacks
        if attack.model_access == "gradients"
        for digest in source.model_digests
    }
    model_metadata = dict(registry.stored_metadata)
    if not sources_by_digest:
        return SourceProfile({}, model_metadata)
    index_ranges = format_index_ranges(dataset.indices)
    measured_digests = {plan.source_digest for plan in stored_plans if plan.index_ranges == index_ranges}
    is_measured = all(
        source.digest in measured_digests and model_metadata.keys() >= set(source.members)
        for source in sources_by_digest.values()
    )
    indices = dataset.indices[:2] if is_measured else select_evenly_spaced(dataset.indices, _PROFILE_IMAGE_COUNT)
    images = read_input_images(dataset, indices)
    labels = torch.from_numpy(dataset.get_labels(indices))
    model_row_bytes = {}
    for digest in dict.fromkeys(digest for source in sources_by_digest.values() for digest in source.model_digests):
        # Several names can refer to one model.
        names = [name for name, record in registry.records.items() if record.digest == digest]
        classifier = registry.classifiers[digest]
        with add_error_context(f"source {names[0]}"):
            if digest in gradient_attack_names:
                with add_error_context(f"attack {gradient_attack_names[digest]}"):
                    validate_gradient(classifier, images)
            model_row_bytes[digest] = measure_attack_row_bytes(classifier, images)
            if is_measured:
                continue
            logit_size = measure_logit_size(classifier, images)
            if not (dataset.settings.allow_chance or names[0] in registry.untrained_names):
                check_accuracy(classifier, images, labels, registry.class_count)
        for name in names:
            model_metadata[name] = ModelMetadata(
                logit_size=logit_size, recipe=registry.recipes.get(name, {}), **registry.axis_metadata.get(name, {})
            )
    row_bytes = {
        source_digest: sum(model_row_bytes[digest] for digest in source.model_digests)
        for source_digest, source in sources_by_digest.items()
    }
    return SourceProfile(row_bytes, model_metadata)


def serialize_models(registry: ModelRegistry) -> dict[str, SerializedObject]:
    """Return the serialized classifiers of `registry` for the workers, by model digest.

    Raises:
        InputError: A model cannot be pickled.
    """
    serialized_models = {}
    for victim in registry.victims:
        with add_error_context(f"model {victim.name}"):
            for digest in victim.model_digests:
                if digest not in serialized_models:
                    serialized_models[digest] = serialize_object(registry.classifiers[digest])
    return serialized_models
