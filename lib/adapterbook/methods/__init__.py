"""The five methods. Importing this package registers them with PEFT."""

from adapterbook.methods.adamss import AdaMSSConfig
from adapterbook.methods.coto import CoTo
from adapterbook.methods.export import export_lora
from adapterbook.methods.lift import LiftConfig
from adapterbook.methods.pfd import PFDConfig
from adapterbook.methods.pfd.tasks import combine, remove_task, routing, task_weights
from adapterbook.methods.sd_lora import SDLoraConfig
from adapterbook.methods.stepping import attach
from adapterbook.methods.tasks import fit_means, next_task

__all__ = [
    "AdaMSSConfig",
    "CoTo",
    "LiftConfig",
    "PFDConfig",
    "SDLoraConfig",
    "attach",
    "combine",
    "export_lora",
    "fit_means",
    "next_task",
    "remove_task",
    "routing",
    "task_weights",
]
