"""Submit a job to a cluster scheduler. Each module supports one value of `kind` in a cluster file."""

from clusters.submitters.base import JobSubmitter
from clusters.submitters.kuberay import KubeRaySubmitter
from clusters.submitters.ray_jobs import RayJobsSubmitter
from clusters.submitters.slurm import SlurmSubmitter

SUBMITTERS: dict[str, type[JobSubmitter]] = {
    "slurm": SlurmSubmitter,
    "ray-jobs": RayJobsSubmitter,
    "kuberay": KubeRaySubmitter,
}
