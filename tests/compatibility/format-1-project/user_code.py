"""User code of the stored project. Format 1 identifies the attack by its source text, so do not edit it."""

from torch import nn


def build_model(hidden_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(4, hidden_count), nn.Tanh(), nn.Linear(hidden_count, 2))


def brighten_images(model, images, labels, targets, epsilon=0.1):
    return (images + epsilon).clamp(0, 1)
