# A CIFAR-10 ResNet-18 with crops and flips in mixed precision: undefended, and adversarially trained. It needs a GPU.
output: runs/train-cifar10
data: {source: cifar10}
models:
  cifar10-resnet18:
    factory: sweep.nets:resnet18_cifar
    mean: [0.4914, 0.4822, 0.4465]
    std: [0.2470, 0.2435, 0.2616]
    train:
      epochs: 30
      learning_rate: 0.1
      schedule: triangle
      weight_decay: 5e-4
      crop_padding: 4
      flip: true
      bfloat16: true
      epsilon: [0, 8/255]
      pgd_steps: 10
      pgd_relative_step_size: 0.25
