# Six methods on three tasks. Each scale is laid over `common`, and its own model and data are the
# images'.
format: 1

common:
  # Every method takes its rate from a grid, so `lr` is only a placeholder.
  training: {lr: 1e-3}
  # Merging takes two runs, so this makes two pairs.
  seeds: 4
  always_widen: true
  widen: 1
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
        tune_by: answer_loss

cpu:
  model: facebook/dinov2-small
  data: {name: gtsrb, classes: 20, shots: 8, image_size: 56, max_validation: 300}
  training: {steps: 80, batch_size: 16, head_lr: 3e-3}
  rates: [5e-4, 2e-3, 8e-3, 3.2e-2]
  methods:
    # Ten subspaces of this basis have about as many values as a row of these models.
    adamss: {options: {basis_rank: 40}}
  extra:
    tasks:
      QNLI:
        model: cross-encoder/ms-marco-MiniLM-L6-v2
        data: {name: glue/qnli, max_length: 64, max_eval: 300}
        training: {steps: 120, batch_size: 8, warmup: 0.06, clip: 1.0}
      Arithmetic:
        model: HuggingFaceTB/SmolLM2-135M
        data:
          name: suites/equations
          max_train: 120
          max_eval: 24
          max_validation: 24
          max_length: 192
          max_answer_length: 28
        training: {steps: 30, batch_size: 4, warmup: 0.03}
        tune_by: answer_loss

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
        tune_by: answer_loss
