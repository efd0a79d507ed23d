"""Run the rendered job scripts in bash, with a stub in place of Python, and submit to a stub of `kubectl`."""

import os
import shlex
import subprocess

import pytest
import yaml

from tests.cluster_files import submit_project

SHELL_METACHARACTERS = """a b'c"$(touch injected);*"""
STUB_EXIT_STATUS = 7


@pytest.fixture
def python_stub(project):
    """The path of a script that prints the variable GREETING and then each of its arguments."""
    stub_path = project.directory / "python stub"
    stub_path.write_text(f'#!/bin/sh\nprintf "%s\\n" "$GREETING" "$@"\nexit {STUB_EXIT_STATUS}')
    stub_path.chmod(0o755)
    return str(stub_path)


def run_job_script(script, working_directory):
    """Return the lines that the stub prints, after checking that no argument was executed as a command."""
    process = subprocess.run(["bash"], input=script, cwd=working_directory, text=True, capture_output=True)
    assert process.returncode == STUB_EXIT_STATUS
    assert not list(working_directory.rglob("injected"))
    return process.stdout.splitlines()


def test_slurm_script_preserves_options_and_arguments(project, python_stub):
    overrides = [f"output=/{SHELL_METACHARACTERS}", "resources.gpus=0.5"]
    cluster_changes = {"setup": ["export GREETING=hello"], "python": python_stub, "account": SHELL_METACHARACTERS}
    script = submit_project(project, "slurm", *overrides, cluster_changes=cluster_changes).stdout

    directives = [line for line in script.splitlines() if line.startswith("#SBATCH")]
    options = {option for directive in directives for option in shlex.split(directive)[1:]}
    assert {"--nodes=2", "--gres=gpu:4", "--time=240", "--requeue", f"--account={SHELL_METACHARACTERS}"} <= options
    greeting, *arguments = run_job_script(script, project.directory)
    assert greeting == "hello"
    assert arguments[-3:] == [project.save_config(), *overrides]


def test_ray_job_entrypoint_preserves_arguments(project, python_stub):
    override = f"output=/{SHELL_METACHARACTERS}"
    job = yaml.safe_load(submit_project(project, "ray-jobs", override, cluster_changes={"python": python_stub}).stdout)
    (project.directory / "advsweep-job").mkdir()
    assert run_job_script(job["entrypoint"], project.directory)[-3:] == ["sweep.yaml", override, "cluster.address=auto"]


def submit_to_kubectl_stub(project, monkeypatch, config_map_exit_status):
    """Return the result of the command, and the documents and argument strings that `kubectl` received."""
    stub_path = project.directory / "kubectl"
    stub_path.write_text(
        '#!/bin/sh\necho "$@" >> calls.log\n{ echo ---; cat; } >> documents.yaml\n'
        f'case "$*" in *uid*) printf job-uid ;; create*) exit {config_map_exit_status} ;; esac'
    )
    stub_path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.directory}:{os.environ['PATH']}")
    result = submit_project(project, "kuberay", "output=/data/out", dry_run=False)
    documents = list(yaml.safe_load_all((project.directory / "documents.yaml").read_text()))
    return result, documents, (project.directory / "calls.log").read_text().splitlines()


def test_config_map_is_owned_by_its_ray_job(project, monkeypatch):
    result, (ray_job, config_map), _ = submit_to_kubectl_stub(project, monkeypatch, config_map_exit_status=0)
    name = ray_job["metadata"]["name"]
    expected_owner = {"apiVersion": "ray.io/v1", "kind": "RayJob", "name": name, "uid": "job-uid"}
    assert config_map["metadata"]["ownerReferences"] == [expected_owner]
    assert f"kubectl delete --namespace=my-lab rayjob {name}" in result.stdout


def test_ray_job_is_deleted_if_its_config_map_is_rejected(project, monkeypatch):
    result, documents, calls = submit_to_kubectl_stub(project, monkeypatch, config_map_exit_status=1)
    assert result.exit_code == 2
    assert calls[-1] == f"delete --namespace=my-lab rayjob {documents[0]['metadata']['name']}"
