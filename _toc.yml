format: jb-book
root: book/index
parts:
  - caption: The methods
    chapters:
      - file: notebooks/tour
      - file: book/claims
      - file: notebooks/cost
      - file: book/differences
  - caption: CoTo
    chapters:
      - file: notebooks/coto/method
      - file: notebooks/coto/merging
      - file: notebooks/coto/pruning
      - file: notebooks/coto/length
      - file: notebooks/coto/data_sets
      - file: notebooks/coto/accuracy
      - file: notebooks/coto/inside
      - file: notebooks/coto/multi_task
      - file: notebooks/coto/generation
  - caption: LIFT
    chapters:
      - file: notebooks/lift/method
      - file: notebooks/lift/arithmetic
      - file: notebooks/lift/selection
      - file: notebooks/lift/memory
      - file: notebooks/lift/update
  - caption: AdaMSS
    chapters:
      - file: notebooks/adamss/method
      - file: notebooks/adamss/images
      - file: notebooks/adamss/glue
      - file: notebooks/adamss/mathematics
      - file: notebooks/adamss/ablations
      - file: notebooks/adamss/clusters
      - file: notebooks/adamss/cost
  - caption: SD-LoRA
    chapters:
      - file: notebooks/sd_lora/method
      - file: notebooks/sd_lora/comparison
      - file: notebooks/sd_lora/ablations
      - file: notebooks/sd_lora/efficient
      - file: notebooks/sd_lora/why
  - caption: PFD
    chapters:
      - file: notebooks/pfd/method
      - file: notebooks/pfd/comparison
      - file: notebooks/pfd/routing
      - file: notebooks/pfd/ablations
      - file: notebooks/pfd/combining
      - file: notebooks/pfd/decoder
      - file: notebooks/pfd/cost
  - caption: Beyond the papers
    chapters:
      - file: notebooks/together/arena
      - file: notebooks/together/swapped
      - file: notebooks/together/gates
      - file: notebooks/together/recipe
  - caption: Guides
    chapters:
      - file: book/reading
      - file: book/rerunning
      - file: book/data-sets
      - file: book/your-model
      - file: book/chat-model
      - file: book/your-adapters
      - file: book/your-data
        sections:
          - file: notebooks/your_data
      - file: book/scaling
        sections:
          - file: notebooks/precision
      - file: book/new-method
  - caption: Reference
    chapters:
      - file: book/code
      - file: book/api
      - file: book/adapters
      - file: book/baselines
      - file: book/word-problems
      - file: book/formats
