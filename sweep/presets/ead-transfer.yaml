# Sharma and Chen: transfer to Madry's defended model, from one undefended model and from an ensemble of three.
output: runs/ead-transfer
data: {source: mnist, count: 1000}
sources:
  - [mnist-madry-a, mnist-madry-b, mnist-madry-c]
  - mnist-madry-a
victims: [mnist-madry-robust]
goal: [random, untargeted]
unfiltered: true
attacks:
  - {name: ead, kappa: &kappas [10, 20, 30, 40, 50, 70], beta: &betas [1e-4, 1e-3, 1e-2]}
  - {name: cw_l2, kappa: *kappas}
  - {name: minnorm, norm: elastic, kappa: *kappas, beta: *betas}
  - {name: minnorm, norm: l2, kappa: *kappas}
  - {name: [pgd, ifgm], epsilon: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]}
published:
  paper: >
    Sharma and Chen (2018), on their own models and 1,000 random test images, taken from a summary that has only these
    rows. PGD and I-FGM are listed at the smallest epsilon that reaches their maximum success rate.
  table: |
    label,             size, victim,             goal,       attack, norm,    kappa, beta, epsilon, success, l1,     l2,    linf
    PGD,               3,    mnist-madry-robust, random,     pgd,    ,        ,      ,     0.6,     68.5,    188.3,  8.947, 0.6
    I-FGM,             3,    mnist-madry-robust, random,     ifgm,   ,        ,      ,     1,       75.1,    144.5,  7.406, 0.915
    C&W,               3,    mnist-madry-robust, random,     ,       l2,      50,    ,     ,        92.9,    117.45, 8.041, 0.987
    EAD,               3,    mnist-madry-robust, random,     ,       elastic, 30,    0.01, ,        85.8,    49.64,  5.179, 0.995
    EAD,               3,    mnist-madry-robust, random,     ,       elastic, 50,    0.01, ,        98.5,    93.46,  7.711, 1
    EAD,               3,    mnist-madry-robust, random,     ,       elastic, 70,    0.01, ,        67.2,    148.9,  10.36, 1
    PGD,               3,    mnist-madry-robust, untargeted, pgd,    ,        ,      ,     0.8,     99.9,    270.5,  13.27, 0.8
    I-FGM,             3,    mnist-madry-robust, untargeted, ifgm,   ,        ,      ,     0.9,     99.8,    199.4,  10.66, 0.9
    C&W,               3,    mnist-madry-robust, untargeted, ,       l2,      50,    ,     ,        99.1,    78.65,  5.598, 0.937
    EAD,               3,    mnist-madry-robust, untargeted, ,       elastic, 30,    0.01, ,        94.5,    34.28,  4.192, 0.971
    EAD,               3,    mnist-madry-robust, untargeted, ,       elastic, 50,    0.01, ,        99.6,    57.68,  5.839, 0.999
    EAD,               3,    mnist-madry-robust, untargeted, ,       elastic, 70,    0.01, ,        99.8,    90.84,  7.719, 1
    PGD (maximum),     1,    mnist-madry-robust, untargeted, pgd,    ,        ,      ,     ,        99.7
    I-FGM (maximum),   1,    mnist-madry-robust, untargeted, ifgm,   ,        ,      ,     ,        99.3
    EAD (maximum),     1,    mnist-madry-robust, untargeted, ,       elastic, ,      ,     ,        94.7
