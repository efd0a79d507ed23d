"""Kill Ray's processes and remove its temporary directory after the driver has been killed.

Ray's agents would otherwise keep running for about a minute. Standard input must be a pipe from the driver.

    python process_reaper.py DIRECTORY PID ...
"""

import shutil
import sys
from contextlib import suppress

import psutil

_EXIT_TIMEOUT_SECONDS = 2


def clean_up_after_driver(temporary_directory: str, process_ids: list[int]) -> None:
    """Block until standard input closes, then kill `process_ids` and remove `temporary_directory`."""
    # psutil.Process records the creation time, so a process that later reuses an ID is never killed.
    processes = []
    for process_id in process_ids:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(process_id))
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=_EXIT_TIMEOUT_SECONDS)
    shutil.rmtree(temporary_directory, ignore_errors=True)


if __name__ == "__main__":
    clean_up_after_driver(sys.argv[1], [int(argument) for argument in sys.argv[2:]])
