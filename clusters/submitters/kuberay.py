"""Submit a KubeRay RayJob, with the config and the user's code in a ConfigMap."""

import base64
import re
import secrets
import sys
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field

from clusters.errors import ClusterError
from clusters.resources import NodeResources, allocate_trial_resources
from clusters.submitters.base import Job, JobSubmitter, SingleLineString, run_submit_command

# A ConfigMap is limited to 1 MiB after Base64 encoding.
_MAX_UPLOAD_BYTES = 700 * 2**10
# Kubernetes limits a name to 63 characters, and KubeRay appends suffixes to it.
_MAX_NAME_PREFIX_LENGTH = 30
_JOB_DIRECTORY = "/advsweep-job"
_HEAD_CPU_COUNT = 2
_SUBMITTER_LIMITS = {"cpu": 1, "memory": "1Gi"}


class Toleration(BaseModel):
    """A Kubernetes toleration, with the field names of a pod specification."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    key: SingleLineString | None = None
    operator: Literal["Exists", "Equal"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = Field(default=None, alias="tolerationSeconds")


class KubeRaySubmitter(JobSubmitter):
    """Creates a RayJob with `kubectl`. clusters/kuberay.yaml is an example."""

    image: SingleLineString = Field(description="The container image of all pods")
    workers: int = Field(ge=1, description="The maximum number of worker pods")
    cpus: int = Field(ge=1, description="CPUs per worker pod")
    memory: SingleLineString = Field(description="Memory per worker pod, such as 16Gi")
    gpus: int = Field(default=0, ge=0, description="GPUs per worker pod")
    head_memory: SingleLineString = Field(default="8Gi", description="Memory of the head pod")
    namespace: SingleLineString | None = Field(default=None, description="The Kubernetes namespace")
    volume: SingleLineString | None = Field(default=None, description="A PersistentVolumeClaim for the head pod")
    mount: SingleLineString = Field(default="/data", description="The mount path of `volume`")
    secret: SingleLineString | None = Field(default=None, description="A Secret with the driver's environment")
    retries: int = Field(default=3, ge=0, description="The maximum number of restarts after the job fails")
    node_selector: dict[str, str] = Field(default_factory=dict, description="The node labels of worker pods")
    head_node_selector: dict[str, str] = Field(default_factory=dict, description="The node labels of the other pods")
    tolerations: list[Toleration] = Field(default_factory=list, description="The tolerations of all pods")
    pull_secrets: list[SingleLineString] = Field(default_factory=list, description="The Secrets that pull `image`")
    service_account: SingleLineString | None = Field(default=None, description="The service account of the head pod")

    def check_output_location(self, output: str) -> None:
        """Raise ClusterError unless `output` is a URI or a path on the persistent volume."""
        is_on_volume = self.volume is not None and output.startswith(self.mount.rstrip("/") + "/")
        if "://" not in output and not is_on_volume:
            raise ClusterError(
                f"output {output} would be deleted with the pod. Set output to an s3:// URI, or set `volume` and"
                f" use a path under its mount path, {self.mount}"
            )

    def count_requested_trials(self, cpus: float | None, gpus: float | None) -> int:
        """Return the number of trials that occupy all workers. The autoscaler adds pods for pending trials."""
        worker_node = NodeResources(self.cpus, self.gpus, memory_bytes=sys.maxsize)
        resources = allocate_trial_resources([worker_node] * self.workers, cpus, gpus, 1, expected_trial_count=0)
        return resources.concurrent_trial_count

    def count_devices(self) -> tuple[int, int]:
        """Return the CPUs and GPUs of all worker pods."""
        return self.workers * self.cpus, self.workers * self.gpus

    def render_job(self, job: Job) -> str:
        """Return the ConfigMap and the RayJob as YAML documents."""
        return _dump_documents(*self._create_documents(job))

    def submit_job(self, job: Job) -> str:
        """Create the RayJob and its ConfigMap, and return a message with the command that deletes both."""
        config_map, ray_job = self._create_documents(job)
        name = ray_job["metadata"]["name"]
        create_command = ["kubectl", "create", "--filename", "-"]
        namespace_options = [f"--namespace={self.namespace}"] if self.namespace else []
        delete_command = ["kubectl", "delete", *namespace_options, "rayjob", name]
        # Kubernetes deletes a ConfigMap with its owner. The head pod waits until the ConfigMap exists.
        job_uid = run_submit_command([*create_command, "--output=jsonpath={.metadata.uid}"], _dump_documents(ray_job))
        config_map["metadata"]["ownerReferences"] = [
            {"apiVersion": ray_job["apiVersion"], "kind": ray_job["kind"], "name": name, "uid": job_uid}
        ]
        try:
            run_submit_command(create_command, _dump_documents(config_map))
        except BaseException:
            with suppress(ClusterError):
                run_submit_command(delete_command, "")
            raise
        return f"Submitted RayJob {name}. To delete it and its ConfigMap: {' '.join(delete_command)}"

    def _create_documents(self, job: Job) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the ConfigMap and the RayJob."""
        upload_bytes = job.compute_upload_bytes()
        if upload_bytes > _MAX_UPLOAD_BYTES:
            raise ClusterError(
                f"the job's files total {upload_bytes / 2**10:,.0f} KiB, but the limit for a ConfigMap is"
                f" {_MAX_UPLOAD_BYTES // 2**10} KiB. Store the data and weights on the volume or in the image, and use"
                " their absolute paths"
            )
        metadata = {"name": _create_resource_name(job.name)}
        if self.namespace:
            metadata["namespace"] = self.namespace
        # A ConfigMap key cannot contain a slash, so the volume maps generated keys to the file names.
        file_names_by_key = {f"file-{index}": name for index, name in enumerate(job.file_names)}
        encoded_files = {
            key: base64.b64encode((job.working_directory / name).read_bytes()).decode()
            for key, name in file_names_by_key.items()
        }
        specification = {
            "entrypoint": self.format_entrypoint(job, _JOB_DIRECTORY),
            "backoffLimit": self.retries,
            "shutdownAfterJobFinishes": True,
            "submitterPodTemplate": self._create_submitter_template(),
            "rayClusterSpec": {
                "rayVersion": version("ray"),
                # The operator generates the token and stores it in a Secret.
                "authOptions": {"mode": "token"},
                "enableInTreeAutoscaling": True,
                "headGroupSpec": self._create_head_group(metadata["name"], file_names_by_key),
                "workerGroupSpecs": [self._create_worker_group()],
            },
        }
        return (
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": dict(metadata), "binaryData": encoded_files},
            {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": specification},
        )

    def _create_submitter_template(self) -> dict[str, Any]:
        # The operator's default template has no pull secrets or tolerations. The operator adds the command.
        container = self._create_container("ray-job-submitter", dict(_SUBMITTER_LIMITS))
        return self._create_pod_template(container, self.head_node_selector, restartPolicy="Never")

    def _create_head_group(self, config_map_name: str, file_names_by_key: dict[str, str]) -> dict[str, Any]:
        # Only the driver reads files and writes results, so only the head pod has the volumes and the Secret.
        items = [{"key": key, "path": name} for key, name in file_names_by_key.items()]
        volumes_by_path = {_JOB_DIRECTORY: {"name": "job", "configMap": {"name": config_map_name, "items": items}}}
        if self.volume:
            volumes_by_path[self.mount] = {"name": "data", "persistentVolumeClaim": {"claimName": self.volume}}
        container = self._create_container("ray-head", {"cpu": _HEAD_CPU_COUNT, "memory": self.head_memory})
        container["volumeMounts"] = [
            {"name": volume["name"], "mountPath": path} for path, volume in volumes_by_path.items()
        ]
        if self.secret:
            container["envFrom"] = [{"secretRef": {"name": self.secret}}]
        template = self._create_pod_template(
            container,
            self.head_node_selector,
            volumes=list(volumes_by_path.values()),
            serviceAccountName=self.service_account,
        )
        return {"rayStartParams": {"num-cpus": "0"}, "template": template}

    def _create_worker_group(self) -> dict[str, Any]:
        limits: dict[str, Any] = {"cpu": self.cpus, "memory": self.memory}
        if self.gpus:
            limits["nvidia.com/gpu"] = self.gpus
        return {
            "groupName": "workers",
            # KubeRay starts the job only when all replicas are ready, so the autoscaler adds the other workers later.
            "replicas": 1,
            "minReplicas": 1,
            "maxReplicas": self.workers,
            "rayStartParams": {},
            "template": self._create_pod_template(self._create_container("ray-worker", limits), self.node_selector),
        }

    def _create_pod_template(
        self, container: dict[str, Any], node_selector: dict[str, str], **other_fields: object
    ) -> dict[str, Any]:
        fields = {
            "containers": [container],
            "nodeSelector": dict(node_selector),
            "tolerations": [toleration.model_dump(by_alias=True, exclude_none=True) for toleration in self.tolerations],
            "imagePullSecrets": [{"name": name} for name in self.pull_secrets],
            **other_fields,
        }
        return {"spec": {name: value for name, value in fields.items() if value}}

    def _create_container(self, name: str, limits: dict[str, Any]) -> dict[str, Any]:
        return {
            "name": name,
            "image": self.image,
            "env": [{"name": "RAY_USAGE_STATS_ENABLED", "value": "0"}],
            # The copy prevents a YAML alias in the output.
            "resources": {"requests": dict(limits), "limits": limits},
        }


def _dump_documents(*documents: dict[str, Any]) -> str:
    return yaml.safe_dump_all(documents, sort_keys=False, width=1000)


def _create_resource_name(job_name: str) -> str:
    """Return a valid Kubernetes name with a random suffix."""
    prefix = "-".join(["advsweep", *re.findall("[a-z0-9]+", job_name.lower())])
    return f"{prefix[:_MAX_NAME_PREFIX_LENGTH].rstrip('-')}-{secrets.token_hex(3)}"
