"""Submit a job to a running cluster through the Ray Jobs API."""

import shutil
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import yaml
from pydantic import Field, field_validator

from clusters.environment import RAY_CLIENT_ENVIRONMENT, override_environment
from clusters.errors import ClusterError
from clusters.ray_compatibility import silence_upload_logs
from clusters.submitters.base import Job, JobSubmitter, SingleLineString

# The server's limit for a request, which contains the files as an uncompressed ZIP archive.
_MAX_UPLOAD_BYTES = 100 * 2**20
# The two headers of a ZIP entry, each of which also contains the entry's name.
_ZIP_HEADER_BYTES = 76
# The end record of the archive, and the entry of the placeholder file.
_ZIP_TRAILER_BYTES = 2**10
# The files are uploaded in a subdirectory. Ray adds the top directory to the import path, where a user's attacks.py
# would shadow the `attacks` package.
_JOB_DIRECTORY = "advsweep-job"
_SUBMISSION_ENVIRONMENT: dict[str, str | None] = {
    **RAY_CLIENT_ENVIRONMENT,
    # Either variable would take precedence over `address`.
    "RAY_ADDRESS": None,
    "RAY_API_SERVER_ADDRESS": None,
    # An uploaded .gitignore would silently exclude required files.
    "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1",
}


class RayJobsSubmitter(JobSubmitter):
    """Uploads the job's files and starts the driver on the head node. clusters/ray-jobs.yaml is an example."""

    address: SingleLineString = Field(description="The URL of the Jobs API server")

    @field_validator("address")
    @classmethod
    def _validate_address(cls, address: str) -> str:
        url = urlsplit(address)
        if url.scheme not in ("http", "https") or not url.netloc or "@" in url.netloc:
            # The message omits the value, which may contain credentials.
            raise ValueError("must be a URL such as http://host:8265. Pass the token in RAY_AUTH_TOKEN, not in the URL")
        return address

    def render_job(self, job: Job) -> str:
        """Return the server address, the entry point and the files to upload, as YAML."""
        _check_upload_size(job)
        description = {
            "address": self.address,
            "entrypoint": self.format_entrypoint(job, _JOB_DIRECTORY),
            "upload": job.file_names,
        }
        return yaml.safe_dump(description, sort_keys=False, width=1000)

    def submit_job(self, job: Job) -> str:
        """Upload and start `job`, and return a message with the command that shows its log."""
        _check_upload_size(job)
        with tempfile.TemporaryDirectory() as upload_directory, override_environment(_SUBMISSION_ENVIRONMENT):
            _copy_job_files(job, Path(upload_directory, _JOB_DIRECTORY))
            try:
                from ray.job_submission import JobSubmissionClient

                with silence_upload_logs():
                    job_id = JobSubmissionClient(self.address).submit_job(
                        entrypoint=self.format_entrypoint(job, _JOB_DIRECTORY),
                        runtime_env={"working_dir": upload_directory, "env_vars": {"PYTHONUNBUFFERED": "1"}},
                        metadata={"name": job.name},
                    )
            except Exception as error:
                raise ClusterError(f"cannot submit to {self.address}: {' '.join(str(error).split())}") from None
        return f"Submitted Ray job {job_id}. To view its log: ray job logs --follow --address {self.address} {job_id}"


def _check_upload_size(job: Job) -> None:
    header_bytes = sum(_ZIP_HEADER_BYTES + 2 * len(f"{_JOB_DIRECTORY}/{name}".encode()) for name in job.file_names)
    upload_bytes = job.compute_upload_bytes() + header_bytes + _ZIP_TRAILER_BYTES
    if upload_bytes > _MAX_UPLOAD_BYTES:
        raise ClusterError(
            f"the job's files total {upload_bytes / 2**20:,.0f} MiB, but the upload limit is"
            f" {_MAX_UPLOAD_BYTES // 2**20} MiB. Store the data and weights on the head node, and use their absolute"
            " paths"
        )


def _copy_job_files(job: Job, destination: Path) -> None:
    destination.mkdir()
    # The entry point requires the directory to exist, even for a preset that needs no files.
    (destination / "advsweep.keep").touch()
    for name in job.file_names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(job.working_directory / name, destination / name)
