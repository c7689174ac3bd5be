# Classes of images that come in turn. Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  # Steps are for each task. Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3, betas: [0.9, 0.999], head: anchored}
  always_widen: true
  methods:
    class_means: {training: {steps: 0, head: trained}}
    full: {}
    sd_lora: {}
    # No update is scaled, since SD-LoRA's is not.
    One LoRA: {name: lora, options: &lora {r: 10, lora_alpha: 10}}
    Joint training: {name: lora, options: *lora}
    Task arithmetic v1: {name: task_arithmetic}
    Task arithmetic v2: {name: task_arithmetic, options: {sequential: true}}
    # These three compute a head of their own, which is their method.
    aper: &own {training: {head: trained}}
    ranpac: *own
    ease: *own
    # These change the size of an update or what trains, so each has its own rate.
    SD-LoRA with SGD: {name: sd_lora, training: {optimizer: sgd}}
    As in the paper: {name: sd_lora, options: {normalise: product, normalise_current: true}}
    Old terms frozen: {name: o_lora, options: {penalty: 0}}
    First direction only: {name: one_direction}
    One decoupled LoRA: {name: one_direction, options: {frozen: false}}
    # SD-LoRA under other heads.
    Random rows: {name: sd_lora, training: {head: trained}}
    Rows from zero: {name: sd_lora, training: {head: trained, zero_rows: true}}
    The library's head: {name: sd_lora, options: {head: means}, training: {head: trained}}
    # For the sections in `together`.
    pfd: {options: *lora}
    SD-LoRA with CoTo: {name: sd_lora, training: {gated: true}}
  extra:
    families:
      Frozen features: [aper, ranpac, ease]
      Changed weights:
        [full, One LoRA, o_lora, inf_lora, moe_lora, Task arithmetic v1, Task arithmetic v2]
      Prompts: [l2p, dual_prompt, pgp, coda_prompt, hide_prompt]
    # Rates are chosen on the validation data of this many tasks.
    tuned_on: 2
    # The other numbers of tasks that the same classes are cut into, shortest first.
    lengths: [5, 20]
    # O-LoRA's penalties, which are compared on validation data.
    penalties: [0.5, 0.05, 0.005]
    # The first task's validation rows for each class, in the gate that every rival must pass.
    gate_shots: 20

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
    coda_prompt: {options: {components: 8, blocks: 2}}
    hide_prompt: {options: {blocks: 2, centroids: 1, align_epochs: 1, predictor_epochs: 1}}
  extra:
    lengths: [2, 4]
    penalties: [0.5]
    gate_shots: 3
    far: {data: {name: digits}}
    datasets:
      - data: {name: digits}
      - {model: tiny/roberta, data: {name: generated/texts, classes: null, tasks: 2}, methods: [sd_lora]}
    backbone: {model: tiny/vit}

cpu:
  model: facebook/dinov2-small
  precision: auto
  data: {name: cifar100, classes: 100, tasks: 10, shots: 16, eval_shots: 10, image_size: 84}
  # Three epochs. At an adapter's rate, so few steps could hardly move a magnitude or a new head.
  training: {steps: 30, batch_size: 16, head_lr: 1e-3, alpha_lr: 3e-2}
  seeds: 6
  rates: [6e-4, 1.8e-3, 5.4e-3]
  widen: 1
  methods:
    # Every method adapts the top four blocks, so the eight under them are computed once.
    sd_lora: &top {options: &four {layers_to_transform: [-4, -3, -2, -1]}}
    One LoRA: &lower {<<: *top, rates: [2e-4, 6e-4, 1.8e-3]}
    Joint training: *top
    Old terms frozen: *top
    First direction only: *top
    One decoupled LoRA: *lower
    As in the paper: *top
    Random rows: *top
    Rows from zero: *top
    The library's head: *top
    pfd: *top
    SD-LoRA with CoTo: *top
    o_lora: {options: {<<: *four, penalty: 0.05}}
    inf_lora: *top
    moe_lora: {<<: *top, rates: &high [1.8e-3, 5.4e-3, 1.62e-2]}
    full: {<<: *top, rates: [9e-6, 2.7e-5, 8.1e-5]}
    # As in the authors' code, SGD has one rate for everything.
    SD-LoRA with SGD: {<<: *top, rates: [3e-2, 9e-2, 0.27], training: {alpha_lr: null}}
    # A short task cannot raise the cosine head's scale from 1, nor turn its random rows.
    aper: &sharp {options: &cosine {<<: *four, scale: 16, from_means: true}}
    ease: *sharp
    ranpac: {options: {<<: *cosine, hidden: 4000}}
    # As in the rebuttal's ten tasks, the memory has one image of each class.
    Task arithmetic v1: &memory
      {options: {<<: *four, memory: 10, memory_epochs: 2, memory_lr: 3e-5}, rates: *high}
    Task arithmetic v2: {<<: *memory, rates: [6e-4, 1.8e-3, 5.4e-3]}
    # An image has 37 tokens here and 197 in the paper, so prompts are shorter. They start small,
    # since a task has too few steps to undo a large random start.
    l2p:
      rates: &highest [0.1, 0.3, 0.9]
      options:
        {<<: *four, pool: 20, length: 2, chosen: 2, spread: 0.02, key_spread: 0.02, read_prompts: false}
    dual_prompt:
      rates: *highest
      options: &dual
        {<<: *four, shared_blocks: 1, shared_length: 4, expert_length: 8, spread: 0.02, key_spread: 0.02}
    # Adam would undo the projection of a gradient.
    pgp: {rates: *highest, options: {<<: *dual, project_step: true}}
    coda_prompt: {rates: [1e-2, 3e-2, 9e-2], options: {<<: *four, blocks: 4}}
    hide_prompt:
      rates: *highest
      options:
        {<<: *four, blocks: 4, length: 8, spread: 0.02, centroids: 1, samples: 30, align_epochs: 10}
  extra:
    # Two tasks cannot tell rates apart that end ten points apart in validation.
    tuned_on: 5
    # Traffic signs are far from what the model was trained on.
    far: {data: {name: gtsrb_original, classes: 40}}
    datasets:
      # E5-small's features are so alike that anchored rows hardly part them.
      - model: sentence-transformers/all-MiniLM-L12-v2
        data: {name: banking77, classes: 70, image_size: null, max_length: 32}
        methods: [sd_lora, One LoRA]
    # At a third of this rate, the pilot kept too much of its loss.
    backbone: {model: google/vit-base-patch16-224-in21k, data: {image_size: 64}, training: {lr: 1.62e-2}}

# Each method has the optimiser, batch and epochs of its public code on ImageNet-R, and a grid around
# its rate. A task has about 2,200 training images, so 17 steps of 128 make an epoch.
paper:
  model: google/vit-base-patch16-224
  precision: bf16
  data: {name: imagenet_r, tasks: 10, normalise: false, order_seed: 1995}
  training: {steps: 340, batch_size: 128, augment: true, schedule: constant, head: trained}
  seeds: 5
  rates: [5e-4, 1e-3, 2e-3]
  widen: 0
  methods:
    sd_lora: &sgd {training: {optimizer: sgd}, rates: [5e-3, 1e-2, 2e-2]}
    One LoRA: *sgd
    Joint training: *sgd
    SD-LoRA with SGD: *sgd
    Old terms frozen: *sgd
    First direction only: *sgd
    One decoupled LoRA: *sgd
    As in the paper: *sgd
    Random rows: *sgd
    Rows from zero: *sgd
    The library's head: *sgd
    pfd: *sgd
    SD-LoRA with CoTo: *sgd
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
    far: {data: {name: domainnet, tasks: 5, order_seed: 1993}}
    backbone: {model: facebook/dino-vitb16}
