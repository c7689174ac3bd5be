"""Tiny random models with batches, and the few moves that the methods' tests share."""

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

import adapterbook as ab
from adapterbook.methods.bridge import method_of

MODELS = ["vit", "dinov2", "roberta", "t5", "llama", "gpt2"]
TASK_TYPES = {"roberta": "SEQ_CLS", "t5": "SEQ_2_SEQ_LM", "llama": "CAUSAL_LM", "gpt2": "CAUSAL_LM"}
CONFIGS = {
    "lift": lambda **kw: ab.LiftConfig(**{"r": 1, "refresh_every": 3, **kw}),
    "adamss": lambda **kw: ab.AdaMSSConfig(**{"r": 2, "subspaces": 3, "basis_rank": 6, **kw}),
    "sd_lora": lambda **kw: ab.SDLoraConfig(**{"r": 2, **kw}),
    "pfd": lambda **kw: ab.PFDConfig(**{"r": 2, "lora_alpha": 4, "top_k": 2, **kw}),
}
#: All five methods. CoTo trains a LoRA, under the gates that ``gates`` gives.
FIVE = {"coto": lambda **kw: LoraConfig(**{"r": 2, **kw}), **CONFIGS}
CONTINUAL = ["sd_lora", "pfd"]
VOCAB = 40


def base(kind, classes=3, layers=2, seed=0):
    """A model without dropout. Its weights do not depend on the global random stream."""
    size = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2}
    size["initializer_range"] = 0.2
    image = {"image_size": 8, "patch_size": 4, "num_labels": classes, **size}
    tokens = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        if kind == "vit":
            model = tf.ViTForImageClassification(tf.ViTConfig(intermediate_size=24, **image))
        elif kind == "dinov2":
            model = tf.Dinov2ForImageClassification(tf.Dinov2Config(mlp_ratio=2, **image))
        elif kind == "roberta":
            quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
            config = tf.RobertaConfig(
                intermediate_size=24, num_labels=classes, **size, **tokens, **quiet
            )
            model = tf.RobertaForSequenceClassification(config)
        elif kind == "t5":  # its attention is narrower than the model, as in Flan-T5
            shape = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_heads": 2, "num_layers": layers}
            config = tf.T5Config(dropout_rate=0, decoder_start_token_id=0, **shape, **tokens)
            model = tf.T5ForConditionalGeneration(config)
        elif kind == "llama":
            config = tf.LlamaConfig(intermediate_size=24, num_key_value_heads=1, **size, **tokens)
            model = tf.LlamaForCausalLM(config)
        else:
            quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
            model = tf.GPT2LMHeadModel(tf.GPT2Config(n_positions=64, **size, **tokens, **quiet))
        for name, parameter in model.named_parameters():
            if name.endswith("bias") and "classifier" not in name:
                parameter.data.normal_(std=0.1)
    return model.eval()


def batch(kind, seed=0, size=4, classes=(0, 3), task=None):
    """Right-padded examples of unequal length. Each ``task`` has its own tokens or brightness."""
    stream = torch.Generator().manual_seed(seed)
    labels = torch.randint(*classes, (size,), generator=stream)
    if kind in ("vit", "dinov2"):
        pixels = torch.randn(size, 3, 8, 8, generator=stream)
        if task is not None:
            pixels[:, task % 3] += 4
        return {"pixel_values": pixels, "labels": labels}
    words = (3, VOCAB) if task is None else (3 + 3 * task, 6 + 3 * task)
    mask = (torch.arange(9) < torch.randint(6, 10, (size, 1), generator=stream)).long()
    ids = torch.randint(*words, (size, 9), generator=stream) * mask
    if kind == "t5":
        labels = torch.randint(3, VOCAB, (size, 3), generator=stream)
    elif kind != "roberta":
        labels = ids.masked_fill((mask == 0) | (torch.arange(9) < 5), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def adapted(method, kind, tasks=1, dtype=torch.float32, **options):
    """A model whose adapter has moved away from its start, in each of ``tasks`` tasks."""
    torch.manual_seed(1)
    model = get_peft_model(base(kind).to(dtype), CONFIGS[method](**options))
    for task in range(tasks if method in CONTINUAL else 1):
        if task:
            ab.next_task(model)
        disturb(model, seed=task)
        if method == "pfd":
            ab.fit_means(model, [batch(kind, seed=task, size=8, task=task)])
    return model.eval()


def gates(method):
    return ab.CoTo() if method == "coto" else None


def disturb(model, seed=0, size=0.2):
    stream = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in trainable(model).values():
            parameter += size * torch.randn(parameter.shape, generator=stream).to(parameter)
    return model


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def adamw(model, lr=0.02, **options):
    options = {"betas": (0.9, 0.95), "weight_decay": 0.1, **options}
    return torch.optim.AdamW(trainable(model).values(), lr, **options)


def train(model, kind, steps, optimizer=None, start=0, coto=None, **data):
    """Take steps ``start`` to ``steps``, attaching a new optimiser unless one is given."""
    if optimizer is None:
        ab.attach(model, optimizer := adamw(model), steps, coto=coto)
    model.train()
    for step in range(start, steps):
        model(**batch(kind, seed=step, **data)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@torch.no_grad()
def logits(model, kind, seed=99, **data):
    return model.eval()(**batch(kind, seed=seed, **data)).logits


def gradients(model, *batches):
    model.train().zero_grad()
    sum(model(**inputs).loss for inputs in batches).backward()
    return {name: p.grad.clone() for name, p in trainable(model).items() if p.grad is not None}


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def updates(model):
    return list(method_of(model).updates.values())


def one_layer(config, rows=12, columns=8, bias=True, weight=None, dtype=torch.float64):
    """A PEFT model of one linear layer, with its update and base layer."""
    torch.manual_seed(0)
    rows, columns = (rows, columns) if weight is None else weight.shape
    layer = torch.nn.Linear(columns, rows, bias=bias, dtype=dtype)
    if weight is not None:
        layer.weight.data = weight.to(dtype).clone()
    config.target_modules = ["0"]
    model = get_peft_model(torch.nn.Sequential(layer), config)
    return model, updates(model)[0], layer


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
