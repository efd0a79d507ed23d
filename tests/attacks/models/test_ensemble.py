"""The fusion of ensemble members."""

import pytest
import torch

from attacks import Ensemble, MinNorm, judge
from tests.attacks.table import ATTACK_TABLE
from tests.linear_models import (
    create_affine_model,
    create_center_batch,
    create_convolutional_model,
    create_linear_model,
    create_test_problem,
)


def test_fusion_applies_the_member_weights():
    members = [create_linear_model(), create_linear_model(scale=3)]
    images, _ = create_center_batch()
    assert Ensemble(members, [3, 1])(images).tolist() == [[0, -0.75]]
    expected_probabilities = (3 * members[0](images).softmax(1) + members[1](images).softmax(1)) / 4
    assert torch.allclose(Ensemble(members, [3, 1], "probabilities")(images).exp(), expected_probabilities)


def test_fusion_every_requires_the_margin_of_each_member():
    members = [create_affine_model([[0, 0], [10, 0]], [0, -6]), create_affine_model([[0, 0], [0, 1]], [0, -0.7])]
    images, labels = create_center_batch()
    result = MinNorm(kappa=0.1, steps=400)(Ensemble(members, fusion="every"), images, labels)
    assert result.images.flatten().tolist() == pytest.approx([0.61, 0.8], abs=0.02)
    assert all(judge(member, result.images, labels).margin >= 0.1 for member in members)
    logit_fusion_result = MinNorm(kappa=0.1)(Ensemble(members), images, labels)
    assert not judge(members[1], logit_fusion_result.images, labels).fooled


@pytest.mark.parametrize("fusion", ["logits", "probabilities", "every"])
@pytest.mark.parametrize("name", ["minnorm-l2", "pgd", "lbfgs", "deepfool", "jsma"])
def test_attacks_succeed_on_ensembles(name, fusion):
    model, images, labels, _ = create_test_problem()
    other_model = create_convolutional_model()
    other_model[-1].weight.data += 0.3 * create_convolutional_model(1)[-1].weight.data
    assert ATTACK_TABLE[name](Ensemble([model, other_model], fusion=fusion), images, labels).success.sum() >= 6
