"""The bundled models and images, read with torch and NumPy only, so that the attack tests need no other library."""

import json
from pathlib import Path

import numpy as np
import torch

from sweep import nets

BUNDLED_DIRECTORY = Path(nets.__file__).with_name("bundled")

_HEADER_LENGTH_BYTES = 8
_DTYPES = {"F16": torch.float16, "F32": torch.float32}


class SubtractMean(torch.nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean = mean

    def forward(self, images):
        return images - self.mean


def load_bundled_model(name):
    """Parse the safetensors file of the model `name`, and return the model with its normalization."""
    content = bytearray((BUNDLED_DIRECTORY / f"{name}.safetensors").read_bytes())
    data_offset = _HEADER_LENGTH_BYTES + int.from_bytes(content[:_HEADER_LENGTH_BYTES], "little")
    header = json.loads(content[_HEADER_LENGTH_BYTES:data_offset])
    metadata = json.loads(header.pop("__metadata__")["advsweep"])
    network = getattr(nets, metadata["factory"].partition(":")[2])()
    for key, tensor in network.state_dict().items():
        offset = data_offset + header[key]["data_offsets"][0]
        values = torch.frombuffer(content, dtype=_DTYPES[header[key]["dtype"]], count=tensor.numel(), offset=offset)
        tensor.copy_(values.view_as(tensor))
    (mean,) = metadata["preprocessing"].get("mean", [0])
    return torch.nn.Sequential(SubtractMean(mean), network).eval()


def load_mnist(image_count, start=0):
    """Return test images (image_count, 1, 28, 28) in [0, 1], and their labels."""
    selection = slice(start, start + image_count)
    with np.load(BUNDLED_DIRECTORY / "mnist-test-1000.npz") as arrays:
        images = torch.tensor(arrays["images"][selection, None]) / 255
        labels = torch.tensor(arrays["labels"][selection]).long()
    return images, labels
