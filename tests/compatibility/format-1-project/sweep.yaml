# The output directory was written by commit ab63524, which is format 1. Do not regenerate it.
output: output
data: {source: test.npz, count: 6}
models:
  trained:
    factory: user_code.py:build_model
    args: {hidden_count: 8}
    mean: 0.5
    std: 0.25
    train:
      {epochs: 5, batch_size: 20, optimizer: adam, epsilon: 0.02, pgd_steps: 2, pgd_step: 0.5, data: train.npz}
sources: [trained]
attacks:
  - {name: pgd, epsilon: [0.031, 8/255], steps: 5}
  - {name: "user_code.py:brighten_images", epsilon: 0.2}
