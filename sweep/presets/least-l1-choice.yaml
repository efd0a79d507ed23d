# Hyperparameter selection for least-l1, on separate images and a smaller, separately trained defended model.
output: runs/least-l1-choice
data: {source: mnist, start: 5000, count: 1000}
models:
  small-robust:
    factory: sweep.nets:madry_mnist
    args: {width: 16, hidden: 256}
    train:
      optimizer: adam
      learning_rate: 1e-3
      schedule: triangle
      batch_size: 50
      bfloat16: true
      seed: 5
      epochs: 6
      epsilon: 0.3
      ramp_epochs: 2
      pgd_steps: 8
      pgd_relative_step_size: 0.2
sources:
  - &members [mnist-madry-a, mnist-madry-b, mnist-madry-c]
  - {members: *members, fusion: probabilities, name: by-probabilities}
  - {members: *members, fusion: every, name: every-member}
victims: [small-robust]
goal: random
unfiltered: true
attacks:
  - {name: minnorm, norm: elastic, beta: 1e-2, kappa: [25, 30, 35, 40]}
  - {name: minnorm, norm: l1, kappa: [25, 30]}
  - {name: minnorm, norm: l1, clean_share: 0.5, kappa: [10, 14]}
  - {name: minnorm, norm: l1, clean_share: 0.5, smoothing: 0.6, kappa: [10, 14]}
  - {name: minnorm, norm: l1, clean_share: 0.5, smoothing: 0.6, diversity: 1, kappa: [6, 8, 10, 12]}
