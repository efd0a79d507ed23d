"""Running solver steps eagerly or as a CUDA graph. On a GPU, kernel launches dominate the time of a small model."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attacks.core.records import are_records_close
from attacks.core.state import RowState
from attacks.runtime.fused_update import FusedUpdate
from attacks.runtime.solver import Solver

logger = logging.getLogger(__name__)

# Takes a function that updates static tensors in place, and returns one that replays its operations without Python.
GraphCapturer = Callable[[Callable[[], None]], Callable[[], None]]

# A capture costs several steps, so a solver first runs this many eagerly.
_EAGER_STEP_COUNT = 20
# If the host queues a step in a smaller fraction of its duration, the device is never idle and a graph saves nothing.
_MIN_LAUNCH_FRACTION = 0.5


class StepExecutor[State: RowState[Any]](Protocol):
    """Applies a step function repeatedly."""

    def run_steps(self, state: State, step_count: int) -> State:
        """Return `state` after `step_count` steps, or after fewer if every row is done."""


def create_step_executor[State: RowState[Any]](
    run_step: Callable[[Solver[State], State], State], solver: Solver[State], rows: RowState[Any]
) -> StepExecutor[State]:
    """Return the fastest executor of `run_step(solver, state)` on the device of `rows`."""
    capture_graph = create_graph_capturer(rows.row_indices.device)
    if capture_graph is None:
        return EagerExecutor(partial(run_step, solver))
    return CudaGraphExecutor(run_step, FusedUpdate(solver, rows), capture_graph)


class EagerExecutor[State: RowState[Any]]:
    """Calls the step function."""

    def __init__(self, run_step: Callable[[State], State]) -> None:
        self._run_step = run_step

    def run_steps(self, state: State, step_count: int) -> State:
        """Return `state` after `step_count` steps."""
        for _ in range(step_count):
            state = self._run_step(state)
        return state


def create_graph_capturer(device: torch.device) -> GraphCapturer | None:
    """Return a function that captures a CUDA graph on `device`, or None if it is not a CUDA device."""
    if device.type != "cuda":
        return None

    def capture_graph(update_in_place: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        # The outer context restores the caller's stream even if the capture fails.
        with torch.cuda.device(device), torch.cuda.stream(stream):
            # Libraries allocate workspaces at their first call on a stream, which is not allowed during a capture.
            update_in_place()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                update_in_place()
        torch.cuda.current_stream(device).wait_stream(stream)
        return graph.replay

    return capture_graph


class CaptureChecker(TorchDispatchMode):
    """Records the operations that a graph cannot contain: host synchronization, random sampling and device copies."""

    _UNCAPTURABLE_TAGS = frozenset(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
    )

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.uncapturable_operations: set[str] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if self._prevents_capture(operation, args, result):
            self.uncapturable_operations.add(str(operation))
        return result

    def _prevents_capture(self, operation: Any, args: Any, result: Any) -> bool:
        if operation is torch.ops.aten._to_copy.default:
            return bool(result.device != args[0].device)
        if operation is torch.ops.aten.copy_.default:
            return bool(args[0].device != args[1].device)
        if operation is torch.ops.aten.index_put_.default:
            # A mask synchronizes unless the value is one number, for which torch calls `masked_fill_`.
            return _has_dynamic_index(args[1], result.device) and not (args[2].numel() == 1 and args[2].is_cpu)
        if operation is torch.ops.aten.lift_fresh.default:
            # This is `torch.tensor(values, device=...)`, which copies from the host.
            return not result.is_cpu
        if operation is torch.ops.aten.index.Tensor:
            # It is tagged because of masks. Integer indices on the device give a static shape.
            return _has_dynamic_index(args[1], result.device)
        # Attention is tagged because of its dropout, which is disabled.
        return bool(self._UNCAPTURABLE_TAGS.intersection(operation.tags)) and "attention" not in str(operation)


def _has_dynamic_index(indices: list[torch.Tensor | None], device: torch.device) -> bool:
    return any(
        index.dtype in (torch.bool, torch.uint8) or index.device != device for index in indices if index is not None
    )


class CudaGraphExecutor[State: RowState[Any]]:
    """Replays a captured step where kernel launches limit its speed, and otherwise runs it eagerly.

    A graph has a fixed batch size. Smaller batches are padded with finished rows, and the step is captured again when
    half of the rows would be padding.
    """

    def __init__(
        self, run_step: Callable[[Solver[State], State], State], update: FusedUpdate, capture_graph: GraphCapturer
    ) -> None:
        self.update = update
        self._run_step = partial(run_step, update.solver)
        self._run_reference_step = partial(run_step, update.original_solver)
        self._capture_graph = capture_graph
        self._eager_step_count = 0
        self._is_launch_bound = True
        self._has_capture_failed = False
        self._static_state: State | None = None
        self._replay_graph: Callable[[], None] = lambda: None

    @property
    def is_replaying(self) -> bool:
        """Whether the last block of steps was replayed from a graph."""
        return self._static_state is not None

    def run_steps(self, state: State, step_count: int) -> State:
        """Return `state` after `step_count` steps, or after fewer if every row is done."""
        capacity = 0 if self._static_state is None else len(self._static_state)
        has_suitable_graph = capacity // 2 < len(state) <= capacity
        if not (has_suitable_graph or self._has_capture_failed or self._eager_step_count < _EAGER_STEP_COUNT):
            if self._is_launch_bound:
                self._has_capture_failed = not self._try_capture(state)
            else:
                logger.debug("Running steps eagerly: %d rows keep the device busy without a CUDA graph", len(state))
        self.update.record_row_steps(step_count * len(state))
        if self._static_state is None:
            return self._run_eager_steps(state, step_count)
        _copy_rows(self._static_state, state)
        for _ in range(step_count):
            self._replay_graph()
        return self._static_state[: len(state)].clone()

    def _run_eager_steps(self, state: State, step_count: int) -> State:
        """Synchronize between steps. That costs little beside an eager step, and measures its launch time."""
        for _ in range(step_count):
            start_time = time.perf_counter()
            state = self._run_step(state)
            self._eager_step_count += 1
            launch_seconds = time.perf_counter() - start_time
            is_finished = bool(state.outcome.is_done.all())
            self._is_launch_bound = launch_seconds >= _MIN_LAUNCH_FRACTION * (time.perf_counter() - start_time)
            if is_finished:
                break
        return state

    def _try_capture(self, state: State) -> bool:
        """Capture a step, and return whether its replay matches the eager step without a compiled update."""
        self._release_graph()
        with CaptureChecker() as checker:
            expected_state = self._run_reference_step(state)
        if checker.uncapturable_operations:
            logger.info(
                "Running steps eagerly: a CUDA graph cannot contain %s", sorted(checker.uncapturable_operations)
            )
            return False
        static_state = state.clone()
        try:
            self._replay_graph = self._capture_graph(partial(_update_in_place, self._run_step, static_state))
            _copy_rows(static_state, state)
            self._replay_graph()
        except Exception as error:
            # The eager step has just succeeded, so the error is specific to the capture.
            logger.warning("Running steps eagerly: the CUDA graph capture failed with %r", error)
        else:
            if are_records_close(static_state, expected_state):
                self._static_state = static_state
                return True
            logger.warning("Running steps eagerly: the replayed CUDA graph differs from the eager step")
        self._release_graph()
        return False

    def _release_graph(self) -> None:
        """Free the graph's memory, which includes the activations of a whole batch."""
        self._static_state = None
        self._replay_graph = lambda: None


def _update_in_place[State: RowState[Any]](run_step: Callable[[State], State], state: State) -> None:
    static_tensors = state.get_tensors()
    static_addresses = {tensor.untyped_storage().data_ptr() for tensor in static_tensors}
    # A new value may be the old value of another field, which must be copied before any is overwritten.
    updates = [
        (static, new.clone() if new.untyped_storage().data_ptr() in static_addresses else new)
        for static, new in zip(static_tensors, run_step(state).get_tensors(), strict=True)
        if new is not static
    ]
    for static, new in updates:
        static.copy_(new)


def _copy_rows(destination: RowState[Any], source: RowState[Any]) -> None:
    """Copy `source` into the first rows of `destination`, and mark the remaining rows as done."""
    for destination_tensor, source_tensor in zip(destination.get_tensors(), source.get_tensors(), strict=True):
        destination_tensor[: len(source)].copy_(source_tensor)
    destination.outcome.is_done[len(source) :] = True
