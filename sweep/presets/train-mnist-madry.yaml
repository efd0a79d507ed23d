# The bundled Madry models, with a short recipe: three undefended and one adversarially trained.
output: runs/train-mnist-madry
data: {source: mnist}
models:
  mnist-madry-robust:
    factory: sweep.nets:madry_mnist
    train:
      <<: &short_recipe {optimizer: adam, learning_rate: 1e-3, schedule: triangle, batch_size: 50, bfloat16: true, half: true}
      seed: 4
      epochs: 14
      epsilon: 0.3
      ramp_epochs: 3
      pgd_steps: 8
      pgd_relative_step_size: 0.2
  mnist-madry-a: {factory: sweep.nets:madry_mnist, train: {<<: *short_recipe, seed: 1, epochs: 6}}
  mnist-madry-b: {factory: sweep.nets:madry_mnist, train: {<<: *short_recipe, seed: 2, epochs: 6}}
  mnist-madry-c: {factory: sweep.nets:madry_mnist, train: {<<: *short_recipe, seed: 3, epochs: 6}}
