"""Training through the `train` and `run` commands."""

import pytest

import analysis
from sweep.config.loader import PRESETS, load_config
from sweep.config.model_catalog import ModelCatalog
from sweep.execution import training_driver
from sweep.models.checkpoints import read_training_metadata
from sweep.workers.training_task import run_training_task

pytestmark = pytest.mark.usefixtures("skip_figures")


def raise_after_epoch(monkeypatch, epoch_count, exception_type):
    """Make every training task raise `exception_type` once it has sent the checkpoints of `epoch_count` epochs."""

    def run_interrupted_task(task, fetch_shared_value, send_message):
        sent_messages = []

        def send_or_raise(message):
            if len(sent_messages) == epoch_count:
                raise exception_type("interrupted by the test")
            sent_messages.append(message)
            send_message(message)

        run_training_task(task, fetch_shared_value, send_or_raise)

    monkeypatch.setattr(training_driver, "run_training_task", run_interrupted_task)


@pytest.mark.parametrize("preset_name", [name for name in PRESETS if name.startswith("train-")])
def test_training_presets_use_separate_train_and_test_splits(preset_name):
    for model in ModelCatalog(load_config(preset_name)).models.values():
        assert (model.training.train_data.split, model.training.test_data.split) == ("train", "test")


def test_attacked_images_are_not_used_for_training_by_default(training_project):
    del training_project.config["models"]["network"]["train"]["data"]
    result = training_project.run()
    assert result.exit_code == 2
    assert "train.data" in result.stderr
    assert not training_project.output.exists()


def test_crop_padding_that_would_remove_most_of_the_image_is_rejected(training_project):
    result = training_project.run("models.network.train.crop_padding=32")
    assert result.exit_code == 2
    assert "train.crop_padding must be at most half" in result.stderr
    assert not training_project.output.exists()


def test_dry_run_lists_the_untrained_models_and_writes_nothing(training_project):
    result = training_project.run("--dry-run", "models.network.train.epsilon=[0, 0.2]")
    assert "To train: network-epsilon0.2" in result.stdout
    assert not training_project.output.exists()


def test_run_trains_and_attacks_each_recipe_of_a_grid(training_project):
    recipe = training_project.config["models"]["network"]["train"]
    recipe |= {"epsilon": [0, 0.2], "pgd_steps": 3, "pgd_relative_step_size": 0.7, "half": True}
    assert training_project.run().exit_code == 0
    assert set(analysis.load(training_project.output).examples["source"]) == {"network-epsilon0", "network-epsilon0.2"}
    metadata = read_training_metadata(training_project.output / "models" / "network-epsilon0.2.safetensors")
    assert metadata["recipe"]["epsilon"] == 0.2
    assert metadata["images"] == 100
    assert metadata["pgd_accuracy"] > 0.7


def test_stored_weights_are_reused_and_never_overwritten(training_project):
    assert training_project.run().exit_code == 0
    expected_files = training_project.read_output_files()
    stdout = training_project.run().stdout
    assert "To train" not in stdout
    assert "0 to attack" in stdout
    result = training_project.run("models.network.train.epochs=9")
    assert result.exit_code == 2
    assert "different value of `recipe`" in result.stderr
    assert training_project.read_output_files() == expected_files


def test_interrupted_training_resumes_from_its_checkpoint(training_project, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        raise_after_epoch(patch, 3, KeyboardInterrupt)
        assert training_project.run(command="train").exit_code == 130
    assert "3 of 8 epochs" in training_project.run(command="train").stdout
    training_project.run(f"output={tmp_path / 'uninterrupted'}", command="train")
    weights_path = training_project.output / "models" / "network.safetensors"
    assert weights_path.read_bytes() == (tmp_path / "uninterrupted" / "models" / "network.safetensors").read_bytes()
    assert list(weights_path.parent.iterdir()) == [weights_path]


def test_failed_task_is_retried_while_it_completes_epochs(training_project, monkeypatch):
    raise_after_epoch(monkeypatch, 3, RuntimeError)
    assert training_project.run(command="train").exit_code == 0
    assert (training_project.output / "models" / "network.safetensors").exists()


def test_task_that_completes_no_epoch_is_reported(training_project, monkeypatch):
    raise_after_epoch(monkeypatch, 0, RuntimeError)
    result = training_project.run(command="train")
    assert result.exit_code == 1
    assert "network could not be trained" in result.stderr
    assert "interrupted by the test" in result.stderr
