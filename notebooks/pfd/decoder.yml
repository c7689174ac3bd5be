# Tasks in turn on a decoder-only model. Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  # Steps are for each task. Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 3e-4, betas: [0.9, 0.999], schedule: constant}
  seeds: 4
  always_widen: true
  widen: 1
  methods:
    frozen: {training: {steps: 0}}
    pfd: {options: &block {r: 4, lora_alpha: 32}}
    Sequential LoRA: {name: lora, options: *block}
    Replay: {name: lora, options: *block, training: {replay: 0.02}}

smoke:
  model: tiny/llama
  data:
    {name: generated/sums/0+generated/sums/1, max_train: 8, max_eval: 4, max_answer_length: 2, final_only: true}
  training: {steps: 2, batch_size: 4}
  seeds: 1
  rates: [1e-2]

cpu:
  model: HuggingFaceTB/SmolLM2-135M
  # Each seed draws an order of these tasks.
  data:
    name: long_sequence/sst2+long_sequence/agnews+long_sequence/yahoo
    final_only: true
    max_train: 256
    max_eval: 80
    max_validation: 48
    max_instruction_length: 24
    max_length: 40
    keep_end: 16
    max_answer_length: 6
  # One epoch.
  training: {steps: 64, batch_size: 4, schedule: linear, dropout: false}
  rates: [5e-4, 1e-3, 2e-3]
  methods:
    Replay: {training: {replay: 0.1}}

# The settings of PFD's scripts, on one order of SuperNI. They count epochs, and stop each task at its
# best. Here every task has the steps of a typical one, and ends at its last.
paper:
  model: meta-llama/Llama-2-7b-chat-hf
  precision: bf16
  data:
    name: superni/order_1
    final_only: true
    max_length: 896
    keep_end: 128
    max_instruction_length: 128
    max_answer_length: 50
  training: {steps: 1250, batch_size: 32, accumulate: 8, checkpointing: true}
  rates: [2.5e-5, 5e-5, 1e-4]
