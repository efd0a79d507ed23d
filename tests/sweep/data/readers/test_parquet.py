"""The reader for Parquet files in the Hugging Face layout."""

import json

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attacks import InputError
from sweep.data.readers import parquet
from tests.sweep.data.sample_files import IMAGES, encode_image, open_dataset, read_dataset, read_labels, write_parquet


@pytest.fixture
def sharded_directory(tmp_path):
    """Return a dataset with six test images in two files of two row groups, and one training image."""
    records = [{"bytes": encode_image(pixels), "path": None} for pixels in IMAGES]
    table = pa.table({"img": records, "label": [5, 4, 3, 2, 1, 0]})
    shards = {"test-00000-of-00002": table[:3], "test-00001-of-00002": table[3:], "train-0": table[5:]}
    (tmp_path / "data").mkdir()
    for stem, shard in shards.items():
        pq.write_table(shard, tmp_path / "data" / f"{stem}.parquet", row_group_size=2)
    return tmp_path


def write_class_label_file(path, class_names):
    features = {"label": {"_type": "ClassLabel", "names": class_names}}
    table = pa.table({"image": [{"bytes": encode_image(), "path": None}] * 3, "label": [0, 1, 2]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path)


def test_indices_span_files_and_row_groups(sharded_directory):
    images, labels = read_dataset(sharded_directory, indices=[1, 2, 5])
    assert np.array_equal(images, IMAGES[[1, 2, 5]])
    assert labels == [4, 3, 0]


def test_split_selects_files_by_name(sharded_directory):
    assert read_labels(sharded_directory, split="train") == [0]


@pytest.mark.parametrize("stem_pattern", ["test/part-0000{}-9f3b-c000.snappy", "test/shard{}", "test-0000{}.snappy"])
def test_shards_of_one_dataset_are_concatenated(tmp_path, stem_pattern):
    for shard_index in range(2):
        write_parquet(tmp_path / f"{stem_pattern.format(shard_index)}.parquet")
    assert open_dataset(tmp_path).split_size == 2


@pytest.mark.parametrize(
    ("stems", "expected_message"),
    [
        (["cropped/test-00000-of-00001", "full/test-00000-of-00001"], "2 datasets"),
        (["test-clean-00000-of-00001", "test-noisy-00000-of-00001"], "2 datasets"),
        (["test-00000-of-00003", "test-00002-of-00003"], "one of 3 files, but 2"),
    ],
)
def test_files_must_form_one_complete_dataset(tmp_path, stems, expected_message):
    for stem in stems:
        write_parquet(tmp_path / f"{stem}.parquet")
    with pytest.raises(InputError, match=expected_message):
        open_dataset(tmp_path)


@given(indices=st.lists(st.integers(0, 29), min_size=1, max_size=12))
def test_row_groups_are_read_in_batches_in_any_order(tmp_path_factory, indices):
    path = tmp_path_factory.mktemp("batches") / "data.parquet"
    records = [{"bytes": encode_image(np.full((3, 1, 1), index, np.uint8)), "path": None} for index in range(30)]
    pq.write_table(pa.table({"image": records, "label": [0] * 30}), path, row_group_size=13)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "_RECORD_BATCH_SIZE", 2)
        dataset = cloudpickle.loads(cloudpickle.dumps(open_dataset(path)))
        assert dataset.read_images(indices)[:, 0, 0, 0].tolist() == indices


@pytest.mark.parametrize(
    ("classes", "expected_labels"),
    [
        (None, [0, 1, 2]),
        (["cat", "bird", "fish", "dog"], [3, 0, 1]),
        ({"dog": 207, "cat": 281, "bird": 13}, [207, 281, 13]),
        ("sorted", [2, 1, 0]),
        ([2, 0, 1], [1, 2, 0]),
    ],
)
def test_classes_refer_to_class_label_names_or_integers(tmp_path, classes, expected_labels):
    write_class_label_file(tmp_path / "data.parquet", ["dog", "cat", "bird"])
    assert read_labels(tmp_path / "data.parquet", classes=classes) == expected_labels


def test_node_without_the_file_reports_an_input_error_only_when_it_reads(tmp_path):
    write_parquet(tmp_path / "data.parquet")
    content = cloudpickle.dumps(open_dataset(tmp_path / "data.parquet"))
    (tmp_path / "data.parquet").unlink()
    dataset = cloudpickle.loads(content)
    with pytest.raises(InputError, match="cannot read"):
        dataset.read_images([0])


@pytest.mark.parametrize("classes", ["sorted", ["crane", "cat", "crane2"]])
def test_duplicate_class_label_names_are_not_merged(tmp_path, classes):
    write_class_label_file(tmp_path / "data.parquet", ["crane", "cat", "crane"])
    assert read_labels(tmp_path / "data.parquet") == [0, 1, 2]
    with pytest.raises(InputError, match="'crane' for several classes"):
        read_labels(tmp_path / "data.parquet", classes=classes)
