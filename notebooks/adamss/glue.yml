# Tasks of GLUE. Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  data: {name: glue/cola}
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3, betas: [0.9, 0.999], zero_rows: true}
  always_widen: true
  widen: 1
  # The published sizes at rank 1 include the targets' biases, so those train too.
  methods:
    frozen: {training: {head_lr: null}}
    LoRA, rank 1: {name: lora, options: &one {r: 1, lora_alpha: 1, bias: lora_only}, keep_rank: true}
    LoRA, rank 8: {name: lora, options: &eight {r: 8, lora_alpha: 8}, keep_rank: true}
    wegeft: {}
    AdaMSS-base: {name: adamss, options: {allocation: null}}
    adamss: {}
  extra:
    tasks: [glue/cola, glue/sst2]
    # Whether each task has its own rates, or all take those of the first.
    tune_each: false
    # Steps for the tasks that do not take the scale's.
    lengths: {}

smoke:
  model: tiny/roberta
  data: {name: generated/texts, max_eval: 8}
  training: {steps: 4, batch_size: 4}
  seeds: 1
  rates: [1e-2]
  methods:
    AdaMSS-base: &small {options: {subspaces: 2, segmentation: random}}
    adamss: *small
  extra: {tasks: [generated/texts]}

cpu:
  model: distilbert/distilroberta-base
  data: {max_length: 64}
  # Two epochs.
  training: {steps: 400, batch_size: 16, head_lr: 1e-3, dropout: false}
  seeds: 6
  rates: [1.5e-3, 3e-3, 6e-3]
  methods:
    LoRA, rank 1: {options: &top {layers_to_transform: [-3, -2, -1]}}
    LoRA, rank 8: {options: *top}
    # Its size does not shrink with depth. On a quarter of RoBERTa-Base's blocks, it takes a quarter
    # of its rank.
    wegeft: {options: {<<: *top, r: 4, lora_alpha: 4}}
    AdaMSS-base: &higher {options: *top, rates: [6e-3, 1.2e-2, 2.4e-2]}
    adamss: *higher

# A hundred epochs of 32 texts. The authors report the best epoch on the split that is our test, and
# we the last. They also tune the head's rate and the weight decay for each task.
paper:
  model: FacebookAI/roberta-base
  precision: bf16
  data: {max_length: 512}
  training: {steps: 321000, batch_size: 32, head_lr: 5e-3, weight_decay: 5e-3, warmup: 0.06}
  seeds: 5
  rates: [5e-4, 1e-3, 1e-2]
  methods:
    LoRA, rank 8: &lower {rates: [1e-4, 4e-4, 1.6e-3]}
    # The other rows of the paper's table.
    full: {rates: [1e-5, 2e-5, 5e-5], training: {head_lr: null}}
    pissa: {<<: *lower, options: *eight}
    PiSSA, rank 1: {name: pissa, options: *one, keep_rank: true}
    adalora: {options: {init_r: 12, target_r: 8, lora_alpha: 32}}
    lora_pro: {options: *eight, rates: [2e-5, 1e-4, 5e-4]}
    loretta: {}
  extra:
    tune_each: true
    tasks: [glue/sst2, glue/qnli, glue/mrpc, glue/cola, glue/rte, glue/stsb]
    lengths: {glue/mrpc: 9200, glue/cola: 21400, glue/sst2: 204000, glue/rte: 6200, glue/stsb: 14400}
