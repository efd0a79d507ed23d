"""Interrupting a model that hangs. A watchdog thread measures each pass, so a pass only has to record its start."""

import ctypes
import logging
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from attacks.core.errors import InputError

logger = logging.getLogger(__name__)

# Without a `timeout`, a call is interrupted after this time without progress.
STALL_TIMEOUT_SECONDS = 300.0
_POLL_INTERVAL_SECONDS = 0.1
# The time in which a call must react to the interrupt.
_GRACE_SECONDS = 3.0
_DEBUGGER_MODULES = ("bdb", "pdb", "pydevd", "_pydevd_bundle.pydevd_frame")


class ModelTimeoutError(InputError):
    """One call of a model exceeded its timeout."""


class _Interrupt(BaseException):
    """Raised inside the model. It is not an `Exception`, so that no fallback or retry loop catches it."""


@dataclass
class _Call:
    """A running call.

    Attributes:
        elapsed_seconds: The sum of the poll intervals, which excludes the time in which the process was suspended.
        layer_frame: The innermost `forward` at the previous poll. Its `id` alone could be reused by a later frame.
    """

    description: str
    timeout_seconds: float | None
    elapsed_seconds: float = 0.0
    layer_frame: FrameType | None = None

    def record_poll(self, frame: FrameType) -> None:
        """Update the elapsed time, given the innermost `frame` of the call."""
        frames = [caller for caller, _ in traceback.walk_stack(frame)]
        module_names = [caller.f_globals.get("__name__") for caller in frames]
        if any(name in _DEBUGGER_MODULES for name in module_names):
            return
        layer_frame = next((caller for caller in frames if caller.f_code.co_name == "forward"), None)
        # The autograd engine runs its layers without Python frames.
        is_progressing = layer_frame is not self.layer_frame or module_names[0] == "torch.autograd.graph"
        self.layer_frame = layer_frame
        if is_progressing and self.timeout_seconds is None:
            self.elapsed_seconds = 0.0
        self.elapsed_seconds += _POLL_INTERVAL_SECONDS


class _Watchdog(threading.Thread):
    """Monitors the calls of the thread that creates it."""

    def __init__(self) -> None:
        super().__init__(name="advsweep-model-watchdog", daemon=True)
        self.target_id = threading.get_ident()
        # Only a signal interrupts a blocking call, and Python handles signals only in the main thread.
        self.uses_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGALRM")
        self.stop_event = threading.Event()
        self.current_call: _Call | None = None
        self.last_timeout_seconds: float | None = None
        self.error_message = ""
        self.is_signal_pending = False

    def run(self) -> None:
        while not self.stop_event.wait(_POLL_INTERVAL_SECONDS):
            if (call := self.current_call) and self._is_expired(call):
                self._interrupt_call()
                if not self.stop_event.wait(_GRACE_SECONDS):
                    _unresponsive_callback(self.error_message)
                return

    def _is_expired(self, call: _Call) -> bool:
        frame = sys._current_frames()[self.target_id]
        call.record_poll(frame)
        timeout_seconds = call.timeout_seconds or STALL_TIMEOUT_SECONDS
        if call.elapsed_seconds <= timeout_seconds:
            return False
        self.error_message = (
            f"{call.description} timed out: it did not return within {timeout_seconds:g} s, and was at"
            f" {frame.f_code.co_filename}, line {frame.f_lineno}. If it needs more time, increase `timeout` in the"
            " model's config entry or in attacks.Classifier"
        )
        return True

    def _interrupt_call(self) -> None:
        if self.uses_signal:
            self.is_signal_pending = True
            signal.pthread_kill(self.target_id, signal.SIGALRM)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.target_id), ctypes.py_object(_Interrupt))


class _ThreadState(threading.local):
    watchdog: _Watchdog | None = None


def _log_unresponsive_call(message: str) -> None:
    logger.error("%s. It does not react to the interrupt, so the process must be terminated.", message)


_thread_state = _ThreadState()
_unresponsive_callback: Callable[[str], object] = _log_unresponsive_call


def set_unresponsive_callback(callback: Callable[[str], object]) -> None:
    """Set the function that receives the error message, in the watchdog thread, if a call ignores the interrupt.

    Native code ignores it, and so does a blocking call outside the main thread. By default the message is logged.
    """
    global _unresponsive_callback
    _unresponsive_callback = callback


@contextmanager
def enforce_timeouts() -> Iterator[None]:
    """Interrupt any `call_with_timeout` in the block that exceeds its timeout.

    Raises:
        ModelTimeoutError: A call was interrupted. Only the outermost block raises this type.
    """
    if _thread_state.watchdog:
        yield
        return
    watchdog = _Watchdog()
    try:
        with ExitStack() as stack:
            if watchdog.uses_signal:
                stack.enter_context(_handle_alarm_signal(watchdog))
            watchdog.start()
            stack.callback(watchdog.join)
            stack.callback(watchdog.stop_event.set)
            stack.callback(setattr, _thread_state, "watchdog", None)
            _thread_state.watchdog = watchdog
            yield
    except _Interrupt:
        raise ModelTimeoutError(watchdog.error_message) from None


def call_with_timeout[Value](function: Callable[[], Value], description: str, timeout_seconds: float | None) -> Value:
    """Return `function()`. The timeout applies only inside `enforce_timeouts`, and the outermost call determines it.

    Args:
        function: Runs user code.
        description: Names it in the error message.
        timeout_seconds: Limits the whole call. None limits only the time in one layer, to `STALL_TIMEOUT_SECONDS`.
    """
    watchdog = _thread_state.watchdog
    if watchdog is None or watchdog.current_call:
        return function()
    watchdog.last_timeout_seconds = timeout_seconds
    watchdog.current_call = _Call(description, timeout_seconds)
    try:
        return function()
    finally:
        watchdog.current_call = None


def get_last_timeout() -> float | None:
    """Return the timeout of this thread's most recent call, which a backward pass shares with its forward pass."""
    return _thread_state.watchdog.last_timeout_seconds if _thread_state.watchdog else None


@contextmanager
def _handle_alarm_signal(watchdog: _Watchdog) -> Iterator[None]:
    """Raise `_Interrupt` for the signal of `watchdog`. The signal of any other timer keeps its effect."""

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if watchdog.is_signal_pending:
            watchdog.is_signal_pending = False
            raise _Interrupt
        if callable(previous_handler):
            previous_handler(signal_number, frame)
        elif previous_handler != signal.SIG_IGN:
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)

    previous_handler: Any = signal.getsignal(signal.SIGALRM) or signal.SIG_DFL
    signal.signal(signal.SIGALRM, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
