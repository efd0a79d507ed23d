# Carlini and Wagner: transfer rate against kappa on MNIST, to an undefended and a distilled model.
output: runs/cw-transfer
data: {source: mnist, count: 1000}
sources: [mnist-cw-a]
victims: [mnist-cw-b, mnist-cw-distilled]
goal: random
unfiltered: true
attacks:
  - {name: cw_l2, kappa: &kappas [0, 5, 9, 15, 19, 25, 29, 35, 39]}
  - {name: minnorm, kappa: *kappas}
published:
  paper: >
    Carlini and Wagner (2017), on their own models, each trained on half of MNIST. Values are read from the plots.
  table: |
    label,                victim,             kappa, success, fooled
    C&W L2 to undefended, mnist-cw-b,         0,     3,       3
    C&W L2 to undefended, mnist-cw-b,         5,     22,      26
    C&W L2 to undefended, mnist-cw-b,         9,     43,      49
    C&W L2 to undefended, mnist-cw-b,         15,    66,      72
    C&W L2 to undefended, mnist-cw-b,         19,    85,      89
    C&W L2 to undefended, mnist-cw-b,         25,    95,      98
    C&W L2 to undefended, mnist-cw-b,         29,    93,      100
    C&W L2 to undefended, mnist-cw-b,         35,    94,      100
    C&W L2 to undefended, mnist-cw-b,         39,    94,      100
    C&W L2 to distilled,  mnist-cw-distilled, 0,     0,       0
    C&W L2 to distilled,  mnist-cw-distilled, 5,     3,       3
    C&W L2 to distilled,  mnist-cw-distilled, 9,     12,      12
    C&W L2 to distilled,  mnist-cw-distilled, 15,    26,      28
    C&W L2 to distilled,  mnist-cw-distilled, 19,    44,      47
    C&W L2 to distilled,  mnist-cw-distilled, 25,    63,      65
    C&W L2 to distilled,  mnist-cw-distilled, 29,    69,      72
    C&W L2 to distilled,  mnist-cw-distilled, 35,    82,      87
    C&W L2 to distilled,  mnist-cw-distilled, 39,    90,      93
