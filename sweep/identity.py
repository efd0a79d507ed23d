"""Digests of content. They identify stored rows, so a change to any of them invalidates existing results."""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
import torch


def compute_digest(*values: object) -> str:
    """Return 24 hexadecimal digits that identify the JSON-serializable `values`, regardless of dict key order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def compute_tensor_digest(tensors: Iterable[torch.Tensor]) -> str:
    """Return 32 hexadecimal digits that identify the elements of `tensors`, in order, on any device."""
    checksum = hashlib.sha256()
    for tensor in tensors:
        dense_tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        flat_tensor = dense_tensor.detach().cpu().contiguous().reshape(-1)
        checksum.update(flat_tensor.view(torch.uint8).numpy().data)
    return checksum.hexdigest()[:32]


def compute_image_digest(image: np.ndarray, label: int) -> str:
    """Return 24 hexadecimal digits that identify the shape, dtype and pixels of `image`, and its `label`."""
    header = f"{image.shape} {image.dtype.name} {label} ".encode()
    return hashlib.sha256(header + image.tobytes()).hexdigest()[:24]


def compute_example_id(cell_id: str, image_digest: str, image_index: int, target: int) -> str:
    """Return the identifier of one row.

    Args:
        cell_id: The identifier of the row's cell.
        image_digest: The result of `compute_image_digest`.
        image_index: The image's index in its split. It distinguishes duplicate images.
        target: The target class, or `UNTARGETED`.
    """
    return hashlib.sha256(f"{cell_id} {image_digest} {image_index} {target}".encode()).hexdigest()[:24]
