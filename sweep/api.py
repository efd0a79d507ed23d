"""`run`, `dry_run` and `train`, which both the command line and Python callers use."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import analysis
from analysis.storage.output_directory import OutputDirectory
from attacks.algorithms.fixed_budget.runs import MultiRunAttack
from attacks.core.errors import InputError
from sweep.config.execution import ExecutionSettings, parse_execution_settings
from sweep.config.loader import ConfigLike, load_config
from sweep.config.model_catalog import ModelCatalog
from sweep.config.settings import SweepConfig, parse_sweep_config
from sweep.console.output import print_log_messages, suppress_output
from sweep.console.summary import print_summary
from sweep.console.units import format_count
from sweep.estimation.estimator import check_disk_space, estimate_sweep
from sweep.estimation.output import print_estimate
from sweep.estimation.records import DEFAULT_CALIBRATION_SECONDS, SweepEstimate
from sweep.execution.cell_logging import create_callbacks, log_cell_rates
from sweep.execution.errors import IncompleteError
from sweep.execution.executors import Executor, create_executor
from sweep.execution.sweep_driver import allocate_plan_resources, execute_plan, should_workers_read_images
from sweep.execution.training_driver import TrainingPlan, get_weights_file_name, plan_training, run_training
from sweep.models.checkpoints import read_training_metadata
from sweep.planning.manifest import create_manifest
from sweep.planning.plan import Plan, count_rows, create_plan
from sweep.planning.shards import ShardQueue
from sweep.storage.stored_index import read_stored_index
from sweep.storage.writer import OutputWriter
from sweep.user_code.importer import unload_user_modules_on_exit

logger = logging.getLogger(__name__)

DEFAULT_PRESET = "transfer-kappa"


def run(
    config: ConfigLike = DEFAULT_PRESET,
    overrides: Sequence[str] = (),
    *,
    models: Mapping[str, Any] | None = None,
    callbacks: Sequence[Any] = (),
    quiet: bool = False,
) -> analysis.Results:
    """Train the models that a sweep needs, compute the rows that are not yet stored, and print a summary.

    To print only warnings, set the level of the `sweep` logger to `logging.WARNING`.

    Args:
        config: The path of a YAML file, the name of a preset, or a mapping.
        overrides: Strings of the form `key=value`, as on the command line.
        models: Additional entries of the config's `models`, by name. A value may be a `torch.nn.Module`.
        callbacks: Ray Tune logger callbacks, in addition to the config's. Each cell is logged as one trial.
        quiet: Print nothing except errors.

    Returns:
        All results in the output directory, including those of earlier runs.

    Raises:
        InputError: The config, data or a model is invalid, or is incompatible with the stored rows, or the results
            cannot fit on the disk.
        IncompleteError: Some tasks failed on every attempt. The results of the other tasks are stored.
    """
    sweep_config = parse_sweep_config(load_config(config, overrides, models))
    output_directory = sweep_config.execution.output_directory
    output_context = suppress_output() if quiet else nullcontext()
    with output_context, open_run_context(sweep_config.execution) as (output_writer, executor):
        tune_callbacks = create_callbacks(sweep_config.callbacks, callbacks)
        output_writer.ignore_damaged_parts()
        training_plan, plan = _plan_sweep(sweep_config, output_writer, executor, is_dry_run=False)
        check_disk_space(plan, training_plan)
        output_writer.acquire_lock()
        output_writer.repair_tables(plan.superseded_rows)
        with log_cell_rates(tune_callbacks, output_writer, executor) as log_rates_if_due:
            if training_plan.pending:
                if output_writer.has_manifest:
                    # The second plan must find the records of the rows that remain after the repair.
                    output_writer.write_manifest(create_manifest(plan, output_writer.manifest))
                output_writer.run_log.start_activity("training")
                weight_paths = run_training(training_plan, executor)
                _log_trained_models(weight_paths, output_directory)
                stored_index = read_stored_index(output_directory)
                plan = create_plan(sweep_config, stored_index, output_writer.manifest, weight_paths)
            failure_report = execute_plan(plan, output_writer, executor, log_rates_if_due)
        executor.close()
        results = analysis.load(output_directory.location)
        # An incomplete sweep may have no rows to summarize.
        with suppress(analysis.ResultsError) if failure_report else nullcontext():
            _print_planned_results(plan, results)
    if failure_report:
        raise IncompleteError(failure_report)
    return results


def dry_run(
    config: ConfigLike = DEFAULT_PRESET,
    overrides: Sequence[str] = (),
    *,
    models: Mapping[str, Any] | None = None,
    calibration_seconds: float = DEFAULT_CALIBRATION_SECONDS,
) -> SweepEstimate | None:
    """Validate a sweep, and print the model passes, time and disk space of the work that `run` would do.

    The estimate comes from attacking a sample of the missing rows on this machine. Nothing is written to the output
    directory, and Ray is not started.

    Args:
        config: The path of a YAML file, the name of a preset, or a mapping.
        overrides: Strings of the form `key=value`, as on the command line.
        models: Additional entries of the config's `models`, by name. A value may be a `torch.nn.Module`.
        calibration_seconds: The approximate time limit for the samples. With 0, the sweep is only validated.

    Returns:
        The estimate, or None if `calibration_seconds` is 0.

    Raises:
        InputError: The config, data or a model is invalid, or is incompatible with the stored rows.
    """
    validate_calibration_seconds(calibration_seconds)
    sweep_config = parse_sweep_config(load_config(config, overrides, models))
    if not calibration_seconds:
        validate_sweep(sweep_config)
        return None
    estimate = create_estimate(sweep_config, calibration_seconds)
    with print_log_messages():
        print_estimate(estimate)
    return estimate


def validate_calibration_seconds(seconds: float) -> None:
    """Raise `InputError` unless `seconds` is a finite number from 0."""
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise InputError(f"calibration_seconds must be a finite number of at least 0, got {seconds!r}")


def validate_sweep(config: SweepConfig, *, checks_disk_space: bool = False) -> None:
    """Raise `InputError` if `run` would reject `config`. The disk is checked only if `checks_disk_space` is True."""
    with open_run_context(config.execution, is_dry_run=True) as (output_writer, executor):
        create_callbacks(config.callbacks)
        training_plan, plan = _plan_sweep(config, output_writer, executor, is_dry_run=True)
        if checks_disk_space:
            check_disk_space(plan, training_plan)


def create_estimate(config: SweepConfig, calibration_seconds: float) -> SweepEstimate:
    """Validate `config` as `validate_sweep` does, and estimate its cost with samples of `calibration_seconds`."""
    with open_run_context(config.execution, is_dry_run=True) as (output_writer, executor):
        create_callbacks(config.callbacks)
        start_time = time.perf_counter()
        training_plan, plan = _plan_sweep(config, output_writer, executor, is_dry_run=True)
        planning_seconds = time.perf_counter() - start_time
        resources = allocate_plan_resources(plan, executor, connect=False)
        return estimate_sweep(plan, training_plan, resources, calibration_seconds, planning_seconds)


def train(
    config: ConfigLike, overrides: Sequence[str] = (), *, models: Mapping[str, Any] | None = None
) -> dict[str, Path]:
    """Train each model that has a `train` recipe and no stored weights, resuming from its checkpoint if it has one.

    Args:
        config: The path of a YAML file, the name of a preset, or a mapping.
        overrides: Strings of the form `key=value`, as on the command line.
        models: Additional entries of the config's `models`, by name.

    Returns:
        The weights file of every model that has a recipe, by model name.

    Raises:
        InputError: No model has a recipe, or a recipe is invalid or differs from that of the stored weights.
        IncompleteError: A model could not be trained.
    """
    raw_config = load_config(config, overrides, models)
    execution_settings = parse_execution_settings(raw_config)
    output_directory = execution_settings.output_directory
    with open_run_context(execution_settings) as (output_writer, executor):
        training_plan = plan_training(list(ModelCatalog(raw_config).models.values()), output_directory)
        if not (training_plan.pending or training_plan.weight_paths):
            raise InputError("there is nothing to train: no entry under `models` has a `train` recipe")
        _log_pending_training(training_plan)
        # An impossible request is rejected before the lock creates the output directory.
        executor.allocate_resources(connect=bool(training_plan.pending))
        output_writer.acquire_lock()
        if training_plan.pending:
            output_writer.run_log.start_activity("training")
        weight_paths = run_training(training_plan, executor)
        executor.close()
        _log_trained_models(weight_paths, output_directory)
    return weight_paths


@contextmanager
def open_run_context(settings: ExecutionSettings, is_dry_run: bool = False) -> Iterator[tuple[OutputWriter, Executor]]:
    """Lock an existing output directory immediately. A new one is not created until the input has been validated."""
    with (
        print_log_messages(),
        OutputWriter(settings.output_directory) as output_writer,
        unload_user_modules_on_exit(),
        create_executor(settings) as executor,
    ):
        if output_writer.has_manifest and not is_dry_run:
            output_writer.acquire_lock()
        yield output_writer, executor


def _plan_sweep(
    config: SweepConfig, output_writer: OutputWriter, executor: Executor, is_dry_run: bool
) -> tuple[TrainingPlan, Plan]:
    """Validate the sweep, and log the work that remains."""
    output_directory = output_writer.output_directory
    stored_index = read_stored_index(output_directory)
    model_names = dict.fromkeys(name for victim in config.victims for name in victim.members)
    training_plan = plan_training([config.model_catalog.models[name] for name in model_names], output_directory)
    plan = create_plan(config, stored_index, output_writer.manifest, training_plan.weight_paths)

    for name, reason in plan.unverified_reasons.items():
        logger.warning("The stored rows of %s are reused, but %s. If you edited it, use another output.", name, reason)
    resources = allocate_plan_resources(plan, executor, connect=bool(plan.missing_rows) and not is_dry_run)
    shards = ShardQueue(
        plan, plan.missing_rows, resources, sends_images=not should_workers_read_images(plan, resources)
    )
    logger.info(_format_plan_size(plan, shards.estimate_shard_count()))
    for configured_source, source in zip(config.sources, plan.model_registry.sources, strict=True):
        if configured_source.name != source.name:
            logger.info("The source %s is stored here as %s, and keeps that name.", configured_source.name, source.name)
    _log_pending_training(training_plan)
    return training_plan, plan


def _format_plan_size(plan: Plan, trial_count: int) -> str:
    row_count = count_rows(plan.planned_rows)
    missing_row_count = count_rows(plan.missing_rows)
    missing_verdict_count = sum(map(len, plan.stored_index.find_unscored_examples(plan.sources_by_victim).values()))
    message = (
        f"{format_count(len(plan.cells), 'cell')}, {format_count(row_count, 'row')}:"
        f" {row_count - missing_row_count:,} already stored,"
        f" {missing_row_count:,} to attack in {format_count(trial_count, 'trial')}"
    )
    if missing_verdict_count:
        message += f", and {format_count(missing_verdict_count, 'verdict')} to add to stored rows"
    return message


def _log_pending_training(training_plan: TrainingPlan) -> None:
    for name, training in training_plan.pending.items():
        logger.info(
            "To train: %s, with %d of %d epochs completed",
            name,
            training.completed_epoch_count,
            training.recipe.total_epoch_count,
        )


def _log_trained_models(weight_paths: Mapping[str, Path], output_directory: OutputDirectory) -> None:
    for name, path in sorted(weight_paths.items()):
        metadata = read_training_metadata(path)
        split_name = "training" if metadata["tested_on"] == metadata["data"] else "test"
        accuracy = f"{metadata['accuracy']:.2%} accuracy on {metadata['images']:,} {split_name} images"
        if "pgd_accuracy" in metadata:
            accuracy += f", {metadata['pgd_accuracy']:.1%} on {metadata['pgd_images']:,} under PGD-40"
        logger.info("%s: %s; %s", name, accuracy, output_directory.format_path(get_weights_file_name(name)))


def _print_planned_results(plan: Plan, results: analysis.Results) -> None:
    """Summarize the cells, images and victims of `plan`, and not the other rows in the output directory."""
    victim_names = [victim.name for victim in plan.model_registry.victims if victim.name in results.victims]
    cell_ids = [cell.id for cell in plan.cells]
    planned_results = results.where(indices=plan.dataset.indices, victims=victim_names, cell_id=cell_ids)
    has_shared_epsilon = plan.config.redacted_values.get("epsilon") is not None
    has_robustness_attack = any(isinstance(cell.attack, MultiRunAttack) for cell in plan.cells)
    print_summary(
        planned_results,
        show_robustness_table=has_shared_epsilon or has_robustness_attack,
        show_curve_tables=not has_shared_epsilon,
    )
