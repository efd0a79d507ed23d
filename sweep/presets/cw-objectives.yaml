# Carlini and Wagner: seven objectives with three encodings of the box constraint, on MNIST.
output: runs/cw-objectives
data: {source: mnist, count: 1000}
sources: [mnist-cw-a]
goal: random
unfiltered: true
attacks:
  - name: cw_l2
    objective: [f1, f2, f3, f4, f5, f6, f7]
    box: [tanh, clipped, projected]
published:
  paper: >
    Carlini and Wagner (2017), average case. Their distances appear to be squared, as the same attack has 3.47 here
    and 1.76 in their other tables. The table therefore lists the square root of each.
  table: |
    label,         box,       objective, success, l2
    sqrt of 4.35,  tanh,      f1,        100,     2.09
    sqrt of 3.22,  tanh,      f2,        44,      1.79
    sqrt of 3.47,  tanh,      f3,        44,      1.86
    sqrt of 4.03,  tanh,      f4,        55,      2.01
    sqrt of 3.58,  tanh,      f5,        100,     1.89
    sqrt of 3.47,  tanh,      f6,        100,     1.86
    sqrt of 3.53,  tanh,      f7,        100,     1.88
    sqrt of 5.21,  clipped,   f1,        100,     2.28
    sqrt of 8.99,  clipped,   f2,        63,      3.00
    sqrt of 9.55,  clipped,   f3,        63,      3.09
    sqrt of 7.49,  clipped,   f4,        71,      2.74
    sqrt of 4.20,  clipped,   f5,        100,     2.05
    sqrt of 4.11,  clipped,   f6,        100,     2.03
    sqrt of 4.14,  clipped,   f7,        100,     2.03
    sqrt of 4.11,  projected, f1,        100,     2.03
    sqrt of 15.06, projected, f2,        74,      3.88
    sqrt of 15.84, projected, f3,        74,      3.98
    sqrt of 7.60,  projected, f4,        71,      2.76
    sqrt of 3.47,  projected, f5,        100,     1.86
    sqrt of 3.41,  projected, f6,        100,     1.85
    sqrt of 3.43,  projected, f7,        100,     1.85
