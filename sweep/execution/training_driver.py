"""The driver's part of training: finding the untrained models, running their tasks, and writing their files."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from analysis.storage.image_codec import convert_to_float
from analysis.storage.manifest import CodeRecord
from analysis.storage.output_directory import OutputDirectory
from attacks.core.errors import InputError
from attacks.models.timeout import enforce_timeouts
from clusters.messages import FetchSharedValue, SendMessage, TaskBatch, TaskFailure
from clusters.resources import TrialResources
from sweep.console.progress import show_progress
from sweep.data.dataset import Dataset
from sweep.data.settings import NAMED_DATASETS, DataSettings
from sweep.execution.errors import IncompleteError
from sweep.execution.executors import Executor
from sweep.identity import compute_digest
from sweep.models.builder import load_model
from sweep.models.checkpoints import read_training_metadata, serialize_weights
from sweep.models.checks import validate_classifier, validate_gradient
from sweep.models.classifier import LoadedModel
from sweep.models.preprocessing import infer_preprocessing, read_input_images
from sweep.models.settings import ModelConfig
from sweep.models.training_metadata import (
    compute_checkpoint_digest,
    create_training_metadata,
    find_changed_key,
    serialize_data_selection,
)
from sweep.training.settings import TrainingConfig, TrainingRecipe
from sweep.user_code.code_digest.object_graph import ObjectGraph
from sweep.user_code.code_digest.record import create_code_record, describe_code_change
from sweep.user_code.serialization import serialize_object
from sweep.validation import add_error_context
from sweep.workers.training_task import EpochResult, TrainingResult, TrainingTask, run_training_task


@dataclass(frozen=True)
class PendingTraining:
    """A model that has a recipe and no stored weights.

    Attributes:
        metadata: What its weights file will record, apart from the measured accuracy.
        train_data_digest, test_data_digest: Keys of `TrainingPlan.datasets`.
        checkpoint_file_name: Relative to the output directory.
        completed_epoch_count: The number of epochs in that checkpoint, or 0.
    """

    config: ModelConfig
    recipe: TrainingRecipe
    metadata: dict[str, Any]
    train_data_digest: str
    test_data_digest: str
    checkpoint_file_name: str
    completed_epoch_count: int

    @property
    def remaining_epoch_count(self) -> int:
        """The number of epochs that are still to run."""
        return self.recipe.total_epoch_count - self.completed_epoch_count


@dataclass(frozen=True)
class TrainingPlan:
    """The training state of the models that have a recipe.

    Attributes:
        weight_paths: The weights files of the trained models, by model name.
        pending: The untrained models, by name.
        datasets: The images and labels that they need, by digest. `run_training` empties it to release the memory.
    """

    output_directory: OutputDirectory
    weight_paths: dict[str, Path]
    pending: dict[str, PendingTraining]
    datasets: dict[str, tuple[np.ndarray, np.ndarray]]


def get_weights_file_name(model_name: str) -> str:
    """Return the path of a trained model's weights, relative to the output directory."""
    return f"models/{model_name}.safetensors"


def plan_training(models: Sequence[ModelConfig], output_directory: OutputDirectory) -> TrainingPlan:
    """Validate each model that has a recipe, and find its stored weights or checkpoint. Nothing is written.

    Raises:
        InputError: A model cannot be trained on its data, or its stored weights are from other settings, code or data.
    """
    dataset_cache = _DatasetCache()
    weight_paths = {}
    pending = {}
    for config in models:
        if config.training is None:
            continue
        with add_error_context(f"model {config.name}"):
            if output_directory.exists(get_weights_file_name(config.name)):
                weight_paths[config.name] = _verify_weights(config, config.training, output_directory, dataset_cache)
            else:
                pending[config.name] = _prepare_training(config, config.training, output_directory, dataset_cache)
    return TrainingPlan(output_directory, weight_paths, pending, dataset_cache.arrays if pending else {})


@dataclass
class _DatasetCache:
    """Holds each dataset in memory once, for all the models that use it."""

    arrays: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    digests_by_settings: dict[str, str] = field(default_factory=dict)

    def load_dataset(self, settings: DataSettings, model_name: str, model: LoadedModel) -> str:
        """Check that `model` is compatible with the data, read the data, and return its key in `arrays`."""
        dataset = Dataset(settings)
        infer_preprocessing(dataset, model)
        class_count = validate_classifier(model.classifier, read_input_images(dataset, dataset.indices[:1]))
        dataset.check_class_count(model_name, class_count)
        settings_key = repr(dataset.settings)
        if settings_key not in self.digests_by_settings:
            images = dataset.read_images(dataset.indices)
            labels = dataset.get_labels(dataset.indices)
            checksums = [hashlib.sha256(array.data).hexdigest() for array in (images, labels)]
            digest = compute_digest(images.shape, *checksums)
            self.digests_by_settings[settings_key] = digest
            self.arrays[digest] = (images, labels)
        return self.digests_by_settings[settings_key]


def _create_model_code_record(config: ModelConfig, model: LoadedModel) -> CodeRecord:
    classifier = model.classifier
    graph = ObjectGraph(config.base_directory, [*classifier.parameters(), *classifier.buffers()])
    return create_code_record(graph.collect_entries(classifier.model), graph.library_names)


def _verify_weights(
    config: ModelConfig, training: TrainingConfig, output_directory: OutputDirectory, dataset_cache: _DatasetCache
) -> Path:
    """Check that the stored weights are from the current settings, code and data, and return their local path."""
    model = load_model(config)
    file_name = get_weights_file_name(config.name)
    path = output_directory.get_local_path(file_name)
    stored_metadata = read_training_metadata(path)
    metadata = create_training_metadata(config.settings, training, model.classifier)
    if changed_key := find_changed_key(stored_metadata, metadata):
        raise InputError(
            f"{output_directory.format_path(file_name)} was trained with a different value of `{changed_key}`. Change"
            " the model's name or the output, or delete the file to train it again"
        )

    change = None
    if "code" in stored_metadata:
        stored_code = CodeRecord.from_dict(stored_metadata["code"])
        change = describe_code_change(stored_code, _create_model_code_record(config, model))
    # A named dataset does not change, and files that no longer exist cannot be compared.
    source = training.train_data.source
    if not change and source not in NAMED_DATASETS and Path(source).exists():
        with add_error_context("train.data"):
            data_digest = dataset_cache.load_dataset(training.train_data, config.name, model)
        if data_digest != stored_metadata["data_digest"]:
            change = "its training images or labels differ"
    if change:
        raise InputError(
            f"{output_directory.format_path(file_name)} is out of date: {change}. Change the model's name or the"
            " output, or delete the file to train it again. To keep the weights, replace `train` with `weights`"
        )
    return path


def _prepare_training(
    config: ModelConfig, training: TrainingConfig, output_directory: OutputDirectory, dataset_cache: _DatasetCache
) -> PendingTraining:
    model = load_model(config)
    metadata = create_training_metadata(config.settings, training, model.classifier)
    # As in `_verify_weights`, this precedes the first forward pass, which may change the model's attributes.
    code = _create_model_code_record(config, model)
    if not any(parameter.requires_grad for parameter in model.classifier.parameters()):
        raise InputError("the model has no trainable parameters")
    with add_error_context("train.data"):
        train_data_digest = dataset_cache.load_dataset(training.train_data, config.name, model)
    test_data_digest = train_data_digest
    if training.test_data:
        with add_error_context("train.test"):
            test_data_digest = dataset_cache.load_dataset(training.test_data, config.name, model)
    train_images, _ = dataset_cache.arrays[train_data_digest]
    _check_crop_padding(training.recipe.crop_padding, train_images.shape[-2:])
    validate_gradient(model.classifier, torch.from_numpy(convert_to_float(train_images[:2])))

    checkpoint_digest = compute_checkpoint_digest(metadata, train_data_digest, code)
    checkpoint_file_name = f"models/.{config.name}.{checkpoint_digest}.checkpoint"
    completed_epoch_count = 0
    if output_directory.exists(checkpoint_file_name):
        checkpoint_path = output_directory.get_local_path(checkpoint_file_name)
        completed_epoch_count = torch.load(checkpoint_path, "cpu", weights_only=True, mmap=True)["epochs_done"]
    metadata |= {
        "code": code.to_dict(),
        "data_digest": train_data_digest,
        "tested_on": serialize_data_selection(training.test_data or training.train_data),
    }
    return PendingTraining(
        config=config,
        recipe=training.recipe,
        metadata=metadata,
        train_data_digest=train_data_digest,
        test_data_digest=test_data_digest,
        checkpoint_file_name=checkpoint_file_name,
        completed_epoch_count=completed_epoch_count,
    )


def _check_crop_padding(padding: int, image_size: tuple[int, ...]) -> None:
    if 2 * padding > min(image_size):
        raise InputError(
            f"train.crop_padding must be at most half of the shorter image side ({min(image_size)} pixels),"
            f" got {padding}"
        )


def run_training(plan: TrainingPlan, executor: Executor) -> dict[str, Path]:
    """Train the pending models of `plan`. A failed task resumes from its checkpoint, until a round makes no progress.

    Returns:
        The weights file of every model in `plan`, by model name.

    Raises:
        IncompleteError: A round of tasks completed no epoch and stored no weights.
    """
    if not plan.pending:
        return dict(plan.weight_paths)
    label = "Training 1 model" if len(plan.pending) == 1 else f"Training {len(plan.pending)} models"
    total_count = sum(training.recipe.total_epoch_count for training in plan.pending.values())
    completed_count = sum(training.completed_epoch_count for training in plan.pending.values())
    with show_progress(label, total_count, completed_count, is_animated=executor.allows_animation) as advance_progress:
        writer = _TrainingWriter(plan, advance_progress)
        while writer.pending:
            remaining_count = writer.count_remaining_messages()
            resources = executor.allocate_resources()
            # The longest tasks start first, so that the workers finish at about the same time.
            trainings = sorted(writer.pending.values(), key=_estimate_remaining_cost, reverse=True)
            tasks = (_create_task(training, plan.output_directory, resources) for training in trainings)
            executor.run_tasks(TaskBatch(_run_timed_task, tasks, plan.datasets, resources, writer.handle_message))
            if writer.count_remaining_messages() == remaining_count:
                first_name = next(iter(writer.pending))
                reason = writer.failure_reasons.get(first_name, "")
                raise IncompleteError(f"{', '.join(writer.pending)} could not be trained. For {first_name}:\n{reason}")
    plan.datasets.clear()
    return writer.weight_paths


def _run_timed_task(task: TrainingTask, fetch_shared_value: FetchSharedValue, send_message: SendMessage) -> None:
    with enforce_timeouts():
        run_training_task(task, fetch_shared_value, send_message)


def _estimate_remaining_cost(training: PendingTraining) -> int:
    attack_pass_count = training.recipe.pgd_steps if training.recipe.epsilon else 0
    return training.remaining_epoch_count * (1 + attack_pass_count)


def _create_task(
    training: PendingTraining, output_directory: OutputDirectory, resources: TrialResources
) -> TrainingTask:
    checkpoint = output_directory.read_file(training.checkpoint_file_name) if training.completed_epoch_count else None
    return TrainingTask(
        model_name=training.config.name,
        classifier=serialize_object(load_model(training.config).classifier),
        recipe=training.recipe,
        train_data_key=training.train_data_digest,
        test_data_key=training.test_data_digest,
        checkpoint=checkpoint,
        resources=resources,
    )


class _TrainingWriter:
    """Stores the checkpoints and weights that tasks send, and tracks which models are still pending."""

    def __init__(self, plan: TrainingPlan, advance_progress: Callable[[float], None]) -> None:
        self._output_directory = plan.output_directory
        self._advance_progress = advance_progress
        self.pending = dict(plan.pending)
        self.weight_paths = dict(plan.weight_paths)
        self.failure_reasons: dict[str, str] = {}

    def count_remaining_messages(self) -> int:
        """Return the number of `EpochResult` and `TrainingResult` messages that are still expected."""
        return sum(training.remaining_epoch_count + 1 for training in self.pending.values())

    def handle_message(self, task: TrainingTask, message: EpochResult | TrainingResult | TaskFailure) -> None:
        name = task.model_name
        # A worker that crashes just after sending its result delivers the result twice.
        if name not in self.pending:
            return
        training = self.pending[name]
        if isinstance(message, EpochResult):
            self._output_directory.write_file(training.checkpoint_file_name, message.checkpoint)
            self.pending[name] = replace(training, completed_epoch_count=message.completed_epoch_count)
            self._advance_progress(message.completed_epoch_count - training.completed_epoch_count)
        elif isinstance(message, TrainingResult):
            file_name = get_weights_file_name(name)
            content = serialize_weights(message.state_dict, training.metadata | message.metadata)
            self._output_directory.write_file(file_name, content)
            self.weight_paths[name] = self._output_directory.get_local_path(file_name)
            del self.pending[name]
            self._output_directory.delete_file(training.checkpoint_file_name)
        else:
            self.failure_reasons[name] = message.reason
