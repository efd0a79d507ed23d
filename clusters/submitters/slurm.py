"""Submit a batch script to Slurm. The script runs `clusters.allocation`."""

import math
import shlex
import sys
from typing import ClassVar

from pydantic import Field, NonNegativeInt, field_validator

from clusters.errors import ClusterError
from clusters.submitters.base import Job, JobSubmitter, SingleLineString, run_submit_command

_LOG_NAME_PATTERN = "advsweep-%j.log"
# The interval between SIGUSR1 and the time limit. Slurm can send the signal up to 60 s earlier, but never later.
_SHUTDOWN_SECONDS = 45
_MIN_HOURS = 0.05
_MAX_HOURS = 1000


class SlurmSubmitter(JobSubmitter):
    """Requests one allocation with `sbatch`. clusters/slurm.yaml is an example."""

    has_shared_file_system: ClassVar[bool] = True

    cpus: int = Field(ge=1, description="CPUs per node")
    hours: float = Field(description="The time limit")
    nodes: int = Field(default=1, ge=1, description="The number of nodes")
    gpus: NonNegativeInt | SingleLineString = Field(default=0, description="GPUs per node, as COUNT or TYPE:COUNT")
    memory: SingleLineString | None = Field(default=None, description="Memory per node, such as 64G")
    partition: SingleLineString | None = Field(default=None, description="The Slurm partition")
    account: SingleLineString | NonNegativeInt | None = Field(default=None, description="The Slurm account")
    requeues: int = Field(default=20, ge=0, description="The maximum number of requeues at the time limit")
    options: list[SingleLineString] = Field(default_factory=list, description="Additional sbatch options")

    @field_validator("hours")
    @classmethod
    def _validate_hours(cls, hours: float) -> float:
        # YAML parses 4:00:00 as the base-60 integer 14400.
        if not _MIN_HOURS <= hours <= _MAX_HOURS:
            raise ValueError(
                f"must be a number from {_MIN_HOURS} to {_MAX_HOURS}, such as 4 and not 4:00:00, got {hours:g}"
            )
        return hours

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: list[str]) -> list[str]:
        for option in options:
            if not option.startswith("--"):
                raise ValueError(f"must contain long options of sbatch, such as --qos=high, got {option!r}")
        return options

    def count_devices(self) -> tuple[int, int]:
        """Return the CPUs and GPUs of all nodes."""
        # Slurm allocates one GPU for a type without a count.
        count_text = str(self.gpus).rpartition(":")[2]
        return self.nodes * self.cpus, self.nodes * (int(count_text) if count_text.isdecimal() else 1)

    def render_job(self, job: Job) -> str:
        """Return the batch script."""
        if "\n" in job.name or "\n" in str(job.working_directory):
            raise ClusterError(
                f"Slurm does not accept a line break in the job name {job.name!r} or the working directory"
                f" {str(job.working_directory)!r}"
            )
        python = self.python or ("python" if self.setup else sys.executable)
        command = [python, "-P", "-m", "clusters.allocation", "head", str(self.requeues), *job.python_arguments]
        script_lines = [
            "#!/bin/bash",
            *(f"#SBATCH {shlex.quote(option)}" for option in self._create_sbatch_options(job)),
            "set -e",
            "# Pretrained models were downloaded at submission, so the compute nodes need no internet access.",
            "export HF_HUB_OFFLINE=1",
            *self.setup,
            f"exec {shlex.join(command)}",
        ]
        return "\n".join(script_lines) + "\n"

    def submit_job(self, job: Job) -> str:
        """Pass the batch script to `sbatch`, and return a message with the job ID and the log file."""
        # The output is JOB_ID or JOB_ID;CLUSTER_NAME.
        job_id = run_submit_command(["sbatch", "--parsable"], self.render_job(job)).partition(";")[0]
        return f"Submitted Slurm job {job_id}. Its log file is {_LOG_NAME_PATTERN.replace('%j', job_id)}"

    def _create_sbatch_options(self, job: Job) -> list[str]:
        values = {
            "job-name": job.name,
            "chdir": job.working_directory,
            "output": _LOG_NAME_PATTERN,
            "open-mode": "append",
            "nodes": self.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": self.cpus,
            "gres": f"gpu:{self.gpus}" if self.gpus else None,
            "mem": self.memory,
            # In minutes. Rounding first keeps a floating-point error from adding a minute.
            "time": math.ceil(round(60 * self.hours, 6)),
            "partition": self.partition,
            "account": self.account,
            "signal": f"B:USR1@{_SHUTDOWN_SECONDS}",
        }
        return [*(f"--{name}={value}" for name, value in values.items() if value), "--requeue", *self.options]
