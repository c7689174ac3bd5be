"""CoTo, LIFT, AdaMSS, SD-LoRA and PFD, for any model that PEFT can wrap."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "AdaMSSConfig",
    "Callback",
    "CoTo",
    "LiftConfig",
    "PFDConfig",
    "SDLoraConfig",
    "align",
    "attach",
    "combine",
    "export_lora",
    "fit_means",
    "interpolate",
    "merge",
    "next_task",
    "prune",
    "remove_task",
    "routing",
    "shapley_values",
    "task_weights",
    "training_memory",
]
#: The module of each name that ``adapterbook.methods`` does not export.
_ELSEWHERE = {
    # Importing TrainerCallback imports PEFT, and so the methods, before that class exists.
    "Callback": "methods.callback",
    "align": "analysis.alignment",
    "interpolate": "analysis.merging",
    "merge": "analysis.merging",
    "prune": "analysis.pruning",
    "shapley_values": "analysis.shapley",
    "training_memory": "analysis.memory",
}


if TYPE_CHECKING:
    from adapterbook.analysis.alignment import align
    from adapterbook.analysis.memory import training_memory
    from adapterbook.analysis.merging import interpolate, merge
    from adapterbook.analysis.pruning import prune
    from adapterbook.analysis.shapley import shapley_values
    from adapterbook.methods import (
        AdaMSSConfig,
        CoTo,
        LiftConfig,
        PFDConfig,
        SDLoraConfig,
        attach,
        combine,
        export_lora,
        fit_means,
        next_task,
        remove_task,
        routing,
        task_weights,
    )
    from adapterbook.methods.callback import Callback


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(f"adapterbook.{_ELSEWHERE.get(name, 'methods')}"), name)
    raise AttributeError(f"module 'adapterbook' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _PeftFinder:
    """Finds PEFT in the usual way, and imports the methods once it has run."""

    searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "peft" or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_then_follow(module: ModuleType) -> None:
            run(module)
            import_module("adapterbook.methods")

        spec.loader.exec_module = run_then_follow  # type: ignore[method-assign]
        return spec


# Importing torch takes seconds, which the command line should not pay. The methods load on first
# use, or as soon as PEFT does, so that its loaders know our adapter types.
if "peft" in sys.modules:
    import_module("adapterbook.methods")
else:
    sys.meta_path.insert(0, _PeftFinder())
