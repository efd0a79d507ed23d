"""Small seeded networks with the structures that the backward rules recognize. All take 3x16x16 images."""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

CLASS_COUNT = 5


class ResidualBlock(nn.Module):
    """As in torchvision, one in-place ReLU is shared, and the addition is in place."""

    def __init__(self, channel_count, stride):
        super().__init__()
        self.first = nn.Conv2d(channel_count, channel_count, 3, stride, 1)
        self.second = nn.Conv2d(channel_count, channel_count, 3, 1, 1)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(channel_count, channel_count, 1, stride)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, features):
        output = self.second(self.relu(self.first(features)))
        output += self.shortcut(features)
        return self.relu(output)


class AttentionBlock(nn.Module):
    def __init__(self, implementation):
        super().__init__()
        self.implementation = implementation
        self.attention = nn.MultiheadAttention(8, 1, batch_first=True)

    def forward(self, features):
        tokens = features.flatten(2).mT
        if self.implementation == "module":
            return (tokens + self.attention(tokens, tokens, tokens, need_weights=False)[0]).mT
        projections = nn.functional.linear(tokens, self.attention.in_proj_weight)[:, None]
        queries, keys, values = projections.chunk(3, -1)
        if self.implementation == "fused":
            output = scaled_dot_product_attention(queries, keys, values)
        else:
            weights = (queries @ keys.mT / 8**0.5).softmax(-1)
            output = (weights.detach() if self.implementation == "detached" else weights) @ values
        return (tokens + self.attention.out_proj(output[:, 0])).mT


def create_resnet(seed=0):
    """Return a stem with max pooling, and three stages of two blocks, at 8x8, 4x4 and 2x2."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        stem = [nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        blocks = [ResidualBlock(6, stride) for stride in (1, 1, 2, 1, 2, 1)]
        return nn.Sequential(*stem, *blocks, nn.Flatten(), nn.Linear(24, CLASS_COUNT)).eval().requires_grad_(False)


def create_transformer(implementation="fused"):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 8, 4, 4), AttentionBlock(implementation), nn.Flatten(), nn.Linear(128, CLASS_COUNT)]
        return nn.Sequential(*layers).eval().requires_grad_(False)


def create_batch(image_count=3, seed=0):
    """Return 8-bit images as floats, and labels."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, (image_count, 3, 16, 16), generator=generator) / 255
    return images, torch.arange(image_count) % CLASS_COUNT
