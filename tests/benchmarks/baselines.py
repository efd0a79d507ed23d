"""The attacks of the baseline libraries behind one interface. A library is imported only when its attack runs."""

import math
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from tests.benchmarks.measurement import measure_attack, time_call

# adv-lib imports this plotting client, which the benchmarks do not use.
sys.modules.setdefault("visdom", types.ModuleType("visdom"))

MIN_SPLIT_BATCH_SIZE = 8
_calibration_cache = {}
_measurement_cache = {}


class Calibration(NamedTuple):
    """The fastest batch size of a baseline, and the time of a short run at that size."""

    batch_size: int
    seconds_per_image: float


@dataclass
class Baseline:
    """An attack of another library.

    Attributes:
        name: The name of the library and of the attack.
        run_attack: Takes a problem and a step count, and returns images.
        calibration_step_count: The step count of the short runs that select the batch size. If it is None, all images
            form one batch.
    """

    name: str
    run_attack: Callable
    calibration_step_count: int | None = 10

    def calibrate_batch_size(self, problem):
        """Time the images of `problem` as 1, 2, 4 and 8 batches, and return the fastest `Calibration`."""
        key = (self.name, problem.name, len(problem))
        if key not in _calibration_cache:
            batch_sizes = {
                math.ceil(len(problem) / batch_count)
                for batch_count in (1, 2, 4, 8)
                if batch_count == 1 or len(problem) >= MIN_SPLIT_BATCH_SIZE * batch_count
            }
            self.run_attack(problem[:2], self.calibration_step_count)  # Warm-up.
            calibrations = [self._time_batch(problem[:batch_size]) for batch_size in batch_sizes]
            _calibration_cache[key] = min(calibrations, key=lambda calibration: calibration.seconds_per_image)
        return _calibration_cache[key]

    def _time_batch(self, batch):
        run_attack = partial(self.run_attack, batch, self.calibration_step_count)
        seconds = min(time_call(run_attack)[0] for _ in range(2))
        return Calibration(len(batch), seconds / len(batch))

    def measure(self, problem, step_count, kappa=0.0):
        """Measure the attack on `problem` at its fastest batch size."""
        batch_size = self.calibrate_batch_size(problem).batch_size if self.calibration_step_count else len(problem)
        batches = [problem[start : start + batch_size] for start in range(0, len(problem), batch_size)]

        def run_batches():
            return torch.cat([self.run_attack(batch, step_count) for batch in batches])

        return measure_attack(self.name, problem, run_batches, kappa)


def _create_foolbox_baseline(name, class_name, settings, **run_arguments):
    def run_attack(problem, step_count):
        import foolbox

        model = foolbox.PyTorchModel(problem.model, (0, 1), problem.images.device)
        criterion_class = foolbox.Misclassification if problem.targets is None else foolbox.TargetedMisclassification
        attack = getattr(foolbox.attacks, class_name)(steps=step_count, **settings)
        return attack.run(model, problem.images, criterion_class(problem.goal_classes), **run_arguments)

    return Baseline(f"foolbox {name}", run_attack)


def _create_adv_lib_baseline(name, function_name, step_count_parameter, **settings):
    def run_attack(problem, step_count):
        from adv_lib import attacks

        arguments = settings | {step_count_parameter: step_count, "targeted": problem.targets is not None}
        attack = getattr(attacks, function_name)
        return attack(problem.model, problem.images.clone(), problem.goal_classes, **arguments)

    return Baseline(f"adv-lib {name}", run_attack)


def _create_art_baseline(name, class_name, **settings):
    """ART does its own batching, and has no step count that would allow a short calibration run."""

    def run_attack(problem, _step_count):
        from art.attacks import evasion
        from art.estimators.classification import PyTorchClassifier

        class_count = problem.model(problem.images[:1]).shape[1]
        classifier = PyTorchClassifier(
            problem.model,
            torch.nn.CrossEntropyLoss(),
            tuple(problem.images.shape[1:]),
            class_count,
            clip_values=(0, 1),
            device_type="gpu" if problem.images.is_cuda else "cpu",
        )
        attack = getattr(evasion, class_name)(classifier, batch_size=len(problem), verbose=False, **settings)
        one_hot_targets = torch.eye(class_count)[problem.targets.cpu()]
        images = attack.generate(problem.images.cpu().numpy(), one_hot_targets.numpy())
        return torch.from_numpy(images).to(problem.images)

    return Baseline(f"ART {name}", run_attack, calibration_step_count=None)


def _create_torchattacks_baseline(class_name, epsilon, step_size):
    def run_attack(problem, step_count):
        import torchattacks

        attack = getattr(torchattacks, class_name)(problem.model, epsilon, step_size, step_count)
        if problem.targets is not None:
            attack.set_mode_targeted_by_label(quiet=True)
        return attack(problem.images, problem.goal_classes)

    return Baseline(f"torchattacks {class_name}", run_attack)


def create_equivalent_baselines(attack):
    """Return the baselines that implement the same published algorithm as `attack`, with its settings.

    torchattacks' C&W and ART's EAD are omitted, because they ignore kappa when they select the result.
    """
    if attack.name in ("cw_l2", "ead"):
        settings = {
            "binary_search_steps": attack.search_steps,
            "confidence": attack.kappa,
            "initial_const": attack.initial_c,
            "abort_early": attack.abort_early,
        }
        if attack.name == "ead":
            settings |= {"regularization": attack.beta, "initial_stepsize": attack.step_size}
            return [_create_foolbox_baseline("EAD", "EADAttack", settings)]
        return [
            _create_foolbox_baseline("C&W", "L2CarliniWagnerAttack", settings | {"stepsize": attack.step_size}),
            _create_adv_lib_baseline(
                "C&W", "carlini_wagner_l2", "max_iterations", learning_rate=attack.step_size, **settings
            ),
        ]
    if attack.name == "cw_linf":
        # adv-lib's `abort_early` stops the optimization for a constant that has succeeded. advsweep always does that,
        # so its own `abort_early`, which has another meaning, is not passed on.
        settings = {"learning_rate": attack.step_size}
        return [_create_adv_lib_baseline("C&W Linf", "carlini_wagner_linf", "max_iterations", **settings)]
    if attack.name == "cw_l0":
        return [_create_art_baseline("C&W L0", "CarliniL0Method", targeted=True)]
    if attack.name == "jsma":
        return [_create_art_baseline("JSMA", "SaliencyMapMethod", theta=1.0)]
    if attack.name == "transfer" and attack.method == "mi":
        return [_create_torchattacks_baseline("MIFGSM", attack.epsilon, attack.step_size)]
    step_size = attack.get_row_parameters()["step_size"]
    return [
        _create_torchattacks_baseline("PGD", attack.epsilon, step_size),
        _create_foolbox_baseline("PGD", "LinfPGD", {"abs_stepsize": step_size}, epsilon=attack.epsilon),
    ]


def measure_equivalent_baseline(problem, attack, baseline_name):
    """Measure one of `create_equivalent_baselines(attack)`. Results are cached, because benchmarks share long runs."""
    key = (problem.name, len(problem), attack, baseline_name)
    if key not in _measurement_cache:
        (baseline,) = (baseline for baseline in create_equivalent_baselines(attack) if baseline.name == baseline_name)
        _measurement_cache[key] = baseline.measure(problem, attack.steps, attack.required_margin)
    return _measurement_cache[key]


def create_minimum_norm_baselines(norm, targeted):
    """Return the minimum-norm attacks of adv-lib that support `norm` and the goal."""
    norm_order = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}[norm]
    # FMN's authors use a larger step size for Linf.
    fmn_settings = {"α_init": 10 if norm == "linf" else 1}  # noqa: RUF001
    baselines = [_create_adv_lib_baseline("FMN", "fmn", "steps", norm=norm_order, **fmn_settings)]
    if norm == "l2":
        baselines.append(_create_adv_lib_baseline("DDN", "ddn", "steps", levels=None))
        baselines.append(_create_adv_lib_baseline("PDGD", "pdgd", "num_steps"))
    else:
        baselines.append(_create_adv_lib_baseline("PDPGD", "pdpgd", "num_steps", norm=norm_order))
    if norm in ("l1", "l2"):
        # ALMA's authors use a larger initial perturbation for L1.
        alma_settings = {"distance": norm, "init_lr_distance": 0.5 if norm == "l1" else 0.1}
        baselines.append(_create_adv_lib_baseline("ALMA", "alma", "num_steps", **alma_settings))
    if norm == "l0" and not targeted:
        baselines.append(_create_adv_lib_baseline("sigma-zero", "sigma_zero", "num_steps"))
    return baselines
