# The settings of CoTo's section on image generation. Each scale is laid over `common`.
format: 1

common:
  protocol: 2
  # `data` is the object, and `extra.style` the style. The default split would tune on the one
  # picture of this dog that has another background.
  data: {name: dreambooth_original/dog6, split_seed: 1}
  # Every trained method takes its rate from a grid, so `lr` is only a placeholder.
  training: {steps: 48, lr: 5e-5, batch_size: 2}
  seeds: 5
  methods:
    frozen: {training: {steps: 0}}
    LoRA: {name: lora}
    LoRA-CoTo: {name: coto, options: {adapter: lora}}
    HiRA: {name: hira}
    HiRA-CoTo: {name: coto, options: {adapter: hira}}
  # `study` is `generation`, whose `network` is a vision transformer, or `fid_lpips`, whose `network`
  # is a folder of weights. That needs the `fid` extra, and pictures of 32 pixels or more.
  extra: {style: dtd10_original/banded, study: generation, weights: [1, 1], others: {}}

smoke:
  model: tiny/sdxl
  data: {name: generated/object}
  training: {steps: 6}
  seeds: 1
  rates: [3e-2]
  methods:
    LoRA: &tiny_lora
      options: {r: 4, lora_alpha: 4, target_modules: &attention [to_q, to_k, to_v, to_out.0]}
    LoRA-CoTo: *tiny_lora
    HiRA: &tiny_hira {options: {r: 4, target_modules: *attention}, rates: [3e-1]}
    HiRA-CoTo: *tiny_hira
  extra: {style: generated/style, samples: 3, sampler_steps: 2, network: tiny/dinov2, network_size: 16}

cpu:
  model: google/ddpm-cifar10-32
  # The loss is near 0.002, and clipping at 1 would never act.
  training: {warmup: 0.05, clip: 0.01}
  rates: [2.5e-3, 5e-3, 1e-2]
  methods:
    LoRA: &lora
      options:
        r: 16
        lora_alpha: 16
        # This U-Net has six attention layers, so the time input of each residual block adapts too.
        target_modules: &linear [to_q, to_k, to_v, to_out.0, time_emb_proj]
    LoRA-CoTo: *lora
    # HiRA's update is multiplied by the small frozen weights, so it needs higher rates.
    HiRA: &hira {options: {r: 16, target_modules: *linear}, rates: [2e-2, 4e-2, 8e-2]}
    HiRA-CoTo: *hira
  extra:
    samples: 16
    sampler_steps: 8
    network: facebook/dinov2-small
    network_size: 112
    # Of the object's update and the style's. At equal weights, one concept drives out the other.
    weights: [1, 0.5]
    # Objects, each with a style, that failed the gate at equal weights and the middle rate.
    others:
      dreambooth_original/dog6: dtd10_original/banded
      dreambooth_original/teapot: dtd10_original/chequered
      dreambooth_original/backpack: dtd10_original/bubbly
      dreambooth_original/dog: dtd10_original/cracked

# The defaults of ziplora-pytorch, which CoTo's experiment was built on. Its rate is 5e-5.
paper:
  model: stabilityai/stable-diffusion-xl-base-1.0
  precision: bf16
  data: {image_size: 1024}
  training: {steps: 1000, batch_size: 1, schedule: constant, betas: [0.9, 0.999], checkpointing: true}
  rates: [1.7e-5, 5e-5, 1.5e-4]
  methods:
    LoRA: &large_lora {options: {r: 64, lora_alpha: 64, target_modules: *attention}}
    LoRA-CoTo: *large_lora
    HiRA: &large_hira {options: {r: 64, target_modules: *attention}, rates: [5e-4, 1.5e-3, 4.5e-3]}
    HiRA-CoTo: *large_hira
  extra: {samples: 50, sampler_steps: 50, study: fid_lpips, network: _fid}
