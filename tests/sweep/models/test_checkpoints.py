"""Loading weights from users' checkpoint files."""

import argparse
import io
import pickle
import random
import struct
import tarfile
from collections import OrderedDict
from contextlib import suppress

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from omegaconf import OmegaConf
from torch import nn

from attacks import InputError
from sweep.models.checkpoints import load_weights
from sweep.models.torch_formats import read_torch_file
from tests.linear_models import create_convolutional_model

STATE_DICT = create_convolutional_model(seed=1).state_dict()
OTHER_PARAMETERS = dict(create_convolutional_model(seed=2).named_parameters())
OTHER_STATE_DICT = create_convolutional_model(seed=2).state_dict()


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "checkpoint.pt"


def add_key_prefix(prefix, state_dict=STATE_DICT):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


class AttributeDict(dict):
    pass


parametrize_formats = pytest.mark.parametrize("is_zip_format", [True, False], ids=["zip", "sequential"])


def assert_loads_expected_weights(path, weights_key=None):
    model = create_convolutional_model()
    load_weights(model, path, weights_key)
    assert torch.equal(model[0].weight, STATE_DICT["0.weight"])


@pytest.mark.parametrize(
    "checkpoint",
    [
        STATE_DICT,
        add_key_prefix("module."),
        add_key_prefix("_orig_mod.module."),
        {"state_dict": add_key_prefix("model."), "epoch": 3},
        {
            "network": add_key_prefix("module."),
            "accuracy": np.float64(0.9),
            "best_epoch": torch.tensor(1),
            "args": argparse.Namespace(lr=1),
        },
        {"model": STATE_DICT, "optimizer": {"state": {0: {"step": torch.tensor(1)}}}, "history": np.arange(3.0)},
        {key: tensor.double() for key, tensor in STATE_DICT.items()},
        {"state_dict": add_key_prefix("model.") | {"criterion.weight": torch.ones(4), "weights": torch.ones(4)}},
        {"state_dict": STATE_DICT | {"loss_fn.weight": torch.ones(4), "val_acc.confmat": torch.ones(4, 4)}},
        add_key_prefix("module.model.") | add_key_prefix("module.attacker.model."),
        add_key_prefix("module.") | {"n_averaged": torch.tensor(3)},
        {key.replace("0.", "0.module.", 1): tensor for key, tensor in STATE_DICT.items()},
        {key: tensor for key, tensor in STATE_DICT.items() if not key.endswith("num_batches_tracked")},
        STATE_DICT | {"total_ops": torch.ones(1), "0.total_params": torch.ones(1)},
        AttributeDict(state_dict=STATE_DICT, hyper_parameters=OmegaConf.create({"rate": [1]}), seen={1}),
        {"models": [STATE_DICT]},
    ],
)
@parametrize_formats
def test_state_dict_is_found_in_a_checkpoint(checkpoint_path, checkpoint, is_zip_format):
    torch.save(checkpoint, checkpoint_path, _use_new_zipfile_serialization=is_zip_format)
    assert_loads_expected_weights(checkpoint_path)


def test_two_matching_state_dicts_require_weights_key(checkpoint_path):
    torch.save({"model": create_convolutional_model(seed=2).state_dict(), "ema": STATE_DICT}, checkpoint_path)
    with pytest.raises(InputError, match=r"weights_key.*model or ema"):
        load_weights(create_convolutional_model(), checkpoint_path)
    assert_loads_expected_weights(checkpoint_path, "ema")


@pytest.mark.parametrize(
    "averaged_weights",
    [
        {"ema": OTHER_PARAMETERS},
        {"teacher": OTHER_PARAMETERS},
        {"ema": {"decay": 0.99, "shadow_params": list(OTHER_PARAMETERS.values())}},
        {"model_ema": add_key_prefix("ema_model.") | {"step": torch.tensor(1)}},
        {"optimizer_states": [{"ema": list(OTHER_PARAMETERS.values())}]},
    ],
)
def test_checkpoint_with_averaged_weights_requires_weights_key(checkpoint_path, averaged_weights):
    torch.save({"model": STATE_DICT, **averaged_weights}, checkpoint_path)
    with pytest.raises(InputError, match="weights_key"):
        load_weights(create_convolutional_model(), checkpoint_path)
    assert_loads_expected_weights(checkpoint_path, "model")


@pytest.mark.parametrize(
    ("state_dict", "expected_message"),
    [
        ({key: tensor for key, tensor in STATE_DICT.items() if key != "5.bias"}, r"1 missing \(5.bias\)"),
        (STATE_DICT | {"head.bias": torch.zeros(1)}, r"1 unexpected \(head.bias\)"),
    ],
)
def test_missing_and_unexpected_keys_are_rejected(tmp_path, state_dict, expected_message):
    safetensors.torch.save_file(state_dict, tmp_path / "weights.safetensors")
    with pytest.raises(InputError, match=expected_message):
        load_weights(create_convolutional_model(), tmp_path / "weights.safetensors")


@parametrize_formats
def test_loading_a_checkpoint_executes_no_code(checkpoint_path, is_zip_format):
    marker_path = checkpoint_path.with_name("marker")

    class FileCreator:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    torch.save(
        {"model": STATE_DICT, "extra": FileCreator()}, checkpoint_path, _use_new_zipfile_serialization=is_zip_format
    )
    with pytest.raises(InputError, match="could execute code"):
        load_weights(create_convolutional_model(), checkpoint_path)
    assert not marker_path.exists()


def test_text_file_is_rejected(checkpoint_path):
    checkpoint_path.write_text("version https://git-lfs")
    with pytest.raises(InputError, match="not a readable"):
        load_weights(create_convolutional_model(), checkpoint_path)


@parametrize_formats
def test_pickled_module_is_rejected(checkpoint_path, is_zip_format):
    torch.save(create_convolutional_model(), checkpoint_path, _use_new_zipfile_serialization=is_zip_format)
    with pytest.raises(InputError, match=r"pickled torch.*Sequential.*state_dict"):
        load_weights(create_convolutional_model(), checkpoint_path)


@pytest.mark.parametrize(
    ("checkpoint", "weights_keys"),
    [
        (
            {"state_dict": add_key_prefix("model.", OTHER_STATE_DICT) | add_key_prefix("ema.module.")},
            ["state_dict.ema", "ema", "ema.module"],
        ),
        (add_key_prefix("teacher.", OTHER_STATE_DICT) | add_key_prefix("student."), ["student"]),
        (OTHER_STATE_DICT | add_key_prefix("swa_model.module."), ["swa_model"]),
        (STATE_DICT | add_key_prefix("ema.", OTHER_STATE_DICT), [""]),
        (add_key_prefix("net.") | {"model_ema.0weight": torch.ones(6)}, ["net"]),
        (add_key_prefix("backbone.") | {"head.weight": torch.ones(2, 4)}, ["backbone"]),
        (add_key_prefix("model.") | {"temperature": torch.tensor([1.5])}, ["model"]),
        (add_key_prefix("model.") | {"input_norm.running_var": torch.ones(3)}, ["model"]),
        (add_key_prefix("model.") | {"geometric_transform.weight": torch.ones(2, 3)}, ["model"]),
        ({"model": OTHER_STATE_DICT, "ema": dict(create_convolutional_model(1).named_parameters())}, ["ema"]),
        (
            {"model": OTHER_STATE_DICT, "ema": {"shadow_params": list(create_convolutional_model(1).parameters())}},
            ["ema.shadow_params", "ema"],
        ),
    ],
)
def test_weights_key_selects_among_several_weights(checkpoint_path, checkpoint, weights_keys):
    torch.save(checkpoint, checkpoint_path)
    with pytest.raises(InputError, match="weights_key"):
        load_weights(create_convolutional_model(), checkpoint_path)
    for weights_key in weights_keys:
        assert_loads_expected_weights(checkpoint_path, weights_key)


def test_weights_key_does_not_drop_the_layers_below_it(checkpoint_path):
    checkpoint = add_key_prefix("student.backbone.") | {"student.head.weight": torch.ones(2, 4)}
    torch.save(checkpoint | add_key_prefix("teacher.backbone.", OTHER_STATE_DICT), checkpoint_path)
    with pytest.raises(InputError, match=r"layers that the model lacks \(student.head.weight\)"):
        load_weights(create_convolutional_model(), checkpoint_path, "student")
    assert_loads_expected_weights(checkpoint_path, "student.backbone")


def test_model_that_requires_a_layer_version_is_loaded(checkpoint_path):
    saved_model, model = (torchvision.models.MNASNet(alpha=0.1, num_classes=2) for _ in range(2))
    torch.save(saved_model.state_dict(), checkpoint_path)
    load_weights(model, checkpoint_path)
    assert torch.equal(model.classifier[1].weight, saved_model.classifier[1].weight)


def test_layer_converts_the_keys_of_its_earlier_release(checkpoint_path):
    model = nn.Sequential(torchvision.models.vision_transformer.MLPBlock(2, 2, dropout=0), nn.Linear(2, 2))
    expected_state = {key: torch.rand_like(tensor) for key, tensor in model.state_dict().items()}
    state_dict = {
        key.replace("0.0.", "0.linear_1.").replace("0.3.", "0.linear_2."): tensor
        for key, tensor in expected_state.items()
    }
    torch.save(add_key_prefix("model.", state_dict), checkpoint_path)
    load_weights(model, checkpoint_path)
    torch.testing.assert_close(dict(model.state_dict()), expected_state)


def test_normalization_in_a_wrapper_is_not_dropped_silently(checkpoint_path):
    normalization = {"normalizer.new_mean": torch.tensor([0.25]), "normalizer.new_std": torch.tensor([0.5])}
    torch.save(add_key_prefix("model.") | normalization, checkpoint_path)
    with pytest.raises(InputError, match=r"new_mean = \[0.25\].*set `mean` and `std`"):
        load_weights(create_convolutional_model(), checkpoint_path)
    load_weights(create_convolutional_model(), checkpoint_path, has_normalization=True)


def test_wrapper_in_the_factory_and_tied_weights_are_loaded(tmp_path):
    layer = nn.Linear(2, 2)
    safetensors.torch.save_model(nn.Sequential(layer, layer), tmp_path / "weights.safetensors")
    other_layer = nn.Linear(2, 2)
    load_weights(nn.Sequential(nn.Sequential(other_layer, other_layer)), tmp_path / "weights.safetensors")
    assert torch.equal(other_layer.weight, layer.weight)


def serialize_sequential_format(checkpoint, **options):
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer, _use_new_zipfile_serialization=False, **options)
    return buffer.getvalue()


def serialize_tar_format(state_dict):
    """Return float32 tensors in the format of PyTorch 0.1, as views at offset 1 of CUDA storages."""

    def pickle_header(*values, type_name):
        return pickle.dumps((*values, int), 2).replace(b"__builtin__\nlong", b"torch.cuda\n" + type_name)

    storages = tensors = pickle.dumps(len(state_dict), 2)
    for key, tensor in enumerate(state_dict.values()):
        storages += pickle_header(key, "cuda:0", type_name=b"FloatStorage")
        storages += struct.pack("<qf", tensor.numel() + 1, 0) + tensor.numpy().tobytes()
        tensors += pickle_header(100 + key, key, type_name=b"FloatTensor")
        tensors += struct.pack(f"<{2 * tensor.ndim + 2}q", tensor.ndim, *tensor.shape, *tensor.stride(), 1)
    keys_by_id = {id(tensor): str(100 + key) for key, tensor in enumerate(state_dict.values())}

    class TensorPickler(pickle.Pickler):
        def persistent_id(self, value):
            return keys_by_id.get(id(value))

    content = io.BytesIO()
    TensorPickler(content, 2).dump(OrderedDict(state_dict))
    members = {"storages": storages + pickle.dumps([], 2), "tensors": tensors, "pickle": content.getvalue()}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


FLOAT_STATE_DICT = {key: tensor for key, tensor in STATE_DICT.items() if tensor.is_floating_point()}


@pytest.mark.parametrize(
    "data", [serialize_tar_format(FLOAT_STATE_DICT), serialize_sequential_format(STATE_DICT)], ids=["tar", "sequential"]
)
def test_mutated_legacy_file_is_loaded_or_rejected(checkpoint_path, data):
    checkpoint_path.write_bytes(data)
    assert_loads_expected_weights(checkpoint_path)
    model = create_convolutional_model()
    generator = random.Random(0)
    non_zero_indices = [index for index, byte in enumerate(data) if byte]
    rejection_count = 0
    for _ in range(400):
        mutated_data = bytearray(data)
        index = generator.choice(non_zero_indices)
        replacement = generator.choice([generator.randbytes(1), b"\xff\xff\xff\x7f", b""])
        mutated_data[index : index + max(len(replacement), 1)] = replacement
        checkpoint_path.write_bytes(mutated_data)
        rejection_count += 1
        with suppress(InputError):
            load_weights(model, checkpoint_path)
            rejection_count -= 1
    assert rejection_count > 100


@pytest.mark.parametrize("protocol", [2, 4])
def test_sequential_format_matches_torch(protocol):
    values = torch.arange(24.0)
    tensors = {"view": values.view(4, 6)[1:, ::2].T, "empty": values[:0], "parameter": nn.Parameter(values[3])}
    tensors |= {str(dtype): values.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.int64, torch.bool)}
    content = read_torch_file(serialize_sequential_format(tensors, pickle_protocol=protocol))
    torch.testing.assert_close(content, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        (b"K\x07N", b"J\xff\xff\xff\x7fN", "larger than the file"),
        (b"K\x00K\x07\x85", b"K\x01K\x07\x85", "exceeds its storage"),
        (b"K\x01\x85", b"J\xff\xff\xff\xff\x85", "invalid offset"),
        (struct.pack("<qf", 7, 1), struct.pack("<qf", 8, 1), "size of a storage differs"),
        (struct.pack("<7f", *[1] * 7), b"", "truncated"),
    ],
)
def test_sizes_and_offsets_are_checked_against_the_file(original, replacement, expected_message):
    data = serialize_sequential_format({"weight": torch.ones(7)})
    assert data.count(original) == 1
    with pytest.raises(ValueError, match=expected_message):
        read_torch_file(data.replace(original, replacement))
