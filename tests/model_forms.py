"""Variants of `create_linear_model` in the forms that users have. Each has the minimum L2 distance 0.1."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint

from tests.linear_models import create_affine_model, create_linear_model


class Wrapper(nn.Module):
    """Calls `function(model, images)`."""

    def __init__(self, function, model=None):
        super().__init__()
        self.function = function
        self.model = create_linear_model() if model is None else model

    def forward(self, images):
        return self.function(self.model, images)


@dataclass
class Prediction:
    embedding: torch.Tensor
    scores: torch.Tensor


def create_featured_model(create_output, feature_count=5):
    """Return a model whose output is `create_output(features, logits)`."""
    backbone = create_affine_model(torch.eye(feature_count, 2), torch.zeros(feature_count))
    head = create_affine_model(nn.functional.pad(torch.tensor([[0, 0], [3, 4]]), (0, feature_count - 2)), [0, -4])

    def compute_output(layers, images):
        features = layers[0](images)
        return create_output(features, layers[1](features))

    return Wrapper(compute_output, nn.ModuleList([backbone, head]))


def export_model(batch_dimension=None, batch_size=4, model=None):
    images = torch.rand(batch_size, 1, 1, 2)
    dynamic_shapes = batch_dimension and ({0: batch_dimension},)
    return torch.export.export(model or create_linear_model(), (images,), dynamic_shapes=dynamic_shapes)


def call_with_autocast(model, images):
    with torch.autocast(images.device.type, torch.bfloat16):
        return model(images)


def call_with_checkpoint(model, images):
    return checkpoint(model, images, use_reentrant=False)


def call_with_cudnn_flags(model, images):
    with torch.backends.cudnn.flags(enabled=False):
        return model(images)


def create_inference_mode_model():
    with torch.inference_mode():
        model = Wrapper(lambda model, images: model(images) * model.scale)
        model.model.scale = torch.ones(2)
        return model


def create_inference_mode_closure():
    with torch.inference_mode():
        scale = torch.ones(2)
    return Wrapper(lambda model, images: model(images) * scale)


def create_recurrent_model():
    """The last layer is the identity on pixels, and the dropout between the layers must be disabled."""
    recurrent_layer = nn.RNN(2, 2, num_layers=2, nonlinearity="relu", bias=False, dropout=0.5, batch_first=True)
    for parameter in recurrent_layer.parameters():
        nn.init.eye_(parameter)
    layers = nn.ModuleList([recurrent_layer, create_linear_model()])
    return Wrapper(lambda layers, images: layers[1](layers[0](images[:, 0])[0]), layers)


def create_quantized_model(seed=0):
    """Return a statically quantized model with a convolution and a linear layer, whose weights depend on `seed`."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [nn.Conv2d(1, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2)]
        model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        quantization.fuse_modules(model, ["1", "2"], inplace=True)
        quantization.prepare(model, inplace=True)
        model(torch.rand(64, 1, 1, 2))
    return quantization.convert(model)


MODEL_FORMS = {
    "one_logit": lambda: create_affine_model([[3, 4]], [-4]),
    "one_logit_vector": lambda: Wrapper(lambda model, images: model(images)[:, 1].squeeze()),
    "unflattened": lambda: Wrapper(lambda model, images: model(images)[:, :, None, None].squeeze(0)),
    "features_first": lambda: create_featured_model(lambda features, logits: (features, logits)),
    "features_of_equal_width": lambda: create_featured_model(lambda features, logits: [features, logits], 2),
    "features_and_one_logit": lambda: create_featured_model(lambda features, logits: (features, logits[:, 1])),
    "loss_first": lambda: create_featured_model(lambda _, logits: (logits.sum(), None, logits.squeeze())),
    "probabilities_first": lambda: create_featured_model(lambda _, logits: (logits.softmax(1), logits, logits.amax(1))),
    "mapping": lambda: create_featured_model(lambda features, logits: {"hidden": [features], "out": logits}),
    "dataclass": lambda: create_featured_model(Prediction),
    "float16": lambda: create_linear_model().half(),
    "bfloat16": lambda: create_linear_model().bfloat16(),
    "float16_with_cast": lambda: Wrapper(lambda model, images: model(images.half())).half(),
    "float64_with_cast": lambda: Wrapper(lambda model, images: model(images.to(torch.float64))).double(),
    "autocast": lambda: Wrapper(call_with_autocast),
    "autocast_around_checkpoint": lambda: Wrapper(call_with_autocast, Wrapper(call_with_checkpoint)),
    "autocast_inside_checkpoint": lambda: Wrapper(call_with_checkpoint, Wrapper(call_with_autocast)),
    "cast_inside_checkpoint": lambda: Wrapper(call_with_checkpoint, MODEL_FORMS["float16_with_cast"]()),
    "cudnn_flags": lambda: Wrapper(call_with_cudnn_flags),
    "reentrant_checkpoint": lambda: Wrapper(lambda model, images: checkpoint(model, images, use_reentrant=True)),
    "recurrent": create_recurrent_model,
    "inference_mode": create_inference_mode_model,
    "inference_mode_closure": create_inference_mode_closure,
    "exported_program": lambda: export_model(torch.export.Dim("batch")),
    "exported_for_one_image": lambda: export_model(batch_size=1).module(),
    "exported_with_maximum": lambda: export_model(torch.export.Dim("batch", max=2), batch_size=2).module(),
    "exported_inside_wrapper": lambda: Wrapper(lambda model, images: model(images), export_model().module()),
    "exported_with_autocast": lambda: export_model(model=Wrapper(call_with_autocast)).module(),
}
