# The classes of images of `swapped`, `gates` and `recipe`, under protocol 1. Each scale is laid
# over `common`.
format: 1

common:
  # Steps are for each task. Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3, betas: [0.9, 0.999], schedule: constant}
  always_widen: true
  methods:
    frozen: {}
    class_means: {training: {steps: 0}}
    full: {}
    sd_lora: {}
    # No update is scaled, since SD-LoRA's is not.
    One LoRA: {name: lora, options: &lora {r: 10, lora_alpha: 10}}
    Task arithmetic v1: {name: task_arithmetic}
    Task arithmetic v2: {name: task_arithmetic, options: {sequential: true}}
    CODA, not end to end: {name: coda_prompt, options: {end_to_end: false}}
    pfd: {options: *lora}
    SD-LoRA with CoTo: {name: sd_lora, training: {gated: true}}
    SD-LoRA from zero: {name: sd_lora, training: {zero_rows: true}}
    One LoRA from zero: {name: lora, options: *lora, training: {zero_rows: true}}
  extra:
    families:
      Frozen features: [frozen, class_means, aper, ranpac, ease]
      Changed weights:
        [full, One LoRA, o_lora, inf_lora, moe_lora, Task arithmetic v1, Task arithmetic v2]
      Prompts: [l2p, dual_prompt, pgp, coda_prompt, "CODA, not end to end", hide_prompt]
    # Rates are chosen on the validation data of this many tasks.
    tuned_on: 2
    # O-LoRA's penalties, which are compared on validation data.
    penalties: [0.5, 0.05, 0.005]

smoke:
  model: tiny/dinov2
  data: {name: generated/images, classes: 8, tasks: 3, shots: 4, eval_shots: 3}
  training: {steps: 2, batch_size: 8}
  seeds: 1
  rates: [2e-2]
  methods:
    ranpac: {options: {hidden: 50}}
    Task arithmetic v1: &few {options: {memory: 2, memory_epochs: 1}}
    Task arithmetic v2: *few
    l2p: {options: {pool: 6, length: 2}}
    dual_prompt: &two {options: {shared_blocks: 1, expert_blocks: 1}}
    pgp: *two
    coda_prompt: &eight {options: {components: 8, blocks: 2}}
    CODA, not end to end: *eight
    hide_prompt: {options: {blocks: 2, centroids: 1, align_epochs: 1, predictor_epochs: 1}}
  extra:
    penalties: [0.5]
    datasets: [{data: {name: digits}}]

cpu:
  model: facebook/dinov2-small
  data:
    {name: cifar100, classes: 60, tasks: 10, shots: 16, eval_shots: 10, image_size: 56, order_seed: 1993}
  # A task has so few steps that, at an adapter's rate, neither a new head nor a magnitude could move
  # far. The heads' rate suited one LoRA in validation, and a magnitude can move by about 0.7.
  training: {steps: 24, batch_size: 16, head_lr: 3e-3, alpha_lr: 3e-2}
  seeds: 5
  rates: [3e-4, 1e-3, 3e-3]
  widen: 1
  methods:
    frozen: {rates: [1e-3, 3e-3, 1e-2], training: {head_lr: null}}
    full: {rates: [3e-6, 1e-5, 3e-5]}
    aper: &higher {rates: [1e-3, 3e-3, 1e-2]}
    ease: *higher
    ranpac: {<<: *higher, options: {hidden: 4000}}
    # As in the rebuttal's ten tasks, the memory has one image of each class.
    Task arithmetic v1: &memory {options: {memory: 6, memory_epochs: 4, memory_lr: 3e-4}}
    Task arithmetic v2: *memory
    # An image has 17 tokens here and 197 in the paper, so prompts are shorter. They start small,
    # since a task has too few steps to undo a large random start.
    l2p: {<<: *higher, options: {pool: 20, length: 2, chosen: 2, spread: 0.02, key_spread: 0.02}}
    dual_prompt:
      # These three were still improving in validation at the top of the grid above.
      rates: &highest [1e-2, 3.33e-2, 0.1]
      options: &dual {shared_length: 2, expert_length: 4, spread: 0.02, key_spread: 0.02}
    # Adam would undo the projection of a gradient.
    pgp: {rates: *highest, options: {<<: *dual, project_step: true}}
    coda_prompt: &coda {<<: *higher, options: {length: 4}}
    CODA, not end to end: *coda
    hide_prompt:
      rates: *highest
      options: {length: 4, spread: 0.02, centroids: 1, samples: 30, align_epochs: 10}
  extra:
    # Two tasks cannot tell rates apart that end ten points apart in validation.
    tuned_on: 5
    # Traffic signs are far from what the model was trained on.
    datasets: [{data: {name: gtsrb, classes: 40}}]

# Each method has the optimiser, batch and epochs of its public code on ImageNet-R, and a grid around
# its rate. A task has about 2,200 training images, so 17 steps of 128 make an epoch.
paper:
  model: google/vit-base-patch16-224
  precision: bf16
  data: {name: imagenet_r, tasks: 10, normalise: false, order_seed: 1995}
  training: {steps: 340, batch_size: 128, augment: true}
  seeds: 5
  rates: [5e-4, 1e-3, 2e-3]
  widen: 0
  methods:
    sd_lora: &sgd {training: {optimizer: sgd}, rates: [5e-3, 1e-2, 2e-2]}
    frozen: *sgd
    One LoRA: *sgd
    pfd: *sgd
    SD-LoRA with CoTo: *sgd
    SD-LoRA from zero: *sgd
    One LoRA from zero: *sgd
    full: {training: {optimizer: sgd, weight_decay: 2e-4}}
    aper: &bottleneck
      training: &small
        {optimizer: sgd, steps: 1375, batch_size: 16, weight_decay: 5e-3, schedule: cosine}
      rates: [2.5e-2, 5e-2, 0.1]
    ranpac: *bottleneck
    ease: {<<: *bottleneck, training: {<<: *small, steps: 2750}}
    inf_lora: {training: &long {steps: 850, schedule: cosine}, rates: [2.5e-4, 5e-4, 1e-3]}
    l2p: {training: {steps: 690, batch_size: 32}, rates: [9.4e-4, 1.875e-3, 3.75e-3]}
    dual_prompt: {training: {steps: 920, batch_size: 24}}
    pgp: {training: {steps: 4600, batch_size: 24, clip: 1.0}, rates: [2.35e-4, 4.7e-4, 9.4e-4]}
    coda_prompt: {training: *long}
    CODA, not end to end: {training: *long}
    hide_prompt:
      training: {steps: 13750, batch_size: 24, head_lr: 2.8e-4, schedule: cosine, clip: 1.0}
      rates: [1.4e-3, 2.8e-3, 5.6e-3]
  extra:
    # All but CIFAR-100 are read from class folders. `length` multiplies every method's steps, to
    # give SD-LoRA about the epochs of its released settings.
    datasets:
      - {data: {name: imagenet_a, order_seed: 1993}, length: 0.22}
      - {data: {name: domainnet, tasks: 5, order_seed: 1993}, length: 5.4}
      - {data: {name: cifar100, order_seed: 1993}, length: 2.2}
      - {data: {name: cub200, order_seed: 1993}, length: 0.34}
