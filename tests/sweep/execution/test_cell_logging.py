import json

import pytest
from ray.tune.logger import LoggerCallback

import analysis
import sweep
from sweep.execution import cell_logging
from tests.event_files import check_logged_rates, read_scalars

pytestmark = pytest.mark.usefixtures("skip_figures")

CALLBACK_SOURCE = """
from pathlib import Path
from ray.tune.logger import LoggerCallback

class Logger(LoggerCallback):
    def __init__(self, api_key):
        self.api_key = api_key

    def log_trial_end(self, trial, failed=False):
        Path(trial.local_path, "length.txt").write_text(str(len(self.api_key)))
"""


class RecordingCallback(LoggerCallback):
    def __init__(self, error=None):
        self.error = error
        self.events = {}

    def log_trial_start(self, trial):
        self.events.setdefault(trial.config["epsilon"], []).append("start")

    def log_trial_result(self, iteration, trial, result):
        self.events[trial.config["epsilon"]].append(result["training_iteration"])
        if self.error:
            result.clear()
            raise self.error

    def log_trial_end(self, trial, failed=False):
        self.events[trial.config["epsilon"]].append("failed" if failed else "complete")


@pytest.fixture
def project(project, monkeypatch):
    """A project with two cells and two shards, whose rows are written and logged after every message."""
    monkeypatch.setattr(cell_logging, "_MIN_UPDATE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(cell_logging, "_MAX_UPDATE_TIME_FRACTION", float("inf"))
    monkeypatch.setattr("sweep.storage.writer._MAX_FLUSH_INTERVAL_SECONDS", 0)
    project.config |= {"attacks": [{"name": "ifgm", "epsilon": [0.1, 0.3]}], "resources": {"shard_size": 10}}
    return project


def test_tensorboard_has_the_rates_of_each_cell_after_every_resume(project):
    project.config["callbacks"] = ["tensorboard", "csv", "json"]
    assert project.run("data.count=4").exit_code == 0
    check_logged_rates(project.output, row_count=4)
    assert project.run().exit_code == 0
    check_logged_rates(project.output, row_count=10)
    directory = min((project.output / "callback-logs").iterdir())
    assert [step for step, _ in read_scalars(directory)["success_rate/linear"]][-2:] == [9, 10]

    project.config["models"]["copy"] = project.config["models"]["linear"]
    assert project.run("victims=[copy]", "attacks.0.epsilon=0.3").exit_code == 0
    check_logged_rates(project.output, row_count=10)
    header, row = (directory / "progress.csv").read_text().splitlines()
    assert dict(zip(header.split(","), row.split(","), strict=True))["counted/copy"] == "8"
    assert json.loads((directory / "params.json").read_text())["epsilon"] == 0.1


def test_failing_callback_affects_neither_rows_nor_other_callbacks(project, capsys):
    callbacks = [RecordingCallback(error) for error in (ConnectionError("unreachable"), SystemExit(1), None)]
    results = sweep.run(project.save_config(), callbacks=callbacks)
    assert len(results.examples) == 20
    assert [list(callback.events.values()) for callback in callbacks[:2]] == [[["start", 5]]] * 2
    assert callbacks[2].events == {epsilon: ["start", 5, 10, "complete"] for epsilon in (0.1, 0.3)}
    assert capsys.readouterr().out.count("RecordingCallback failed and is disabled") == 2


def test_cells_beyond_the_limit_are_logged_when_they_are_complete(project, monkeypatch):
    monkeypatch.setattr(cell_logging, "_MAX_RUNNING_TRIAL_COUNT", 1)
    monkeypatch.chdir(project.directory)
    callback = RecordingCallback()
    sweep.run(project.config | {"callbacks": [callback]})
    assert sorted(callback.events.values(), key=len) == [["start", 10, "complete"], ["start", 5, 10, "complete"]]


def test_interruption_ends_the_trials_and_keeps_the_rows(project):
    callbacks = [RecordingCallback(), RecordingCallback(KeyboardInterrupt())]
    with pytest.raises(KeyboardInterrupt):
        sweep.run(project.save_config(), callbacks=callbacks)
    assert list(callbacks[0].events.values()) == [["start", 5, "failed"]]
    assert len(analysis.load(project.output).examples) == 10


def test_nothing_is_logged_by_default_and_callback_arguments_are_not_stored(project):
    assert project.run("data.count=2").exit_code == 0
    assert not (project.output / "callback-logs").exists()
    (project.directory / "loggers.py").write_text(CALLBACK_SOURCE)
    project.config["callbacks"] = [{"name": "loggers.py:Logger", "api_key": "secret-value"}]
    assert project.run("data.count=2").exit_code == 0
    assert [path.read_text() for path in project.output.glob("callback-logs/*/length.txt")] == ["12", "12"]
    assert not any(b"secret-value" in content for content in project.read_output_files().values())


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ("tensorbord", "Did you mean 'tensorboard'"),
        ([{"project": "a"}], "callbacks.0: name is required"),
        ([{"name": "csv", "path": "a"}], "unexpected keyword argument 'path'"),
        (["networks.py:build_model"], "expected an instance of ray.tune.Callback"),
    ],
)
def test_invalid_callback_is_rejected_before_the_run(project, callbacks, message):
    project.config["callbacks"] = callbacks
    for arguments in ([], ["--dry-run"]):
        result = project.run(*arguments)
        assert result.exit_code == 2
        assert message in result.stderr
    assert not project.output.exists()


def test_victim_names_become_distinct_valid_keys():
    keys = list(map(cell_logging._format_victim_name, ["timm/vit.a-1", "a_b", "a+b", "a=b"]))
    assert keys[:2] == ["timm/vit.a-1", "a_b"]
    assert len(set(keys)) == 4
    assert all(key.isidentifier() for key in keys[1:])
