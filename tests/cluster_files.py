"""Run `advsweep submit` with a modified copy of an example cluster file."""

from contextlib import chdir
from pathlib import Path

import yaml

import clusters
from clusters.environment import override_environment

EXAMPLE_DIRECTORY = Path(clusters.__file__).parent
TOKEN = "s3cret"


def submit_project(project, kind, *overrides, cluster_changes=None, dry_run=True, calibration_seconds=0):
    """Submit `project` from its directory, and return the result of the command.

    Every call also checks that the command neither prints the token nor creates the output directory.
    """
    cluster_values = yaml.safe_load((EXAMPLE_DIRECTORY / f"{kind}.yaml").read_text()) | (cluster_changes or {})
    (project.directory / "cluster.yaml").write_text(yaml.safe_dump(cluster_values))
    project.config.pop("executor", None)
    arguments = [*overrides, "--cluster", "cluster.yaml"]
    if dry_run:
        arguments += ["--dry-run", f"--calibration-seconds={calibration_seconds}"]
    with chdir(project.directory), override_environment({"RAY_AUTH_TOKEN": TOKEN}):
        result = project.run(*arguments, command="submit")
    assert TOKEN not in result.output
    assert not project.output.exists()
    return result
