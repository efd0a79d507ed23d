"""The pair search and the size limit of JSMA."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attacks
from attacks import InputError
from attacks.algorithms.minimum_norm import jsma


@given(seed=st.integers(0, 10**6), feature_count=st.integers(2, 12))
def test_best_pair_matches_brute_force(seed, feature_count):
    generator = torch.Generator().manual_seed(seed)
    target_gains, other_losses, mask_samples = 2 * torch.rand(3, 1, feature_count, generator=generator) - 1
    is_modifiable = mask_samples > -0.6
    saliencies = {
        pair: target_gains[0, pair].sum() * other_losses[0, pair].sum()
        for pair in itertools.combinations(range(feature_count), 2)
        if is_modifiable[0, pair].all() and target_gains[0, pair].sum() > 0 and other_losses[0, pair].sum() > 0
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsma, "_PAIRS_PER_CHUNK", 30)
        pair_indices, is_valid = jsma.find_best_pair(target_gains, other_losses, is_modifiable)
    assert is_valid.item() == bool(saliencies)
    if saliencies:
        assert tuple(sorted(pair_indices[0].tolist())) == max(saliencies, key=saliencies.get)


def test_large_image_is_rejected_before_the_model_runs():
    with pytest.raises(InputError, match="150,528"):
        attacks.JSMA()(lambda images: pytest.fail("the model ran"), torch.zeros(1, 3, 224, 224), torch.tensor([0]))
