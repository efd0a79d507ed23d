"""AutoAttack, by Croce and Hein (arXiv:2003.01690): a sequence of attacks, each on the rows that remain."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from attacks.algorithms.fixed_budget.apgd import APGD
from attacks.algorithms.fixed_budget.fab import FAB
from attacks.algorithms.fixed_budget.runs import MultiRunAttack, RunSequence, define_eot_samples_setting
from attacks.algorithms.fixed_budget.square import Square
from attacks.base import AttackCost
from attacks.core.settings import define_setting


@dataclass(frozen=True, kw_only=True)
class AutoAttack(MultiRunAttack):
    """Croce and Hein (2020): APGD on the cross-entropy, targeted APGD, targeted FAB and Square, in that order.

    The `rand` version, for randomized defences, is APGD on the cross-entropy and then on DLR. Each row stores the
    `stage` that found its example. Unlike the authors' code, a row leaves a run at its first success.
    """

    name: ClassVar[str] = "autoattack"

    version: Literal["standard", "rand"] = define_setting("standard", doc="`standard` or `rand`")
    eot_samples: int = define_eot_samples_setting()

    def create_stages(self) -> dict[str, MultiRunAttack]:
        """Return the attacks in order, by stage name."""
        if self.version == "rand":
            return {"apgd-ce": APGD(norm=self.norm), "apgd-dlr": APGD(norm=self.norm, loss="dlr")}
        is_l1 = self.norm == "l1"
        return {
            "apgd-ce": APGD(norm=self.norm, restarts=5 if is_l1 else 1),
            "apgd-t": APGD(norm=self.norm, loss="targeted_dlr", target_count=5 if is_l1 else 9),
            "fab-t": FAB(norm=self.norm),
            "square": Square(norm=self.norm),
        }

    def get_stage_names(self) -> tuple[str, ...]:
        return ("clean", *self.create_stages())

    def estimate_step_count(self) -> int:
        return self.estimate_cost().step_count

    def estimate_cost(self) -> AttackCost:
        costs = [stage.estimate_cost() for stage in self.create_stages().values()]
        return AttackCost(
            step_count=sum(cost.step_count for cost in costs),
            forward_pass_count=sum(cost.forward_pass_count for cost in costs),
            backward_pass_count=sum(cost.backward_pass_count for cost in costs),
        )

    def run_sequence(self, sequence: RunSequence) -> None:
        for stage_index, stage in enumerate(self.create_stages().values(), 1):
            sequence.stage_index = stage_index
            stage.run_sequence(sequence)
