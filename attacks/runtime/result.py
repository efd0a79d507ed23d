"""The result of an attack."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Result:
    """The result of an attack. Every tensor except `images` has shape (row_count,), and each list has that length.

    Attributes:
        images: The examples, with the shape of the input. A row without `has_image` holds the clean image.
        has_image: True for a success, and for a failure of a fixed-budget attack.
        success: Whether the evaluator confirmed the goal, with a margin of at least kappa.
        skipped: Whether the target equals the label.
        error: Whether the model returned non-finite logits or gradients.
        clean_margin: The margin of the clean image.
        margin: The margin of the example. It and the four distances are NaN without `has_image`.
        c: The constant of the best example, or else the last one tried. NaN for an attack without one.
        gradient_vanished: Whether the attack failed because its gradient vanished, which does not imply robustness.
        l0: The number of perturbed pixels, each counted once for all its channels.
        l1: The L1 norm of the perturbation.
        l2: The L2 norm of the perturbation.
        linf: The Linf norm of the perturbation.
        forward_passes: The images that the attack passed through the model, excluding validation and evaluation.
        backward_passes: The gradients that the attack computed.
        stage: For a success of an attack with several stages, the stage that found it. Otherwise None.
        precision: The precision of the search that gave the row's result: `float32`, `tf32`, `float16`, `bfloat16`, or
            `float64` for such images. The evaluator always has full precision.
    """

    images: Tensor
    has_image: Tensor
    success: Tensor
    skipped: Tensor
    error: Tensor
    clean_margin: Tensor
    margin: Tensor
    c: Tensor
    gradient_vanished: Tensor
    l0: Tensor
    l1: Tensor
    l2: Tensor
    linf: Tensor
    forward_passes: Tensor
    backward_passes: Tensor
    stage: list[str | None]
    precision: list[str]

    @property
    def status(self) -> list[str]:
        """`success`, `skipped`, `error` or `failed` for each row."""
        statuses = ["failed"] * len(self.success)
        for status, row_mask in {"success": self.success, "skipped": self.skipped, "error": self.error}.items():
            for index in row_mask.nonzero()[:, 0].tolist():
                statuses[index] = status
        return statuses
