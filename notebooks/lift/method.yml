# Noise on a frozen model's weights. Each scale is laid over `common`.
format: 1

common:
  # Nothing is trained. The word problems serve only a study that is asked for a score.
  training: {steps: 0, lr: 2e-4, warmup: 0.03}
  # The test draws the noise twice this many times.
  seeds: 4
  rates: [2e-4]
  methods:
    frozen: {}
  extra:
    # Abstracts of Wikipedia's articles.
    text: {text: long_sequence/dbpedia, rows: 32, length: 64}
    # The shares of the weights that get noise. The test takes the middle one.
    shares: [0.01, 0.025, 0.05, 0.085, 0.12]

smoke:
  model: tiny/llama
  data: {name: generated/equations, max_eval: 2, max_answer_length: 4}
  training: {batch_size: 4}
  seeds: 1
  methods:
    lift: {options: {r: 2}}
  extra:
    text: {text: generated/texts, rows: 4, length: 8}
    shares: [0.01, 0.05, 0.12]
    noise: 0.1

cpu:
  model: HuggingFaceTB/SmolLM2-135M
  data:
    name: suites/equations
    max_train: 480
    max_eval: 24
    max_validation: 96
    max_length: 192
    max_answer_length: 28
  training: {batch_size: 8}
  methods:
    lift: {options: {r: 16}}
  # This model's weights spread about ten times as widely as LLaMA-2-7B's.
  extra: {noise: 0.1}

paper:
  model: meta-llama/Llama-2-7b-hf
  precision: bf16
  data: {name: suites/equations, max_eval: 24, max_length: 192}
  methods:
    lift: {options: {r: 128, filter_rank: 64}}
  extra:
    text: {rows: 500, length: 256}
    noise: 0.01
