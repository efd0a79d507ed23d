# Carlini and Wagner: L2 distance against the distillation temperature, on MNIST.
output: runs/cw-temperature
data: {source: mnist, count: 1000}
models:
  distilled:
    factory: sweep.nets:cw_mnist
    mean: 0.5
    train:
      learning_rate: 0.1
      temperature: [1, 5, 10, 15, 20, 25, 30, 35, 40, 45, 50, 55, 60, 65, 70, 75, 80, 85, 90, 95, 100]
sources: [distilled]
goal: random
unfiltered: true
attacks: [cw_l2, minnorm]
published:
  paper: >
    Carlini and Wagner (2017), who report the range over all temperatures, and a correlation of -0.05 with temperature.
  table: |
    label,                         attack, l2
    minimum over all temperatures, cw_l2,  1.8
    maximum over all temperatures, cw_l2,  2.7
