"""Import one module as soon as another has been imported."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


class _Finder:
    """Finds ``trigger`` in the usual way, and imports ``follower`` once it has run."""

    def __init__(self, trigger: str, follower: str) -> None:
        self.trigger, self.follower = trigger, follower
        self.searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.trigger or self.searching:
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
            import_module(self.follower)

        spec.loader.exec_module = run_then_follow  # type: ignore[method-assign]
        return spec


def import_after(trigger: str, follower: str) -> None:
    """Import ``follower`` now if ``trigger`` is loaded, and otherwise right after it is."""
    if trigger in sys.modules:
        import_module(follower)
    else:
        sys.meta_path.insert(0, _Finder(trigger, follower))
