# Six methods on several tasks. Each scale is laid over `common`, and its own model and data are the
# images'.
format: 1

common:
  protocol: 2
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3}
  # Merging takes two runs, so this makes two pairs.
  seeds: 4
  always_widen: true
  widen: 1
  methods:
    lora: &targets {options: {target_modules: [query, value]}}
    dora: *targets
    pissa: *targets
    coto: *targets
    lift: *targets
    adamss: *targets
  extra:
    # The small budget and the large one.
    ranks: [1, 8]

smoke:
  model: tiny/vit
  data: {name: generated/images, classes: 3, shots: 4, max_eval: 6}
  training: {steps: 2, batch_size: 4}
  seeds: 2
  rates: [2e-2]
  methods:
    adamss: {options: {subspaces: 2, segmentation: random}}
  extra:
    ranks: [2]
    tasks:
      Arithmetic:
        model: tiny/llama
        data: {name: generated/equations, max_eval: 1, max_answer_length: 2}

cpu:
  model: facebook/dinov2-small
  data: {name: gtsrb_original, classes: 20, shots: 16, image_size: 42, max_eval: 400}
  training: {steps: 160, batch_size: 16, head_lr: 1e-3, zero_rows: true, dropout: false}
  rates: [1.5e-3, 4.5e-3, 1.35e-2]
  methods:
    # A head alone needs a far higher rate on text than on images, and its trials cost little.
    frozen: {rates: [1.5e-3, 4.5e-3, 1.35e-2, 4.05e-2, 0.1215, 0.3645]}
    lora: &top {options: &four {layers_to_transform: [-4, -3, -2, -1]}}
    dora: *top
    pissa: *top
    coto: &higher {<<: *top, rates: [4.5e-3, 1.35e-2, 4.05e-2]}
    lift: *higher
    # Ten subspaces of this basis have about as many values as a row of these models.
    adamss: {<<: *higher, options: {<<: *four, basis_rank: 40}}
  extra:
    tasks:
      Text:
        model: intfloat/e5-small-v2
        data: {name: glue/sst2, max_length: 32, max_train: 1600, max_eval: 400}
        training: {steps: 200, batch_size: 8}

paper:
  model: google/vit-base-patch16-224-in21k
  precision: bf16
  data: {name: stanford_cars}
  training: {steps: 1830, batch_size: 40, head_lr: 5e-3, augment: true}
  rates: [1e-4, 4e-4, 1.6e-3, 6.4e-3, 2.56e-2]
  methods:
    adamss: {options: {basis_rank: 80, segmentation: kmeans}}
  extra:
    ranks: [1, 16]
    tasks:
      QNLI:
        model: FacebookAI/roberta-base
        data: {name: glue/qnli, whole: true, max_length: 512}
        training: {steps: 32100, batch_size: 32, warmup: 0.06, augment: false}
      Arithmetic:
        model: meta-llama/Llama-2-7b-hf
        data:
          name: suites/math_10k
          whole: true
          max_validation: 100
          max_length: 1024
          max_answer_length: 512
          cue: "\n\n### Response:"
        training: {batch_size: 16, accumulate: 4, warmup: 0.03, checkpointing: true, augment: false}
