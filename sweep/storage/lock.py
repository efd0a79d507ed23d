"""Allow one driver at a time to write to an output directory. A crashed driver does not block the next one."""

import errno
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from analysis.storage.output_directory import OutputDirectory
from attacks.core.errors import InputError

logger = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 2.0
# A lease expires after this many heartbeat intervals without a heartbeat.
_EXPIRY_INTERVAL_COUNT = 8
_LEASE_DIRECTORY = ".claims"
# The errors of `flock` on a file system that does not implement it.
_UNSUPPORTED_LOCK_ERRORS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def acquire_output_lock(output_directory: OutputDirectory) -> Iterator[Callable[[], None]]:
    """Hold a file lock on a local `output_directory`, or a lease on S3 and on file systems without `flock`.

    Yields:
        A function to call before each write. It raises OSError if another driver has acquired the lease.

    Raises:
        InputError: Another driver holds the lock, or the directory is not writable.
    """
    with ExitStack() as exit_stack:
        if output_directory.path and _try_file_lock(output_directory, output_directory.path, exit_stack):
            yield lambda: None
        else:
            lease = Lease(output_directory)
            exit_stack.enter_context(lease.acquire())
            yield lease.check_ownership


def _try_file_lock(output_directory: OutputDirectory, path: Path, exit_stack: ExitStack) -> bool:
    """Hold a file lock until `exit_stack` closes or the process terminates. Return False if locks are unsupported."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        # The marker file of filelock's fallback never expires if a process on another host wrote it.
        exit_stack.enter_context(filelock.FileLock(path / ".lock", fallback_to_soft=False).acquire(blocking=False))
    except filelock.Timeout:
        raise _create_lock_conflict_error(output_directory) from None
    except OSError as error:
        if error.errno in _UNSUPPORTED_LOCK_ERRORS:
            return False
        raise InputError(f"cannot write to the output {output_directory}: {error.strerror}") from None
    return True


def _create_lock_conflict_error(output_directory: OutputDirectory) -> InputError:
    return InputError(f"another run is writing to {output_directory}; wait until it finishes, or choose another output")


def _exceeds_half_expiry(start_time: float) -> bool:
    return time.time() - start_time > _HEARTBEAT_INTERVAL_SECONDS * _EXPIRY_INTERVAL_COUNT / 2


class Lease:
    """A lock for storage that has no file locks.

    Each driver rewrites its own lease file at every heartbeat. A lease whose file stops changing has expired.
    """

    def __init__(self, output_directory: OutputDirectory) -> None:
        self._output_directory = output_directory
        self._file_name = f"{_LEASE_DIRECTORY}/{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._heartbeat_lock = threading.Lock()
        self._last_heartbeat_time = 0.0
        self._is_lost = False

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold the lease inside the block, after the leases of other drivers have expired.

        Raises:
            InputError: Another driver is sending heartbeats, or the directory is not writable.
        """
        try:
            self._write_lease_file()
        except OSError as error:
            raise InputError(error.strerror) from None
        heartbeat_thread = threading.Thread(target=self._run_heartbeat_loop, daemon=True)
        heartbeat_thread.start()
        try:
            self._wait_for_lease_expiry()
            yield
        finally:
            self._released.set()
            heartbeat_thread.join(_HEARTBEAT_INTERVAL_SECONDS)
            with suppress(OSError):
                self._output_directory.delete_file(self._file_name)

    def check_ownership(self) -> None:
        """Send a heartbeat now if the last one is older than half the expiry time.

        Raises:
            OSError: The lease expired, and another driver has deleted it.
        """
        if self._is_lost or _exceeds_half_expiry(self._last_heartbeat_time):
            self._send_heartbeat()

    def _write_lease_file(self) -> None:
        start_time = time.time()
        self._output_directory.write_file(self._file_name, uuid.uuid4().hex.encode())
        self._last_heartbeat_time = start_time

    def _send_heartbeat(self) -> None:
        with self._heartbeat_lock:
            start_time = time.time()
            self._is_lost = self._is_lost or not self._output_directory.exists(self._file_name)
            if not self._is_lost:
                self._write_lease_file()
                # A write that an outage delayed can recreate the file after another driver has deleted it.
                if _exceeds_half_expiry(start_time):
                    self._is_lost = bool(self._read_other_leases())
            if self._is_lost:
                raise OSError(f"the lease of this run expired, and another run has taken over {self._output_directory}")

    def _run_heartbeat_loop(self) -> None:
        while not self._released.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                self._send_heartbeat()

    def _read_other_leases(self) -> dict[str, bytes]:
        contents = {}
        for file_name in self._output_directory.list_file_sizes(_LEASE_DIRECTORY):
            # A hidden file is the temporary file of an atomic write.
            if file_name == self._file_name or file_name.startswith(f"{_LEASE_DIRECTORY}/."):
                continue
            with suppress(FileNotFoundError):
                contents[file_name] = self._output_directory.read_file(file_name)
        return contents

    def _wait_for_lease_expiry(self) -> None:
        initial_leases = self._read_other_leases()
        if not initial_leases:
            return
        expiry_seconds = _HEARTBEAT_INTERVAL_SECONDS * _EXPIRY_INTERVAL_COUNT
        logger.info("Waiting up to %.0f s for the lease of an earlier run to expire", expiry_seconds)
        for _ in range(_EXPIRY_INTERVAL_COUNT):
            time.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            new_or_renewed_leases = self._read_other_leases().items() - initial_leases.items()
            if new_or_renewed_leases:
                raise _create_lock_conflict_error(self._output_directory)
        for file_name in initial_leases:
            self._output_directory.delete_file(file_name)
