"""Log the rates of each cell to Ray Tune's logger callbacks.

The trials that Tune runs mix the rows of several cells, so the callbacks do not receive those. They receive one trial
per cell, whose results `analysis` computes from the stored rows.
"""

import logging
import pkgutil
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import analysis
from analysis.intervals import get_rate_columns
from analysis.metrics.cell_settings import parse_cell_settings
from analysis.metrics.titles import create_attack_titles
from analysis.results.rates import OUTCOMES
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.progress import count_missing_rows
from analysis.storage.schema import DISTANCE_COLUMNS
from attacks.core.errors import InputError
from clusters.connection.local import start_local_ray
from clusters.environment import RAY_CLIENT_ENVIRONMENT, override_environment
from clusters.tune.logged_trials import CallbackDispatcher, LoggedTrial
from sweep.config.callbacks import NAMED_CALLBACKS, CallbackConfig
from sweep.execution.executors import Executor
from sweep.identity import compute_digest
from sweep.storage.writer import OutputWriter
from sweep.user_code.importer import import_user_object, wrap_user_errors
from sweep.validation import add_error_context
from sweep.workers.device import get_local_resources

logger = logging.getLogger(__name__)

LOG_DIRECTORY_NAME = "callback-logs"
_LOGGED_COLUMNS = (
    *(column for outcome in (*OUTCOMES, "source_success") for column in get_rate_columns(outcome)),
    *(f"mean_{name}" for name in (*DISTANCE_COLUMNS, "forward_passes", "backward_passes")),
    "counted",
    "errors",
    "vanished",
)
_MIN_UPDATE_INTERVAL_SECONDS = 15
_MAX_UPDATE_TIME_FRACTION = 0.05
# Further cells are logged when they are complete. A running trial holds open files, and with W&B three processes.
_MAX_RUNNING_TRIAL_COUNT = 100
_MAX_RUNNING_WANDB_TRIAL_COUNT = 8
_MAX_TRIAL_NAME_LENGTH = 160


def create_callbacks(configs: Sequence[CallbackConfig], instances: Sequence[Any] = ()) -> list[Any]:
    """Return the callbacks that `configs` define, followed by `instances`. Their `setup` is not called.

    Raises:
        InputError: A callback cannot be created, or is not an instance of `ray.tune.Callback`.
    """
    if not isinstance(instances, list | tuple):
        instances = [instances]
    if not (configs or instances):
        return []
    # Ray reads these variables when it is imported.
    with override_environment(RAY_CLIENT_ENVIRONMENT):
        from ray.tune import Callback

    with add_error_context("callbacks"):
        callbacks = [*map(_create_callback, configs), *instances]
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise InputError(f"expected an instance of ray.tune.Callback, got {callback!r}")
    return callbacks


def _create_callback(config: CallbackConfig) -> Any:
    if not config.reference:
        return config.instance
    with wrap_user_errors(f"cannot create {config.reference}"):
        if config.reference in NAMED_CALLBACKS.values():
            return pkgutil.resolve_name(config.reference)(**config.arguments)
        with import_user_object(config.reference, config.base_directory) as factory:
            return factory(**config.arguments)


@contextmanager
def log_cell_rates(
    callbacks: Sequence[Any], output_writer: OutputWriter, executor: Executor
) -> Iterator[Callable[[], None]]:
    """Set up `callbacks`, and log every stored cell at the end of the block. A later failure is only a warning.

    Args:
        callbacks: The result of `create_callbacks`.
        output_writer: Must hold the lock.
        executor: If it has a cluster, callbacks that need Ray use that cluster.

    Yields:
        A function to call periodically while rows are attacked. It logs the cells that have changed, if that is due.

    Raises:
        InputError: The `setup` of a callback failed.
    """
    if not callbacks:
        yield lambda: None
        return
    output_directory = output_writer.output_directory
    uses_wandb = any(
        base.__name__ == "WandbLoggerCallback" for callback in callbacks for base in type(callback).__mro__
    )
    with ExitStack() as stack:
        if uses_wandb:
            # It logs through actors. Ray's automatic start would listen on the network and query metadata services.
            executor.allocate_resources()
            stack.enter_context(start_local_ray(get_local_resources()))
        for callback in callbacks:
            with wrap_user_errors(f"callbacks: cannot set up {type(callback).__name__}"):
                callback.setup(stop=None, num_samples=None, total_num_samples=None)
        log_directory = stack.enter_context(
            nullcontext(str(output_directory.path / LOG_DIRECTORY_NAME))
            if output_directory.path
            else tempfile.TemporaryDirectory(prefix="advsweep")
        )
        max_running_count = _MAX_RUNNING_WANDB_TRIAL_COUNT if uses_wandb else _MAX_RUNNING_TRIAL_COUNT
        cell_logger = _CellLogger(CallbackDispatcher(callbacks), output_directory, log_directory, max_running_count)
        # Every stored cell is logged again, so no file of an earlier run can contradict the stored rows.
        output_directory.clear_directory(LOG_DIRECTORY_NAME)
        stack.callback(cell_logger.close)
        yield cell_logger.log_if_due
        cell_logger.log_cells(is_final=True)


class _CellLogger:
    def __init__(
        self,
        dispatcher: CallbackDispatcher,
        output_directory: OutputDirectory,
        log_directory: str,
        max_running_count: int,
    ) -> None:
        self._dispatcher = dispatcher
        self._output_directory = output_directory
        self._log_directory = log_directory
        self._max_running_count = max_running_count
        output_name = output_directory.format_path().rpartition("/")[2]
        self._experiment_name = f"{output_name}_{datetime.now(UTC):%Y-%m-%d_%H-%M-%S}"
        self._running_trials: dict[str, LoggedTrial] = {}
        self._logged_results: dict[str, str] = {}
        self._uploaded_sizes: dict[Path, int] = {}
        self._next_update_time = time.monotonic() + _MIN_UPDATE_INTERVAL_SECONDS

    def log_if_due(self) -> None:
        start_time = time.monotonic()
        if start_time >= self._next_update_time:
            self.log_cells(is_final=False)
            interval = (time.monotonic() - start_time) / _MAX_UPDATE_TIME_FRACTION
            self._next_update_time = start_time + max(interval, _MIN_UPDATE_INTERVAL_SECONDS)

    def log_cells(self, is_final: bool) -> None:
        with _warn_on_failure():
            if self._dispatcher.callbacks and self._output_directory.list_parts("verdicts"):
                self._report_results(analysis.load(self._output_directory.location), is_final)
                self._upload_files()

    def close(self) -> None:
        for trial in self._running_trials.values():
            self._dispatcher.end_trial(trial, is_complete=False)
        self._dispatcher.end_experiment()
        with _warn_on_failure():
            self._upload_files()

    def _report_results(self, results: analysis.Results, is_final: bool) -> None:
        cells = results.cells
        examples = results.tables.examples
        cell_ids = pd.Categorical.from_codes(examples["cell_index"].to_numpy(), pd.Index(cells["cell_id"]))
        missing_counts = count_missing_rows(
            results.runs.manifests[0].plans, examples[["index"]].assign(cell_id=cell_ids)
        )
        metrics_by_cell = _collect_metrics(results.rates())
        settings_by_cell = parse_cell_settings(cells)
        cells = cells.assign(title=create_attack_titles(cells), row_count=np.bincount(examples["cell_index"]))
        for cell in cells[cells["cell_id"].isin(metrics_by_cell)].to_dict("records"):
            cell_id = cell["cell_id"]
            is_complete = not missing_counts.get(cell_id)
            is_last = is_complete or is_final
            trial = self._running_trials.get(cell_id)
            if not (trial or is_last) and len(self._running_trials) >= self._max_running_count:
                continue
            # The loggers use `training_iteration` as the step.
            result = {"training_iteration": cell["row_count"], "done": is_complete, **metrics_by_cell[cell_id]}
            # Unlike the results themselves, their digests are equal if they contain NaN.
            result_digest = compute_digest(result)
            if result_digest != self._logged_results.get(cell_id):
                self._logged_results[cell_id] = result_digest
                trial = self._running_trials[cell_id] = trial or self._create_trial(cell, settings_by_cell[cell_id])
                self._dispatcher.report_result(trial, result | {"trial_id": trial.trial_id, "config": trial.config})
            if trial and is_last:
                self._dispatcher.end_trial(self._running_trials.pop(cell_id), is_complete)

    def _create_trial(self, cell: dict[Any, Any], settings: dict[str, Any]) -> LoggedTrial:
        name = re.sub(r"[^\w.+-]+", "_", f"{cell['title']} {cell['source']} {cell['goal']}", flags=re.ASCII)
        short_id = cell["cell_id"][:12]
        levels = None if pd.isna(cell["levels"]) else int(cell["levels"])
        return LoggedTrial(
            name=f"{name[:_MAX_TRIAL_NAME_LENGTH]}_{short_id}",
            # W&B requires a new identifier for each run in a project.
            trial_id=f"{short_id}_{secrets.token_hex(4)}",
            config=settings | {key: cell[key] for key in ("cell_id", "attack", "source", "goal")} | {"levels": levels},
            experiment_dir_name=self._experiment_name,
            local_experiment_path=self._log_directory,
        )

    def _upload_files(self) -> None:
        if self._output_directory.path:
            return
        for path in filter(Path.is_file, Path(self._log_directory).rglob("*")):
            if self._uploaded_sizes.get(path) != path.stat().st_size:
                content = path.read_bytes()
                name = f"{LOG_DIRECTORY_NAME}/{path.relative_to(self._log_directory).as_posix()}"
                self._output_directory.write_file(name, content)
                self._uploaded_sizes[path] = len(content)


def _collect_metrics(rates: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Return the values of `rates` under keys of the form `column/victim`, by cell identifier."""
    metrics_by_cell: dict[str, dict[str, float]] = {}
    for row in rates[["cell_id", "victim", *_LOGGED_COLUMNS]].to_dict("records"):
        victim = _format_victim_name(row["victim"])
        metrics = metrics_by_cell.setdefault(row["cell_id"], {})
        metrics |= {f"{column}/{victim}": row[column] for column in _LOGGED_COLUMNS}
    return metrics_by_cell


def _format_victim_name(name: str) -> str:
    """Replace the characters that TensorBoard or MLflow reject in a key. A digest keeps the results distinct."""
    valid_name = re.sub(r"[^\w./-]", "_", name, flags=re.ASCII)
    return name if valid_name == name else f"{valid_name}_{compute_digest(name)[:6]}"


@contextmanager
def _warn_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("The rates could not be logged to the callbacks: %s: %s", type(error).__name__, error)
