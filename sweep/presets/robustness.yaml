# Clean and robust accuracy of each model at each epsilon, as a table for a paper.
# Override sources, data, norm and epsilon. To add attacks: attacks.0.name=[maxmargin,autoattack]
output: runs/robustness
data: {source: mnist, count: 100}
sources: [mnist-cw-a, mnist-madry-robust]
goal: untargeted
norm: linf
epsilon: [0.1, 0.3]
attacks:
  - {name: maxmargin}
  # This budget permits every image, so the accuracy must reach 0%. The findings check that, and the table omits it.
  - {name: maxmargin, norm: linf, epsilon: 1}
