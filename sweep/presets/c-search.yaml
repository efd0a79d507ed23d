# Success, distance and model passes of cw_l2 and ead against the binary search on c, compared with minnorm.
output: runs/c-search
data: {source: mnist, count: 1000}
sources: [mnist-cw-a]
goal: random
unfiltered: true
attacks:
  - {name: [cw_l2, ead], search_steps: [1, 3, 5, 7, 9], initial_c: [1e-3, 1e-1, 10], steps: [100, 1000, 10000]}
  - {name: minnorm, norm: [l2, elastic], steps: [30, 100, 200, 1000]}
