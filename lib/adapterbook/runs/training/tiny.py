"""Tiny random models that need no network. Their weights are the same in every run."""

from copy import deepcopy
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedTokenizerFast

from adapterbook.errors import unknown

PREFIX = "tiny/"
PIXELS = 16
_SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
_TEXT = {"vocab_size": 259, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
# Weights are drawn wider than usual, or the frozen parts would pass on next to nothing.
_BLOCKS = {**_SHAPE, "initializer_range": 0.15}
_DECODER = {**_TEXT, **_SHAPE, "initializer_range": 0.25}
_IMAGE = {**_BLOCKS, "image_size": PIXELS, "patch_size": 8}
_TOWER = {**_SHAPE, "intermediate_size": 64, "num_hidden_layers": 3}
_ENCODER = {
    **_TEXT,
    **_BLOCKS,
    "intermediate_size": 64,
    "max_position_embeddings": 514,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "vit": {**_IMAGE, "intermediate_size": 64},
    "dinov2": {**_IMAGE, "mlp_ratio": 2},
    "clip": {"text_config": {**_TEXT, **_TOWER}, "vision_config": {**_IMAGE, **_TOWER}},
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "deberta-v2": {  # the class of DeBERTa-v3, with its settings
        **_ENCODER,
        **{"relative_attention": True, "share_att_key": True, "position_biased_input": False},
        **{"pos_att_type": ["p2c", "c2p"], "position_buckets": 16, "pooler_hidden_size": 32},
    },
    "t5": {
        **_TEXT,
        **{"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2},
        "decoder_start_token_id": 1,
        "dropout_rate": 0.0,
    },
    "llama": {**_DECODER, "intermediate_size": 64, "num_key_value_heads": 1},
    "gpt2": {
        **_DECODER,
        "n_inner": 64,
        "tie_word_embeddings": False,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
}


def config(name: str) -> Any:
    """Return the configuration of a tiny model."""
    family = name.removeprefix(PREFIX)
    if family not in _CONFIGS:
        raise unknown("model", name, [PREFIX + known for known in _CONFIGS])
    return AutoConfig.for_model(family, **deepcopy(_CONFIGS[family]))


def model(auto_class: Any, settings: Any) -> Any:
    """Build a model whose backbone does not depend on the seed or on the size of the head."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        build = getattr(auto_class, "from_config", auto_class)
        reference, built = build(config(settings.model_type)), build(settings)
    built.base_model.load_state_dict(reference.base_model.state_dict())
    return built


def tokenizer(name: str) -> Any:
    """Return a tokenizer with one token for each byte, and the family's usual special tokens."""
    pieces = [*_SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    single = {"roberta": "<s> $A </s>", "t5": "$A </s>"}.get(name.removeprefix(PREFIX), "<s> $A")
    core.post_processor = processors.TemplateProcessing(
        single, f"{single} $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=512, **_SPECIAL)
