"""The check that a solver's update is a pure function that torch.compile accepts."""

import torch


def assert_update_compiles(solver_class, method_name, run_attack, monkeypatch):
    """Check that the first call of a method compiles to one graph, gives the eager result and modifies no argument."""
    update = getattr(solver_class, method_name)
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return update(*arguments)

    monkeypatch.setattr(solver_class, method_name, record_call)
    run_attack()
    solver, state, *tensors = calls[0]
    original_tensors = [tensor.clone() for tensor in (*state.get_tensors(), *tensors)]
    torch.compiler.reset()
    compiled_state = torch.compile(update, fullgraph=True, backend="eager")(solver, state, *tensors)
    expected_state = update(solver, state, *tensors)
    torch.testing.assert_close(compiled_state.get_tensors(), expected_state.get_tensors(), equal_nan=True)
    torch.testing.assert_close([*state.get_tensors(), *tensors], original_tensors, rtol=0, atol=0, equal_nan=True)
