import pytest

from tests.sweep.data.sample_files import IMAGES, write_image


@pytest.fixture
def class_directories(tmp_path):
    """Return a directory with cat/0.png to cat/2.png and dog/3.png to dog/5.png."""
    for index, class_name in enumerate(["cat"] * 3 + ["dog"] * 3):
        write_image(tmp_path / class_name / f"{index}.png", IMAGES[index])
    return tmp_path
