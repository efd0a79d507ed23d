"""One submission to a real Jobs API server.

The server cannot start without Ray's usage module, which contacts other hosts by default. The environment disables
that, and the scenario also runs in a network namespace that has only the loopback interface.
"""

import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import analysis
from clusters.connection.local import create_private_directory
from tests.integration.processes import skip_outside_ci

# The PID namespace terminates Ray's processes when the script exits.
NAMESPACE_COMMAND = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SCRIPT = """
set -e
ip link set lo up
ray start --head --num-cpus=1 --num-gpus=0 --object-store-memory=100000000 --disable-usage-stats > ray.log
# The address in the cluster file takes precedence over RAY_ADDRESS.
RAY_ADDRESS=127.0.0.1:9 advsweep submit sweep.yaml "output=$PWD/out" --cluster cluster.yaml > submit.log
# The message ends with the command that follows the job's log.
eval "$(sed 's/.*To view its log: //' submit.log)"
"""


def test_submitted_job_stores_every_row(project, tmp_path_factory):
    if not (shutil.which("unshare") and shutil.which("ip")):
        skip_outside_ci("requires `unshare` and `ip`")
    if subprocess.call([*NAMESPACE_COMMAND, "true"]):
        pytest.skip("requires the permission to create Linux namespaces, which containers often lack")
    home_directory = tmp_path_factory.mktemp("home")
    # Ray sends requests to cloud metadata addresses unless this file exists.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    (project.directory / "cluster.yaml").write_text("kind: ray-jobs\naddress: http://127.0.0.1:8265")
    project.save_config()
    with create_private_directory() as ray_directory:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(home_directory),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": ray_directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",
        }
        command = [*NAMESPACE_COMMAND, "bash", "-c", SCRIPT]
        process = subprocess.run(
            command, cwd=project.directory, env=environment, capture_output=True, text=True, timeout=280
        )
    assert "succeeded" in process.stdout, process.stdout + process.stderr
    assert len(analysis.load(project.output).examples) == 20
