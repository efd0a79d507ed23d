"""Check the parts of `transfer` on ResNet-18: their agreement with torchattack, and their fraction of a step's time.

Usage: python -m tests.benchmarks.transfer_parts DATA. See tests.benchmarks.transfer for the requirements and DATA.
"""

import sys
import time

import torch
import torchattack

import attacks
from attacks.gradients.estimator import bind_method
from attacks.gradients.methods import parse_method
from attacks.models.evaluation_mode import use_evaluation_mode
from attacks.runtime.runner import raise_malloc_trim_threshold
from tests.benchmarks.tables import print_header, print_row
from tests.benchmarks.transfer import load_data
from tests.benchmarks.transfer_runs import BASELINES, EPSILON, load_classifier, load_torchvision_source

# The steps for which both sides are deterministic and torchattack follows the paper. Its NI and TI overwrite the
# momentum in each step, and Admix on one image mixes in the iterate, which is the clean image only at first.
COMPARABLE_SETTINGS = {
    "mi": {"steps": 5},
    "sgm": {"steps": 5},
    "bpa": {"steps": 5},
    "ti": {"steps": 5, "momentum": 0.0},
    "ni": {"steps": 1},
    "vmi": {"steps": 1},
    "admix": {"steps": 1},
}
TIMED_METHODS = ("auto", "di", "si", "admix", "dem", "sia", "bsr", "cfm")


def create_published_kernel():
    """torchattack's TI takes the square root of the authors' kernel."""
    weights = (-0.5 * torch.linspace(-3, 3, 15, dtype=torch.float64).square()).exp()
    return (weights.outer(weights) / weights.sum() ** 2).repeat(3, 1, 1, 1)


def print_agreement(images, labels):
    """A sign step amplifies rounding error, so both sides run in float64."""
    print_header("Method", "Settings", "Equal pixels, %")
    images = torch.nn.functional.avg_pool2d(images, 3).double()
    for method, settings in COMPARABLE_SETTINGS.items():
        model, normalize = load_torchvision_source()
        classifier = attacks.Classifier(model, normalize.mean, normalize.std).double()
        attack = attacks.Transfer(epsilon=EPSILON, method=method, **settings).with_reference_images(images)
        examples = attack(classifier, images, labels).images
        class_name, arguments = BASELINES[method]
        arguments = arguments | {"eps": EPSILON, "steps": attack.steps, "decay": attack.momentum}
        baseline = getattr(torchattack, class_name)(model, normalize, images.device, **arguments)
        baseline.get_kernel = create_published_kernel
        is_equal = (examples - baseline(images, labels)).abs() < 1e-6
        print_row(method, settings, f"{100 * is_equal.double().mean():.2f}")


def measure_seconds(function, images, repetition_count):
    """Return the least CPU time of a forward and a backward pass through `function`."""
    durations = []
    for _ in range(repetition_count):
        start_time = time.process_time()
        with torch.enable_grad():
            output = function(images.detach().requires_grad_())
            output.backward(torch.ones_like(output))
        durations.append(time.process_time() - start_time)
    return min(durations)


def print_time_fractions(images):
    print_header("Method", "Input transforms, % of a gradient", "With the layer rules")
    classifier = load_classifier("resnet18.tv_in1k")
    seeds = torch.arange(len(images))
    radius = torch.full((len(images),), EPSILON)
    with use_evaluation_mode(classifier, images):
        model_seconds = measure_seconds(classifier, images, 4)
        for name in TIMED_METHODS:
            method = bind_method(parse_method(name, has_fixed_budget=True), classifier, images[:1], images)

            def transform_images(batch, method=method):
                return method.transform_images(batch, seeds, seeds, radius, 0)

            transform_seconds = measure_seconds(transform_images, images, 5) / method.method.view_count
            total_seconds = transform_seconds + model_seconds
            if method.handlers:
                with method.intercept_layers(seeds, seeds):
                    total_seconds = transform_seconds + measure_seconds(classifier, images, 4)
            fractions = transform_seconds / total_seconds, 1 - model_seconds / total_seconds
            print_row(name, *(f"{100 * fraction:.1f}" for fraction in fractions))


def main():
    torch.set_num_threads(1)
    raise_malloc_trim_threshold()
    images, labels, _ = load_data(sys.argv[1])
    print_agreement(images[:1], labels[:1])
    print_time_fractions(images[:4])


if __name__ == "__main__":
    main()
