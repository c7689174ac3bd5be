# Language tasks that come in turn. Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  # Each seed draws an order of these tasks.
  data:
    name: long_sequence/agnews+long_sequence/yahoo+long_sequence/sst2+long_sequence/mnli
    final_only: true
  # Steps are for each task. Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 3e-4, betas: [0.9, 0.999], schedule: constant}
  seeds: 5
  widen: 1
  methods:
    frozen: {training: {steps: 0}}
    pfd: {options: &block {r: 4, lora_alpha: 32}}
    Sequential LoRA: {name: lora, options: *block}
    Replay: {name: lora, options: *block, training: {replay: 0.02}}
    # Its authors weigh the penalty by 0.5, the default. Each weight gets a rate of its own.
    o_lora_adapter: {options: *block}
    O-LoRA, 0.05: {name: o_lora_adapter, options: {<<: *block, penalty: 0.05}}
    O-LoRA, 0.005: {name: o_lora_adapter, options: {<<: *block, penalty: 0.005}}
    sapt: {options: *block}
    # Every stored prompt is held to its own task's block. This is our variant.
    SAPT, supervised: {name: sapt, options: {<<: *block, supervised: true, replay_weight: 10}}
    # For the sections in `together`.
    sd_lora: {options: {r: 4}}
    PFD with CoTo: {name: pfd, options: *block, training: {gated: true}}
  extra:
    # Two tasks whose answers the sequence has taught, and one with answers of its own.
    unseen: {name: long_sequence/imdb+long_sequence/cb+long_sequence/dbpedia, keep_order: true}
    # The task that is learnt twice.
    twin: long_sequence/sst2
    temperatures: [0.1, 10]
    ranks: [2, 8]
    # The numbers of prompts whose means are attacked.
    sizes: [1, 2, 4, 8, 32]

smoke:
  model: tiny/t5
  data: {name: generated/sums/0+generated/sums/1, max_train: 8, max_eval: 4, max_answer_length: 2}
  training: {steps: 2, batch_size: 4}
  seeds: 1
  rates: [1e-2]
  extra:
    unseen: {name: generated/sums/2}
    twin: generated/sums/0
    temperatures: [0.1]
    ranks: [2]
    sizes: [2]
    half: [0]

cpu:
  model: google-t5/t5-small
  # A long input keeps its end too, where MNLI's hypothesis is.
  data:
    max_train: 512
    max_eval: 150
    max_validation: 64
    max_instruction_length: 24
    max_length: 40
    keep_end: 16
    max_answer_length: 6
  # One epoch.
  training: {steps: 64, batch_size: 8, schedule: linear, dropout: false}
  rates: [1e-3, 2e-3, 4e-3]
  methods:
    # A tenth of these few rows is about as many as the authors replay.
    Replay: {training: {replay: 0.1}}
    # The router keeps its authors' rate: at a block's, it sent a new task to the old block.
    sapt: &router {options: {replay_share: 0.1}, training: {router_lr: 3e-4}}
    SAPT, supervised: *router
    sd_lora: {training: {alpha_lr: 3e-2}}
    PFD with CoTo: {rates: [2e-3, 4e-3, 8e-3]}
  extra:
    unseen: {max_eval: 100}
    # The half of the encoder's layers that route.
    half: [0, 2, 4]

# The settings of SAPT's scripts for T5-Large, on the fifteen tasks of Long Sequence. They count
# epochs, and stop each task at its best. Here every task has the steps of a typical one, and ends at
# its last. For SuperNI, pass `-p dataset superni/order_1 -p steps 2500 -p rank 4`.
paper:
  model: google-t5/t5-large
  precision: bf16
  data:
    name: long_sequence/order_5
    max_length: 384
    keep_end: 128
    max_instruction_length: 128
    max_answer_length: 50
  training: {steps: 750, batch_size: 32}
  rates: [1e-4, 3e-4, 1e-3]
  methods:
    pfd: &eight {options: {r: 8}}
    Sequential LoRA: *eight
    Replay: *eight
    o_lora_adapter: *eight
    O-LoRA, 0.05: *eight
    O-LoRA, 0.005: *eight
    sapt: {options: {r: 8, replay_weight: 0.1}}
    SAPT, supervised: *eight
    sd_lora: {<<: *eight, rates: [3e-4, 1e-3, 3e-3]}
    PFD with CoTo: *eight
  extra:
    # Tasks of SuperNI that Long Sequence does not hold, one of each kind.
    unseen:
      name: "superni/task875_emotion_classification+superni/task591_sciq_answer_generation+\
        superni/task1510_evalution_relation_extraction+superni/task1729_personachat_generate_next+\
        superni/task511_reddit_tifu_long_text_summarization"
    half: [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22]
