"""A column of targets is never silently ignored."""

import numpy as np
import pytest

from attacks import InputError
from tests.sweep.data.sample_files import IMAGES, open_dataset, write_image, write_parquet

pytestmark = pytest.mark.parametrize("file_name", ["labels.csv", "data.npz", "data.parquet"])


def write_data_files(directory, target_column):
    write_image(directory / "a.png")
    (directory / "labels.csv").write_text(f"file,label,{target_column}\na.png,0,7")
    np.savez(directory / "data.npz", images=IMAGES[:1], labels=[0], **{target_column: [7]})
    write_parquet(directory / "data.parquet", **{target_column: [7]})


def test_target_column_is_found_by_its_alias(tmp_path, file_name):
    write_data_files(tmp_path, "targeted_label")
    assert open_dataset(tmp_path / file_name).get_targets(np.arange(1)).tolist() == [7]


def test_unrecognized_column_that_contains_target_is_rejected(tmp_path, file_name):
    write_data_files(tmp_path, "my_target_category")
    with pytest.raises(InputError, match=r"my_target_category.*`target`"):
        open_dataset(tmp_path / file_name)
