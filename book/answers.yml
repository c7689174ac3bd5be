# What the front page and the README quote. No result of ours is here: the advice follows from the
# verdict on the method's lead over LoRA, which is either a `claim` or the `gap` that a `page` glues.
# Every decisive verdict is listed. `also` adds claims whatever their verdict, and glued results.
methods:
  coto:
    does: switches a LoRA's adapters on gradually during training
    use: adapters that you will prune, or fuse with others of the same task
    measure: Accuracy on images, after two adapters are fused
    claim: coto.merging
    also:
      - coto.pruning
      - coto.variants
      - coto.multi-task
      - coto.generation
      - page: coto/length
      - page: coto/pruning
        text: >
          In points of pruned accuracy, CoTo {glue:text}`depth` stochastic depth, an older way to
          switch blocks off: {glue:text}`depth_gap`.
  lift:
    does: trains the few weights that dominate a low-rank approximation
    use: a high-rank update at LoRA's budget
    measure: Held-out loss on word problems, where lower is better
    claim: lift.arithmetic
    in_points: {statement: LIFT solves more word problems than LoRA, effects: "1.3", ours: points}
    also: [lift.effective-rank, lift.forgetting]
  adamss:
    does: gives each cluster of a weight's rows a tiny update, then freezes the least useful
    use: the smallest budgets
    measure: Accuracy on images, against LoRA at its best rank
    page: adamss/images
    gap: lora
    also:
      - adamss.images
      - adamss.glue
      - adamss.generation
      - adamss.structure
      - adamss.allocation
      - page: adamss/images
        text: >
          In points of accuracy, it {glue:text}`equal` a LoRA of rank 3, which is a little under its
          peak size: {glue:text}`equal_gap`. With no freezing, it {glue:text}`unfrozen` that LoRA:
          {glue:text}`unfrozen_gap`. Its adapter takes {glue:text}`stored:.1f` times the bytes.
      - page: adamss/clusters
        text: >
          In points of accuracy, its clustering {glue:text}`partition` a random partition:
          {glue:text}`partition_gap`.
  sd_lora:
    does: keeps old tasks' directions and relearns their magnitudes
    use: new classes, with no stored data, if it beats a frozen model under the library's head
    measure: Accuracy after the last task, against one LoRA trained throughout
    page: sd_lora/method
    gap: one
    also:
      - sd-lora.baselines
      - page: sd_lora/ablations
        text: >
          In points of accuracy on CIFAR-100, SD-LoRA with the library's head {glue:text}`adapter` the
          frozen model with that head: {glue:text}`adapter_gap`.
  pfd:
    does: routes among per-task LoRAs by stored mean features
    use: new language tasks that each have their own instruction, with no stored data
    measure: Mean score after the last task, against one LoRA that replays a tenth of the old data
    page: pfd/comparison
    gap: replay
    also:
      - pfd.top-k
      - page: pfd/routing
        text: >
          Without instructions, PFD routes {glue:text}`without:.0f`% of the prompts rightly, in place
          of {glue:text}`with:.1f`%, and scores {glue:text}`bare:.1f` where the true task's block
          would give {glue:text}`told:.1f`.

beyond:
  - page: together/arena
  - page: together/swapped
  - page: together/gates
  - page: together/recipe
