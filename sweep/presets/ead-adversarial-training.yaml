# Sharma and Chen: clean and PGD accuracy after Madry's adversarial training at each epsilon.
output: runs/ead-adversarial-training
data: {source: mnist, count: 1000, allow_chance: true}
models:
  madry:
    factory: sweep.nets:madry_mnist
    train:
      optimizer: adam
      learning_rate: 1e-4
      batch_size: 50
      epochs: 83
      pgd_steps: 40
      epsilon: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]
sources: [madry]
goal: untargeted
unfiltered: true
attacks:
  - {name: pgd, epsilon: "${models.madry.train.epsilon}"}
published:
  paper: >
    Sharma and Chen (2018), as 100 minus their accuracy under PGD. Their clean accuracy is 98.16% at epsilon 0.3. At
    0.4 and above, both accuracies are about 11%.
  table: |
    label, source,           epsilon, success
    PGD,   madry-epsilon0.3, 0.3,     8.86
    PGD,   madry-epsilon0.4, 0.4,     89
    PGD,   madry-epsilon0.5, 0.5,     89
    PGD,   madry-epsilon0.6, 0.6,     89
    PGD,   madry-epsilon0.7, 0.7,     89
