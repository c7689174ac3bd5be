"""Lets Accelerate shard on CPU ranks, in place of ``AcceleratorState.__init__``."""

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType


def shard_on_cpus(self, *args, fsdp_plugin=None, init=AcceleratorState.__init__, **options):
    """Set what Accelerate sets for FSDP on GPUs alone. All that follows is its own code."""
    init(self, *args, fsdp_plugin=fsdp_plugin, **options)
    if fsdp_plugin is not None:
        self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.fsdp_plugin = fsdp_plugin
        if self.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self.mixed_precision)
