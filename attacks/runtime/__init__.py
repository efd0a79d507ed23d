"""Running attacks: grouping rows, the batch loop, step execution and quantization."""
