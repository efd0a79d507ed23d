"""The settings that determine where a job runs and is stored: `output`, `executor`, `resources` and `cluster`."""

import re
from dataclasses import dataclass
from typing import Self

import pydantic

from analysis.storage.errors import ResultsError
from analysis.storage.output_directory import OutputDirectory
from attacks.core.errors import InputError
from sweep.config.loader import RawConfig
from sweep.validation import (
    SettingsModel,
    add_error_context,
    create_unknown_name_error,
    define_field,
    parse_settings,
    validate_mapping,
)

EXECUTOR_NAMES = ("ray", "in_process")
TOP_LEVEL_KEYS = (
    "output",
    "seed",
    "data",
    "models",
    "sources",
    "victims",
    "cross_scoring",
    "goal",
    "norm",
    "epsilon",
    "most_targets",
    "levels",
    "precision",
    "store_images",
    "unfiltered",
    "attacks",
    "num_samples",
    "sample_seed",
    "only",
    "published",
    "redo",
    "callbacks",
    "executor",
    "resources",
    "cluster",
)


class ResourceSettings(SettingsModel):
    """The resources and the size of each trial. None selects a value automatically."""

    cpus: float | None = define_field(None, description="The number of CPUs per trial; by default 1", at_least=0.01)
    gpus: float | None = define_field(
        None,
        description="The fraction of a GPU per trial; by default 1 if a GPU is available",
        at_least=0,
        at_most=1,
        hint=". The value is per trial, and trials are distributed over all GPUs",
    )
    batch_size: int | None = define_field(
        None, description="The number of rows per model pass; by default based on cache or memory size", at_least=1
    )
    shard_size: int | None = define_field(
        None, description="The number of rows per trial; by default several seconds of computation", at_least=1
    )

    @pydantic.model_validator(mode="after")
    def _validate_cpus(self) -> Self:
        if self.cpus is not None and self.cpus > 1 and not self.cpus.is_integer():
            raise InputError(f"cpus must be an integer if it is above 1, got {self.cpus:g}")
        return self


class ClusterSettings(SettingsModel):
    """The connection to a running Ray cluster."""

    address: str = define_field(description="`auto`, or the `host:port` of the head node")
    trials: int | None = define_field(
        None,
        description="The number of concurrent trials to request from a cluster that adds nodes, as with an autoscaler",
        at_least=1,
    )
    wait: float = define_field(
        3600.0, description="The scheduling timeout: the number of seconds in which no trial could start", above=0
    )

    @pydantic.model_validator(mode="after")
    def _validate_address(self) -> Self:
        if not re.fullmatch(r"auto|[\w.:\[\]-]+:\d+", self.address):
            raise InputError(
                f"address must be `auto` or host:port, got {self.address!r}; to run from outside the cluster,"
                " use `advsweep submit`"
            )
        return self


@dataclass(frozen=True)
class ExecutionSettings:
    """The settings that sweeps and training share.

    Attributes:
        output_directory: Where the results are stored. It may not exist yet.
        resources: The resources of each trial.
        cluster: The cluster to connect to, or None to run on this machine.
        is_in_process: Whether trials run in the calling process, without Ray.
    """

    output_directory: OutputDirectory
    resources: ResourceSettings
    cluster: ClusterSettings | None
    is_in_process: bool


def parse_execution_settings(raw_config: RawConfig) -> ExecutionSettings:
    """Return the execution settings of `raw_config`. Every command calls this, so it also checks the top-level keys.

    Raises:
        InputError: A top-level key is unknown, or an execution setting is invalid.
    """
    values = validate_mapping(raw_config.values, TOP_LEVEL_KEYS)
    with add_error_context("resources"):
        resources = parse_settings(ResourceSettings, values.get("resources") or {})
    cluster = None
    if values.get("cluster") is not None:
        with add_error_context("cluster"):
            cluster = parse_settings(ClusterSettings, values["cluster"])
    executor_name = values.get("executor") or "ray"
    if executor_name not in EXECUTOR_NAMES:
        raise create_unknown_name_error("executor", executor_name, EXECUTOR_NAMES)
    is_in_process = executor_name == "in_process"
    if is_in_process and cluster is not None:
        raise InputError("executor=in_process runs on this machine only; set executor=ray to use a cluster")
    return ExecutionSettings(_parse_output_directory(raw_config), resources, cluster, is_in_process)


def _parse_output_directory(raw_config: RawConfig) -> OutputDirectory:
    output = raw_config.values.get("output")
    if output is None:
        output = f"runs/{raw_config.name}"
    if not isinstance(output, str) or not output:
        raise InputError(f"output must be the path or URI of a directory, got {output!r}")
    if "://" in output:
        try:
            return OutputDirectory(output)
        except ResultsError as error:
            raise InputError(str(error)) from None
    path = raw_config.resolve_path(output, "output")
    nearest_existing_path = next(candidate for candidate in (path, *path.parents) if candidate.exists())
    if not nearest_existing_path.is_dir():
        raise InputError(f"output must be a directory, but {nearest_existing_path} is a file")
    return OutputDirectory(path)
