"""Refusing to train under a launcher, whose variables would reach every run."""

import os

from adapterbook.errors import InputError

#: Set by torchrun, by DeepSpeed's launcher, and by ``accelerate launch`` even for one process.
_MARKS = (
    *("TORCHELASTIC_RUN_ID", "FORK_LAUNCHED", "ACCELERATE_CONFIG_DS_FIELDS"),
    *("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_USE_FULLGRAPH"),
)
_SWITCHES = tuple(
    f"ACCELERATE_USE_{name}"
    for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG", "SAGEMAKER")
)
#: From this value up, Accelerate takes a process for one rank of several.
_COUNTS = {
    "LOCAL_RANK": 0,
    **dict.fromkeys(("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"), 2),
}


def refuse_launcher() -> None:
    """Raise if a launcher started this process.

    Each rank would start workers of its own, which would wait for peers that never come. And a
    launcher's precision or compiler would change runs whose records do not say so.
    """
    for name, value in os.environ.items():
        counted = name in _COUNTS and value.isdecimal() and int(value) >= _COUNTS[name]
        if counted or name in _MARKS or (name in _SWITCHES and value.lower() in ("true", "1")):
            raise InputError(
                "adapterbook starts its own workers, and cannot train under accelerate launch, "
                f"torchrun or mpirun ({name} is set to {value!r}). Start it directly, with that "
                "variable unset. --workers trains several runs at a time, and `adapterbook run "
                "--processes N` shares each run among N devices."
            )
