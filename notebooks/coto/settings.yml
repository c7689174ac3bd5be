# Few-shot image classification, for all sections but those on GLUE and generation.
# Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  data: {shots: 16}
  # The optimiser of CLIP-LoRA, the code that the authors built on. Every method takes its rate from
  # a grid, so `lr` is only a placeholder.
  training: {lr: 2e-4, betas: [0.9, 0.999], weight_decay: 0.01, schedule: cosine, snapshots: 8}
  methods:
    frozen: {training: {steps: 0, snapshots: 0}}
    # The baseline is the authors': rank 2, scaled by 1/sqrt(2), with dropout on its input.
    lora:
      options: &lora
        {r: 2, lora_alpha: 1, use_rslora: true, lora_dropout: 0.25, target_modules: [query, key, value]}
    coto: {options: *lora}
    No dropout: {name: lora, options: &plain {<<: *lora, lora_dropout: 0}}
    Dropout falling to 0: {name: progressive_dropout, options: *plain}
    Dropout falling to 0.25: {name: progressive_dropout, options: {<<: *plain, last_rate: 0.25}}
    stochastic_depth: {options: *lora}
    dora: {options: *lora}
    DoRA with CoTo: {name: coto, options: {<<: *lora, adapter: dora}}
    hira: {options: &hira {r: 2, hira_dropout: 0.25, target_modules: [query, key, value]}}
    HiRA with CoTo: {name: coto, options: {<<: *hira, adapter: hira}}
  extra:
    # The seeds of the grid of rates, of DoRA and HiRA, and of the further data sets.
    side_seeds: 4
    # Rates that tuning tries, and that the comparison across rates leaves out.
    unswept: []
    # The rivals' and the other schedules' runs decide no claim.
    rivals: [No dropout, Dropout falling to 0, Dropout falling to 0.25, stochastic_depth]
    rival_seeds: 4

smoke:
  model: tiny/clip
  data: {name: generated/images, classes: 3, shots: 4, max_eval: 12}
  training: {steps: 4, batch_size: 6, head: prompts, prompt: "{}", snapshots: 4}
  seeds: 3
  rates: [3e-2]
  methods:
    hira: &smoke_hira {rates: [0.1]}
    HiRA with CoTo: *smoke_hira
  extra:
    datasets: [{data: {name: digits}}]
    lengths: [{steps: 8, seeds: 2}]
    side_seeds: 3
    rivals: [Dropout falling to 0, stochastic_depth]
    rival_seeds: 2
    sparsities: [0.5]
    players: module
    evaluations: 52
    rows: 12

cpu:
  model: facebook/dinov2-small
  # At rank 8, CoTo had not fitted 8 shots halfway up its ramp, and with 6, LoRAs fused too well.
  data: {name: gtsrb_original, classes: 20, shots: 7, image_size: 42}
  training: {steps: 1400, batch_size: 12, head: fixed, snapshots: 4}
  seeds: 6
  rates: [1.5e-3, 3e-3, 6e-3, 1.2e-2]
  widen: 1
  methods:
    # At rank 16, these adapters have 221,000 values, and the authors' have 184,000.
    lora: &top {options: &wider {r: 16, layers_to_transform: [-6, -5, -4, -3, -2, -1]}}
    coto: *top
    No dropout: *top
    Dropout falling to 0: *top
    Dropout falling to 0.25: *top
    stochastic_depth: *top
    dora: *top
    DoRA with CoTo: *top
    # HiRA's update is multiplied by the weights, which are small.
    hira: {options: *wider, rates: [5e-3, 1e-2, 2e-2]}
    HiRA with CoTo: {options: *wider, rates: [1e-2, 2e-2, 4e-2]}
  extra:
    # The further lengths of a run.
    lengths: [{steps: 200, seeds: 4}, {steps: 500, seeds: 4}, {steps: 8000, seeds: 2}]
    rival_seeds: 2
    # LoRA collapses at this rate, which would hand CoTo the comparison.
    unswept: [1.2e-2]
    # The further data sets that are pruned. With more images, CoTo fails its gate on them.
    datasets:
      - data: {name: omniglot, classes: 10, shots: 4}
      - data: {name: digits, classes: null, shots: 4}
    sparsities: [0.25, 0.5, 0.7, 0.9]
    # For Shapley values: who plays, how many coalitions are scored, and on how many images.
    players: block
    evaluations: 64
    rows: 200

paper:
  model: openai/clip-vit-base-patch16
  precision: bf16
  # If you change the data set, change its prompt too.
  data: {name: dtd}
  training: {steps: 8000, batch_size: 32, head: prompts, prompt: "{} texture.", augment: true}
  seeds: 8
  rates: [5e-5, 1e-4, 5e-4, 1e-3, 5e-3]
  methods:
    hira: &paper_hira {rates: [5e-4, 1e-3, 5e-3, 1e-2, 5e-2]}
    HiRA with CoTo: *paper_hira
  extra:
    # The prompts are those of CoOp (Zhou et al. 2022). Five sets are read from class folders,
    # whose names go into the prompts: name ImageNet's in words, and not as n01440764.
    datasets:
      - {data: {name: imagenet}, training: &photo {prompt: "a photo of a {}."}}
      - {data: {name: sun397}, training: *photo}
      - {data: {name: fgvc_aircraft}, training: {prompt: "a photo of a {}, a type of aircraft."}}
      - {data: {name: eurosat}, training: {prompt: "a centered satellite photo of {}."}}
      - {data: {name: stanford_cars}, training: *photo}
      - {data: {name: food101}, training: {prompt: "a photo of {}, a type of food."}}
      - {data: {name: oxford_pets}, training: {prompt: "a photo of a {}, a type of pet."}}
      - {data: {name: flowers102}, training: {prompt: "a photo of a {}, a type of flower."}}
      - {data: {name: caltech101}, training: *photo}
      - {data: {name: ucf101}, training: {prompt: "a photo of a person doing {}."}}
    lengths: [{steps: 200}, {steps: 600}, {steps: 2000}]
    sparsities: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    players: module
    evaluations: 2000
    rows: 1000
