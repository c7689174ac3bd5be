# Images, for all sections but those on clusters, GLUE and mathematics. Each scale is laid over
# `common`.
format: 1

common:
  protocol: 2
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3, betas: [0.9, 0.999], zero_rows: true}
  always_widen: true
  widen: 1
  methods:
    frozen: {training: {head_lr: null}}
    LoRA, rank 1: &ladder
      {name: lora, options: {r: 1, lora_alpha: 1}, training: &watched {snapshots: 4}, keep_rank: true}
    # It trains about as many values as AdaMSS does at its peak.
    LoRA, rank 3: {<<: *ladder, options: {r: 3, lora_alpha: 3}}
    LoRA, rank 8: {<<: *ladder, options: {r: 8, lora_alpha: 8}}
    LoRA, rank 32: {<<: *ladder, options: {r: 32, lora_alpha: 32}}
    # Its published size includes the targets' biases, so those train too.
    PiSSA, rank 1: {name: pissa, options: {r: 1, lora_alpha: 1, bias: lora_only}, keep_rank: true}
    wegeft: {}
    AdaMSS-base: {name: adamss, options: {r: 3, allocation: null}}
    adamss: {options: {r: 3}, training: *watched}
  extra:
    # The base models whose weights are searched for subspaces, and the thresholds that count them.
    models:
      - {model: google/vit-base-patch16-224-in21k, data: &digits {name: digits, image_size: 32}}
      - {model: google/vit-large-patch16-224-in21k, data: *digits}
      - {model: FacebookAI/roberta-base, data: &texts {name: generated/texts}}
      - {model: FacebookAI/roberta-large, data: *texts}
    thresholds: [0.001, 0.01, 0.05, 0.1, 0.15, 0.2]
    # Set-ups that were tried before this one, and in which LoRA's rank mattered too little.
    abandoned: []
    # The share of all subspaces that still train at the end, beside the default of a quarter.
    targets: [0.1, 0.5]
    # What changes for the test of generalisation, which needs a training set that can be overfitted.
    overfit: {data: {shots: 10}}

smoke:
  model: tiny/vit
  data: {name: generated/images, classes: 3, shots: 4, max_eval: 6}
  training: {steps: 4, batch_size: 6}
  seeds: 1
  rates: [2e-2]
  methods:
    AdaMSS-base: &small {options: {basis_rank: 8, subspaces: 3}}
    adamss: *small
  extra:
    models: [{model: tiny/roberta, data: *texts}]
    thresholds: [0.01, 0.2]
    datasets: []
    targets: [0.5]
    overfit: {data: {shots: 4}}

cpu:
  model: facebook/dinov2-small
  data: {name: cifar100, image_size: 42, max_validation: 2000}
  # One epoch.
  training: {steps: 500, batch_size: 16, head_lr: 1e-3}
  seeds: 6
  rates: [1e-3, 2e-3, 4e-3]
  methods:
    frozen: {rates: [5e-4, 1e-3, 2e-3]}
    LoRA, rank 1:
      {options: &top {layers_to_transform: [-6, -5, -4, -3, -2, -1]}, rates: [2e-3, 4e-3, 8e-3]}
    LoRA, rank 3: &middle {options: *top, rates: [1.5e-3, 3e-3, 6e-3]}
    LoRA, rank 8: {options: *top}
    LoRA, rank 32: {options: *top, rates: [5e-4, 1e-3, 2e-3]}
    PiSSA, rank 1: {options: *top}
    # Its size does not shrink with depth, so half its usual rank keeps it near AdaMSS's mean size.
    wegeft: {<<: *middle, options: {<<: *top, r: 8, lora_alpha: 8}}
    # The model is half as wide as ViT-Base. With half the basis, sizes keep the paper's ratios.
    AdaMSS-base: &half {options: {<<: *top, basis_rank: 50}, rates: [2e-3, 4e-3, 8e-3]}
    adamss: *half
  extra:
    datasets: []
    abandoned:
      - data: {image_size: 56}
        options: {bias: lora_only, layers_to_transform: [-4, -3, -2, -1]}
        rates: [3e-3, 1e-2]
    # Four epochs, with a snapshot after each.
    overfit: {data: {max_eval: 1000, max_validation: 1000}, training: {steps: 250}}

# Ten epochs of 40 images, with the authors' head rate and weight decay for AdaMSS on ViT-Base. Their
# ablations use ViT-Large. FGVC-Aircraft is read from class folders.
paper:
  model: google/vit-base-patch16-224-in21k
  precision: bf16
  data: {name: stanford_cars}
  training: {steps: 1830, batch_size: 40, head_lr: 5e-3, augment: true}
  seeds: 5
  rates: [1e-3, 3e-3, 1e-2]
  methods:
    full: {rates: [1e-5, 3e-5, 1e-4]}
    LoRA, rank 8: &lower {rates: [3e-4, 1e-3, 3e-3]}
    LoRA, rank 32: *lower
    AdaMSS-base: &theirs {rates: [5e-3, 1e-2, 2e-2]}
    adamss: *theirs
    # The other rows of the paper's table.
    AdaMSS-base, rank 1: {<<: *theirs, name: adamss, options: {r: 1, allocation: null}, keep_rank: true}
    pissa: {<<: *lower, options: &eight {r: 8, lora_alpha: 8, bias: lora_only}}
    lora_pro: {options: *eight, rates: [3e-5, 1e-4, 3e-4]}
    loretta: {}
  extra:
    datasets:
      - {data: {name: oxford_pets}, training: {steps: 830, weight_decay: 5e-4}}
      - {data: {name: cifar10}, training: &cifar {steps: 11250, weight_decay: 0.05}}
      - {data: {name: cifar100}, training: *cifar}
      - {data: {name: eurosat}, training: {steps: 4050, weight_decay: 0.05, head_lr: 5e-4}}
      - {data: {name: fgvc_aircraft}, training: {steps: 830, weight_decay: 5e-4}}
      - {data: {name: resisc45}, training: {steps: 4720, weight_decay: 5e-4}}
