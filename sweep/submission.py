"""Validate a sweep and a cluster file, find the files that the sweep requires, and submit it as a job."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import get_args, get_type_hints

import pydantic

from analysis.storage.errors import ResultsError
from attacks.core.errors import InputError
from clusters.errors import ClusterError
from clusters.submitters import SUBMITTERS
from clusters.submitters.base import Job, JobSubmitter
from sweep import api
from sweep.config.loader import PRESETS, RawConfig, load_config
from sweep.config.settings import SweepConfig, parse_sweep_config
from sweep.console.output import print_log_messages, suppress_output
from sweep.data.files import iterate_files
from sweep.data.settings import CLASS_KEYWORDS, NAMED_DATASETS, DataSettings
from sweep.estimation.output import print_estimate
from sweep.estimation.records import DEFAULT_CALIBRATION_SECONDS
from sweep.models.bundled import BUNDLED_MODELS
from sweep.models.providers import find_model_directory
from sweep.models.settings import ModelConfig
from sweep.user_code.source_files import find_source_dependencies
from sweep.validation import add_error_context, create_unknown_name_error, parse_number, validate_mapping

logger = logging.getLogger(__name__)

# Values of data settings that are keywords, not paths.
_DATA_KEYWORDS = (*NAMED_DATASETS, *CLASS_KEYWORDS)


def submit(
    config: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    cluster: str | os.PathLike[str],
    dry_run: bool = False,
    calibration_seconds: float = DEFAULT_CALIBRATION_SECONDS,
) -> str:
    """Submit a sweep to Slurm, KubeRay or the Ray Jobs API.

    Args:
        config: The path of a config file, or the name of a preset.
        overrides: `key=value` strings that replace values of the config.
        cluster: The path of a cluster file, which selects the scheduler and the resources.
        dry_run: If True, validate the sweep, print its estimated cost to standard error, and render the job without
            submitting it.
        calibration_seconds: As for `sweep.dry_run`. It applies only if `dry_run` is True.

    Returns:
        The scheduler's confirmation, or the rendered job if `dry_run` is True.

    Raises:
        InputError: The config or the cluster file is invalid, the results cannot fit on a shared disk, or the scheduler
            rejects the job.
    """
    api.validate_calibration_seconds(calibration_seconds)
    submitter = _load_submitter(cluster)
    prints_estimate = dry_run and calibration_seconds > 0
    # The job supplies the actual address. The placeholder makes validation apply the rules for a cluster.
    validation_overrides = [*overrides, "cluster.address=auto"]
    raw_config = load_config(config, validation_overrides)
    sweep_config = parse_sweep_config(raw_config)
    config_argument = os.fspath(config)
    file_names: list[str] = []
    try:
        if submitter.has_shared_file_system:
            # This also downloads the models and datasets, so that compute nodes need no internet access.
            if not prints_estimate:
                with suppress_output() if dry_run else nullcontext():
                    api.validate_sweep(sweep_config, checks_disk_space=not dry_run)
        else:
            submitter.check_output_location(str(raw_config.values.get("output") or f"runs/{raw_config.name}"))
            file_names = sorted(set(_find_required_files(raw_config, sweep_config)))
            if config_argument not in PRESETS or os.path.isfile(config_argument):
                config_argument = _get_relative_config_name(config_argument)
                file_names.append(config_argument)
        execution = sweep_config.execution
        trial_count = submitter.count_requested_trials(execution.resources.cpus, execution.resources.gpus)
        if trial_count and not (execution.cluster and execution.cluster.trials):
            overrides = [*overrides, f"cluster.trials={trial_count}"]
        python_arguments = ["-P", "-m", "sweep", "run", "--", config_argument, *overrides]
        job = Job(raw_config.name, python_arguments, Path.cwd(), file_names)
        if not dry_run:
            return submitter.submit_job(job)
        rendered_job = submitter.render_job(job)
    except ClusterError as error:
        raise InputError(f"{os.fspath(cluster)}: {error}") from None
    if prints_estimate:
        _print_job_estimate(sweep_config, submitter, calibration_seconds)
    return rendered_job


def _print_job_estimate(config: SweepConfig, submitter: JobSubmitter, calibration_seconds: float) -> None:
    # Standard output has only the job, so that it can be piped to the scheduler.
    with redirect_stdout(sys.stderr), print_log_messages():
        try:
            estimate = api.create_estimate(config, calibration_seconds)
        except (InputError, ResultsError, OSError) as error:
            if submitter.has_shared_file_system:
                raise
            # The data, a model or the output may be accessible only on the cluster.
            logger.warning("No estimate, because the sweep cannot be planned on this machine: %s", error)
            return
        if not submitter.has_shared_file_system:
            estimate = replace(estimate, free_disk_bytes=None)
        cpu_count, gpu_count = submitter.count_devices()
        print_estimate(estimate, cpu_count, 0 if config.execution.resources.gpus == 0 else gpu_count)


def _load_submitter(cluster_path: str | os.PathLike[str]) -> JobSubmitter:
    if not Path(cluster_path).expanduser().is_file():
        example_directory = Path(__file__).parents[1] / "clusters"
        raise InputError(
            f"the cluster file {os.fspath(cluster_path)} does not exist. There are examples in {example_directory}"
        )
    values = load_config(cluster_path).values
    with add_error_context(os.fspath(cluster_path)):
        kind = str(values.pop("kind", None))
        if kind not in SUBMITTERS:
            raise create_unknown_name_error("kind", kind, SUBMITTERS)
        submitter_class = SUBMITTERS[kind]
        annotations = get_type_hints(submitter_class)
        parsed_values = {
            name: parse_number(value, get_args(annotations[name]) or (annotations[name],))
            for name, value in validate_mapping(values, submitter_class.model_fields).items()
        }
        try:
            return submitter_class(**parsed_values)
        except pydantic.ValidationError as error:
            raise InputError(_describe_validation_error(error)) from None


def _describe_validation_error(error: pydantic.ValidationError) -> str:
    """Return a message for the first invalid key. A union type yields one failure per member."""
    name = error.errors()[0]["loc"][0]
    failures = [failure for failure in error.errors() if failure["loc"][0] == name]
    for failure in failures:
        if failure["type"] == "missing":
            return f"{name} is required"
        if failure["type"] == "extra_forbidden":
            return f"{name} has the unknown key {failure['loc'][-1]!r}"
        if failure["type"] == "value_error":
            return f"{name} {failure['ctx']['error']}"
    requirements = " or ".join(failure["msg"].removeprefix("Input should be ") for failure in failures)
    message = f"{name} must be {requirements}, got {failures[0]['input']!r}"
    if [failure["type"] for failure in failures] == ["string_type"]:
        message += ". Quote the value so that YAML parses it as a string"
    return message


def _get_relative_config_name(config_path: str) -> str:
    relative_name = _get_relative_name(Path(config_path).expanduser().absolute())
    if relative_name is None:
        raise InputError(f"{config_path} is outside the current directory. Submit from a directory that contains it")
    return relative_name


def _get_relative_name(path: Path) -> str | None:
    """Return `path` relative to the current directory, or None if it is outside. Links are not resolved."""
    normalized_path = Path(os.path.normpath(path))
    if not normalized_path.is_relative_to(Path.cwd()):
        return None
    return str(normalized_path.relative_to(Path.cwd()))


def _find_required_files(raw_config: RawConfig, sweep_config: SweepConfig) -> Iterator[str]:
    """Yield the relative name of each file under the current directory that the sweep reads.

    An absolute path outside that directory is assumed to exist on the cluster.
    """
    models = _select_user_models(raw_config, sweep_config)
    paths = [*_find_input_paths(sweep_config, models), *_find_code_paths(raw_config, models)]
    for callback in sweep_config.callbacks:
        paths += _resolve_module_paths(callback.reference, callback.base_directory)
    source_paths = []
    for path in dict.fromkeys(paths):
        relative_name = _get_relative_name(path)
        if relative_name is None:
            if ".." in path.parts:
                raise InputError(f"{path} is outside the current directory. Use its absolute path on the cluster")
        elif not path.exists():
            raise InputError(f"{path} does not exist")
        elif path.suffix == ".py":
            source_paths.append(Path.cwd() / relative_name)
        else:
            file_paths = map(Path, iterate_files(path)) if path.is_dir() else [path]
            for file_path in filter(Path.is_file, file_paths):
                yield str(Path(relative_name, file_path.relative_to(path)))
    for source_path in find_source_dependencies(Path.cwd(), source_paths):
        yield str(source_path.relative_to(Path.cwd()))


def _select_user_models(raw_config: RawConfig, sweep_config: SweepConfig) -> list[ModelConfig]:
    """Return the models of the sweep, except the bundled ones, which are installed on the cluster."""
    # The victims include every source.
    models = [sweep_config.model_catalog.models[name] for group in sweep_config.victims for name in group.members]
    declared_names = raw_config.values.get("models", {})
    models = [model for model in models if model.name not in BUNDLED_MODELS or model.name in declared_names]
    return models + [model.surrogate for model in models if model.surrogate]


def _find_input_paths(sweep_config: SweepConfig, models: list[ModelConfig]) -> list[Path]:
    """Return the files and directories that contain weights, images, labels and class names."""
    data_settings: list[DataSettings] = [sweep_config.data]
    for model in models:
        if model.training:
            data_settings += filter(None, (model.training.train_data, model.training.test_data))
    values: list[object] = [model.settings.weights for model in models]
    for settings in data_settings:
        values += [settings.source, settings.labels, settings.classes, settings.root]
    paths = [Path(value) for value in values if isinstance(value, str) and value and value not in _DATA_KEYWORDS]
    paths += filter(None, (find_model_directory(model.settings.factory, model.base_directory) for model in models))
    for settings in data_settings:
        # The rows of a CSV file refer to images in its directory.
        if settings.source.lower().endswith((".csv", ".tsv")):
            paths.append(Path(settings.source).parent)
    return paths


def _find_code_paths(raw_config: RawConfig, models: list[ModelConfig]) -> Iterator[Path]:
    """Yield the local Python files that define the model factories, preprocessing steps and user attacks."""
    for model in models:
        for reference, base_directory in model.list_code_references():
            yield from _resolve_module_paths(reference, base_directory)
    attack_entries = raw_config.values["attacks"]
    for index, entry in enumerate(attack_entries if isinstance(attack_entries, list) else [attack_entries]):
        names = entry["name"] if isinstance(entry, dict) else entry
        base_directory = raw_config.get_base_directory("attacks", str(index), "name")
        for name in names if isinstance(names, list) else [names]:
            yield from _resolve_module_paths(name, base_directory)


def _resolve_module_paths(reference: str, base_directory: Path) -> list[Path]:
    """Return the files that `file.py:name` or `package.module:name` refers to. Other references have none."""
    module_name = reference.rpartition(":")[0]
    if not module_name:
        return []
    if module_name.endswith(".py"):
        return [base_directory / Path(module_name).expanduser()]
    module_path = base_directory / module_name.replace(".", "/")
    return [path for path in (Path(f"{module_path}.py"), module_path / "__init__.py") if path.is_file()]
