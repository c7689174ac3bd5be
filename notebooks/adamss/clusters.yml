# AdaMSS-base on weights that have clusters. Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3, betas: [0.9, 0.999], zero_rows: true}
  always_widen: true
  widen: 1
  methods:
    frozen: {training: {head_lr: null}}
    AdaMSS-base: {name: adamss, options: {r: 3, allocation: null}}
  extra:
    thresholds: [0.001, 0.01, 0.05, 0.1, 0.15, 0.2]
    # Further variants of AdaMSS-base, by their options. They take no part in the verdict.
    variants: {}

smoke:
  model: tiny/vit
  data: {name: generated/images, classes: 3, shots: 4, max_eval: 6}
  training: {steps: 4, batch_size: 6}
  seeds: 1
  rates: [2e-2]

cpu:
  model: google/vit-large-patch16-224-in21k
  data: {name: cifar100, image_size: 32, max_train: 4800, max_validation: 1000}
  # One epoch. The clusters are strongest in the first blocks, and the model is cut off after them.
  # The head's rate is the one that suits it alone. In pilots at 1e-3, it learnt too slowly.
  training: {steps: 300, batch_size: 16, head_lr: 1.6e-2, blocks: 4}
  seeds: 5
  rates: [2e-3, 4e-3, 8e-3]
  methods:
    frozen: {rates: [8e-3, 1.6e-2, 3.2e-2]}

paper:
  model: google/vit-large-patch16-224-in21k
  precision: bf16
  data: {name: stanford_cars}
  training: {steps: 1830, batch_size: 40, head_lr: 5e-3, weight_decay: 0.1, augment: true}
  seeds: 5
  rates: [5e-3, 1e-2, 2e-2]
  extra:
    variants:
      K = 3: {subspaces: 3}
      K = 30: {subspaces: 30}
      k-means, as in the code: {segmentation: kmeans}
      A basis for each group: {basis: per_subspace}
