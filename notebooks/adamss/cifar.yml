# All classes of CIFAR-100, under protocol 2. Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  data: {name: cifar100}
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3, betas: [0.9, 0.999], zero_rows: true}
  always_widen: true
  widen: 1
  rates: [1e-3, 3e-3, 1e-2]
  methods:
    frozen: {rates: [3e-4, 1e-3, 3e-3]}
    LoRA, rank 1: {name: lora, options: {r: 1, lora_alpha: 1}, keep_rank: true}
    LoRA, rank 8: {name: lora, options: {r: 8, lora_alpha: 8}, keep_rank: true}

smoke:
  model: tiny/vit
  data: {name: generated/images, classes: 3, shots: 4, max_eval: 6}
  training: {steps: 4, batch_size: 6}
  seeds: 1
  rates: [2e-2]
  methods:
    frozen: {rates: [2e-2]}

cpu:
  model: facebook/dinov2-small
  data: {image_size: 56, max_validation: 2000}
  training: {steps: 600, batch_size: 16}
  seeds: 6
  methods:
    LoRA, rank 1: &top {options: {layers_to_transform: [-4, -3, -2, -1]}}
    LoRA, rank 8: *top

paper:
  model: google/vit-base-patch16-224-in21k
  precision: bf16
  training: {steps: 11250, batch_size: 40, weight_decay: 0.05, augment: true}
  seeds: 5
