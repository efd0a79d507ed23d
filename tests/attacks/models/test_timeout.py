"""A model that hangs is interrupted and reported."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from torch import nn

from attacks import PGD, Classifier, judge
from attacks.models import timeout
from attacks.models.timeout import ModelTimeoutError
from tests.linear_models import create_center_batch, create_linear_model
from tests.model_forms import Wrapper


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(timeout, "_POLL_INTERVAL_SECONDS", 0.01)


def retry_forever(*arguments):
    while True:
        with suppress(Exception):
            time.sleep(0.001)


def hang_in_backward_pass(model, images):
    if images.requires_grad:
        images.register_hook(retry_forever)
    return model(images)


@pytest.mark.parametrize(
    ("function", "pass_name"),
    [
        (retry_forever, "forward"),
        (lambda *arguments: threading.Event().wait(), "forward"),
        (hang_in_backward_pass, "backward"),
    ],
)
def test_hanging_model_is_interrupted_and_restored(function, pass_name):
    model = Wrapper(function)
    handler = signal.getsignal(signal.SIGALRM)
    with pytest.raises(ModelTimeoutError, match=rf"{pass_name} pass timed out.* 0.2 s.*\.py, line.*`timeout`"):
        PGD()(Classifier(model, timeout=0.2), *create_center_batch())
    assert model.training
    assert signal.getsignal(signal.SIGALRM) is handler


def test_model_is_interrupted_outside_the_main_thread():
    with ThreadPoolExecutor() as executor, pytest.raises(ModelTimeoutError):
        executor.submit(judge, Classifier(Wrapper(retry_forever), timeout=0.1), *create_center_batch()).result()


def test_default_timeout_stops_a_stalled_model_but_not_a_slow_one(monkeypatch):
    class SlowLayer(nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.inner_layer = SlowLayer(depth - 1) if depth else create_linear_model()

        def forward(self, images):
            time.sleep(0.02)
            return self.inner_layer(images)

    monkeypatch.setattr(timeout, "STALL_TIMEOUT_SECONDS", 0.1)
    with timeout.enforce_timeouts():
        assert Classifier(SlowLayer(15))(create_center_batch()[0]).tolist() == [[0, -0.5]]
    with pytest.raises(ModelTimeoutError):
        judge(Wrapper(retry_forever), *create_center_batch())
