"""The log of an output directory: the state of each run, and the duration and device of each shard.

No result depends on the log. Readers therefore skip a damaged file, and an output directory need not have a log.
"""

import json
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from analysis.storage.integrity import verify_file
from analysis.storage.json_record import JsonRecord
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.schema import CELL_COLUMNS

logger = logging.getLogger(__name__)

RUNS_DIRECTORY = "log/runs"
CELLS_DIRECTORY = "log/cells"
SHARDS_DIRECTORY = "log/shards"
HEARTBEAT_INTERVAL_SECONDS = 5.0
# This allows for slow storage, and for a difference between the clocks of two hosts.
_HEARTBEAT_TIMEOUT_SECONDS = 90.0

LOG_SCHEMAS = {
    CELLS_DIRECTORY: pa.schema({"run_id": pa.string(), **CELL_COLUMNS, "relative_cost": pa.float64()}),
    SHARDS_DIRECTORY: pa.schema(
        {
            "run_id": pa.string(),
            "shard_index": pa.int64(),
            "cell_id": pa.string(),
            "row_count": pa.int64(),
            "seconds": pa.float64(),
            "end_time": pa.float64(),
            "device": pa.string(),
            "cpus": pa.float64(),
            "gpus": pa.float64(),
            "host": pa.string(),
            "process_id": pa.int64(),
        }
    ),
}

RunState = Literal["running", "finished", "failed", "interrupted"]
Activity = Literal["training", "storing inputs", "scoring", "attacking"]


@dataclass(frozen=True, kw_only=True)
class FailureRecord(JsonRecord):
    """One error. `cell_ids` are the cells whose most recent attempt ended with it, and is empty outside an attack."""

    message: str
    cell_ids: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RunRecord(JsonRecord):
    """The state of one run. Times are seconds since the Unix epoch.

    Attributes:
        run_id: Sorts by start time.
        state: As the driver last wrote it. A driver that was killed leaves `running`; see `get_current_state`.
        activity: What the driver was doing at `update_time`.
        process_namespace: With `host`, identifies the processes that `process_id` can refer to.
        completed_fraction: Of the activity, including the running trials.
        first_report_time, first_report_fraction: The activity's first progress. The time before it is mostly start-up.
        trial_count: The number of concurrent trials.
        failed_trial_count: Includes the trials whose rows a retry has stored.
    """

    run_id: str
    state: RunState
    activity: Activity
    host: str
    process_id: int
    process_namespace: str
    start_time: float
    update_time: float
    completed_fraction: float = 0.0
    first_report_time: float | None = None
    first_report_fraction: float = 0.0
    trial_count: int = 1
    failed_trial_count: int = 0
    failures: list[FailureRecord] = field(default_factory=list)

    def get_current_state(self) -> RunState:
        """Return `state`, or `interrupted` if the driver has stopped without recording it.

        The lock is not tested, because a reader that held it for an instant could make a starting run fail.
        """
        if self.state != "running":
            return self.state
        is_local = (self.host, self.process_namespace) == (socket.gethostname(), get_process_namespace())
        has_expired = time.time() - self.update_time > _HEARTBEAT_TIMEOUT_SECONDS
        return "interrupted" if has_expired or (is_local and not _is_process_alive(self.process_id)) else "running"


def get_process_namespace() -> str:
    """Return the PID namespace of this process, which differs between containers. It is empty except on Linux."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def _is_process_alive(process_id: int) -> bool:
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        # The processes of other users can be hidden.
        return psutil.pid_exists(process_id)


def read_run_records(output_directory: OutputDirectory) -> list[RunRecord]:
    """Return the runs that have written to `output_directory`, oldest first."""
    return _read_files(output_directory, RUNS_DIRECTORY, lambda content: RunRecord.from_dict(json.loads(content)))


def read_log_table(output_directory: OutputDirectory, subdirectory: str) -> pa.Table:
    """Return all rows in `subdirectory` of `output_directory`, which is a key of `LOG_SCHEMAS`."""
    schema = LOG_SCHEMAS[subdirectory]

    def parse_table(content: bytes) -> pa.Table:
        verify_file(content, schema)
        return pq.ParquetFile(pa.BufferReader(content)).read().cast(schema)

    return pa.concat_tables([schema.empty_table(), *_read_files(output_directory, subdirectory, parse_table)])


def _read_files[Value](
    output_directory: OutputDirectory, subdirectory: str, parse_content: Callable[[bytes], Value]
) -> list[Value]:
    values = []
    for name in output_directory.list_file_sizes(subdirectory):
        # A hidden file is the temporary file of an atomic write.
        if name.startswith(f"{subdirectory}/."):
            continue
        # On S3, a read fails if the running driver replaces the file between two requests, so it is retried once.
        for is_last_attempt in (False, True):
            try:
                values.append(parse_content(output_directory.read_file(name)))
                break
            except (OSError, ValueError, TypeError, pa.ArrowException) as error:
                if is_last_attempt:
                    logger.warning("Skipping the unreadable log file %s: %s", output_directory.format_path(name), error)
    return values
