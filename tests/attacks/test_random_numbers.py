"""Per-row seeds and noise, which must be equal on every device."""

import hashlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attacks.core import host_shortcuts, mersenne_twister, random_numbers


def sample_with_torch(sampler, seeds, column_count):
    return torch.stack([sampler(column_count, generator=torch.Generator().manual_seed(seed)) for seed in seeds])


@settings(max_examples=10)
@given(seeds=st.lists(st.integers(0, 2**57), min_size=1, max_size=3), column_count=st.integers(16, 2000))
def test_mersenne_twister_reproduces_the_cpu_generator(seeds, column_count):
    uniform_samples = mersenne_twister.sample_uniform(torch.tensor(seeds), column_count)
    assert torch.equal(uniform_samples, sample_with_torch(torch.rand, seeds, column_count))
    normal_samples = mersenne_twister.sample_normal(torch.tensor(seeds), column_count)
    assert torch.allclose(normal_samples, sample_with_torch(torch.randn, seeds, column_count), atol=1e-5)


@pytest.fixture
def force_device_sampling(monkeypatch):
    monkeypatch.setattr(host_shortcuts, "_HOST_DEVICE_TYPES", ())
    monkeypatch.setattr(random_numbers, "_MIN_DEVICE_SAMPLE_COUNT", 0)


@pytest.mark.parametrize("sampler", [torch.rand, torch.randn])
def test_device_samples_equal_host_samples(sampler, device, force_device_sampling, caplog):
    seeds = torch.arange(64) * 2**40 + torch.arange(64)
    samples = random_numbers.sample_rows(sampler, seeds.to(device), 784)
    assert torch.allclose(samples.cpu(), sample_with_torch(sampler, seeds.tolist(), 784), atol=1e-5)
    assert not caplog.records


def test_wrong_device_samples_are_logged_and_not_used(force_device_sampling, monkeypatch, caplog):
    monkeypatch.setitem(random_numbers._DEVICE_SAMPLERS, torch.rand, mersenne_twister.sample_normal)
    samples = random_numbers.sample_rows(torch.rand, torch.arange(64), 16)
    assert torch.equal(samples, sample_with_torch(torch.rand, range(64), 16))
    assert "on the host" in caplog.text


@pytest.mark.parametrize("side_length", [4, 128])
def test_row_seed_is_a_hash_of_the_seed_target_and_pixels(side_length, device):
    images = torch.rand(2, 3, side_length, side_length).contiguous(memory_format=torch.channels_last)
    row_seeds = random_numbers.compute_row_seeds(images.to(device), torch.tensor([-1, 7]), [0, 5])
    digest = hashlib.blake2b(b"5 7 " + images[1].numpy().tobytes(), digest_size=7).digest()
    assert row_seeds[1].item() == int.from_bytes(digest, "big")
