"""The reader for a directory of image files, labeled by class directories or by a CSV in the directory."""

import os
from pathlib import Path

import numpy as np

from attacks.core.errors import InputError
from sweep.data.collection import ImageCollection
from sweep.data.files import has_image_extension, is_visible, iterate_files, list_visible_entries
from sweep.data.readers.csv import has_label_header, read_labeled_files
from sweep.data.readers.image_files import create_file_collection

# Files with these suffixes are skipped. Any other file in a class directory may be an image, and so is an error.
_METADATA_SUFFIXES = (
    *(".txt", ".md", ".json", ".jsonl", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".html", ".log", ".py", ".ipynb"),
    *(".db", ".ini", ".xmp", ".aae", ".cache", ".identifier", "readme", "license", "icon\r"),
)
_STANDARD_CSV_STEMS = ("labels", "metadata")


def read_image_directory(directory: Path, *, ignores_csv: bool) -> ImageCollection:
    """Return the images that the only labels CSV in `directory` lists, or else those in its class directories.

    Args:
        directory: The directory of one split.
        ignores_csv: Use the class directories even if there is a CSV.

    Raises:
        InputError: The source of the labels is ambiguous, or an image would be omitted.
    """
    csv_paths = sorted(path for path in directory.glob("*.[cC][sS][vV]") if is_visible(path.name))
    if ignores_csv or not csv_paths:
        return _read_class_directories(directory)

    image_paths = [Path(path) for path in iterate_files(directory) if has_image_extension(path)]
    class_names = {path: path.relative_to(directory).parts[0] for path in image_paths if path.parent != directory}
    has_class_directories = len(set(class_names.values())) > 1
    if has_class_directories:
        csv_paths = [path for path in csv_paths if has_label_header(path)]
        if not csv_paths:
            return _read_class_directories(directory)
    elif len(csv_paths) > 1:
        # Another CSV may be a table of class names.
        csv_paths = [path for path in csv_paths if has_label_header(path)] or csv_paths

    alternative = ", or to false to use the class directories" if has_class_directories else ""
    if len(csv_paths) > 1:
        file_names = ", ".join(path.name for path in csv_paths)
        raise InputError(f"{directory} has several CSV files; set `labels` to one of {file_names}{alternative}")
    (csv_path,) = csv_paths
    try:
        collection = read_labeled_files(csv_path, directory)
    except InputError as error:
        hint = ". If this CSV does not contain the labels, set `labels` to false" if has_class_directories else ""
        raise InputError(f"{error}{hint}") from None

    # The CSV may be unrelated to the labels, such as a file of predictions, so it must agree with the directory.
    csv_labels = {Path(collection.get_image_name(index)): label for index, label in enumerate(collection.labels)}
    has_standard_name = csv_path.stem.lower() in _STANDARD_CSV_STEMS
    unlisted_count = sum(path not in csv_labels for path in image_paths)
    if unlisted_count and (has_class_directories or not has_standard_name):
        mismatch = f"omits {unlisted_count:,} of the {len(image_paths):,} images there"
    elif has_class_directories and not has_standard_name and not _have_same_classes(class_names, csv_labels):
        mismatch = "has other classes than the subdirectories"
    else:
        return collection
    raise InputError(f"{csv_path} is in {directory}, but {mismatch}. Set `labels` to that file{alternative}")


def _have_same_classes(class_names: dict[Path, str], csv_labels: dict[Path, str]) -> bool:
    """Return whether the directory names and the CSV labels of the images correspond one to one."""
    pairs = {(class_name, csv_labels.get(path)) for path, class_name in class_names.items()}
    distinct_class_names = {class_name for class_name, _ in pairs}
    distinct_labels = {label for _, label in pairs}
    return len(pairs) == len(distinct_class_names) == len(distinct_labels)


def _read_class_directories(directory: Path) -> ImageCollection:
    entries = list_visible_entries(directory)
    paths_by_class = {entry.name: _list_class_images(entry) for entry in entries if entry.is_dir()}
    if not any(paths_by_class.values()):
        raise InputError(
            f"{directory} has no class directories with images, no labels CSV and no Parquet files. If a CSV elsewhere"
            " has the labels, set `labels` to its path"
        )
    for class_name, class_paths in paths_by_class.items():
        # A numeric name is its own class index, so an empty directory with such a name affects no other class.
        if not class_paths and not class_name.isdecimal():
            raise InputError(
                f"the class directory {directory / class_name} has no images, and would shift the indices of the"
                " other classes"
            )
    for entry in entries:
        if has_image_extension(entry.name) and not entry.is_dir():
            raise InputError(f"{entry} is in no class directory, and so has no label; move it")
    paths = [path for class_paths in paths_by_class.values() for path in class_paths]
    labels = np.repeat(list(paths_by_class), [len(class_paths) for class_paths in paths_by_class.values()])
    return create_file_collection(paths, labels, has_class_directories=True)


def _list_class_images(class_directory: Path) -> list[str]:
    paths = [path for path in iterate_files(class_directory) if not path.lower().endswith(_METADATA_SUFFIXES)]
    unsupported_paths = [path for path in paths if not has_image_extension(path)]
    if unsupported_paths:
        raise InputError(
            f"{len(unsupported_paths):,} files in the class directory {class_directory} have no supported image"
            f" extension, such as {os.path.basename(unsupported_paths[0])}. Convert them to PNG, or move them out of"
            " the directory"
        )
    return paths
