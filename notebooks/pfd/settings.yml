# Language tasks that come in turn. Each scale is laid over `common`.
# The scale's own data is the short sequence, on which variants are compared.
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
    Replay: {name: lora, options: *block, training: {replay: 0.02}}
    o_lora_adapter: {options: *block}
    sapt: {options: *block}
    SAPT, no replay: {name: sapt, options: {<<: *block, replay_weight: 0}}
    # For `together/swapped`. Nothing scales its update, so its rates are higher.
    sd_lora: {options: {r: 4}}
  extra:
    benchmarks:
      Long Sequence:
        orders: [long_sequence/order_5, long_sequence/order_4]
      SuperNI:
        orders: [superni/order_1, superni/order_2]
    # The weights of two penalties, which are compared on validation data. The authors have 0.5 for
    # O-LoRA, and for SAPT 0.5 on SuperNI and 0.1 on Long Sequence.
    penalties:
      o_lora_adapter: {penalty: [0.5, 0.05, 0.005]}
      sapt: {replay_weight: [0.5, 0.1, 2.5]}
    # Tasks of SuperNI that Long Sequence does not hold, one of each kind.
    unseen:
      name: "superni/task875_emotion_classification+superni/task591_sciq_answer_generation+\
        superni/task1510_evalution_relation_extraction+superni/task1729_personachat_generate_next+\
        superni/task511_reddit_tifu_long_text_summarization"
    temperatures: [0.01, 0.1, 10, 100]
    ranks: [2, 8]
    # The sizes of task whose means are attacked.
    sizes: [2, 8, 32]

smoke:
  model: tiny/t5
  data: {name: &two generated/sums/0+generated/sums/1, max_train: 8, max_eval: 4, max_answer_length: 2}
  training: {steps: 2, batch_size: 4}
  seeds: 1
  rates: [1e-2]
  extra:
    benchmarks:
      Long Sequence: &one {orders: [*two]}
      SuperNI: *one
    penalties: {o_lora_adapter: {penalty: [0.5]}, sapt: {replay_weight: [0.5]}}
    unseen: {name: generated/sums/2}
    temperatures: [0.01]
    ranks: [2]
    sizes: [2]
    half: [0]

cpu:
  model: google-t5/t5-small
  # Every instruction of Long Sequence fits. A long input keeps its end, where its question is.
  data:
    max_train: 192
    max_eval: 80
    max_instruction_length: 48
    max_length: 64
    keep_end: 40
    max_answer_length: 6
  # One epoch, chosen on a plain LoRA's validation scores. With half the examples, or with dropout
  # and a constant rate, it stayed near the floor.
  training: {steps: 48, batch_size: 4, schedule: linear, clip: 1.0, dropout: false}
  rates: [3e-4, 1e-3, 3e-3]
  methods:
    # The router keeps its authors' rate: at a block's, it sent a new task to the old block. The share
    # gives about their number of prompts for each task.
    sapt: {options: {replay_share: 0.1}, training: &router {router_lr: 3e-4}}
    SAPT, no replay: {training: *router}
    sd_lora: {rates: [1e-3, 3e-3, 1e-2], training: {alpha_lr: 3e-2}}
  extra:
    benchmarks:
      # A whole matrix of scores takes 120 tests, so these have few questions.
      Long Sequence: {data: {max_eval: 24, max_validation: 64}}
      SuperNI: {data: {max_eval: 16, max_validation: 48, max_answer_length: 20}}
    unseen: {max_eval: 40, max_instruction_length: 128, max_length: 192, max_answer_length: 20}
    # The half of the encoder's layers that route.
    half: [0, 2, 4]

# The settings of SAPT's scripts for T5-Large. They count epochs, and stop each task at its best. Here
# every task has the steps of a typical one, and ends at its last. The short sequence is ours.
paper:
  model: google-t5/t5-large
  precision: bf16
  data: {max_length: 384, keep_end: 128, max_instruction_length: 128, max_answer_length: 50}
  training: {steps: 750, batch_size: 32}
  rates: [1e-4, 3e-4, 1e-3]
  methods:
    sd_lora: {rates: [3e-4, 1e-3, 3e-3]}
  extra:
    benchmarks:
      Long Sequence: {options: {r: 8}}
      SuperNI: {training: {steps: 2500}}
    half: [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22]
