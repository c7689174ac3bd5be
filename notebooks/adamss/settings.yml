# Images, for all sections but those on GLUE and mathematics. Each scale is laid over `common`.
format: 1

common:
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3, betas: [0.9, 0.999]}
  always_widen: true
  widen: 1
  # The published sizes of PiSSA and of rank 1 include the targets' biases, so those train too.
  methods:
    frozen: {}
    full: {}
    lora: {options: {r: 16, lora_alpha: 16}, training: &watched {snapshots: 8}}
    LoRA, rank 1:
      name: lora
      options: &one {r: 1, lora_alpha: 1, bias: lora_only}
      training: *watched
      keep_rank: true
    pissa: {options: &eight {r: 8, lora_alpha: 8, bias: lora_only}}
    PiSSA, rank 1: {name: pissa, options: *one, keep_rank: true}
    lora_pro: {options: *eight}
    loretta: {}
    wegeft: {}
    AdaMSS-base, rank 1: {name: adamss, options: {r: 1, allocation: null}, keep_rank: true}
    AdaMSS-base: {name: adamss, options: {r: 3, allocation: null}}
    adamss: {options: {r: 3}, training: *watched}
    # Its B is far larger than the orthogonal one, so it has its own rate.
    Random start: {name: adamss, options: {r: 3, allocation: null, init: random}}
  extra:
    thresholds: [0.001, 0.01, 0.05, 0.1, 0.15, 0.2]
    # The base models whose weights are searched for subspaces. They take no step.
    models:
      - {model: google/vit-base-patch16-224-in21k, data: &digits {name: digits, image_size: 32}}
      - {model: google/vit-large-patch16-224-in21k, data: *digits}
      - {model: FacebookAI/roberta-base, data: {name: generated/texts}}
    # For the ablations: subspaces a layer, the least that an estimate may give, and the share of all
    # subspaces that still train at the end.
    subspaces: [1, 3, 30]
    floors: [1, 20]
    targets: [0.1, 0.5]

smoke:
  model: tiny/vit
  data: {name: generated/images, classes: 3, shots: 4, max_eval: 6}
  training: {steps: 4, batch_size: 6}
  seeds: 1
  rates: [2e-2]
  methods:
    AdaMSS-base, rank 1: &small {options: {basis_rank: 8, subspaces: 3}}
    AdaMSS-base: *small
    adamss: *small
    Random start: *small
  extra:
    thresholds: [0.01, 0.2]
    models: [{model: tiny/roberta, data: {name: generated/texts}}]
    datasets: []
    subspaces: [1]
    floors: [1]
    targets: [0.5]

cpu:
  model: facebook/dinov2-small
  data: {name: gtsrb, classes: 20, shots: 8, image_size: 56, max_validation: 300}
  training: {steps: 80, batch_size: 16, head_lr: 3e-3}
  seeds: 8
  rates: [3e-4, 1e-3, 3e-3]
  methods:
    frozen: {rates: [3e-3, 1e-2, 3e-2], training: {head_lr: null}}
    full: {rates: [3e-6, 1e-5, 3e-5]}
    lora_pro: {rates: [3e-5, 1e-4, 3e-4]}
    LoRA, rank 1: &higher {rates: [1e-3, 3e-3, 1e-2]}
    PiSSA, rank 1: *higher
    # Its random start is a tenth the size of ViT-Base's weights. This alpha keeps that ratio here.
    loretta: {<<: *higher, options: {lora_alpha: 2}}
    wegeft: *higher
    # The model is half as wide as ViT-Base. With half the basis, sizes keep the paper's ratios.
    AdaMSS-base, rank 1: &half {options: {basis_rank: 50}, rates: [3e-3, 1e-2, 3e-2]}
    AdaMSS-base: *half
    adamss: *half
    Random start: {<<: [*higher, *half]}
  extra:
    datasets: [{data: {name: cifar100}}]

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
    lora: &lower {rates: [3e-4, 1e-3, 3e-3]}
    pissa: *lower
    lora_pro: {rates: [3e-5, 1e-4, 3e-4]}
    frozen: {training: {head_lr: null}}
    full: {rates: [1e-5, 3e-5, 1e-4]}
    AdaMSS-base, rank 1: &theirs {rates: [5e-3, 1e-2, 2e-2]}
    AdaMSS-base: *theirs
    adamss: *theirs
  extra:
    datasets:
      - {data: {name: oxford_pets}, training: {steps: 830, weight_decay: 5e-4}}
      - {data: {name: cifar10}, training: &cifar {steps: 11250, weight_decay: 0.05}}
      - {data: {name: cifar100}, training: *cifar}
      - {data: {name: eurosat}, training: {steps: 4050, weight_decay: 0.05, head_lr: 5e-4}}
      - {data: {name: fgvc_aircraft}, training: {steps: 830, weight_decay: 5e-4}}
      - {data: {name: resisc45}, training: {steps: 4720, weight_decay: 5e-4}}
