"""The jobs that `submit` renders, and the errors that it reports before submitting."""

import base64
import os
import re

import kubernetes_validate
import pytest
import yaml

from tests.cluster_files import submit_project

POD_SETTINGS = {
    "node_selector": {"pool": "gpu"},
    "head_node_selector": {"pool": "cpu"},
    "tolerations": [{"key": "spot", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60}],
    "pull_secrets": ["registry-login"],
    "service_account": "results-writer",
}


@pytest.fixture(scope="module")
def kuberay_documents(shared_project):
    """The ConfigMap and the RayJob for the example cluster file."""
    return render_kuberay_documents(shared_project, **POD_SETTINGS)


def render_kuberay_documents(project, *overrides, **cluster_changes):
    result = submit_project(project, "kuberay", "output=/data/out", *overrides, cluster_changes=cluster_changes)
    return list(yaml.safe_load_all(result.stdout))


def get_pod_templates(ray_job):
    """Return the templates of the head pod and of the worker pods."""
    cluster = ray_job["spec"]["rayClusterSpec"]
    (worker_group,) = cluster["workerGroupSpecs"]
    return cluster["headGroupSpec"]["template"], worker_group["template"]


def list_uploaded_files(project, *overrides):
    return yaml.safe_load(submit_project(project, "ray-jobs", "output=/out", *overrides).stdout)["upload"]


def test_upload_contains_only_the_required_files(project):
    with (project.directory / "networks.py").open("a") as source_file:
        source_file.write("\ndef import_layers():\n    import layers")
    for name in ("layers.py", "unrelated.py", ".env"):
        (project.directory / name).touch()
    assert sorted(list_uploaded_files(project)) == ["data.npz", "layers.py", "linear.pt", "networks.py", "sweep.yaml"]


def test_upload_includes_a_user_callback(project):
    (project.directory / "loggers.py").touch()
    project.config["callbacks"] = ["tensorboard", "loggers.py:Logger"]
    assert "loggers.py" in list_uploaded_files(project)


def test_upload_includes_a_local_provider_model(project):
    (project.directory / "saved").mkdir()
    (project.directory / "saved/config.json").touch()
    project.config["models"] = {"linear": "transformers/./saved"}
    assert sorted(list_uploaded_files(project)) == ["data.npz", "saved/config.json", "sweep.yaml"]


def test_upload_includes_linked_class_directories(project):
    for name in ("images/cat", "external/dog"):
        (project.directory / name).mkdir(parents=True)
        (project.directory / name / "a.png").touch()
    (project.directory / "images/dog").symlink_to(project.directory / "external/dog")
    assert {"images/cat/a.png", "images/dog/a.png"} <= set(list_uploaded_files(project, "data.source=images"))


@pytest.mark.parametrize(("margin_bytes", "expected_exit_code"), [(2**16, 0), (0, 2)])
def test_ray_job_upload_is_limited_to_the_request_size_of_the_server(project, margin_bytes, expected_exit_code):
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    other_bytes = sum((project.directory / name).stat().st_size for name in ("data.npz", "networks.py"))
    os.truncate(project.directory / "linear.pt", DASHBOARD_CLIENT_MAX_SIZE - other_bytes - 2**9 - margin_bytes)
    result = submit_project(project, "ray-jobs", "output=/out")
    assert result.exit_code == expected_exit_code
    assert ("the upload limit is 100 MiB" in result.stderr) == bool(expected_exit_code)


def test_kuberay_documents_conform_to_the_kubernetes_schemas(kuberay_documents):
    config_map, ray_job = kuberay_documents
    pod_documents = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": ray_job["metadata"], "template": template}
        for template in (*get_pod_templates(ray_job), ray_job["spec"]["submitterPodTemplate"])
    ]
    for document in (config_map, *pod_documents):
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)


def test_kuberay_job_enables_token_authentication(kuberay_documents):
    _, ray_job = kuberay_documents
    assert ray_job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


def test_kuberay_pods_have_the_configured_scheduling_settings(kuberay_documents):
    _, ray_job = kuberay_documents
    templates = (*get_pod_templates(ray_job), ray_job["spec"]["submitterPodTemplate"])
    pods = [template["spec"] for template in templates]
    assert [pod["nodeSelector"]["pool"] for pod in pods] == ["cpu", "gpu", "cpu"]
    assert [pod.get("serviceAccountName") for pod in pods] == ["results-writer", None, None]
    assert all(pod["tolerations"] == POD_SETTINGS["tolerations"] for pod in pods)
    assert all(pod["imagePullSecrets"] == [{"name": "registry-login"}] for pod in pods)


def test_kuberay_job_starts_with_one_worker_and_scales_to_all(kuberay_documents):
    cluster = kuberay_documents[1]["spec"]["rayClusterSpec"]
    (worker_group,) = cluster["workerGroupSpecs"]
    assert cluster["enableInTreeAutoscaling"]
    assert [worker_group[key] for key in ("replicas", "minReplicas", "maxReplicas")] == [1, 1, 8]


@pytest.mark.parametrize(
    ("overrides", "cluster_changes", "expected_count"),
    [
        ([], {}, 8),
        ([], {"gpus": 0}, 32),
        ([], {"cpus": 2, "gpus": 4}, 32),
        (["resources.gpus=0.5"], {}, 16),
        (["cluster.trials=3"], {}, 3),
    ],
)
def test_kuberay_job_requests_trials_for_all_workers(shared_project, overrides, cluster_changes, expected_count):
    _, ray_job = render_kuberay_documents(shared_project, *overrides, **cluster_changes)
    assert re.findall(r"cluster\.trials=(\d+)", ray_job["spec"]["entrypoint"]) == [str(expected_count)]


def test_kuberay_workers_request_gpus(kuberay_documents):
    _, worker_template = get_pod_templates(kuberay_documents[1])
    assert worker_template["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1


def test_kuberay_head_mounts_the_required_files(kuberay_documents, shared_project):
    config_map, ray_job = kuberay_documents
    head_template, _ = get_pod_templates(ray_job)
    items = head_template["spec"]["volumes"][0]["configMap"]["items"]
    mounted_files = {item["path"]: base64.b64decode(config_map["binaryData"][item["key"]]) for item in items}
    expected_names = ("data.npz", "linear.pt", "networks.py", "sweep.yaml")
    assert mounted_files == {name: (shared_project.directory / name).read_bytes() for name in expected_names}


def test_cluster_file_uses_the_number_syntax_of_configs(project):
    script = submit_project(project, "slurm", cluster_changes={"hours": "1/2", "gpus": 2.0}).stdout
    assert {"#SBATCH --time=30", "#SBATCH --gres=gpu:2"} <= set(script.splitlines())


@pytest.mark.parametrize(
    ("kind", "cluster_changes", "expected_message"),
    [
        ("slurm", {"kind": "slrum"}, "Did you mean 'slurm'"),
        ("slurm", {"node": 2}, "Did you mean 'nodes'"),
        ("slurm", {"nodes": 0}, "nodes must be greater than or equal to 1, got 0"),
        ("slurm", {"nodes": True}, "nodes must be a valid integer, got True"),
        ("slurm", {"gpus": 0.5}, "gpus must be a valid integer or a valid string, got 0.5"),
        ("slurm", {"hours": 14400}, "4:00:00"),
        ("slurm", {"partition": "gpu\nrm x"}, "partition must be a non-empty, single-line string"),
        ("slurm", {"options": ["-q"]}, "options must contain long options"),
        ("slurm", {"setup": [{"echo a": "b"}]}, "Quote the value"),
        ("kuberay", {"tolerations": [{"efect": "NoSchedule"}]}, "tolerations has the unknown key 'efect'"),
        ("kuberay", {"node_selector": {"gpu": True}}, "Quote the value"),
        ("ray-jobs", {"kind": "kuberay"}, "unknown key 'address'"),
        ("ray-jobs", {"address": "http://user:password@127.0.0.1:8265"}, "RAY_AUTH_TOKEN"),
    ],
)
def test_invalid_cluster_file_is_rejected(shared_project, kind, cluster_changes, expected_message):
    result = submit_project(shared_project, kind, cluster_changes=cluster_changes)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert "password" not in result.stderr


def test_missing_key_in_cluster_file_is_reported(project):
    cluster_path = project.directory / "cluster.yaml"
    cluster_path.write_text("kind: slurm\ncpus: 4")
    assert "hours is required" in project.run("--cluster", str(cluster_path), "--dry-run", command="submit").stderr


@pytest.mark.parametrize(
    ("kind", "overrides", "expected_message"),
    [
        ("slurm", ["models.linear.weights=missing.pt"], "missing.pt"),
        ("ray-jobs", [], "would be deleted"),
        ("ray-jobs", ["output=/out", "attacks.0.kapa=1"], "kapa"),
        ("ray-jobs", ["output=/out", "data.source=../data.npz"], "outside the current directory"),
        ("ray-jobs", ["output=s3://user:password@bucket/out"], "AWS_SECRET_ACCESS_KEY"),
        ("kuberay", ["output=/out"], "would be deleted"),
        ("kuberay", ["output=/data/out", "resources.cpus=8"], "none of the 8 nodes has more than 4"),
    ],
)
def test_invalid_sweep_is_rejected(project, kind, overrides, expected_message):
    result = submit_project(project, kind, *overrides)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert "user:password" not in result.stderr


def test_missing_scheduler_command_is_reported(project, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "sbatch was not found" in submit_project(project, "slurm", dry_run=False).stderr
