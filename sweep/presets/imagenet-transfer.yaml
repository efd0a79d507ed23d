# The standard transfer table on the NIPS 2017 set. Set `data.source` to the directory with `images/` and the CSV file.
output: runs/imagenet-transfer
data:
  source: ???
  classes: one_based
  resize: [224, 224]
  count: 1000
sources: [timm/resnet50.tv_in1k]
victims:
  - timm/densenet121.tv_in1k
  - timm/vgg16.tv_in1k
  - timm/inception_v3.tv_in1k
  - timm/vit_base_patch16_224.augreg2_in21k_ft_in1k
  - timm/swin_tiny_patch4_window7_224.ms_in1k
# Published rates count every image, including those that a victim already misclassifies.
unfiltered: true
epsilon: 16/255
attacks:
  - {name: transfer, goal: untargeted, method: [auto, mi, ni, vmi, di, ti, si, admix, dem, sia, bsr, sgm, bpa]}
  - {name: transfer, goal: given, method: [auto, logit+di+ti, cfm]}
