# The bundled Carlini and Wagner models: one for each half of MNIST, and one distilled on the second half.
output: runs/train-mnist-cw
data: {source: mnist}
models:
  mnist-cw-a:
    factory: sweep.nets:cw_mnist
    mean: 0.5
    train: {seed: 1, data: {count: 30000}}
  mnist-cw-b:
    factory: sweep.nets:cw_mnist
    mean: 0.5
    train: {seed: 2, data: {start: 30000}}
  mnist-cw-distilled:
    factory: sweep.nets:cw_mnist
    mean: 0.5
    train: {seed: 3, data: {start: 30000}, temperature: 100, learning_rate: 0.1}
