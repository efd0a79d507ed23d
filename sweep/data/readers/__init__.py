"""The registry of readers. A reader converts the data at a path to an `ImageCollection`."""

from collections.abc import Callable
from pathlib import Path

from attacks.core.errors import InputError
from sweep.data.collection import ImageCollection, check_default_split
from sweep.data.readers.csv import read_csv
from sweep.data.readers.directory import read_directory
from sweep.data.readers.npz import read_npz
from sweep.data.readers.parquet import read_parquet
from sweep.data.settings import NAMED_DATASETS, DataSettings
from sweep.validation import create_unknown_name_error

Reader = Callable[[Path, DataSettings], ImageCollection]

# The keys are file suffixes in lower case.
FILE_READERS: dict[str, Reader] = {
    ".npz": read_npz,
    ".parquet": read_parquet,
    ".csv": read_csv,
    ".tsv": read_csv,
}


def read_path(settings: DataSettings) -> ImageCollection:
    """Read the file or directory at `settings.source` with the reader for its format.

    Raises:
        InputError: The path does not exist, its format is unsupported, or its content does not match `settings`.
    """
    path = Path(settings.source)
    if not path.exists():
        name_error = create_unknown_name_error("dataset", path.name, NAMED_DATASETS)
        raise InputError(f"{path} does not exist, and is an {name_error}")
    if path.is_dir():
        return read_directory(path, settings)
    check_default_split(settings.split, path)
    if settings.labels:
        raise InputError(f"`labels` applies only to a directory of images, but source is the file {path}")
    reader = FILE_READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"source must be a directory or a file ending in {', '.join(FILE_READERS)}, got {path}")
    return reader(path, settings)
