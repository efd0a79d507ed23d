# Madry's full recipe: 100,000 updates against PGD-40. It takes about a day on one CPU core.
output: runs/train-mnist-madry-full
data: {source: mnist}
models:
  mnist-madry-full:
    factory: sweep.nets:madry_mnist
    train: {optimizer: adam, learning_rate: 1e-4, batch_size: 50, epochs: 83, epsilon: 0.3, pgd_steps: 40}
