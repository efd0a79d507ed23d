# Transfer rate against ensemble size, for every subset of three undefended Madry models.
output: runs/ensembles
data: {source: mnist, count: 50}
sources:
  - {subsets: [mnist-madry-a, mnist-madry-b, mnist-madry-c]}
victims: [mnist-cw-a, mnist-cw-b]
goal: random
attacks:
  - {name: minnorm, norm: l2, kappa: [5, 15]}
