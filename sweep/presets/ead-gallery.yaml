# Sharma and Chen: a report gallery of EAD and PGD examples at equal Linf distance.
output: runs/ead-gallery
data: {source: mnist, count: 10}
sources:
  - [mnist-madry-a, mnist-madry-b, mnist-madry-c]
victims: [mnist-madry-robust]
goal: untargeted
unfiltered: true
attacks:
  - {name: ead, kappa: [10, 30], beta: 1e-2}
  - {name: pgd, epsilon: [0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.0]}
