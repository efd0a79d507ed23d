"""The input of a benchmark: a model and a batch of images that it classifies correctly."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tests.bundled_models import load_bundled_model, load_mnist


class PassCountingModel(torch.nn.Module):
    """A model wrapper that counts the images in every forward and backward pass."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        # A list, so that shallow copies of this module share the counter.
        self._pass_count = [0]

    @property
    def pass_count(self):
        return self._pass_count[0]

    def forward(self, images):
        logits = self.model(images)
        self._count_passes(logits)
        if logits.requires_grad:
            logits.register_hook(self._count_passes)
        return logits

    def _count_passes(self, batch):
        self._pass_count[0] += len(batch)


@dataclass
class Problem:
    """A model with its images, labels and targets. `targets` is None for an untargeted problem.

    The model is frozen and channels-last, which is the fastest form for advsweep and for the baseline libraries.
    """

    name: str
    model: PassCountingModel
    images: torch.Tensor
    labels: torch.Tensor
    targets: torch.Tensor | None

    @classmethod
    def from_model(cls, name, model, images, labels=None, targeted=True):
        """Keep the correctly classified images. If `labels` is None, use the model's predictions as labels."""
        model = PassCountingModel(copy.deepcopy(model)).eval().requires_grad_(False)
        model.to(images.device, memory_format=torch.channels_last)
        logits = model(images)
        predictions = logits.argmax(1)
        labels = predictions if labels is None else labels.to(images.device)
        targets = None
        if targeted:
            class_count = logits.shape[1]
            offsets = torch.randint(1, class_count, labels.shape, generator=torch.Generator().manual_seed(0))
            targets = (labels + offsets.to(labels)) % class_count
        return cls(name, model, images, labels, targets)[predictions == labels]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, indices):
        targets = None if self.targets is None else self.targets[indices]
        return replace(self, images=self.images[indices], labels=self.labels[indices], targets=targets)

    def repeat_rows(self, repeat_count):
        return self[torch.arange(len(self)).repeat(repeat_count)]

    @property
    def goal_classes(self):
        """The class argument of the baseline libraries: the targets, or the labels if the problem is untargeted."""
        return self.labels if self.targets is None else self.targets


def load_problem(model_name, image_count, options, targeted=True):
    """Load a bundled model with MNIST images, or the first source of a config with the config's data.

    Args:
        model_name: The name of a bundled model, or the path of a `.yaml` config.
        image_count: The number of images to read, before the misclassified ones are dropped.
        options: The command-line options, which provide `start` and `device`.
        targeted: Whether to assign a seeded random target to each image.
    """
    if model_name.endswith(".yaml"):
        model, images, labels = _load_from_config(model_name, image_count, options.start)
    else:
        model = load_bundled_model(model_name)
        images, labels = load_mnist(image_count, options.start)
    return Problem.from_model(Path(model_name).stem, model, images.to(options.device), labels, targeted)


def _load_from_config(config_path, image_count, start_index):
    # Imported here, so that the bundled models require only torch and NumPy.
    from analysis.storage.image_codec import convert_to_float
    from sweep.config.loader import load_config
    from sweep.config.settings import parse_sweep_config
    from sweep.data.dataset import Dataset
    from sweep.models.builder import load_model
    from sweep.models.preprocessing import infer_preprocessing

    config = parse_sweep_config(load_config(config_path, [f"data.count={image_count}", f"data.start={start_index}"]))
    model = load_model(config.model_catalog.models[config.sources[0].members[0]])
    dataset = Dataset(config.data)
    infer_preprocessing(dataset, model)
    images = torch.tensor(convert_to_float(dataset.read_images(dataset.indices)))
    return model.classifier, images, torch.tensor(dataset.get_labels(dataset.indices))
