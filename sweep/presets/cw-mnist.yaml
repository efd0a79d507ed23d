# Carlini and Wagner: best, average and worst case of every attack on MNIST, undefended and distilled.
output: runs/cw-mnist
data: {source: mnist, count: 1000}
sources: [mnist-cw-a, mnist-cw-distilled]
goal: all
unfiltered: true
attacks:
  - {name: [cw_l0, cw_l2, cw_linf, fgs, igs, lbfgs]}
  - {name: jsma, outputs: [logits, probabilities]}
  - {name: deepfool, goal: untargeted}
  - {name: minnorm, norm: [l0, l2, linf]}
published:
  paper: >
    Carlini and Wagner (2017), on their own models and the first 1,000 test images.
  table: |
    label,    source,             attack,   outputs,       case,    success, distance, logit_size
    C&W L0,   mnist-cw-a,         cw_l0,    ,              best,    100,     8.5
    C&W L0,   mnist-cw-a,         cw_l0,    ,              average, 100,     16
    C&W L0,   mnist-cw-a,         cw_l0,    ,              worst,   100,     33
    JSMA-Z,   mnist-cw-a,         jsma,     logits,        best,    100,     20
    JSMA-Z,   mnist-cw-a,         jsma,     logits,        average, 100,     56
    JSMA-Z,   mnist-cw-a,         jsma,     logits,        worst,   98,      180
    JSMA-F,   mnist-cw-a,         jsma,     probabilities, best,    100,     17
    JSMA-F,   mnist-cw-a,         jsma,     probabilities, average, 100,     45
    JSMA-F,   mnist-cw-a,         jsma,     probabilities, worst,   100,     100
    C&W L2,   mnist-cw-a,         cw_l2,    ,              best,    100,     1.36
    C&W L2,   mnist-cw-a,         cw_l2,    ,              average, 100,     1.76,     5.8
    C&W L2,   mnist-cw-a,         cw_l2,    ,              worst,   100,     2.60
    C&W Linf, mnist-cw-a,         cw_linf,  ,              best,    100,     0.13
    C&W Linf, mnist-cw-a,         cw_linf,  ,              average, 100,     0.16
    C&W Linf, mnist-cw-a,         cw_linf,  ,              worst,   100,     0.23
    FGS,      mnist-cw-a,         fgs,      ,              best,    100,     0.22
    FGS,      mnist-cw-a,         fgs,      ,              average, 42,      0.26
    FGS,      mnist-cw-a,         fgs,      ,              worst,   0
    IGS,      mnist-cw-a,         igs,      ,              best,    100,     0.14
    IGS,      mnist-cw-a,         igs,      ,              average, 100,     0.19
    IGS,      mnist-cw-a,         igs,      ,              worst,   100,     0.26
    DeepFool, mnist-cw-a,         deepfool, ,              ,        100,     2.11
    C&W L0,   mnist-cw-distilled, cw_l0,    ,              best,    100,     10
    C&W L0,   mnist-cw-distilled, cw_l0,    ,              average, 100,     19
    C&W L0,   mnist-cw-distilled, cw_l0,    ,              worst,   100,     36
    C&W L2,   mnist-cw-distilled, cw_l2,    ,              best,    100,     1.7
    C&W L2,   mnist-cw-distilled, cw_l2,    ,              average, 100,     2.2,      482
    C&W L2,   mnist-cw-distilled, cw_l2,    ,              worst,   100,     2.9
    C&W Linf, mnist-cw-distilled, cw_linf,  ,              best,    100,     0.14
    C&W Linf, mnist-cw-distilled, cw_linf,  ,              average, 100,     0.18
    C&W Linf, mnist-cw-distilled, cw_linf,  ,              worst,   100,     0.25
