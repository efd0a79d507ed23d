"""Fusing a solver's `update_state` with torch.compile, where the planned work amortizes the compile time."""

import copy
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attacks.core.records import are_records_close
from attacks.core.state import RowState
from attacks.models.timing import measure_seconds

logger = logging.getLogger(__name__)

Update = Callable[[Any, Tensor, Tensor], Any]

# The assumed duration of one compilation, and the fraction of the eager update's time that fusion saves.
_COMPILE_SECONDS = 30.0
_SAVED_FRACTION = 0.6
_COMPILE_BACKEND = "inductor"
# Solvers of one class share a code object, and each combination of settings needs its own entry in its cache.
_RECOMPILE_LIMIT = 64

_work_plan: ContextVar[tuple[object, float]] = ContextVar("work_plan", default=(None, 0.0))


@contextmanager
def use_work_plan(solver: object, row_step_count: float) -> Iterator[None]:
    """Declare the number of rows times steps that this process is expected to run with `solver` or its equivalents."""
    token = _work_plan.set((solver, row_step_count))
    try:
        yield
    finally:
        _work_plan.reset(token)


@dataclass
class _UpdateHistory:
    """What this process knows about one kind of update. `seconds_per_row` is the eager time at `timed_row_count`."""

    row_step_count: int = 0
    timed_row_count: int = 0
    seconds_per_row: float = 0.0
    is_compiled: bool = False
    has_failed: bool = False


_histories: defaultdict[Hashable, _UpdateHistory] = defaultdict(_UpdateHistory)


class FusedUpdate:
    """Replaces the `update_state` of a solver. Its second call decides whether to compile, and checks the result.

    Attributes:
        original_solver: The solver with its eager update.
        solver: A copy whose `update_state` is this object.
    """

    def __init__(self, solver: Any, rows: RowState[Any]) -> None:
        self._eager_update: Update = solver.update_state
        self._name = type(solver).__name__
        images = rows.inputs.clean_images
        settings = solver.batch_key if hasattr(solver, "batch_key") else repr(solver)
        # torch compiles separately for each value of its TF32 flag.
        self._key = (
            settings,
            rows.inputs.image_shape,
            images.dtype,
            images.device,
            torch.backends.cuda.matmul.fp32_precision,
        )
        self._history = _UpdateHistory()
        planned_solver, planned_row_step_count = _work_plan.get()
        self._planned_row_step_count = planned_row_step_count if planned_solver is solver else 0
        self._compiled_update: Update | None = None
        self._call_count = 0
        self.original_solver = solver
        self.solver = copy.copy(solver)
        object.__setattr__(self.solver, "update_state", self)

    @property
    def is_compiled(self) -> bool:
        """Whether calls use the compiled update."""
        return self._compiled_update is not None

    def record_row_steps(self, row_step_count: int) -> None:
        """Count completed work. Without a plan, as much work again is expected."""
        self._history.row_step_count += row_step_count

    def __call__(self, state: RowState[Any], logits: Tensor, gradient: Tensor) -> Any:
        self._call_count += 1
        if self._call_count == 1:
            self._history = _histories[self._key, logits.shape[1]]
        # torch.compile specializes on a dimension of size 1.
        if len(state) == 1 or self._history.has_failed:
            return self._eager_update(state, logits, gradient)
        try:
            if self._may_compile(logits) and self._is_compilation_amortized(state, logits, gradient):
                self._compile(state, logits, gradient)
            if self._compiled_update:
                with torch.compiler.set_stance("fail_on_recompile"):
                    return _call_with_dynamic_batch(self._compiled_update, state, logits, gradient)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # An error in the update itself recurs below.
            logger.warning("Running the update of %s eagerly: torch.compile failed with %r", self._name, error)
            self._history.has_failed = True
            self._compiled_update = None
        return self._eager_update(state, logits, gradient)

    def _may_compile(self, logits: Tensor) -> bool:
        """The first call loads kernels, so its time is not representative. A graph capture allows no timing."""
        return self._call_count == 2 and not (logits.is_cuda and torch.cuda.is_current_stream_capturing())

    def _is_compilation_amortized(self, state: RowState[Any], logits: Tensor, gradient: Tensor) -> bool:
        history = self._history
        if history.is_compiled:
            return True
        if len(state) > history.timed_row_count:
            seconds = measure_seconds(lambda: self._eager_update(state, logits, gradient), logits.device)
            history.seconds_per_row = seconds / len(state)
            history.timed_row_count = len(state)
        row_step_count = self._planned_row_step_count or history.row_step_count
        saved_seconds = _SAVED_FRACTION * history.seconds_per_row * row_step_count
        if saved_seconds < _COMPILE_SECONDS:
            logger.debug("Running the update of %s eagerly: compiling would save %.1f s", self._name, saved_seconds)
        return saved_seconds >= _COMPILE_SECONDS

    def _compile(self, state: RowState[Any], logits: Tensor, gradient: Tensor) -> None:
        """Compile, or find the code in torch's cache, and use it if it reproduces the eager update."""
        start_time = time.perf_counter()
        compiled_update = torch.compile(self._eager_update, fullgraph=True, backend=_COMPILE_BACKEND)
        # The settings are constants, and only the batch size varies.
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT, automatic_dynamic_shapes=False):
            actual_state = _call_with_dynamic_batch(compiled_update, state, logits, gradient)
        if not are_records_close(actual_state, self._eager_update(state, logits, gradient)):
            logger.warning("Running the update of %s eagerly: the compiled result differs from it", self._name)
            self._history.has_failed = True
            return
        if not self._history.is_compiled:
            logger.info("Compiled the update of %s in %.1f s", self._name, time.perf_counter() - start_time)
        self._history.is_compiled = True
        self._compiled_update = compiled_update


def _call_with_dynamic_batch(update: Update, state: RowState[Any], logits: Tensor, gradient: Tensor) -> Any:
    """Pass distinct, contiguous tensors, because torch.compile specializes on their identities and strides."""
    original_tensors = {}

    def prepare_tensor(tensor: Tensor, row_dimension: int = 0) -> Tensor:
        argument = tensor.detach().contiguous()
        torch._dynamo.maybe_mark_dynamic(argument, row_dimension)
        original_tensors[id(argument)] = tensor
        return argument

    # A query with several losses has its rows in the second dimension of the gradient.
    arguments = (state.map_tensors(prepare_tensor), prepare_tensor(logits), prepare_tensor(gradient, gradient.ndim - 2))
    return update(*arguments).map_tensors(lambda tensor: original_tensors.get(id(tensor), tensor))
