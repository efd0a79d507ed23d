"""The next step for each kind of finding. It names only other attacks, and settings that the cell's attack has."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

_BPDA_ADVICE = "If a step of the model is not differentiable, use BPDA as in docs/adaptive-attacks.md."
# Their losses do not saturate, so another gradient attack would not find a gradient where these find none.
_SATURATION_FREE_ATTACKS = ("maxmargin", "minnorm")
_SQUARE_NORMS = ("linf", "l2")
_EFFORT_SETTINGS = ("effort", "steps", "restarts", "queries")


@dataclass(frozen=True)
class _Advice:
    """The parts of a next step, in order.

    Attributes:
        explanation: What the finding means.
        increase, decrease: The settings to change, if the attack has them.
        suggests_stronger_attack: Suggest the strongest gradient attack for the cell's problem.
        suggests_gradient_free_attack: Suggest `square`.
        conclusion: What to do otherwise.
    """

    explanation: str
    increase: Sequence[str] = ()
    decrease: Sequence[str] = ()
    suggests_stronger_attack: bool = False
    suggests_gradient_free_attack: bool = False
    conclusion: str = ""


# The keys are the public values of `kind`, in output order.
_ADVICE_BY_KIND = {
    "vanished gradients": _Advice(
        "This is not evidence of robustness.",
        suggests_stronger_attack=True,
        suggests_gradient_free_attack=True,
        conclusion=_BPDA_ADVICE,
    ),
    "a gradient-free attack beats the gradient attacks": _Advice(
        "The gradients may be masked. Report the worst case.",
        increase=("queries",),
        conclusion="See docs/adaptive-attacks.md for BPDA and EOT.",
    ),
    "an unbounded attack does not reach 0%": _Advice(
        "Unless the model predicts only one class, the attack has failed, so its results at smaller budgets are not"
        " evidence of robustness.",
        increase=_EFFORT_SETTINGS,
        suggests_stronger_attack=True,
        suggests_gradient_free_attack=True,
        conclusion=_BPDA_ADVICE,
    ),
    "transfer beats white-box": _Advice(
        "The attack is weak on this model, whose gradients may be uninformative. Use the higher rate.",
        suggests_stronger_attack=True,
        suggests_gradient_free_attack=True,
        conclusion=_BPDA_ADVICE,
    ),
    "success falls as epsilon grows": _Advice(
        "A larger budget contains the smaller one.", increase=_EFFORT_SETTINGS, suggests_stronger_attack=True
    ),
    "search on c at its upper bound": _Advice(
        "The search range is too small.", increase=("initial_c", "search_steps", "largest_c")
    ),
    "search on c at its lower bound": _Advice(
        "The distances may be overestimated.", increase=("search_steps",), decrease=("initial_c",)
    ),
    "kappa out of reach": _Advice("These failures lower the transfer rate.", increase=("steps",), decrease=("kappa",)),
    "no example found": _Advice(
        "A failed search does not prove robustness.",
        increase=(*_EFFORT_SETTINGS, "largest_epsilon"),
        suggests_stronger_attack=True,
        suggests_gradient_free_attack=True,
    ),
    "success does not hold": _Advice(
        "The attack overfitted a randomized model.",
        increase=("eot_samples",),
        conclusion="See docs/adaptive-attacks.md for EOT, which averages new random samples at each step.",
    ),
    "defence not attacked": _Advice(
        "Before claiming robustness, add the victim to sources.",
        suggests_stronger_attack=True,
        conclusion=_BPDA_ADVICE,
    ),
    "errors": _Advice(
        "These rows are excluded from the rates. Check the model's divisions, square roots and logarithms."
    ),
}
FINDING_KINDS = list(_ADVICE_BY_KIND)


def create_next_step(kind: str, cell: Mapping[Any, Any]) -> str:
    """Return the advice for a finding of `kind` in `cell`, which is a row of `Results.cells`."""
    return f"{_ADVICE_BY_KIND[kind].explanation} {suggest_actions(kind, cell)}".rstrip()


def suggest_actions(kind: str, cell: Mapping[Any, Any]) -> str:
    """Return the result of `create_next_step` without its explanation."""
    advice = _ADVICE_BY_KIND[kind]
    settings = json.loads(cell["settings"])
    sentences = []
    for verb, names in (("Increase", advice.increase), ("Decrease", advice.decrease)):
        if available_names := [name for name in names if name in settings]:
            sentences.append(f"{verb} {' or '.join(available_names)}.")
    if advice.suggests_stronger_attack and cell["attack"] not in _SATURATION_FREE_ATTACKS:
        sentences.append(f"Attack with {'minnorm' if pd.isna(cell['epsilon']) else 'maxmargin'}.")
    is_square_applicable = cell["norm"] in _SQUARE_NORMS and cell["attack"] not in ("square", "autoattack")
    if advice.suggests_gradient_free_attack and is_square_applicable:
        sentences.append("Try square, which needs no gradient.")
    return " ".join([*sentences, advice.conclusion]).rstrip()
