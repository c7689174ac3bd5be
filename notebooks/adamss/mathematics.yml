# Word problems. Each scale is laid over `common`. At cpu scale, `frozen`, `full`, `lora` and `pissa`
# are the runs of LIFT's chapter.
format: 1

common:
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 2e-4, warmup: 0.03}
  seeds: 4
  always_widen: true
  widen: 1
  # Accuracy on a few validation questions would leave the rate to luck.
  tune_by: answer_loss
  methods:
    frozen: {training: {steps: 0}}
    full: {}
    lora: {options: &all {target_modules: [attention, mlp]}}
    pissa: {options: *all}
    lora_pro: {options: *all}
    loretta: {}
    adamss: {options: {<<: *all, r: 3}}
  extra:
    # The second set of targets.
    few: [query, value]

smoke:
  model: tiny/llama
  data: {name: generated/equations, max_eval: 2, max_answer_length: 4}
  training: {steps: 4, batch_size: 4}
  seeds: 1
  rates: [1e-2]
  methods:
    lora: &two {options: {r: 2}}
    pissa: *two
    lora_pro: *two
    adamss: {options: {subspaces: 2, segmentation: random}}

cpu:
  model: HuggingFaceTB/SmolLM2-135M
  data:
    name: suites/equations
    max_train: 480
    max_eval: 24
    max_validation: 96
    max_length: 192
    max_answer_length: 28
  training: {steps: 60, batch_size: 8}
  rates: [3e-4, 1e-3, 3e-3]
  methods:
    full: {rates: [1e-4, 3e-4, 1e-3]}
    lora: &doubled {options: {r: 16, lora_alpha: 32}}
    pissa: {options: {r: 16, lora_alpha: 16}}
    # It moves the weight as full fine-tuning would, and so takes the same rates.
    lora_pro: {<<: *doubled, rates: [1e-4, 3e-4, 1e-3]}
    loretta: {rates: [3e-3, 1e-2, 3e-2]}
    adamss: {options: {basis_rank: 50}, rates: [1e-2, 3e-2, 0.1]}

# The authors give AdaMSS's rate, and not its budget or the rivals' rates.
# Full fine-tuning is in float32, and needs a GPU of about 110 GB.
paper:
  model: meta-llama/Llama-2-7b-hf
  precision: bf16
  data:
    name: suites/metamath
    max_train: 100000
    max_length: 512
    max_answer_length: 512
    cue: "\n\n### Response:"
  training: {steps: 25000, batch_size: 4, betas: [0.9, 0.999], checkpointing: true}
  rates: [2e-5, 1e-4, 6e-4]
  methods:
    full: {rates: [5e-6, 2e-5, 1e-4]}
    lora: {options: {r: 128, lora_alpha: 128}}
    pissa: &eight {options: {r: 8, lora_alpha: 8}}
    lora_pro: *eight
    loretta: &higher {rates: [2e-4, 6e-4, 2e-3]}
    # A normalised cut of 11,008 rows is costly, and the authors' code takes k-means.
    adamss: {<<: *higher, options: {segmentation: kmeans}}
