# Six tasks of GLUE. Each scale is laid over `common`.
format: 1

common:
  data: {name: glue/sst2}
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3, betas: [0.9, 0.999], warmup: 0.06}
  always_widen: true
  widen: 1
  # The published sizes at rank 1 include the targets' biases, so those train too.
  methods:
    frozen: {training: {head_lr: null}}
    full: {}
    lora: {options: &eight {r: 8, lora_alpha: 8}}
    LoRA, rank 1: {name: lora, options: &one {r: 1, lora_alpha: 1, bias: lora_only}, keep_rank: true}
    pissa: {options: *eight}
    PiSSA, rank 1: {name: pissa, options: *one, keep_rank: true}
    adalora: {options: {init_r: 12, target_r: 8, lora_alpha: 32}}
    lora_pro: {options: *eight}
    loretta: {}
    wegeft: {}
    AdaMSS-base: {name: adamss, options: {allocation: null}}
    adamss: {}
  extra:
    # SST-2 is first. On QNLI the small encoder's head alone is level with LoRA in validation, so
    # rates chosen there would be chosen by noise.
    tasks: [glue/sst2, glue/qnli, glue/mrpc, glue/cola, glue/rte, glue/stsb]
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
  # CoTo's section on six tasks says why it is this encoder.
  model: cross-encoder/ms-marco-MiniLM-L6-v2
  data: {max_length: 64, max_eval: 300}
  # Without clipping, plain LoRA stays at the floor of SST-2 in validation at two rates of three.
  training: {steps: 120, batch_size: 8, head_lr: 3e-3, clip: 1.0}
  seeds: 4
  rates: [1e-3, 3e-3, 1e-2]
  methods:
    full: {rates: [3e-5, 1e-4, 3e-4]}
    lora_pro: {rates: [1e-4, 3e-4, 1e-3]}
    adalora: &higher {rates: [3e-3, 1e-2, 3e-2]}
    LoRA, rank 1: *higher
    # Its random start is twice as large at half the width, which this alpha undoes.
    loretta: {<<: *higher, options: {lora_alpha: 8}}
    # The model is half as wide as RoBERTa-Base. With half the basis, sizes keep the paper's ratios.
    AdaMSS-base: &half {options: {basis_rank: 50}, rates: [1e-2, 3e-2, 0.1]}
    adamss: *half
    # It has half the depth too, which does not shrink WeGeFT.
    wegeft: {options: {r: 8, lora_alpha: 8}}
  extra:
    # In 120 steps, whether plain LoRA leaves the floor of SST-2 depends on its seed.
    lengths: {glue/sst2: 300, glue/cola: 300}

# A hundred epochs of 32 texts. The authors report the best epoch on the split that is our test, and
# we the last. They also tune the head's rate and the weight decay for each task.
paper:
  model: FacebookAI/roberta-base
  precision: bf16
  data: {max_length: 512}
  training: {steps: 321000, batch_size: 32, head_lr: 5e-3, weight_decay: 5e-3}
  seeds: 5
  rates: [5e-4, 1e-3, 1e-2]
  methods:
    lora: &lower {rates: [1e-4, 4e-4, 1.6e-3]}
    pissa: *lower
    lora_pro: {rates: [2e-5, 1e-4, 5e-4]}
    full: {rates: [1e-5, 2e-5, 5e-5], training: {head_lr: null}}
  extra:
    tune_each: true
    lengths: {glue/mrpc: 9200, glue/cola: 21400, glue/sst2: 204000, glue/rte: 6200, glue/stsb: 14400}
