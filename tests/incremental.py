"""The class-incremental baselines, sized for a tiny model."""

TWO_BLOCKS = {"shared_blocks": 1, "expert_blocks": 1, "shared_length": 2, "expert_length": 4}
OPTIONS = {
    "aper": {"width": 4},
    "ranpac": {"width": 4, "hidden": 50},
    "ease": {"width": 4},
    "o_lora": {"r": 2, "penalty": 0.05},
    "inf_lora": {"r": 2},
    "moe_lora": {"r": 2},
    "one_direction": {"r": 2},
    "task_arithmetic": {"r": 2, "sequential": True, "memory": 5, "memory_epochs": 2},
    "l2p": {"pool": 6, "length": 2, "chosen": 2, "key_spread": 0.1},
    "dual_prompt": {**TWO_BLOCKS, "key_spread": 0.1},
    "pgp": {**TWO_BLOCKS, "key_spread": 0.1, "images": 9, "project_step": True},
    "coda_prompt": {"components": 6, "length": 2, "blocks": 2},
    "hide_prompt": {
        **{"length": 2, "blocks": 2, "centroids": 2, "samples": 8},
        **{"align_epochs": 2, "predictor_epochs": 2},
    },
}
