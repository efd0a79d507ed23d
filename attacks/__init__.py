"""Adversarial attacks on torch tensors. This package depends only on torch."""

from attacks.algorithms.cascade import AutoAttack
from attacks.algorithms.fixed_budget.apgd import APGD
from attacks.algorithms.fixed_budget.fab import FAB
from attacks.algorithms.fixed_budget.maxmargin import MaxMargin
from attacks.algorithms.fixed_budget.pgd import FGSM, IFGM, PGD
from attacks.algorithms.fixed_budget.square import Square
from attacks.algorithms.fixed_budget.transfer import Transfer
from attacks.algorithms.minimum_norm.cw_l0 import CarliniWagnerL0
from attacks.algorithms.minimum_norm.cw_l2 import CarliniWagnerL2
from attacks.algorithms.minimum_norm.cw_linf import CarliniWagnerLinf
from attacks.algorithms.minimum_norm.deepfool import DeepFool
from attacks.algorithms.minimum_norm.ead import EAD
from attacks.algorithms.minimum_norm.epsilon_scan import FGS, IGS
from attacks.algorithms.minimum_norm.jsma import JSMA
from attacks.algorithms.minimum_norm.lbfgs import LBFGS
from attacks.algorithms.minimum_norm.minnorm import MinNorm
from attacks.algorithms.transfer_model import TransferModel
from attacks.base import Attack
from attacks.core.errors import InputError
from attacks.evaluation import Verdict, judge
from attacks.models.classifier import Classifier
from attacks.models.ensemble import Ensemble
from attacks.runtime.result import Result
from attacks.runtime.runner import solve

ATTACKS: dict[str, type[Attack]] = {
    attack.name: attack
    for attack in (
        MinNorm,
        CarliniWagnerL2,
        CarliniWagnerL0,
        CarliniWagnerLinf,
        EAD,
        MaxMargin,
        AutoAttack,
        APGD,
        FAB,
        Square,
        Transfer,
        PGD,
        IFGM,
        FGSM,
        FGS,
        IGS,
        JSMA,
        DeepFool,
        LBFGS,
    )
}

__all__ = [
    "APGD",
    "ATTACKS",
    "EAD",
    "FAB",
    "FGS",
    "FGSM",
    "IFGM",
    "IGS",
    "JSMA",
    "LBFGS",
    "PGD",
    "Attack",
    "AutoAttack",
    "CarliniWagnerL0",
    "CarliniWagnerL2",
    "CarliniWagnerLinf",
    "Classifier",
    "DeepFool",
    "Ensemble",
    "InputError",
    "MaxMargin",
    "MinNorm",
    "Result",
    "Square",
    "Transfer",
    "TransferModel",
    "Verdict",
    "judge",
    "solve",
]
