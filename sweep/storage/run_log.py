"""Keep the record of a run current, so that other processes can read its state."""

import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from analysis.storage.output_directory import OutputDirectory
from analysis.storage.run_log import (
    CELLS_DIRECTORY,
    HEARTBEAT_INTERVAL_SECONDS,
    RUNS_DIRECTORY,
    Activity,
    FailureRecord,
    RunRecord,
    get_process_namespace,
)
from sweep.storage.parts import write_part

_MAX_MESSAGE_LENGTH = 300
_MAX_FAILURE_COUNT = 100
_ERROR_TYPE_PATTERN = re.compile(r"[\w.]*(Error|Exception)|a worker or its node crashed")
_SECRET_VARIABLE_PATTERN = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|KEY", re.IGNORECASE)
# A shorter value, such as that of TOKENIZERS_PARALLELISM, would match ordinary text.
_MIN_SECRET_LENGTH = 8


def may_contain_secrets(config_values: Mapping[str, Any]) -> bool:
    """Return whether the unresolved `config_values` call a resolver, as in `${oc.env:TOKEN}`."""
    return re.search(r"\$\{[^}]*:", str(config_values)) is not None


def _redact_credentials(message: str) -> str:
    """Return `message` without the values of secret environment variables, and the logins and queries of URLs."""
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_LENGTH and _SECRET_VARIABLE_PATTERN.search(name):
            message = message.replace(value, "***")
    message = re.sub(r"(?<=://)[^\s/]*@", "***@", message)
    return re.sub(r"(?<=\S)\?[^\s=]+=[^\s'\"]*", "?***", message)


class RunLog:
    """Writes nothing before the first `start_activity`, so a run that has no work leaves no file.

    Args:
        output_directory: Receives the files. The caller must hold its lock.

    Attributes:
        run_id: Names the files of this run.
        omits_messages: Store only the type of each error, because its message may contain a secret of the config.
    """

    def __init__(self, output_directory: OutputDirectory) -> None:
        self.run_id = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:8]}"
        self.omits_messages = True
        self._output_directory = output_directory
        self._record: RunRecord | None = None
        self._messages_by_cell_id: dict[str | None, str] = {}
        self._shard_count = 0
        self._total_progress = 1.0
        self._write_lock = threading.Lock()
        self._closed = threading.Event()

    def start_activity(self, activity: Activity, trial_count: int = 1, total_progress: float = 1.0) -> None:
        """Record that `activity` begins with `trial_count` concurrent trials, and will advance by `total_progress`."""
        if self._record is None:
            start_time = time.time()
            self._record = RunRecord(
                run_id=self.run_id,
                state="running",
                activity=activity,
                host=socket.gethostname(),
                process_id=os.getpid(),
                process_namespace=get_process_namespace(),
                start_time=start_time,
                update_time=start_time,
            )
            threading.Thread(target=self._run_heartbeat_loop, name="advsweep-run-log", daemon=True).start()
        self._total_progress = total_progress
        self._update_record(activity=activity, trial_count=trial_count, completed_fraction=0.0, first_report_time=None)
        self._write_record()

    def write_cells(self, cells: pa.Table) -> None:
        """Store `cells`, which describes the cells that this run will attack."""
        write_part(self._output_directory, f"{CELLS_DIRECTORY}/{self.run_id}.parquet", cells)

    def allocate_shard_index(self) -> int:
        """Return a number that no other shard of this run has."""
        self._shard_count += 1
        return self._shard_count - 1

    def advance_progress(self, amount: float) -> None:
        """Add `amount`, which may be negative, to the progress of the current activity."""
        if self._record is None:
            return
        fraction = self._record.completed_fraction + amount / self._total_progress
        self._update_record(completed_fraction=fraction)
        if self._record.first_report_time is None:
            self._update_record(first_report_time=time.time(), first_report_fraction=fraction)

    def record_failure(self, summary: str, cell_ids: Iterable[str | None]) -> None:
        """Record that a trial on `cell_ids` failed with the one-line `summary`. None represents a scoring trial."""
        if self._record:
            self._messages_by_cell_id |= dict.fromkeys(cell_ids, self._format_message(summary))
            self._update_record(failed_trial_count=self._record.failed_trial_count + 1, failures=self._list_failures())

    def close(self, error: BaseException | None) -> None:
        """Write the final state of a run that ended with `error`, or normally if it is None."""
        self._closed.set()
        if self._record is None:
            return
        if isinstance(error, Exception):
            first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._messages_by_cell_id[None] = self._format_message(first_line)
            self._update_record(state="failed", failures=self._list_failures())
        else:
            self._update_record(state="interrupted" if error else "finished")
        self._write_record()

    def _format_message(self, summary: str) -> str:
        if self.omits_messages:
            # The last line of a message that has several lines does not start with a type.
            prefix = summary.partition(":")[0]
            return prefix if _ERROR_TYPE_PATTERN.fullmatch(prefix) else "an error"
        return _redact_credentials(summary)[:_MAX_MESSAGE_LENGTH]

    def _list_failures(self) -> list[FailureRecord]:
        failures: dict[str, FailureRecord] = {}
        for cell_id, message in self._messages_by_cell_id.items():
            failure = failures.setdefault(message, FailureRecord(message=message))
            if cell_id:
                failure.cell_ids.append(cell_id)
        return list(failures.values())[-_MAX_FAILURE_COUNT:]

    def _update_record(self, **changes: Any) -> None:
        assert self._record
        self._record = replace(self._record, **changes)

    def _write_record(self) -> None:
        # If the storage fails, the writer of the rows reports it.
        with self._write_lock, suppress(OSError):
            assert self._record
            content = json.dumps(replace(self._record, update_time=time.time()).to_dict(), indent=1).encode()
            self._output_directory.write_file(f"{RUNS_DIRECTORY}/{self.run_id}.json", content)

    def _run_heartbeat_loop(self) -> None:
        while not self._closed.wait(HEARTBEAT_INTERVAL_SECONDS):
            self._write_record()
