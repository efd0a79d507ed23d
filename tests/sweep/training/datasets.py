"""A synthetic dataset for the training tests."""

import numpy as np


def create_two_feature_dataset():
    """Return 400 images of two pixels, and their binary labels.

    The first pixel always predicts the label, by a gap of 0.2. The second predicts it in 85% of images, by a gap of 1.
    """
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=400)
    non_robust_feature = 0.4 + 0.2 * labels
    robust_feature = np.where(generator.random(400) < 0.85, labels, 1 - labels)
    return np.float32(np.stack([non_robust_feature, robust_feature], 1)), labels
