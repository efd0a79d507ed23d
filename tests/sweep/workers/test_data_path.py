"""Tasks of several chunks, whose workers read the clean images and write the adversarial ones."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import analysis
from analysis.storage.output_directory import OutputDirectory
from sweep.data.readers import npz
from sweep.execution import input_writer, sweep_driver
from sweep.execution.executors import InProcessExecutor
from sweep.models.groups import ResolvedModelGroup
from sweep.storage import staging, verified_parts
from sweep.workers import attack_task, chunks, result_sender
from sweep.workers.model_cache import ModelCache

pytestmark = pytest.mark.usefixtures("skip_figures")


@pytest.fixture
def large_project(completed_project, monkeypatch):
    """Return a project whose ten images count as a large dataset. Its output is empty, and `expected` is complete."""
    shutil.move(completed_project.output, completed_project.directory / "expected")
    for module in (input_writer, result_sender, sweep_driver):
        monkeypatch.setattr(module, "MIN_STAGED_BYTES", 1)
    monkeypatch.setattr(npz, "_MAX_LOADED_BYTES", 0)
    monkeypatch.setattr(verified_parts, "_MIN_RECORDED_PART_BYTES", 0)
    monkeypatch.setattr(sweep_driver, "_MIN_WORKER_READ_BYTES", 0)
    monkeypatch.setattr(sweep_driver, "_MIN_READING_CPU_WORKER_COUNT", 1)
    monkeypatch.setattr(chunks, "_MAX_CPU_ROW_COUNT", 4)
    completed_project.config |= {"only": "ifgm", "resources": {"batch_size": 2}}
    return completed_project


@pytest.fixture
def sent_messages(monkeypatch):
    """Return a list that receives each (task, message) that reaches the driver."""
    messages = []
    handle_message = sweep_driver.ResultWriter.handle_message

    def record_message(result_writer, task, message):
        messages.append((task, message))
        handle_message(result_writer, task, message)

    monkeypatch.setattr(sweep_driver.ResultWriter, "handle_message", record_message)
    return messages


def assert_expected_results(project):
    results = analysis.load(project.output)
    expected_results = analysis.load(project.directory / "expected").where(attack="ifgm")
    example_ids = expected_results.examples["example_id"]
    assert len(pd.read_parquet(project.output / "images")) == len(results.examples) == 10
    np.testing.assert_allclose(results.images(example_ids), expected_results.images(example_ids), atol=1e-6)
    assert np.array_equal(results.inputs(range(10)), expected_results.inputs(range(10)))
    assert results.rates()["fooled"].tolist() == expected_results.rates()["fooled"].tolist()
    assert not (project.output / staging.STAGING_DIRECTORY_NAME).exists()


def test_no_pixels_pass_through_the_driver_if_storage_is_shared(large_project, sent_messages):
    assert large_project.run().exit_code == 0
    assert_expected_results(large_project)
    assert [result.completed_fraction for _, result in sent_messages] == [0.4, 0.8, 1]
    for task, result in sent_messages:
        assert task.clean_batch.images is None
        assert "images" not in result.tables
        assert [part.content for part in result.parts] == [None]


def test_driver_transfers_the_pixels_if_storage_is_not_shared(large_project, sent_messages, monkeypatch):
    run_tasks = InProcessExecutor.run_tasks
    data_path = large_project.directory / "data.npz"

    def run_tasks_on_another_node(executor, task_batch):
        is_read_by_worker = "dataset" in task_batch.shared_values
        content = data_path.read_bytes()
        data_path.write_bytes(bytes(len(content)) if is_read_by_worker else content)
        run_tasks(executor, task_batch)
        data_path.write_bytes(content)

    monkeypatch.setattr(InProcessExecutor, "run_tasks", run_tasks_on_another_node)
    monkeypatch.setattr(staging, "_open_shared_directory", lambda staging_area: None)
    assert "a worker cannot read them: image 0 differs" in large_project.run().stdout
    assert_expected_results(large_project)
    assert sent_messages[-1][1].parts[0].content


def test_completed_chunks_survive_a_failure(large_project, monkeypatch):
    solve = attack_task.solve
    row_counts = []

    def fail_on_second_call(model, attacks, *arguments, **options):
        row_counts.append(len(attacks))
        if len(row_counts) == 2:
            raise RuntimeError("transient error")
        return solve(model, attacks, *arguments, **options)

    monkeypatch.setattr(attack_task, "solve", fail_on_second_call)
    assert large_project.run().exit_code == 0
    assert row_counts == [4, 4, 4, 2]
    assert_expected_results(large_project)


def test_resuming_reads_only_the_pixel_parts_that_changed(large_project, monkeypatch):
    assert large_project.run().exit_code == 0
    read_file = OutputDirectory.read_file
    pixel_parts = set()

    def record_read(directory, name):
        if name.startswith(("images/", "inputs/")):
            pixel_parts.add(name)
        return read_file(directory, name)

    monkeypatch.setattr(OutputDirectory, "read_file", record_read)
    assert "10 already stored" in large_project.run().stdout
    assert not pixel_parts

    path = next((large_project.output / "images").iterdir())
    status = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "A damaged Parquet file was moved" in large_project.run().stdout
    assert f"images/{path.name}" in pixel_parts
    assert_expected_results(large_project)


def test_precision_is_recorded_and_does_not_affect_resuming(project):
    project.config["attacks"] = [{"name": "pgd", "epsilon": 0.2, "steps": 20}]
    assert project.run("data.count=6").exit_code == 0
    assert "6 already stored, 4 to attack" in project.run("precision=bfloat16").stdout
    precisions = analysis.load(project.output).examples.sort_values("index")["precision"]
    assert precisions.tolist() == ["float32"] * 6 + ["bfloat16"] * 4
    assert "precision must be" in project.run("precision=half").stderr


@given(st.integers(1, 5000), st.integers(1, 10**6), st.integers(1, 600), st.none() | st.integers(2**20, 2**37))
def test_chunks_are_whole_batches_that_cover_the_rows(row_count, pixel_count, batch_size, gpu_bytes):
    row_ranges = [
        range(row_count)[rows] for rows in chunks.split_into_chunks(row_count, pixel_count, batch_size, gpu_bytes)
    ]
    assert [index for rows in row_ranges for index in rows] == list(range(row_count))
    assert all(len(rows) % batch_size == 0 for rows in row_ranges[:-1])
    max_pixel_count = 2**21 if gpu_bytes is None else gpu_bytes / 640
    assert len(row_ranges[0]) <= max(batch_size, max_pixel_count / pixel_count)


def test_victims_stay_on_the_device_only_as_memory_allows():
    class TrackedModel(torch.nn.Linear):
        device_type = "cpu"

        def to(self, device):
            self.device_type = torch.device(device).type
            return self

    models = {name: TrackedModel(25, 1, bias=False) for name in ("source", "first", "second")}
    fields = {"members": [], "weights_digests": [], "ensemble_weights": [], "fusion": "logits"}
    groups = {name: ResolvedModelGroup(name=name, digest=name, model_digests=[name], **fields) for name in models}
    # A quarter of the memory holds two models of 100 bytes.
    model_cache = ModelCache(models.__getitem__, torch.device("meta"), gpu_bytes=1000)
    model_cache.load_source(groups["source"])
    for group in [*groups.values()] * 2:
        with model_cache.use_victim(group) as module:
            assert module.device_type == "meta"
    assert [model.device_type for model in models.values()] == ["meta", "meta", "cpu"]

    next_task_cache = ModelCache(models.__getitem__, torch.device("meta"), gpu_bytes=1000)
    next_task_cache.evict_other_models([groups["first"]])
    assert [model.device_type for model in models.values()] == ["cpu", "meta", "cpu"]
