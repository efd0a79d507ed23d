# Transfer rate against kappa on MNIST, from an undefended model to another and to a distilled one.
output: runs/transfer-kappa
data: {source: mnist, count: 100}
sources: [mnist-cw-a]
victims: [mnist-cw-b, mnist-cw-distilled]
goal: random
attacks:
  - {name: minnorm, norm: l2, kappa: [0, 5, 10, 15, 20, 25, 30, 35, 40]}
