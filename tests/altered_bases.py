"""Base models from a folder, which differ from it in ways that loading them again would lose."""

import torch
import transformers as tf

import tiny

#: For each case: the kind of batch, and the targets to adapt.
CASES = {
    "pooler": ("roberta", ["query"]),
    "added tokens": ("llama", ["q_proj"]),
    "added tokens, tied": ("gpt2", ["c_attn"]),
    "added tokens, adapted": ("llama", ["q_proj", "lm_head"]),
    "rewritten tokens": ("llama", ["q_proj"]),
    "rewritten tokens, adapted": ("llama", ["q_proj", "lm_head"]),
}


def save(case, folder):
    if case == "pooler":
        shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = tf.BertConfig(vocab_size=tiny.VOCAB, initializer_range=0.2, num_labels=3, **shape)
        tf.BertForMaskedLM(config).save_pretrained(folder)
    else:
        tiny.base(CASES[case][0]).save_pretrained(folder)


def load(case, folder, seed):
    """Whatever the checkpoint does not hold depends on the seed."""
    torch.manual_seed(seed)
    if case == "pooler":
        return tf.AutoModelForSequenceClassification.from_pretrained(folder)
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    if case.startswith("added"):
        model.resize_token_embeddings(tiny.VOCAB + 3, mean_resizing=False)
    else:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[3:9].normal_()
    return model
