# One LoRA, trained in both precisions. Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  data: {name: cifar100, classes: 20, shots: 8}
  training: {steps: 80, lr: 1e-3, head_lr: 3e-3, batch_size: 16}
  rates: [1e-3]
  methods:
    lora: {options: {r: 16, lora_alpha: 16}}

smoke:
  model: tiny/dinov2
  data: {name: generated/images, classes: null, max_eval: 30}
  training: {steps: 4}
  seeds: 2

cpu:
  model: facebook/dinov2-small
  data: {image_size: 56, max_validation: 100}
  seeds: 8

paper:
  model: google/vit-base-patch16-224-in21k
  data: {image_size: 224, classes: null, shots: 10}
  training: {steps: 1000, batch_size: 64}
  seeds: 8
