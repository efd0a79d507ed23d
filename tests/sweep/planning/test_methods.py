"""Planning the cells of attacks with a `method`."""

import json

import numpy as np
import pytest

import sweep
from attacks import InputError
from tests.project import LABELS, PIXELS

pytestmark = pytest.mark.usefixtures("skip_figures")


def test_part_that_does_not_fit_a_source_is_rejected_before_any_work(project):
    with pytest.raises(InputError, match=r"transfer from linear.*sgm needs a model with skip connections"):
        sweep.run(project.save_config(), ["attacks=[{name: transfer, method: [mi, sgm]}]"])
    assert not list(project.output.rglob("*.parquet"))


def test_reference_pool_identifies_a_cell_and_is_independent_of_the_selection(project):
    project.config["attacks"] = [{"name": "transfer", "method": ["mi", "admix"], "steps": 1}]

    def get_cell_ids(*overrides):
        examples = sweep.run(project.save_config(), overrides).examples
        methods = [json.loads(settings)["method"] for settings in examples["settings"]]
        return dict(zip(methods, examples["cell_id"], strict=True)), len(examples)

    cell_ids, _ = get_cell_ids("data.count=2")
    assert get_cell_ids("data.count=3") == (cell_ids, 6)
    # The last image is in the pool, but not in the selection.
    pixels = np.float32([*PIXELS[:-1], (0.3, 0.3)])
    np.savez(project.directory / "data.npz", images=pixels[:, None, None], labels=LABELS)
    changed_ids, _ = get_cell_ids("data.count=2", f"output={project.directory / 'other'}")
    assert changed_ids["mi"] == cell_ids["mi"]
    assert changed_ids["admix"] != cell_ids["admix"]


def test_stored_steps_are_the_default_of_the_goal(project):
    overrides = ["attacks=[{name: transfer, goal: [untargeted, random]}]", "data.count=1"]
    examples = sweep.run(project.save_config(), overrides).examples.set_index("goal")
    assert examples["steps"].to_dict() == examples["backward_passes"].to_dict() == {"untargeted": 50, "random": 150}
