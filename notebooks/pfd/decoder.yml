# Tasks in turn on a decoder-only model. Each scale is laid over `common`.
format: 1

common:
  # Steps are for each task. Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 3e-4, betas: [0.9, 0.999], schedule: constant}
  seeds: 3
  always_widen: true
  widen: 1
  methods:
    frozen: {data: {final_only: true}, training: {steps: 0}}
    Sequential LoRA: {name: lora, options: &block {r: 4, lora_alpha: 32}}
    o_lora_adapter: {options: *block}
    pfd: {options: *block}
  extra:
    # The weight of O-LoRA's penalty is chosen on validation data. Its authors have 0.5.
    penalties: [0.5, 0.05, 0.005]

smoke:
  model: tiny/llama
  data: {name: generated/sums/0+generated/sums/1, max_train: 8, max_eval: 4, max_answer_length: 2}
  training: {steps: 2, batch_size: 4}
  seeds: 1
  rates: [1e-2]
  extra: {penalties: [0.5]}

# In half the steps, a plain LoRA hardly learnt the first task, by its validation scores.
cpu:
  model: HuggingFaceTB/SmolLM2-135M
  data:
    name: long_sequence/sst2+long_sequence/agnews+long_sequence/qqp
    max_train: 192
    max_eval: 40
    max_instruction_length: 48
    max_length: 64
    keep_end: 40
    max_answer_length: 6
  training: {steps: 48, batch_size: 4, schedule: linear, clip: 1.0, dropout: false}
  rates: [3e-4, 1e-3, 3e-3]

# The settings of PFD's scripts, on one order of SuperNI. They count epochs, and stop each task at its
# best. Here every task has the steps of a typical one, and ends at its last.
paper:
  model: meta-llama/Llama-2-7b-chat-hf
  precision: bf16
  data:
    name: superni/order_1
    max_length: 896
    keep_end: 128
    max_instruction_length: 128
    max_answer_length: 50
  training: {steps: 1250, batch_size: 32, accumulate: 8, checkpointing: true}
  rates: [2.5e-5, 5e-5, 1e-4]
