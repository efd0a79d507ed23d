"""The behavior that is specific to `executor: in_process`."""

import bdb
import sys

import pytest
import torch

import analysis

pytestmark = pytest.mark.usefixtures("skip_figures")

ATTACK_SOURCE = """
def brighten_images(model, images, labels, targets, epsilon):
    breakpoint()
    return (images + epsilon).clamp(0, 1)
"""


def configure_attack(project, monkeypatch, breakpoint_hook, epsilon=0.1):
    (project.directory / "debugged.py").write_text(ATTACK_SOURCE)
    project.config["attacks"] = [{"name": "debugged.py:brighten_images", "epsilon": epsilon}]
    monkeypatch.setattr(sys, "breakpointhook", breakpoint_hook)


def test_breakpoint_stops_in_the_user_attack(project, monkeypatch):
    frames = []
    configure_attack(project, monkeypatch, lambda: frames.append(sys._getframe(1)))
    assert project.run().exit_code == 0
    (frame,) = frames
    assert frame.f_code.co_filename == str(project.directory / "debugged.py")
    assert frame.f_locals["images"].shape == (10, 1, 1, 2)


def test_quitting_the_debugger_stops_the_sweep(project, monkeypatch):
    def quit_debugger():
        raise bdb.BdbQuit

    configure_attack(project, monkeypatch, quit_debugger)
    assert project.run().exit_code == 130


def test_failing_cell_does_not_prevent_other_cells(project, monkeypatch):
    def fail_at_large_epsilon():
        if sys._getframe(1).f_locals["epsilon"] > 0.1:
            raise RuntimeError("epsilon is too large")

    configure_attack(project, monkeypatch, fail_at_large_epsilon, epsilon=[0.2, 0.1])
    result = project.run()
    assert result.exit_code == 1
    assert "RuntimeError: epsilon is too large" in result.stderr
    assert analysis.load(project.output).examples["epsilon"].tolist() == [0.1] * 10


def test_thread_count_and_random_state_are_restored(project, monkeypatch):
    thread_counts = []
    configure_attack(project, monkeypatch, lambda: thread_counts.append(torch.get_num_threads()))
    recipe = {"epochs": 1, "data": "data.npz"}
    project.config["models"]["trained"] = {"factory": "networks.py:build_model", "train": recipe}
    project.config["victims"] = ["trained"]
    random_state = torch.get_rng_state()
    assert project.run("resources.cpus=2").exit_code == 0
    assert thread_counts == [2]
    assert torch.get_num_threads() == 1
    assert torch.equal(torch.get_rng_state(), random_state)
