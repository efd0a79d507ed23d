# Carlini and Wagner: best, average and worst case of every attack on CIFAR-10, undefended and distilled.
output: runs/cw-cifar
data: {source: cifar10, count: 1000}
models:
  plain: {factory: sweep.nets:cw_cifar, mean: 0.5, train: {seed: 1}}
  distilled: {factory: sweep.nets:cw_cifar, mean: 0.5, train: {seed: 2, temperature: 100, learning_rate: 0.1}}
sources: [plain, distilled]
goal: all
unfiltered: true
attacks:
  - {name: [cw_l0, cw_l2, cw_linf, fgs, igs, lbfgs]}
  - {name: jsma, outputs: [logits, probabilities]}
  - {name: deepfool, goal: untargeted}
  - {name: minnorm, norm: [l0, l2, linf]}
published:
  paper: >
    Carlini and Wagner (2017), on their own models and the first 1,000 test images. The best-case Linf distance of the
    distilled model is probably a misprint.
  table: |
    label,    source,    attack,   outputs,       case,    success, distance
    C&W L0,   plain,     cw_l0,    ,              best,    100,     5.9
    C&W L0,   plain,     cw_l0,    ,              average, 100,     13
    C&W L0,   plain,     cw_l0,    ,              worst,   100,     24
    JSMA-Z,   plain,     jsma,     logits,        best,    100,     20
    JSMA-Z,   plain,     jsma,     logits,        average, 100,     58
    JSMA-Z,   plain,     jsma,     logits,        worst,   100,     150
    JSMA-F,   plain,     jsma,     probabilities, best,    100,     25
    JSMA-F,   plain,     jsma,     probabilities, average, 100,     110
    JSMA-F,   plain,     jsma,     probabilities, worst,   100,     240
    C&W L2,   plain,     cw_l2,    ,              best,    100,     0.17
    C&W L2,   plain,     cw_l2,    ,              average, 100,     0.33
    C&W L2,   plain,     cw_l2,    ,              worst,   100,     0.51
    C&W Linf, plain,     cw_linf,  ,              best,    100,     0.0092
    C&W Linf, plain,     cw_linf,  ,              average, 100,     0.013
    C&W Linf, plain,     cw_linf,  ,              worst,   100,     0.019
    FGS,      plain,     fgs,      ,              best,    99,      0.015
    FGS,      plain,     fgs,      ,              average, 51,      0.029
    FGS,      plain,     fgs,      ,              worst,   1,       0.34
    IGS,      plain,     igs,      ,              best,    100,     0.0078
    IGS,      plain,     igs,      ,              average, 100,     0.014
    IGS,      plain,     igs,      ,              worst,   100,     0.023
    DeepFool, plain,     deepfool, ,              ,        100,     0.85
    C&W L0,   distilled, cw_l0,    ,              best,    100,     7.4
    C&W L0,   distilled, cw_l0,    ,              average, 100,     15
    C&W L0,   distilled, cw_l0,    ,              worst,   100,     29
    C&W L2,   distilled, cw_l2,    ,              best,    100,     0.36
    C&W L2,   distilled, cw_l2,    ,              average, 100,     0.60
    C&W L2,   distilled, cw_l2,    ,              worst,   100,     0.92
    C&W Linf, distilled, cw_linf,  ,              best,    100,     0.002
    C&W Linf, distilled, cw_linf,  ,              average, 100,     0.023
    C&W Linf, distilled, cw_linf,  ,              worst,   100,     0.038
