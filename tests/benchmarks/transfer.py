"""Transfer rate against cost, from ResNet-18 at 16/255, beside torchattack. Prints a Markdown table.

Requires timm and `pip install --no-deps --ignore-requires-python torchattack`. Every call of an attack is a
checkpoint, so the command can be interrupted, and repeated with a larger `--count`.
"""

import argparse
import statistics
from functools import cache

import numpy as np
import torch

from analysis.storage.image_codec import convert_to_float
from attacks.models.cpu_kernels import enable_cpu_kernels
from attacks.runtime.runner import raise_malloc_trim_threshold
from sweep.data.dataset import Dataset
from sweep.data.settings import DataSettings
from tests.benchmarks.tables import format_number, print_header, print_row
from tests.benchmarks.transfer_runs import BATCH_SIZE, Run, attack_chunk, load_classifier, save_checkpoint

VICTIMS = {
    "RN-50": "resnet50.tv_in1k",
    "DN-121": "densenet121.tv_in1k",
    "VGG-16": "vgg16.tv_in1k",
    "Inc-v3": "inception_v3.tv_in1k",
    "ViT-B": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "Swin-T": "swin_tiny_patch4_window7_224.ms_in1k",
}
DEFAULT_RUNS = ["auto", "auto@25", "torchattack:bsr", "auto:targeted", "cfm:targeted"]
BOOTSTRAP_SAMPLE_COUNT = 10_000


def create_parser():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.transfer", description=__doc__)
    parser.add_argument("runs", nargs="*", default=DEFAULT_RUNS, help="each is [torchattack:]METHOD[@STEPS][:targeted]")
    parser.add_argument("--data", required=True, help="the NIPS 2017 directory, or an .npz file with classes from 0")
    parser.add_argument("--checkpoints", required=True, help="the directory that keeps examples and predictions")
    parser.add_argument("--count", type=int, default=48, help="the number of images")
    parser.add_argument("--call-size", type=int, default=16, help="the number of images per call of an attack")
    parser.add_argument("--table-only", action="store_true", help="compute nothing, and print all stored results")
    parser.add_argument("--threads", type=int, default=1, help="the number of torch threads")
    return parser


def load_data(source):
    classes = None if source.endswith(".npz") else "one_based"
    dataset = Dataset(DataSettings(source=source, classes=classes, resize=[224, 224]))
    indices = dataset.indices
    arrays = convert_to_float(dataset.read_images(indices)), dataset.get_labels(indices), dataset.get_targets(indices)
    return [torch.tensor(array) for array in arrays]


@cache
def load_victim(name):
    classifier = load_classifier(name).to(memory_format=torch.channels_last)
    return enable_cpu_kernels(classifier, torch.zeros(1, 3, 224, 224))


@torch.no_grad()
def predict_classes(victim, images):
    return torch.cat([load_victim(victim)(batch / 255).argmax(1) for batch in images.split(BATCH_SIZE)])


def extend_run(run, data, stop, directory):
    """Add one checkpoint, with the images below index `stop` that `run` lacks."""
    start = count_images(read_checkpoints(run, directory))
    if start < stop:
        checkpoint = attack_chunk(run, data, start, stop)
        checkpoint["predictions"] = {name: predict_classes(name, checkpoint["images"]) for name in VICTIMS.values()}
        save_checkpoint(checkpoint, run.get_checkpoint_path(directory, start))


def count_images(checkpoints):
    return sum(len(checkpoint["images"]) for checkpoint in checkpoints)


def read_checkpoints(run, directory):
    """Return the consecutive checkpoints from image 0."""
    checkpoints = []
    while (path := run.get_checkpoint_path(directory, count_images(checkpoints))).exists():
        checkpoints.append(torch.load(path))
    return checkpoints


def compute_successes(run, checkpoints, data):
    """Return 100 for a success and 0 for a failure, with shape (image_count, victim_count)."""
    predictions = torch.cat(
        [torch.stack([entry["predictions"][victim] for victim in VICTIMS.values()], 1) for entry in checkpoints]
    )
    _, labels, targets = (values[: len(predictions), None] for values in data)
    return 100 * (predictions == targets if run.is_targeted else predictions != labels).numpy()


def format_interval(values, sign=""):
    """Format the mean of one value per image, and its 95% bootstrap interval."""
    means = np.random.default_rng(0).choice(values, (BOOTSTRAP_SAMPLE_COUNT, len(values))).mean(1)
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{values.mean():{sign}.1f} ({low:{sign}.1f} to {high:{sign}.1f})"


def get_baseline_run(run):
    if run.is_targeted:
        return Run("cfm:targeted")
    return Run(f"torchattack:{'bsr' if run.method == 'auto' else run.method}")


def print_table(runs, data, directory):
    print_header("Run", "Images", "Gradients", "CPU seconds", *VICTIMS, "Mean, %", "Baseline", "Paired difference")
    for run in runs:
        if not (checkpoints := read_checkpoints(run, directory)):
            continue
        successes = compute_successes(run, checkpoints, data)
        comparison = ["-", "-"]
        baseline = get_baseline_run(run)
        if baseline != run and (baseline_checkpoints := read_checkpoints(baseline, directory)):
            baseline_successes = compute_successes(baseline, baseline_checkpoints, data)
            count = min(len(successes), len(baseline_successes))
            differences = (successes[:count] - baseline_successes[:count]).mean(1)
            comparison = [f"{baseline.name}, {count} images", format_interval(differences, "+")]
        print_row(
            run.name,
            len(successes),
            f"{checkpoints[0]['gradient_count']:.0f}",
            format_number(statistics.median(checkpoint["seconds"] for checkpoint in checkpoints)),
            *(f"{rate:.0f}" for rate in successes.mean(0)),
            format_interval(successes.mean(1)),
            *comparison,
        )


def main():
    options = create_parser().parse_args()
    torch.set_num_threads(options.threads)
    raise_malloc_trim_threshold()
    data = load_data(options.data)
    runs = [Run(name) for name in options.runs]
    if not options.table_only:
        for start in range(0, options.count, options.call_size):
            for run in runs:
                extend_run(run, data, min(start + options.call_size, options.count), options.checkpoints)
    print_table(runs, data, options.checkpoints)


if __name__ == "__main__":
    main()
