"""The description of a job, and the settings and interface of every submitter."""

import re
import shlex
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from clusters.errors import ClusterError

_SUBMIT_TIMEOUT_SECONDS = 300


def _validate_single_line(value: str) -> str:
    if not re.fullmatch(r"[^\x00-\x1f]+", value):
        raise ValueError(f"must be a non-empty, single-line string, got {value!r}")
    return value


# A line break in a value would end its `#SBATCH` line, and the remainder would run as a shell command.
SingleLineString = Annotated[str, AfterValidator(_validate_single_line)]


@dataclass(frozen=True)
class Job:
    """A Python command to run on a cluster.

    Attributes:
        name: The name that the scheduler displays.
        python_arguments: The arguments of the Python interpreter.
        working_directory: The local directory that relative paths refer to.
        file_names: The files to upload, relative to `working_directory`.
    """

    name: str
    python_arguments: list[str]
    working_directory: Path
    file_names: list[str]

    def compute_upload_bytes(self) -> int:
        """Return the total size of the files to upload."""
        return sum((self.working_directory / name).stat().st_size for name in self.file_names)


class JobSubmitter(BaseModel, ABC):
    """Renders and submits jobs for one kind of cluster. Its fields are the keys of the cluster file.

    `setup` is shell code and runs verbatim. All other values are quoted.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    # Whether the job can read the files of the machine that submits it.
    has_shared_file_system: ClassVar[bool] = False

    setup: list[str] = Field(default_factory=list, description="Shell commands that run before the driver")
    python: SingleLineString | None = Field(default=None, description="The Python interpreter on the cluster")

    def check_output_location(self, output: str) -> None:
        """Check that `output` persists after a job that has no shared file system.

        Raises:
            ClusterError: `output` is a relative path.
        """
        if "://" not in output and not output.startswith("/"):
            raise ClusterError(
                f"output {output} would be deleted with the job's working directory. Set output to an s3:// URI or"
                " an absolute path on the head node"
            )

    def count_requested_trials(self, cpus: float | None, gpus: float | None) -> int | None:
        """Return the default of `cluster.trials` if the job must request its nodes from an autoscaler, or None.

        Args:
            cpus: The configured CPUs per trial.
            gpus: The configured GPUs per trial.

        Raises:
            ClusterError: The job's nodes cannot run such a trial.
        """
        return None

    def count_devices(self) -> tuple[int, int]:
        """Return the number of CPUs and of GPUs that run the job's trials. Both are 0 if they are unknown."""
        return 0, 0

    @abstractmethod
    def render_job(self, job: Job) -> str:
        """Return the script or manifest that describes `job`. It contains no authentication token.

        Raises:
            ClusterError: `job` exceeds a limit of the scheduler.
        """

    @abstractmethod
    def submit_job(self, job: Job) -> str:
        """Submit `job`, and return a confirmation message for the user.

        Raises:
            ClusterError: The scheduler is unavailable or rejects the job.
        """

    def format_entrypoint(self, job: Job, remote_directory: str) -> str:
        """Return a shell command that runs `setup` and then `job` in `remote_directory`, on a node of a cluster."""
        driver_command = shlex.join([self.python or "python", *job.python_arguments, "cluster.address=auto"])
        script_lines = ["set -e", f"cd {shlex.quote(remote_directory)}", *self.setup, f"exec {driver_command}"]
        return shlex.join(["bash", "-c", "\n".join(script_lines)])


def run_submit_command(command: list[str], standard_input: str) -> str:
    """Run a scheduler's `command` with `standard_input`, and return its standard output.

    Raises:
        ClusterError: The command is not installed, times out or exits with a non-zero status.
    """
    program = command[0]
    try:
        process = subprocess.run(
            command, input=standard_input, capture_output=True, text=True, timeout=_SUBMIT_TIMEOUT_SECONDS
        )
    except FileNotFoundError:
        raise ClusterError(f"{program} was not found on PATH. Submit from a machine where it is installed") from None
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{program} timed out after {_SUBMIT_TIMEOUT_SECONDS} s") from None
    if process.returncode:
        raise ClusterError(f"{program} rejected the job: {' '.join(process.stderr.split())}")
    return process.stdout.strip()
