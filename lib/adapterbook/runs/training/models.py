"""Loads a base model from the hub or a folder: safetensors only, and no remote code.

A name such as ``tiny/vit`` gives a tiny random model, which needs no network and has the same
weights in every run.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
import transformers
from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.safetensors_conversion import get_conversion_pr_reference
from transformers.utils import cached_file, has_file

from adapterbook.data.task import Kind
from adapterbook.errors import InputError, unknown
from adapterbook.runs import inputs
from adapterbook.runs.files import damaged

RESIZABLE = ("vit", "deit", "dinov2", "dinov2_with_registers")
_FILES = "config.json, safetensors weights, and a tokenizer or preprocessor_config.json"
#: The commit of each hub model that the book's ``cpu`` scale or a comparison uses.
REVISIONS = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    "distilbert/distilroberta-base": "fb53ab8802853c8e4fbdbcd0529f21fc6f459b2b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "FacebookAI/roberta-base": "e2da8e2f811d1448a5b465c236feacd80ffbac7b",
    "FacebookAI/roberta-large": "722cf37b1afa9454edce342e7895e588b6ff1d59",
    "google/ddpm-cifar10-32": "267b167dc01f0e4e61923ea244e8b988f84deb80",
    "google/vit-base-patch16-224-in21k": "b4569560a39a0f1af58e3ddaf17facf20ab919b0",
    "google/vit-large-patch16-224-in21k": "6074eaf2211423e928c93b93ef773d5da618aa7e",
    "google-t5/t5-small": "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
    "HuggingFaceTB/SmolLM2-135M": "93efa2f097d58c2a74874c7e644dbc9b0cee75a2",
    "intfloat/e5-small-v2": "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "sentence-transformers/all-MiniLM-L12-v2": "a50ef00143b4d5391434df20ae11632588ac25be",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": (
        "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"
    ),
}


@dataclass(frozen=True)
class Base:
    """A base model, with what prepares its inputs."""

    model: Any
    #: A tokenizer or, for images, the settings in the model's ``preprocessor_config.json``.
    processor: Any
    #: The hub's commit, or a hash of a folder's files. A tiny model has none.
    revision: str | None
    #: The modules that the checkpoint left at random, which an adapter must therefore store.
    unset: tuple[str, ...] = ()


def load_base(
    name: str,
    kind: Kind,
    labels: tuple[str, ...] = (),
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
    prompt: str | None = None,
    blocks: int | None = None,
) -> Base:
    """Load a model for a kind of task, with an untrained head for ``labels`` where it needs one.

    With a ``prompt``, the model is CLIP, and has no head but a prompt for each label.
    With ``blocks``, it ends after that many.
    """
    prompts = [prompt.replace("{}", label.replace("_", " ")) for label in labels] if prompt else []
    if name.startswith(TINY) and not Path(name).is_dir():
        config = _cut(_with_head(tiny_config(name), kind, labels), blocks)
        model = tiny_model(_auto_class(name, config, kind, prompts), config).to(dtype).eval()
        if prompts:
            model.set_prompts(tiny_tokenizer(name), prompts)
        images = kind == "image_classification"
        return Base(model, {"size": _PIXELS} if images else tiny_tokenizer(name), None)
    with explained(name):
        revision = commit(name, revision)
        where = {"revision": revision, "trust_remote_code": False}
        config = _with_head(transformers.AutoConfig.from_pretrained(name, **where), kind, labels)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{name} is quantised, which is not supported. Use its original.")
        model, report = _auto_class(name, config, kind, prompts).from_pretrained(
            name,
            config=_cut(config, blocks),
            dtype=dtype,
            use_safetensors=True,
            ignore_mismatched_sizes=kind != "generation",
            output_loading_info=True,
            **where,
        )
        if prompts:
            model.set_prompts(transformers.AutoTokenizer.from_pretrained(name, **where), prompts)
        if kind == "image_classification":
            settings = cached_file(name, "preprocessor_config.json", revision=revision)
            processor = json.loads(Path(settings or "preprocessor_config.json").read_bytes())
        else:
            processor = _padded(transformers.AutoTokenizer.from_pretrained(name, **where), model)
    random = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
    unset = tuple(sorted({key.rpartition(".")[0] for key in random}))
    if len(unset) > 4 or (unset and kind == "generation"):
        raise InputError(f"{name} has no weights for {unset[0]}, so it does not suit {kind}.")
    resized = {entry[0] for entry in report["mismatched_keys"]}
    for key in sorted(random):  # a head or a pooler is new, but the backbone must be whole
        in_backbone = key.startswith(f"{model.base_model_prefix}.")
        if in_backbone and (key in resized or re.search(r"\.\d+\.|_embeddings\.", key)):
            raise InputError(
                f"The weights of {name} lack {key}, in the size that its config.json asks for. "
                "Restore the model's config and weights."
            )
    if revision:
        return Base(model, processor, revision, unset)
    for key, weight in model.named_parameters():
        if key.rpartition(".")[0] not in unset and not weight.isfinite().all():
            files = ", ".join(map(str, inputs.model_files(Path(name))[0]))
            raise InputError(f"{key} holds NaN or infinity in {files}. Restore the model.")
    return Base(model, processor, inputs.revision(Path(name)), unset)


def commit(name: str, revision: str | None = None) -> str | None:
    """Return the hub's commit to load a model from. A folder has none.

    Transformers has pickled weights converted on the hub only if it is given no revision. So that
    is asked for here, and the commit is then that of the pull request with the safetensors.
    """
    if Path(name).is_dir():
        return None

    def resolved(revision: str | None) -> str:
        if not (config := cached_file(name, "config.json", revision=revision)):
            raise OSError("it has no config.json")
        return Path(config).parent.name

    if pinned := revision or REVISIONS.get(name):
        return resolved(pinned)
    main, files = resolved(None), ("model.safetensors", "model.safetensors.index.json")
    for cached in (True, False):
        if any(has_file(name, file, revision=main, local_files_only=cached) for file in files):
            return main
    request = get_conversion_pr_reference(api := HfApi(), name)
    if api.get_discussion_details(name, int(request.rpartition("/")[2])).author != "SFconvertbot":
        raise OSError(
            f"it has safetensors only in {request}, which is not the hub's own conversion"
        )
    return resolved(request)


def caused_by(error: BaseException | None, kind: type[Exception]) -> BaseException | None:
    """Return the first error of some kind in a chain of causes, if there is one."""
    return error if error is None or isinstance(error, kind) else caused_by(error.__cause__, kind)


@contextmanager
def explained(name: str, what: str = "model", files: str = _FILES) -> Iterator[None]:
    """Turn a failure to load into an error that says which files a folder must hold."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a broken tokenizer raises no narrower kind
        weights, settings = inputs.model_files(Path(name))
        if path := damaged([*settings, *weights]):
            raise InputError(
                f"Cannot load the {what} {name!r}: {path} is cut short or damaged. Restore it."
            ) from error
        if isinstance(error, MemoryError):
            raise
        if caused_by(error, GatedRepoError):
            raise InputError(
                f"The {what} {name!r} is gated. Ask for access on its page on the hub, and then "
                "log in with `hf auth login` or set HF_TOKEN."
            ) from error
        # The hub's client reports some refusals as a lost connection.
        refusal = caused_by(caused_by(error, LocalEntryNotFoundError), HfHubHTTPError)
        cause = str(refusal or error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the {what} {name!r}. Give a hub id or a folder that holds {files}. "
            f"Pickled weights and remote code are refused. The cause: {cause}"
        ) from error


def _with_head(config: Any, kind: Kind, labels: tuple[str, ...]) -> Any:
    if kind != "generation":
        name_classes(config, labels or ("value",))
        config.problem_type = "single_label_classification" if labels else "regression"
    return config


def _cut(config: Any, blocks: int | None) -> Any:
    if blocks:
        depth = 0 if config.is_encoder_decoder else getattr(config, "num_hidden_layers", 0)
        if blocks > depth:
            has = f"has only {depth}" if depth else "is not one stack of blocks"
            raise InputError(f"blocks is {blocks}, but this model {has}. Leave it out.")
        config.num_hidden_layers = blocks
    return config


def remove_dropout(model: torch.nn.Module) -> None:
    """Zero every rate of dropout. Attention layers often keep theirs as a plain number."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def name_classes(config: Any, labels: tuple[str, ...]) -> None:
    """Tell a model's configuration what its outputs are."""
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


def _auto_class(name: str, config: Any, kind: Kind, prompts: Sequence[str]) -> Any:
    if prompts:
        if config.model_type != "clip" or kind != "image_classification":
            raise InputError(
                f"head='prompts' needs CLIP and images, not {name} on {kind}. Choose another head."
            )
        return resolve_name("adapterbook.notebooks.coto.prompted.PromptedClip")
    if kind == "image_classification":
        auto = transformers.AutoModelForImageClassification
    elif kind != "generation":
        auto = transformers.AutoModelForSequenceClassification
    elif config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    else:
        auto = transformers.AutoModelForCausalLM
    # An encoder has a causal class too, which would read the answer that it is to predict.
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    blind = auto is transformers.AutoModelForCausalLM and encoder and not config.is_decoder
    if blind or type(config) not in auto._model_mapping:
        task = kind.replace("_", " ")
        raise InputError(f"{name} ({config.model_type}) cannot do {task}. Choose another model.")
    return auto


def _padded(tokenizer: Any, model: Any) -> Any:
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise OSError("it has no tokenizer files")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def fit_positions(model: Any, size: int) -> None:
    """Interpolate a vision transformer's position embeddings to ``size`` pixels, once.

    The model would otherwise do the same at every call, and get the same values.
    """
    config = model.config
    if config.model_type not in RESIZABLE or config.image_size == size:
        return
    if size < config.patch_size:
        raise InputError(f"image_size must be at least one patch: {config.patch_size} pixels.")
    embeddings = model.base_model.embeddings
    old, patches = embeddings.position_embeddings, (size // config.patch_size) ** 2
    tokens = old.shape[1] - embeddings.patch_embeddings.num_patches + patches
    with torch.no_grad():
        new = embeddings.interpolate_pos_encoding(
            old.new_zeros(1, tokens, old.shape[2]), size, size
        )
    embeddings.position_embeddings = torch.nn.Parameter(new.clone())
    vars(embeddings.position_embeddings).update(vars(old))  # as loaded, so no adapter stores it
    embeddings.image_size = embeddings.patch_embeddings.image_size = (size, size)
    embeddings.patch_embeddings.num_patches = patches
    config.image_size = size


#: The start of a tiny model's name.
TINY = "tiny/"
_PIXELS = 16
_SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
_TEXT = {"vocab_size": 259, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
# Weights are drawn wider than usual, or the frozen parts would pass on next to nothing.
_BLOCKS = {**_SHAPE, "initializer_range": 0.15}
_DECODER = {**_TEXT, **_SHAPE, "initializer_range": 0.25}
_IMAGE = {**_BLOCKS, "image_size": _PIXELS, "patch_size": 8}
_TOWER = {**_SHAPE, "intermediate_size": 64, "num_hidden_layers": 3}
_ENCODER = {
    **_TEXT,
    **_BLOCKS,
    "intermediate_size": 64,
    "max_position_embeddings": 514,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_TINY_CONFIGS: dict[str, dict[str, Any]] = {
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


def tiny_config(name: str) -> Any:
    """Return the configuration of a tiny model."""
    family = name.removeprefix(TINY)
    if family not in _TINY_CONFIGS:
        raise unknown("model", name, [TINY + known for known in _TINY_CONFIGS])
    return AutoConfig.for_model(family, **deepcopy(_TINY_CONFIGS[family]))


def tiny_model(auto_class: Any, settings: Any) -> Any:
    """Build a model whose backbone does not depend on the seed or on the size of the head."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        build = getattr(auto_class, "from_config", auto_class)
        reference, built = build(tiny_config(settings.model_type)), build(settings)
    built.base_model.load_state_dict(reference.base_model.state_dict())
    return built


def tiny_tokenizer(name: str) -> Any:
    """Return a tokenizer with one token for each byte, and the family's usual special tokens."""
    pieces = [*_SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    single = {"roberta": "<s> $A </s>", "t5": "$A </s>"}.get(name.removeprefix(TINY), "<s> $A")
    core.post_processor = processors.TemplateProcessing(
        single, f"{single} $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=512, **_SPECIAL)
