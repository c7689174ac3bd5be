"""Models with several stock adapters, and their updates as dense matrices."""

import pytest
import torch
from peft import HiraConfig, LoraConfig, get_peft_model

import tiny
from adapterbook.methods.bridge import adapted_modules


class Stock:
    """Helpers that go through PEFT alone, so that they can judge our own arithmetic."""

    @staticmethod
    def config(kind="lora", **options):
        options = {"r": 2, "target_modules": ["query", "key", "value"], **options}
        if kind == "hira":
            return HiraConfig(**options)
        return LoraConfig(**{"lora_alpha": 6, "use_dora": kind == "dora", **options})

    @staticmethod
    def load(*configs, base=None):
        """Adapters ``one``, ``two`` and ``three``, each off its start. The first is active."""
        torch.manual_seed(0)
        base = tiny.base("roberta") if base is None else base
        model = get_peft_model(base, configs[0], "one")
        for seed, (name, config) in enumerate(zip(["one", "two", "three"], configs, strict=False)):
            if seed:
                model.add_adapter(name, config)
            model.set_adapter(name)
            tiny.disturb(model, seed)
        model.set_adapter("one")
        return model.eval()

    def pair(self, kind="lora", base=None, **options):
        return self.load(self.config(kind, **options), self.config(kind, **options), base=base)

    @staticmethod
    @torch.no_grad()
    def dense(model, adapter):
        layers = adapted_modules(model).items()
        return {n: layer.get_delta_weight(adapter) for n, layer in layers if adapter in layer.r}

    @staticmethod
    def logits(model, adapter=None):
        if adapter:
            model.set_adapter(adapter)
        return tiny.logits(model, "roberta")

    @staticmethod
    def state(model):
        """Everything that a call which promises to change nothing must leave alone."""
        return (
            list(model.peft_config),
            model.active_adapter,
            list(model.active_adapters),
            {name: (p.tolist(), p.requires_grad) for name, p in model.named_parameters()},
            {name: module.training for name, module in model.named_modules()},
        )


@pytest.fixture
def stock():
    return Stock()
