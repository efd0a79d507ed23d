# Extends Sharma and Chen: targeted transfer to Madry's defended model at a lower L1 distance, compared with EAD.
output: runs/least-l1
data: {source: mnist, count: 1000}
sources:
  - [mnist-madry-a, mnist-madry-b, mnist-madry-c]
victims: [mnist-madry-robust]
goal: random
unfiltered: true
attacks:
  - {name: minnorm, norm: l1, clean_share: 0.5, smoothing: 0.6, diversity: 1, kappa: 10}
  - {name: ead, beta: 1e-2, kappa: [20, 30, 40, 50]}
