"""CUDA graph execution. The CPU tests check that steps never synchronize and that captured steps can be replayed."""

import logging
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import attacks
from attacks.core import host_shortcuts
from attacks.runtime import fused_update, step_executors
from tests.attacks.table import ATTACK_TABLE, create_problem, parametrize_single_solver_attacks
from tests.linear_models import create_center_batch, create_linear_model, create_test_problem


@pytest.fixture
def simulate_accelerator(monkeypatch):
    """Treat the CPU as an accelerator. An FX trace replaces the CUDA graph: both replay only tensor operations."""
    replayed_graphs = []

    def trace_graph(update_in_place):
        graph = make_fx(lambda: update_in_place())()

        def replay_graph():
            replayed_graphs.append(graph)
            graph()

        return replay_graph

    def enable_simulation(capture_graph=trace_graph):
        monkeypatch.setattr(host_shortcuts, "_HOST_DEVICE_TYPES", ())
        monkeypatch.setattr(step_executors, "create_graph_capturer", lambda device: capture_graph)
        monkeypatch.setattr(step_executors, "_EAGER_STEP_COUNT", 0)
        return replayed_graphs

    return enable_simulation


def assert_results_equal(result, expected):
    assert result.status == expected.status
    assert torch.allclose(result.images, expected.images, atol=1e-6)
    assert torch.allclose(result.c, expected.c, equal_nan=True)


@parametrize_single_solver_attacks
def test_step_never_synchronizes_with_the_device(attack, simulate_accelerator, monkeypatch):
    run_step = type(attack).run_step
    operations_by_step = []

    def run_checked_step(self, state, oracle):
        with step_executors.CaptureChecker() as checker:
            state = run_step(self, state, oracle)
        operations_by_step.append(checker.uncapturable_operations)
        return state

    simulate_accelerator(None)
    monkeypatch.setattr(type(attack), "run_step", run_checked_step)
    attack(create_linear_model(), *create_center_batch())
    if hasattr(attack, "diversity"):
        replace(attack, diversity=0.5, smoothing=1)(create_linear_model(), *create_center_batch())
    assert operations_by_step
    assert not any(operations_by_step)


@parametrize_single_solver_attacks
def test_replayed_steps_match_the_cpu_shortcuts(attack, simulate_accelerator):
    model, images, labels, targets = create_problem(attack, 3)
    arguments = (model.double(), images.double(), labels, targets)
    # Tracing is slow. The repair after quantization depends only on the norm, and the runner refills batches.
    options = {"levels": 256, "batch_size": 2} if attack.name in ("minnorm", "pgd") and attack.norm != "l1" else {}
    expected = attack(*arguments, levels=options.get("levels"))
    replayed_graphs = simulate_accelerator()
    assert_results_equal(attack(*arguments, **options), expected)
    graph_count = len(set(replayed_graphs))
    assert graph_count > 0
    assert len(replayed_graphs) >= 10 * graph_count


def test_integer_indexing_does_not_prevent_capture(simulate_accelerator):
    model, *arguments = create_test_problem()
    channel_order = torch.arange(3)
    replayed_graphs = simulate_accelerator()
    attacks.PGD(steps=10)(lambda images: model(images[:, channel_order]), *arguments)
    assert replayed_graphs


@pytest.mark.parametrize(
    "uncapturable_operation",
    [
        lambda images: images.sum().item(),
        lambda images: torch.rand(1),
        lambda images: images.nonzero(),
        lambda images: images[images > 0],
        lambda images: torch.tensor([0.5], device="meta"),
        lambda images: torch.empty(1, device="meta").copy_(torch.ones(1)),
    ],
)
def test_uncapturable_model_runs_eagerly(uncapturable_operation, simulate_accelerator):
    model, *arguments = create_test_problem()
    expected = attacks.PGD()(model, *arguments)
    replayed_graphs = simulate_accelerator()

    def call_uncapturable_model(images):
        uncapturable_operation(images)
        return model(images)

    assert_results_equal(attacks.PGD()(call_uncapturable_model, *arguments), expected)
    assert not replayed_graphs


@pytest.mark.parametrize(
    ("capture_graph", "expected_message"),
    [(lambda update: 1 / 0, "ZeroDivisionError"), (lambda update: lambda: None, "differs from the eager step")],
)
def test_invalid_capture_is_logged_and_not_used(capture_graph, expected_message, simulate_accelerator, caplog):
    expected = attacks.PGD()(*create_test_problem())
    simulate_accelerator(capture_graph)
    assert_results_equal(attacks.PGD()(*create_test_problem()), expected)
    assert expected_message in caplog.text


def test_swin_transformer_has_no_uncapturable_operation():
    model, images = create_swin_transformer()
    with step_executors.CaptureChecker() as checker:
        torch.autograd.grad(model(images.requires_grad_()).sum(), images)
    assert not checker.uncapturable_operations


def test_replayed_float16_steps_match_eager_ones(simulate_accelerator):
    attack = attacks.PGD(steps=10)
    expected = attack(*create_test_problem(), precision="float16")
    replayed_graphs = simulate_accelerator()
    assert_results_equal(attack(*create_test_problem(), precision="float16"), expected)
    assert replayed_graphs


def test_single_step_attack_is_not_captured_after_a_few_batches(simulate_accelerator, monkeypatch):
    replayed_graphs = simulate_accelerator()
    monkeypatch.setattr(step_executors, "_EAGER_STEP_COUNT", 20)
    attacks.FGSM()(*create_test_problem(), batch_size=1)
    assert not replayed_graphs


def test_step_that_keeps_the_device_busy_is_not_captured(simulate_accelerator, monkeypatch):
    replayed_graphs = simulate_accelerator()
    monkeypatch.setattr(step_executors, "_EAGER_STEP_COUNT", 10)
    monkeypatch.setattr(step_executors, "_MIN_LAUNCH_FRACTION", 2)
    attacks.PGD(steps=30)(*create_test_problem())
    assert not replayed_graphs


@pytest.fixture
def use_compiler(simulate_accelerator, monkeypatch):
    """Return a function that simulates a GPU with a backend for torch.compile, and returns the compiled graphs."""

    def enable_compiler(transform_outputs=lambda outputs: outputs, compile_seconds=0.0):
        graphs = []

        def compile_graph(graph, example_inputs):
            graphs.append(graph)
            return lambda *inputs: transform_outputs(graph(*inputs))

        # Calling the step again replaces the replay, because torch.compile cannot run inside an FX trace.
        simulate_accelerator(lambda update_in_place: update_in_place)
        monkeypatch.setattr(fused_update, "_COMPILE_BACKEND", compile_graph)
        monkeypatch.setattr(fused_update, "_COMPILE_SECONDS", compile_seconds)
        monkeypatch.setattr(fused_update, "_histories", defaultdict(fused_update._UpdateHistory))
        return graphs

    torch.compiler.reset()
    return enable_compiler


@pytest.mark.parametrize("name", ["minnorm-l2", "ead"])
def test_update_is_compiled_once_for_all_batch_sizes_and_calls(name, use_compiler, caplog):
    attack = ATTACK_TABLE[name]
    model, images, labels, targets = create_test_problem()
    arguments = (model.double(), images.double(), labels, targets)
    expected = attack(*arguments)
    graphs = use_compiler()
    for batch_size in (7, 3):
        assert_results_equal(attack(*arguments, batch_size=batch_size), expected)
    assert len(graphs) == 1
    assert "eagerly" not in caplog.text


def test_update_is_compiled_only_if_the_plan_amortizes_it(use_compiler):
    graphs = use_compiler(compile_seconds=1000.0)
    model, images, labels, _ = create_test_problem()
    attacks.solve(model, [attacks.PGD(steps=10)] * len(images), images, labels)
    assert not graphs
    attacks.solve(model, [attacks.PGD(steps=10)] * len(images), images, labels, planned_row_count=10**12)
    assert graphs


@pytest.mark.parametrize(
    ("transform_outputs", "expected_message"),
    [
        (lambda outputs: 1 / 0, "ZeroDivisionError"),
        (lambda outputs: [torch.zeros_like(output) for output in outputs], "compiled result differs"),
    ],
)
def test_invalid_compiled_update_is_logged_and_not_used(transform_outputs, expected_message, use_compiler, caplog):
    expected = attacks.PGD()(*create_test_problem())
    use_compiler(transform_outputs)
    assert_results_equal(attacks.PGD()(*create_test_problem()), expected)
    assert expected_message in caplog.text


@pytest.fixture
def compare_with_eager(device, monkeypatch):
    """Return a function that checks CUDA graph results against eager results, and returns each capture's outcome."""
    if device.type != "cuda":
        pytest.skip("requires a GPU")
    capture_outcomes = []
    try_capture = step_executors.CudaGraphExecutor._try_capture

    def record_capture_outcome(*arguments):
        capture_outcomes.append(try_capture(*arguments))
        return capture_outcomes[-1]

    def compare_results(attack, model, images, *classes):
        arguments = (model.to(device, torch.float64), images.to(device, torch.float64), *classes)
        result = attack(*arguments)
        monkeypatch.setattr(step_executors, "create_graph_capturer", lambda device: None)
        assert_results_equal(result, attack(*arguments))
        return capture_outcomes

    monkeypatch.setattr(step_executors, "_EAGER_STEP_COUNT", 0)
    monkeypatch.setattr(step_executors.CudaGraphExecutor, "_try_capture", record_capture_outcome)
    return compare_results


@parametrize_single_solver_attacks
def test_cuda_graph_results_equal_eager_results(attack, compare_with_eager):
    assert set(compare_with_eager(attack, *create_problem(attack))) == {True}


def test_compiled_update_is_replayed(compare_with_eager, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "attacks")
    monkeypatch.setattr(step_executors, "_EAGER_STEP_COUNT", 10)
    monkeypatch.setattr(fused_update, "_COMPILE_SECONDS", 0.0)
    monkeypatch.setattr(fused_update, "_histories", defaultdict(fused_update._UpdateHistory))
    assert set(compare_with_eager(attacks.PGD(), *create_test_problem())) == {True}
    assert "Compiled the update" in caplog.text
    assert "eagerly" not in caplog.text


def create_swin_transformer():
    from timm.models.swin_transformer import SwinTransformer

    torch.manual_seed(0)
    model = SwinTransformer(32, 4, num_classes=4, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4).eval()
    return model, torch.rand(4, 3, 32, 32)


def test_swin_transformer_is_captured(compare_with_eager):
    model, images = create_swin_transformer()
    assert set(compare_with_eager(attacks.PGD(epsilon=0.03), model, images, model(images).argmax(1))) == {True}


def test_failed_capture_leaves_the_device_usable(compare_with_eager):
    class HostConstantModel(torch.nn.Sequential):
        def forward(self, images):
            return super().forward(images - torch.tensor([0.01], device=images.device))

    model, *arguments = create_test_problem()
    assert set(compare_with_eager(attacks.PGD(), HostConstantModel(*model), *arguments)) == {False}
    assert torch.rand(8, device="cuda").std() > 0
