# AdaMSS's ground, in the section on gates. Each scale is laid over `common`.
format: 1

common:
  # The rate comes from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3, betas: [0.9, 0.999]}
  always_widen: true
  widen: 1
  methods:
    adamss: {options: {r: 3}, training: {snapshots: 8}}

smoke:
  model: tiny/vit
  data: {name: generated/images, classes: 3, shots: 4, max_eval: 6}
  training: {steps: 4, batch_size: 6}
  seeds: 1
  rates: [2e-2]
  methods:
    adamss: {options: {basis_rank: 8, subspaces: 3}}

cpu:
  model: facebook/dinov2-small
  data: {name: gtsrb, classes: 20, shots: 8, image_size: 56, max_validation: 300}
  training: {steps: 80, batch_size: 16, head_lr: 3e-3}
  seeds: 8
  rates: [3e-3, 1e-2, 3e-2]
  methods:
    adamss: {options: {basis_rank: 50}}

paper:
  model: google/vit-base-patch16-224-in21k
  precision: bf16
  data: {name: stanford_cars}
  training: {steps: 1830, batch_size: 40, head_lr: 5e-3, augment: true}
  seeds: 5
  rates: [5e-3, 1e-2, 2e-2]
