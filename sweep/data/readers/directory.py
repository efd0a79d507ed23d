"""Detection of the format and the splits of a data directory."""

from pathlib import Path

from attacks.core.errors import InputError
from sweep.data.collection import ImageCollection, check_default_split
from sweep.data.files import has_image_extension, is_visible, list_visible_entries
from sweep.data.readers.csv import read_labeled_files
from sweep.data.readers.image_directory import read_image_directory
from sweep.data.readers.parquet import read_parquet_split
from sweep.data.settings import DataSettings

_SPLIT_DIRECTORY_NAMES = {"train", "test", "val", "valid", "validation"}


def read_directory(directory: Path, settings: DataSettings) -> ImageCollection:
    """Read the split `settings.split` of `directory`.

    The CSV in `settings.labels` takes precedence, then Parquet files in the top two levels, then image files.

    Raises:
        InputError: The split does not exist, or its content is invalid.
    """
    if settings.labels:
        check_default_split(settings.split, directory)
        return read_labeled_files(Path(settings.labels), directory)

    split = settings.split or "test"
    entries = list_visible_entries(directory)
    subdirectories = [entry for entry in entries if entry.is_dir()]
    candidates = entries + [path for subdirectory in subdirectories for path in subdirectory.glob("*.parquet")]
    parquet_paths = sorted(path for path in candidates if path.suffix == ".parquet" and is_visible(path.name))
    if parquet_paths:
        return read_parquet_split(directory, parquet_paths, split)

    subdirectory_names = [subdirectory.name for subdirectory in subdirectories]
    if subdirectory_names and _SPLIT_DIRECTORY_NAMES.issuperset(subdirectory_names):
        if not (directory / split).is_dir():
            raise InputError(f"{directory} has no split {split!r}; set `split` to {' or '.join(subdirectory_names)}")
        split_csv_path = directory / f"{split}.csv"
        directory = directory / split
        # This is the layout of Kaggle competitions. A subdirectory or a CSV within the split takes precedence.
        if split_csv_path.is_file() and all(has_image_extension(path.name) for path in list_visible_entries(directory)):
            return read_labeled_files(split_csv_path, directory.parent)
    else:
        check_default_split(settings.split, directory)
    return read_image_directory(directory, ignores_csv=settings.labels is False)
