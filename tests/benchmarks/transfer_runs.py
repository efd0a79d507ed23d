"""The attacks that the transfer benchmark compares, and their checkpoints."""

import random
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision

import attacks

EPSILON = 16 / 255
# advsweep chooses the same batch size for this model on a CPU.
BATCH_SIZE = 4
REFERENCE_COUNT = 16
# The class of torchattack for each method, with the arguments in which its defaults differ from the authors'.
BASELINES = {
    "mi": ("MIFGSM", {}),
    "ni": ("NIFGSM", {}),
    "vmi": ("VMIFGSM", {"n": 20}),
    "di": ("DIFGSM", {"diversity_prob": 0.5}),
    "ti": ("TIFGSM", {}),
    "ni+si": ("SINIFGSM", {"m": 5}),
    "admix": ("Admix", {}),
    "bsr": ("BSR", {}),
    "sgm": ("SGM", {"hook_cfg": "resnet18"}),
    "bpa": ("BPA", {"hook_cfg": "resnet18"}),
}


@dataclass(frozen=True)
class Run:
    """One attack. Its name is `[torchattack:]METHOD[@STEPS][:targeted]`."""

    name: str

    @property
    def is_baseline(self):
        return self.name.startswith("torchattack:")

    @property
    def is_targeted(self):
        return self.name.endswith(":targeted")

    @property
    def method(self):
        return self.name.removeprefix("torchattack:").removesuffix(":targeted").partition("@")[0]

    @property
    def steps(self):
        step_count = self.name.removesuffix(":targeted").partition("@")[2]
        return int(step_count) if step_count else None

    def get_checkpoint_path(self, directory, start):
        return Path(directory, self.name.replace(":", "_"), f"{start:04}.pt")


@cache
def load_classifier(name):
    model = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
    config = model.pretrained_cfg
    return attacks.Classifier(model, list(config["mean"]), list(config["std"]), size=config["input_size"][1:])


def load_torchvision_source():
    """torchattack's hooks require torchvision's layer names. The weights are those of `resnet18.tv_in1k`."""
    classifier = load_classifier("resnet18.tv_in1k")
    model = torchvision.models.resnet18().eval().requires_grad_(False)
    model.load_state_dict(classifier.model.state_dict())
    return model, torchvision.transforms.Normalize(classifier.mean.tolist(), classifier.std.tolist())


def attack_chunk(run, data, start, stop):
    """Return the checkpoint of `run` for one call: 8-bit examples, and gradients and CPU time per image."""
    images, labels, targets = (values[start:stop] for values in data)
    model, normalize = load_torchvision_source()
    start_time = time.process_time()
    if run.is_baseline:
        examples, gradient_count = run_baseline(run, model, normalize, images, labels, seed=start)
    else:
        attack = attacks.Transfer(epsilon=EPSILON, method=run.method, steps=run.steps)
        if attack.needs_reference_images:
            attack = attack.with_reference_images(data[0][-REFERENCE_COUNT:])
        classifier = attacks.Classifier(model, normalize.mean, normalize.std)
        result = attack(classifier, images, labels, targets if run.is_targeted else None, levels=256)
        examples = result.images
        gradient_count = result.backward_passes.float().mean().item()
    return {
        "images": (255 * examples).round().to(torch.uint8),
        "gradient_count": gradient_count,
        "seconds": (time.process_time() - start_time) / len(images),
    }


def run_baseline(run, model, normalize, images, labels, seed):
    import torchattack

    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (torchattack uses the global generator)
    torch.manual_seed(seed)
    batch_sizes = []
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    class_name, arguments = BASELINES[run.method]
    attack = getattr(torchattack, class_name)(model, normalize, images.device, eps=EPSILON, **arguments)
    # BSR puts its 20 copies in one batch, which is already larger than a CPU's cache.
    batch_size = 1 if run.method == "bsr" else BATCH_SIZE
    examples = [attack(*batch) for batch in zip(images.split(batch_size), labels.split(batch_size), strict=True)]
    return torch.cat(examples).detach(), sum(batch_sizes) / len(images)


def save_checkpoint(checkpoint, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    torch.save(checkpoint, temporary_path)
    temporary_path.replace(path)
