"""Sweeps whose output is on a real S3 server."""

import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
from pyarrow import fs

import analysis
import sweep
from analysis.storage.output_directory import OutputDirectory
from analysis.storage.s3 import open_s3_file_system
from clusters.environment import override_environment
from tests.event_files import check_logged_rates
from tests.integration.processes import skip_outside_ci
from tests.integration.s3_server import ACCESS_KEY, HOST, SECRET_KEY, S3Proxy, run_s3_server
from tests.linear_models import create_linear_model

pytestmark = pytest.mark.usefixtures("skip_figures")

OVERRIDES = ["executor=in_process", "attacks.0.steps=20"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        skip_outside_ci("requires `weed` on PATH, from conda-forge's package seaweedfs")
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL_S3": None,
        "AWS_SESSION_TOKEN": None,
    }
    with run_s3_server(tmp_path_factory.mktemp("s3")) as (process, port), override_environment(variables):
        endpoint = f"http://{HOST}:{port}"
        fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True).create_dir("lab")
        yield SimpleNamespace(process=process, port=port)


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setattr("analysis.storage.s3._RETRY_TIMEOUT_SECONDS", 15)
    with S3Proxy(server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{proxy.server_port}")
        yield proxy
        proxy.shutdown()


def read_sorted_examples(output):
    return analysis.load(output).examples.sort_values("example_id", ignore_index=True)


def test_server_uses_only_loopback_addresses(server):
    assert {connection.laddr.ip for connection in server.process.net_connections()} == {HOST}


def test_sweep_is_written_resumed_and_read_under_a_policy_for_one_prefix(proxy, project, capsys):
    proxy.allowed_prefix = "lab/user/sweep/"
    config_path = project.save_config()
    sweep.run(config_path, [*OVERRIDES, "output=s3://lab/user/sweep", "attacks.0.kappa=0"])
    sweep.run(config_path, [*OVERRIDES, "output=s3://lab/user/sweep"])
    assert "10 already stored, 10 to attack" in capsys.readouterr().out
    status = sweep.get_status("s3://lab/user/sweep")
    assert (status.state, status.row_count, status.devices["shard_count"].tolist()) == ("finished", 20, [2])

    local_results = sweep.run(config_path, OVERRIDES)
    pd.testing.assert_frame_equal(read_sorted_examples("s3://lab/user/sweep"), read_sorted_examples(project.output))
    example_ids = local_results.examples.query("status == 'success'")["example_id"]
    assert analysis.load("s3://lab/user/sweep").images(example_ids) == pytest.approx(local_results.images(example_ids))


def test_callback_logs_are_replaced_and_a_victim_is_added_under_a_policy_for_one_prefix(proxy, project, tmp_path):
    proxy.allowed_prefix = "lab/user/logged/"
    output = "s3://lab/user/logged"
    overrides = [*OVERRIDES, f"output={output}", "callbacks=tensorboard"]
    sweep.run(project.save_config(), overrides)
    rates = sweep.add_victims(output, "same", models={"same": create_linear_model()}).rates()
    assert rates.loc[rates["white_box"], "victim"].tolist() == ["linear", "same"] * 2
    sweep.run(project.save_config(), overrides)

    proxy.allowed_prefix = None
    (tmp_path / "download").mkdir()
    fs.copy_files("lab/user/logged", str(tmp_path / "download"), source_filesystem=open_s3_file_system(output))
    check_logged_rates(tmp_path / "download", row_count=10)
    assert len(list(tmp_path.glob("download/callback-logs/*/*"))) == 2


def test_missing_file_is_not_reported_as_denied_under_a_policy_for_one_prefix(proxy):
    proxy.allowed_prefix = "lab/user/empty/"
    output_directory = OutputDirectory("s3://lab/user/empty")
    output_directory.delete_file("absent")
    with pytest.raises(FileNotFoundError):
        output_directory.read_file("absent")


def test_sweep_survives_an_outage_that_is_longer_than_the_retries_of_arrow(proxy, project):
    proxy.outage_seconds = 7
    results = sweep.run(project.save_config(), [*OVERRIDES, "output=s3://lab/outage"])
    assert proxy.outage_seconds is None
    assert len(results.examples) == results.examples["example_id"].nunique() == 20


@pytest.mark.parametrize(
    ("output", "secret_key", "expected_message"),
    [("s3://absent/sweep", SECRET_KEY, "the bucket absent does not exist"), ("s3://lab/sweep", "wrong", "SIGNATURE")],
)
def test_inaccessible_output_is_rejected(proxy, project, monkeypatch, output, secret_key, expected_message):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret_key)
    result = project.run(*OVERRIDES, f"output={output}")
    assert result.exit_code == 2
    assert expected_message in result.stderr
