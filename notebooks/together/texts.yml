# The language tasks of `swapped` and `gates`. Each scale is laid over `common`.
format: 1

common:
  data:
    name: long_sequence/agnews+long_sequence/mnli+long_sequence/yelp+long_sequence/amazon+long_sequence/rte
    final_only: true
  # Steps are for each task. Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 3e-4, betas: [0.9, 0.999], schedule: constant}
  seeds: 4
  always_widen: true
  widen: 1
  methods:
    frozen: {training: {steps: 0}}
    pfd: {options: &block {r: 4, lora_alpha: 32}}
    Sequential LoRA: {name: lora, options: *block}
    # Nothing scales its update, so its rates are higher.
    sd_lora: {options: {r: 4}}

smoke:
  model: tiny/t5
  data: {name: generated/sums/0+generated/sums/1, max_train: 8, max_eval: 4, max_answer_length: 2}
  training: {steps: 2, batch_size: 4}
  seeds: 1
  rates: [1e-2]

cpu:
  model: google-t5/t5-small
  data:
    max_train: 192
    max_eval: 80
    max_instruction_length: 48
    max_length: 64
    keep_end: 40
    max_answer_length: 6
  training: {steps: 48, batch_size: 4, schedule: linear, clip: 1.0, dropout: false}
  rates: [3e-4, 1e-3, 3e-3]
  methods:
    sd_lora: {rates: [1e-3, 3e-3, 1e-2], training: {alpha_lr: 3e-2}}

# The settings of SAPT's scripts for T5-Large, on our five tasks.
paper:
  model: google-t5/t5-large
  precision: bf16
  data: {max_length: 384, keep_end: 128, max_instruction_length: 128, max_answer_length: 50}
  training: {steps: 750, batch_size: 32}
  rates: [1e-4, 3e-4, 1e-3]
  methods:
    sd_lora: {rates: [3e-4, 1e-3, 3e-3]}
