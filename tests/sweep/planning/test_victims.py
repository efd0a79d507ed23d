"""Which victims score which examples, and how often they evaluate a clean image."""

import pytest

import analysis
from sweep.workers import scoring_task

pytestmark = pytest.mark.usefixtures("skip_figures")


@pytest.fixture
def project(completed_project):
    """A project with the models `linear`, `shifted` and `copy`, and an empty output directory."""
    completed_project.config |= {"output": "new", "attacks": ["fgsm"], "victims": []}
    completed_project.output = completed_project.directory / "new"
    return completed_project


def read_scored_pairs(project):
    rates = analysis.load(project.output).rates()
    return set(zip(rates["source"], rates["victim"], strict=True))


def test_sources_are_scored_on_each_other_only_with_cross_scoring(project):
    project.config["sources"] = ["linear", "shifted"]
    assert project.run("cross_scoring=false").exit_code == 0
    assert read_scored_pairs(project) == {("linear", "linear"), ("shifted", "shifted")}
    assert analysis.load(project.output).runs.measure_progress().is_complete
    assert "verdicts to add" not in project.run("cross_scoring=false").stdout

    assert "10 verdicts to add" in project.run("cross_scoring=false", "victims=[shifted]").stdout
    assert read_scored_pairs(project) == {("linear", "linear"), ("linear", "shifted"), ("shifted", "shifted")}
    assert "10 verdicts to add" in project.run().stdout
    assert len(read_scored_pairs(project)) == 4


def test_each_victim_evaluates_each_clean_image_once(project, monkeypatch):
    clean_counts = []
    evaluate_images = scoring_task.evaluate_images

    def count_clean_images(classifier, images, labels, targets):
        if targets is None:
            clean_counts.append(len(images))
        return evaluate_images(classifier, images, labels, targets)

    monkeypatch.setattr(scoring_task, "evaluate_images", count_clean_images)
    project.config |= {"victims": ["shifted"], "resources": {"shard_size": 7}}
    assert project.run("attacks=[fgsm, {name: ifgm, epsilon: [0.1, 0.2]}]").exit_code == 0
    assert project.run("attacks=[deepfool]").exit_code == 0
    assert sum(clean_counts) == 2 * 10
    verdicts = analysis.load(project.output).verdicts.query("victim == 'linear'")
    assert verdicts["counted"].sum() == 4 * 8
