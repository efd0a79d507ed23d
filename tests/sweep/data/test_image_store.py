"""Digests that are reused between runs, and pixels that are decoded once."""

import os
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from attacks import InputError
from sweep.data import digest_cache, image_store, pixel_cache
from sweep.data.image_store import ImageStore
from sweep.data.readers import image_files
from tests.sweep.data.sample_files import IMAGES, encode_image, open_dataset, write_file


@pytest.fixture
def directory(tmp_path):
    """Six uncompressed files, whose size does not depend on their pixels."""
    for index, pixels in enumerate(IMAGES):
        write_bitmap(tmp_path / "data" / str(index // 3) / f"{index}.bmp", pixels)
    return tmp_path / "data"


@pytest.fixture(autouse=True)
def decode_counts(monkeypatch, tmp_path):
    """Enable the digest cache for small, new files, and count how often each file is decoded."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(image_store, "_MIN_DIGEST_CACHE_BYTES", 0)
    monkeypatch.setattr(digest_cache, "_COARSE_TIMESTAMP_RESOLUTION_NS", 0)
    monkeypatch.setattr(digest_cache, "_FINE_TIMESTAMP_RESOLUTION_NS", 0)
    counts = Counter()
    decode_image = image_files.decode_image

    def count_and_decode(path, *arguments, **options):
        counts[int(path.stem)] += 1
        return decode_image(path, *arguments, **options)

    monkeypatch.setattr(image_files, "decode_image", count_and_decode)
    return counts


def write_bitmap(path, pixels):
    write_file(path, encode_image(pixels, "bmp"))


def open_store(directory, **settings):
    dataset = open_dataset(directory, **settings)
    return ImageStore(dataset, dataset.indices, dataset.read_image(dataset.indices[0]))


def test_images_are_decoded_once_and_not_for_the_next_plan(directory, decode_counts):
    store = open_store(directory)
    for _ in range(2):
        assert np.array_equal(store.read_images(np.array([1, 4, 5])), IMAGES[[1, 4, 5]])
    assert open_store(directory).digests == store.digests
    # The first image is also the sample.
    assert [decode_counts[index] for index in range(1, 6)] == [1] * 5


def test_change_is_detected_if_size_and_modification_time_are_restored(directory):
    digests = open_store(directory).digests
    path = directory / "1/4.bmp"
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        write_bitmap(path, IMAGES[0])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [index for index, digest in open_store(directory).digests.items() if digest != digests[index]] == [4]


@pytest.mark.parametrize("settings", [{"crop": 3}, {"channels": 1}, {"classes": [1, 0]}])
def test_other_settings_do_not_reuse_digests(directory, settings):
    assert set(open_store(directory).digests.values()).isdisjoint(open_store(directory, **settings).digests.values())


def test_recently_modified_files_are_not_cached(directory, decode_counts, monkeypatch):
    monkeypatch.setattr(digest_cache, "_COARSE_TIMESTAMP_RESOLUTION_NS", 10**12)
    monkeypatch.setattr(digest_cache, "_FINE_TIMESTAMP_RESOLUTION_NS", 10**12)
    open_store(directory)
    open_store(directory)
    assert decode_counts[3] == 2


def test_damaged_cache_never_changes_a_digest(directory, tmp_path):
    digests = open_store(directory).digests
    (path,) = (tmp_path / "cache").rglob("*.npz")
    content = path.read_bytes()
    for offset in np.random.default_rng(0).integers(len(content), size=100):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 5]) + content[offset + 1 :])
        assert open_store(directory).digests == digests


def test_change_after_planning_is_detected_when_the_image_is_read(directory):
    open_store(directory)
    store = open_store(directory)
    write_bitmap(directory / "1/4.bmp", IMAGES[0])
    with pytest.raises(InputError, match="image 4 of the data changed"):
        store.read_images(np.array([3, 4]))


def test_cached_selections_of_different_sizes_cannot_be_combined(directory):
    write_bitmap(directory / "1/5.bmp", IMAGES[0].repeat(2, axis=2))
    open_store(directory, indices=[0, 1])
    open_store(directory, indices=[5])
    with pytest.raises(InputError, match=r"5\.bmp has shape"):
        open_store(directory, indices=[0, 5])


def test_cache_directory_is_private_and_has_a_limited_file_count(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(digest_cache, "_MAX_FILE_COUNT", 2)
    for size in range(2, 6):
        open_store(directory, resize=size)
    cache_directory = tmp_path / "cache/advsweep/digests"
    assert len(list(cache_directory.iterdir())) == 2
    assert cache_directory.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("file_system_type", "expected_count"), [("ext4", 6), ("tmpfs", 2)])
def test_pixel_cache_in_memory_is_limited_by_the_available_memory(monkeypatch, file_system_type, expected_count):
    mounts = [SimpleNamespace(mountpoint="/", fstype=file_system_type)]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    monkeypatch.setattr(pixel_cache, "get_available_memory", lambda: 8 * IMAGES[0].nbytes)
    cache = pixel_cache.PixelCache()
    for index in range(6):
        cache.add_images(np.array([index]), IMAGES[[index]])
    assert sum(index in cache for index in range(6)) == expected_count
