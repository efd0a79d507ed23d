# Carlini and Wagner: ImageNet on Inception v3. Set `data.source` to the directory of validation images.
output: runs/cw-imagenet
data:
  source: ???
  count: 1000
sources: [timm/inception_v3.tv_in1k]
goal: [untargeted, random, least_likely]
unfiltered: true
attacks:
  - {name: [cw_l0, cw_l2, cw_linf, fgs, igs]}
  - {name: deepfool, goal: untargeted}
  - {name: minnorm, norm: [l0, l2, linf]}
published:
  paper: >
    Carlini and Wagner (2017), on Google's weights for Inception v3 and 1,000 images.
  table: |
    label,    attack,   goal,         success, distance
    C&W L0,   cw_l0,    untargeted,   100,     48
    C&W L0,   cw_l0,    random,       100,     410
    C&W L0,   cw_l0,    least_likely, 100,     5200
    C&W L2,   cw_l2,    untargeted,   100,     0.32
    C&W L2,   cw_l2,    random,       100,     0.96
    C&W L2,   cw_l2,    least_likely, 100,     2.22
    DeepFool, deepfool, untargeted,   100,     0.91
    C&W Linf, cw_linf,  untargeted,   100,     0.004
    C&W Linf, cw_linf,  random,       100,     0.006
    C&W Linf, cw_linf,  least_likely, 100,     0.01
    FGS,      fgs,      untargeted,   100,     0.004
    FGS,      fgs,      random,       2,       0.064
    FGS,      fgs,      least_likely, 0
    IGS,      igs,      untargeted,   100,     0.004
    IGS,      igs,      random,       99,      0.01
    IGS,      igs,      least_likely, 98,      0.03
