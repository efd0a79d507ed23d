# Transfer rate against kappa on the NIPS 2017 set, from one model and from an ensemble, with plain and with modern
# gradients. Set `data.source` to the directory with `images/` and the CSV file.
output: runs/imagenet-transfer-kappa
data:
  source: ???
  classes: one_based
  resize: [224, 224]
  count: 100
sources:
  - timm/resnet18.tv_in1k
  - [timm/resnet18.tv_in1k, timm/mobilenetv3_large_100.ra_in1k]
victims: [timm/resnet50.tv_in1k, timm/densenet121.tv_in1k, timm/swin_tiny_patch4_window7_224.ms_in1k]
goal: untargeted
attacks:
  - {name: minnorm, norm: l2, method: [null, auto], kappa: [0, 5, 10, 15, 20, 30]}
