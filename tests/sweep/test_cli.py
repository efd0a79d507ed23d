"""The arguments of `advsweep run`."""

from unittest.mock import Mock, call

import pytest
from typer.testing import CliRunner

import sweep.api
from sweep.cli import main


@pytest.mark.parametrize(
    ("arguments", "expected_call"),
    [
        ([], call(overrides=[])),
        (["seed=1", "levels=256"], call(overrides=["seed=1", "levels=256"])),
        (["preset-name", "seed=1"], call("preset-name", ["seed=1"])),
        (["kappa=0.yaml", "seed=1"], call("kappa=0.yaml", ["seed=1"])),
    ],
)
def test_first_argument_is_the_config_unless_it_is_an_override(monkeypatch, arguments, expected_call):
    monkeypatch.setattr(sweep.api, "run", Mock())
    assert CliRunner().invoke(main, ["run", *arguments], catch_exceptions=False).exit_code == 0
    assert sweep.api.run.call_args_list == [expected_call]


def test_version_is_printed():
    assert CliRunner().invoke(main, ["--version"]).stdout == f"advsweep {sweep.__version__}\n"


def test_dry_run_prints_the_size_and_writes_nothing(project):
    assert "2 cells, 20 rows: 0 already stored, 20 to attack in 1 trial\n" in project.run("--dry-run").stdout
    assert not project.output.exists()
