# Word problems. Each scale is laid over `common`. At cpu scale, `frozen`, `full`, `lora` and `pissa`
# are the runs of LIFT's chapter.
format: 1

common:
  protocol: 2
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 2e-4}
  seeds: 4
  always_widen: true
  widen: 1
  methods:
    frozen: {training: {steps: 0}}
    full: {}
    lora: {options: &all {target_modules: [attention, mlp]}}
    pissa: {options: *all}
    adamss: {options: {<<: *all, r: 3}}
  extra:
    # The sets of targets, which the test averages, and the further rivals on each.
    targets:
      Every projection: {modules: [attention, mlp], rivals: [lora]}

smoke:
  model: tiny/llama
  data: {name: generated/equations, max_eval: 2, max_answer_length: 4}
  training: {steps: 4, batch_size: 4}
  seeds: 1
  rates: [1e-2]
  methods:
    lora: &two {options: {r: 2}}
    pissa: *two
    adamss: {options: {subspaces: 2, segmentation: random}}

cpu:
  model: HuggingFaceTB/SmolLM2-135M
  data:
    name: suites/chains
    max_train: 1600
    max_eval: 16
    max_validation: 500
    max_replies: 2
    max_length: 192
    max_answer_length: 64
  training: {steps: 200, batch_size: 8}
  seeds: 3
  rates: [1e-3, 3e-3, 9e-3]
  methods:
    full: {options: &top {layers_to_transform: [-4, -3, -2, -1]}, rates: [3.33e-4, 1e-3, 3e-3]}
    lora: {options: {<<: *top, r: 16, lora_alpha: 32}}
    pissa: {options: {<<: *top, r: 16, lora_alpha: 16}}
    # Twice the authors' rank, as PiSSA has, keeps the ratio of the two sizes near the paper's.
    adamss: {options: {<<: *top, r: 6}, rates: [6e-3, 1.8e-2, 5.4e-2]}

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
  training: {steps: 25000, batch_size: 4, betas: [0.9, 0.999], warmup: 0.03, checkpointing: true}
  rates: [2e-5, 1e-4, 6e-4]
  methods:
    full: {rates: [5e-6, 2e-5, 1e-4]}
    lora: {options: {r: 128, lora_alpha: 128}}
    pissa: &eight {options: {r: 8, lora_alpha: 8}}
    lora_pro: *eight
    loretta: &higher {rates: [2e-4, 6e-4, 2e-3]}
    # A normalised cut of 11,008 rows is costly, and the authors' code takes k-means.
    adamss: {<<: *higher, options: {segmentation: kmeans}}
  extra:
    targets:
      Every projection: {rivals: [lora, lora_pro]}
      Query and value: {modules: [query, value], rivals: [loretta]}
