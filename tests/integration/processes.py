"""Run the installed `advsweep` command in a subprocess, and inspect the processes that it starts."""

import os
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

COMMAND_PATH = str(Path(sys.executable).with_name("advsweep"))


def skip_outside_ci(reason):
    """Skip a test whose program is missing. `.ci/run` installs all of them, so there the test fails instead."""
    if os.environ.get("ADVSWEEP_REQUIRE_TEST_PROGRAMS"):
        pytest.fail(reason)
    pytest.skip(reason)


def find_free_ports(port_count):
    """Return distinct loopback ports that are not in use."""
    with ExitStack() as exit_stack:
        sockets = [exit_stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(port_count)]
        return [server_socket.getsockname()[1] for server_socket in sockets]


def wait_until(condition, timeout_seconds):
    """Poll `condition` until it is true or the timeout expires, and return whether it became true."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def find_running_processes(processes, timeout_seconds=2):
    """Wait for `processes` to exit, and return those that are still running after the timeout."""
    wait_until(lambda: not any(map(_is_running, processes)), timeout_seconds)
    return list(filter(_is_running, processes))


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class DriverProcess:
    """A running `advsweep` command.

    Attributes:
        process: The `psutil.Popen` of the driver.
        descendants: The processes that `monitor` has observed below the driver.
        socket_addresses: The local and remote IP addresses of all sockets that `monitor` has observed.
    """

    def __init__(self, working_directory, *arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | variables
        # The driver then detects one core and starts one worker.
        environment["LOKY_MAX_CPU_COUNT"] = "1"
        self._log_path = working_directory / "run.log"
        with self._log_path.open("w") as log_file:
            self.process = psutil.Popen(
                [COMMAND_PATH, *arguments], cwd=working_directory, env=environment, stdout=log_file, stderr=log_file
            )
        self.descendants = set()
        self.socket_addresses = set()

    def read_log(self):
        """Return the standard output and standard error so far."""
        return self._log_path.read_text()

    def monitor(self, stop_condition=lambda: False):
        """Record descendants and sockets until the driver exits or `stop_condition` is true."""

        def sample_and_check():
            self._sample_processes()
            return self.process.poll() is not None or stop_condition()

        assert wait_until(sample_and_check, timeout_seconds=300), self.read_log()

    def _sample_processes(self):
        with suppress(psutil.Error):
            descendants = self.process.children(recursive=True)
            self.descendants.update(descendants)
            for process in (self.process, *descendants):
                for connection in process.net_connections():
                    endpoints = filter(None, (connection.laddr, connection.raddr))
                    self.socket_addresses.update(endpoint.ip for endpoint in endpoints)
