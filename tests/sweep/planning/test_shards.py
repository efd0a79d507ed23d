"""The sizes of shards."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from attacks import PGD
from clusters.resources import TrialResources
from sweep.config.execution import ResourceSettings
from sweep.planning.cells import Cell, CellRows
from sweep.planning.shards import ShardQueue, compute_max_task_image_count

SOURCE = SimpleNamespace(digest="resnet")
# A ResNet-18 on images of 224x224.
PLAN = SimpleNamespace(
    config=SimpleNamespace(execution=SimpleNamespace(resources=ResourceSettings())),
    source_profile=SimpleNamespace(row_bytes={"resnet": 30 * 2**20}),
    model_registry=SimpleNamespace(sample_images=np.zeros((1, 3, 224, 224), np.uint8)),
)


def create_rows(image_counts):
    return [
        CellRows(Cell(PGD(epsilon=(1 + index) / 255, steps=10), SOURCE, "untargeted", 0, 256), *[np.arange(count)] * 2)
        for index, count in enumerate(image_counts)
    ]


@given(
    image_counts=st.lists(st.integers(1, 3000), min_size=1, max_size=4),
    worker_count=st.integers(1, 64),
    gpus=st.sampled_from([0, 0.5, 1]),
    slowdowns=st.lists(st.floats(0.01, 100), min_size=1, max_size=5),
)
def test_each_row_is_in_one_shard_whatever_is_measured(image_counts, worker_count, gpus, slowdowns):
    resources = TrialResources(1, gpus, worker_count)
    keys = []
    for group, shard in ShardQueue(PLAN, create_rows(image_counts), resources, sends_images=True):
        keys += zip(shard.cell_indices.tolist(), shard.indices.tolist(), strict=True)
        assert 1 <= len(set(shard.indices)) <= compute_max_task_image_count(PLAN, resources) + 1
        if slowdowns:
            group.record_speed(1, slowdowns.pop(), batch_size=16)
    assert sorted(keys) == [(cell, index) for cell, count in enumerate(image_counts) for index in range(count)]


def test_million_rows_need_few_trials_on_a_cpu():
    shards = ShardQueue(PLAN, create_rows([50_000] * 20), TrialResources(1, 0, 2), sends_images=True)
    assert 100 < shards.estimate_shard_count() < 1000


def test_gpu_shards_follow_the_measured_speed():
    shards = iter(ShardQueue(PLAN, create_rows([50_000] * 20), TrialResources(1, 1, 8), sends_images=False))
    group, shard = next(shards)
    rows_per_second = 700
    group.record_speed(shard.costs.sum(), len(shard.indices) / rows_per_second, batch_size=256)
    assert 25 < len(next(shards)[1].indices) / rows_per_second <= 30
