"""Compare advsweep with baseline libraries, using equal thread counts and one evaluator. Prints Markdown tables.

The baselines require foolbox, scikit-learn, and
`pip install --no-deps adv-lib torchattacks pyautoattack adversarial-robustness-toolbox`.
"""

import argparse
import platform

import torch

from attacks.runtime.runner import raise_malloc_trim_threshold
from tests.benchmarks import commands, comparisons, curve, estimates, gpu, robustness

BENCHMARKS = {
    "curve": curve.benchmark_curve,
    "robustness": robustness.benchmark_robustness,
    "minnorm": comparisons.benchmark_minnorm,
    "published": comparisons.benchmark_published_attacks,
    "sparse": comparisons.benchmark_sparse_attacks,
    "pgd": comparisons.benchmark_pgd,
    "step": comparisons.benchmark_step_overhead,
    "commands": commands.benchmark_commands,
    "estimates": estimates.benchmark_estimates,
}


def create_parser():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument(
        "benchmarks", nargs="*", metavar="BENCHMARK", help=f"any of {', '.join(BENCHMARKS)} (default: all), or only gpu"
    )
    parser.add_argument("--count", type=int, help="the number of images (default: depends on the benchmark)")
    parser.add_argument("--start", type=int, default=500, help="the index of the first image")
    parser.add_argument(
        "--model", default="mnist-cw-a", help="for `published` and `sparse`: a bundled model or the path of a config"
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=["mnist-cw-a", "mnist-madry-robust"],
        help="for `minnorm`, `pgd` and `step`: bundled models or paths of configs",
    )
    parser.add_argument("--norms", nargs="+", default=["l0", "l1", "l2", "linf"], help="the norms for `minnorm`")
    parser.add_argument("--goals", nargs="+", default=["targeted", "untargeted"], help="the goals for `minnorm`")
    parser.add_argument("--cases", nargs="+", metavar="MODEL:NORM:EPSILON", help="the workloads for `robustness`")
    parser.add_argument(
        "--attacks",
        nargs="+",
        default=robustness.CASCADE_NAMES,
        choices=robustness.CASCADE_NAMES + robustness.STAGE_NAMES,
        help="the attacks for `robustness`",
    )
    parser.add_argument("--effort", type=float, default=1, help="for `robustness`: the effort of maxmargin")
    parser.add_argument("--seed", type=int, default=0, help="for `robustness`: the seed of pyautoattack")
    parser.add_argument("--checkpoints", help="for `robustness`: a directory that keeps pyautoattack's results")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda for `gpu`, otherwise cpu")
    parser.add_argument("--checks", nargs="+", choices=gpu.CHECKS, help="for `gpu`: the rows to measure")
    parser.add_argument(
        "--workloads", nargs="+", choices=comparisons.WORKLOAD_NAMES, help="for `published` and `sparse`: the rows"
    )
    parser.add_argument("--steps", type=int, help="for `published`: the steps per value of c (default: 1,000)")
    parser.add_argument("--tiny", action="store_true", help="for `gpu`: use a minimal size, as a smoke test")
    parser.add_argument("--threads", type=int, default=2, help="the number of torch threads")
    parser.add_argument("--alone", action="store_true", help="omit the baseline libraries, `commands` and `estimates`")
    return parser


def main():
    parser = create_parser()
    options = parser.parse_args()
    if options.benchmarks == ["gpu"]:
        raise SystemExit(gpu.run_gpu_check(options.device or "cuda", options.tiny, options.checks))
    options.device = options.device or "cpu"
    for name in options.benchmarks:
        if name not in BENCHMARKS:
            parser.error(f"unknown benchmark {name!r}: expected any of {', '.join(BENCHMARKS)}, or only gpu")
    default_names = [name for name in BENCHMARKS if not (options.alone and name in ("commands", "estimates"))]

    torch.set_num_threads(options.threads)
    # The baselines run with the same allocator settings and floating-point precision as advsweep.
    raise_malloc_trim_threshold()
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    device_name = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine()
    print(f"torch {torch.__version__}, {device_name}, {options.threads} threads, images from index {options.start}")
    for name in options.benchmarks or default_names:
        print(f"\n{BENCHMARKS[name].__doc__}")
        BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
