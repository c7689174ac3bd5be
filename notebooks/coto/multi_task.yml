# The settings of CoTo's section on multi-task merging. Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  # Rates are tuned on this task, and used for all.
  data: {name: glue/qnli}
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 5e-4, warmup: 0.06, clip: 1.0}
  seeds: 5
  widen: 0
  methods:
    # The authors' rebuttal does not give the rank or the targets.
    lora: {options: &lora {r: 8, lora_alpha: 16, target_modules: [query, value]}}
    coto: {options: *lora}
  extra:
    tasks: [glue/cola, glue/qnli, glue/mrpc, glue/qqp, glue/rte, glue/sst2]
    # LoRA-LEGO's score is the mean over this many clusterings.
    clusterings: 5

smoke:
  model: tiny/deberta-v2
  data: {name: generated/texts, max_eval: 24}
  training: {steps: 6, batch_size: 8}
  seeds: 2
  rates: [1e-2]
  extra: {tasks: [generated/texts, generated/pairs], clusterings: 2}

cpu:
  model: intfloat/e5-small-v2
  data: {max_length: 56, max_train: 1600, max_eval: 200}
  # Two epochs. In 250 steps, CoTo had hardly begun to fit QNLI at a rate that LoRA could bear.
  training: {steps: 400, batch_size: 8, dropout: false}
  rates: [1e-3, 2e-3, 4e-3]
  methods:
    lora: &top {options: {layers_to_transform: [-6, -5, -4, -3, -2, -1]}}
    coto: *top
  extra: {clusterings: 1}

# The authors give the model's family and these two rates. The rest is our choice.
paper:
  model: microsoft/deberta-v3-base
  precision: bf16
  data: {max_length: 256}
  training: {steps: 10000, batch_size: 32}
  rates: [5e-4, 1e-3]
