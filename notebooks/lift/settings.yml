# Word problems, for all sections but the first. Each scale is laid over `common`. AdaMSS's
# `mathematics.yml` repeats the cpu set-up, so that the two share runs.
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
    dora: {options: *all}
    pissa: {options: *all}
    s2ft: {}
    lift: {}
    LIFT_MLP: {name: lift, options: {target_modules: mlp}}
    Largest weights: {name: lift, options: {criterion: magnitude}}
    Largest gradients: {name: lift, options: {criterion: gradient}}
    Largest movement: {name: lift, options: {criterion: movement}}
    Random mask: {name: lift, options: {criterion: random}}
  extra:
    # Abstracts of Wikipedia's articles, which have nothing to do with sums.
    text: {text: long_sequence/dbpedia, rows: 32, length: 64}
    # The methods whose step the section on memory measures.
    measured: [full, lora, lift, LIFT_MLP]
    # What changes for those runs, whose scores do not matter.
    memory: {}
    # Further variants of LIFT, by their options.
    variants: {}
    # The further rivals on word problems.
    rivals: [pissa, dora, s2ft]
    # Seeds of the masks by gradient and by movement, on which no verdict rests.
    lesser_seeds: 4

smoke:
  model: tiny/llama
  data: {name: generated/equations, max_eval: 2, max_answer_length: 4}
  training: {steps: 4, batch_size: 4}
  seeds: 1
  rates: [1e-2]
  methods:
    lora: &two {options: {r: 2}}
    dora: *two
    pissa: *two
    lift: *two
    LIFT_MLP: *two
    Largest weights: *two
    Largest gradients: *two
    Largest movement: *two
    Random mask: *two
  extra:
    text: {text: generated/texts, rows: 4, length: 8}
    variants: {Every 2 steps: {refresh_every: 2}}
    every: 1
    directions: 4

cpu:
  model: HuggingFaceTB/SmolLM2-135M
  # The answer to learn is a calculator's steps. The loss takes every held-out row.
  data:
    name: suites/chains
    max_train: 1600
    max_eval: 16
    max_validation: 500
    max_replies: 2
    max_length: 192
    max_answer_length: 64
  # One epoch.
  training: {steps: 200, batch_size: 8}
  seeds: 3
  rates: [1e-3, 3e-3, 9e-3]
  # Rank 16 is 4.6% of the projections, as rank 128 is 4.9% of LLaMA-2-7B's.
  methods:
    full: {options: &top {layers_to_transform: [-4, -3, -2, -1]}, rates: [3.33e-4, 1e-3, 3e-3]}
    lora: &doubled {options: {<<: *top, r: 16, lora_alpha: 32}}
    dora: *doubled
    pissa: {options: {<<: *top, r: 16, lora_alpha: 16}}
    s2ft: {options: {<<: *top, share: 0.092}}
    lift: &budget {options: {<<: *top, r: 16}, rates: [3e-3, 9e-3, 2.7e-2]}
    LIFT_MLP: *budget
    Largest weights: *budget
    Largest gradients: *budget
    Largest movement: *budget
    Random mask: *budget
  extra:
    # Ranks are measured in every trained block, and overlaps on this many directions.
    every: 1
    directions: 16
    rivals: []
    lesser_seeds: 1
    memory:
      options: {layers_to_transform: null}
      data: {max_train: 40, max_validation: 1, max_answer_length: 32}
      training: {steps: 5}

# The authors' scripts for LLaMA-2-7B, with a grid around each rate. They stop an answer at 256 tokens;
# here one limit serves training too, so it is longer. They do not clip, and protocol 2 clips at 1.
# Full fine-tuning is in float32, and needs a GPU of about 110 GB.
paper:
  model: meta-llama/Llama-2-7b-hf
  precision: bf16
  data:
    name: suites/math_10k
    max_validation: 100
    max_length: 1024
    max_answer_length: 512
    cue: "\n\n### Response:"
    beams: 4
  training: {steps: 1850, batch_size: 16, accumulate: 4, warmup: 0.03, checkpointing: true}
  rates: [1e-4, 2e-4, 4e-4]
  methods:
    full: {rates: [2.5e-5, 5e-5, 1e-4]}
    lora: {options: {r: 128, lora_alpha: 256, lora_dropout: 0.05}}
    dora: {options: {r: 64, lora_alpha: 128, lora_dropout: 0.05}}
    pissa: {options: {r: 128, lora_alpha: 128}}
    lift: &theirs {options: {r: 128, filter_rank: 64, refresh_every: 400}}
    LIFT_MLP: *theirs
    Largest weights: *theirs
    Largest gradients: *theirs
    Largest movement: *theirs
    Random mask: *theirs
  extra:
    text: {rows: 500, length: 256}
    variants:
      Every 50 steps: {refresh_every: 50}
      Every 100 steps: {refresh_every: 100}
      Every 200 steps: {refresh_every: 200}
      Every 1,000 steps: {refresh_every: 1000}
      LIFT, fixed: {refresh_every: null}
      Random and fixed: {criterion: random, refresh_every: null}
      Least principal: {criterion: smallest}
    every: 1
    directions: 128
    # A study has one device, and a step of full fine-tuning takes over 100 GB. Add it if yours fits.
    measured: [lora, lift, LIFT_MLP]
