"""Parsing of valid configs."""

import pytest

from sweep.config.loader import load_config
from sweep.config.settings import parse_sweep_config


def parse_project_config(project, *overrides):
    return parse_sweep_config(load_config(project.save_config(), overrides))


@pytest.mark.parametrize(
    ("shorthand", "expected_names"),
    [
        ("subsets: [c, a, b], sizes: [1, 3]", ["c", "a", "b", "a+b+c"]),
        ("subsets: [a, b], fusion: every", ["a", "b", "a+b (every)"]),
        ("leave_one_out: [a, b, c]", ["a+b", "a+c", "b+c"]),
    ],
)
def test_ensemble_shorthand_is_expanded(project, shorthand, expected_names):
    project.config["models"] = dict.fromkeys("abc", "networks.py:build_model")
    config = parse_project_config(project, f"sources=[{{{shorthand}}}]")
    assert [source.name for source in config.sources] == expected_names


def test_ensemble_weights_are_normalized_and_sorted_with_their_members(project):
    project.config["models"] = dict.fromkeys("ab", "networks.py:build_model")
    (source,) = parse_project_config(project, "sources=[{members: [b, a], weights: [3, 1]}]").sources
    assert source.members == ["a", "b"]
    assert source.weights == [0.25, 0.75]


def test_only_selects_attacks_by_name(project):
    project.config["attacks"] = ["minnorm", "deepfool", "fgsm"]
    config = parse_project_config(project, "only=[deepfool,fgsm]")
    assert [attack.name for attack in config.attacks] == ["deepfool", "fgsm"]


def test_goal_of_an_attack_overrides_the_top_level_goal(project):
    project.config |= {"goal": [0, 1], "attacks": ["minnorm", {"name": "deepfool", "goal": "untargeted"}, "fgsm"]}
    config = parse_project_config(project)
    assert [entry.goals for entry in config.attack_entries] == [["0", "1"], ["untargeted"], ["0", "1"]]
    assert "5 cells, 50 rows" in project.run("--dry-run").stdout


def test_fractions_and_scientific_notation_are_parsed(project):
    config = parse_project_config(project, "attacks=[{name: pgd, epsilon: [8/255, 1.0, 3e-1], steps: 1e3}]")
    assert [attack.epsilon for attack in config.attacks] == [8 / 255, 1, 0.3]
    assert [attack.steps for attack in config.attacks] == [1000] * 3


def test_paths_are_relative_to_the_config_file_unless_overridden(project, monkeypatch, tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("working_directory")
    monkeypatch.chdir(working_directory)
    config = parse_project_config(project, "output=./results", "data={count: 2}")
    assert config.execution.output_directory.path == working_directory / "results"
    assert config.data.source == str(project.directory / "data.npz")


def test_dry_run_counts_distinct_cells_and_writes_nothing(project):
    result = project.run("--dry-run", "attacks.0.kappa=[0,1,1.0,2]", "seed=[0,1]", "resources.shard_size=25")
    assert result.stdout.splitlines()[0] == "6 cells, 60 rows: 0 already stored, 60 to attack in 3 trials"
    assert not project.output.exists()
