"""A merged model and an exported LoRA give the same greedy tokens in llama.cpp as in Transformers.

It runs on demand. Set LLAMA_CPP to llama.cpp's source, which holds the converters, put llama-server
on the path, and download the model first: hf download HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import adapterbook as ab
import tiny

pytestmark = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="needs llama.cpp")
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES = {"coto": 5e-3, "lift": 5e-3, "adamss": 2e-2, "sd_lora": 5e-3, "pfd": 2e-3}
QUESTIONS = ["When do you open?", "Name three rivers."]
TOKENS = 16


def convert(script, folder, *options):
    file = folder.with_suffix(".gguf")
    command = [Path(os.environ["LLAMA_CPP"], script), folder, "--outfile", file, *options]
    subprocess.run([sys.executable, *command, "--outtype", "f32"], check=True)
    return file


def as_gguf(model, folder):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
    return convert("convert_hf_to_gguf.py", folder)


def served(prompts, *options):
    """Return llama.cpp's greedy tokens for each prompt."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "512", "-t", "1"]
    command = ["llama-server", "--host", "127.0.0.1", "--port", str(port), *exact, *options]

    def ask(prompt):
        body = {"prompt": prompt, "n_predict": TOKENS, "temperature": 0, "return_tokens": True}
        request = Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
        for _ in range(120):
            assert server.poll() is None
            with suppress(URLError), build_opener(ProxyHandler({})).open(request) as response:
                return json.load(response)["tokens"]
            time.sleep(0.5)  # it is still loading
        raise TimeoutError

    with subprocess.Popen(command) as server:
        try:
            return [ask(prompt) for prompt in prompts]
        finally:
            server.kill()


def greedy(model, prompts):
    options = {"max_new_tokens": TOKENS, "do_sample": False}
    return [model.generate(torch.tensor([p]), **options)[0, len(p) :].tolist() for p in prompts]


def load_base():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return as_gguf(load_base(), tmp_path_factory.mktemp("gguf") / "base")


@pytest.mark.parametrize("method", RATES)
def test_llama_cpp_gives_the_tokens_of_the_trained_adapter(method, base, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompts = [
        tokenizer(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").input_ids
        for question in QUESTIONS
    ]
    answer = tokenizer("We open at nine, but never on a wet Tuesday.<|im_end|>").input_ids
    ids, labels = ([[*start, *answer]] for start in (prompts[0], [-100] * len(prompts[0])))
    torch.manual_seed(0)
    untrained = greedy(model := load_base(), prompts)
    config = tiny.FIVE[method](target_modules=["q_proj", "k_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(model, config)
    for task in range(1 + (method in tiny.CONTINUAL)):
        if task:
            ab.next_task(model)
        ab.attach(model, optimizer := tiny.adamw(model, RATES[method]), 6, tiny.gates(method))
        for _ in range(6):
            model.train()(torch.tensor(ids), labels=torch.tensor(labels)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    if method == "pfd":
        with ab.routing(model, force=1):
            expected = greedy(model, prompts)
    else:
        expected = greedy(model, prompts)
    assert expected != untrained
    if method != "lift":
        if method == "coto":
            model.save_pretrained(tmp_path / "lora")
        else:
            ab.export_lora(model, tmp_path / "lora", task=1 if method == "pfd" else None)
        lora = convert("convert_lora_to_gguf.py", tmp_path / "lora", "--base", base.with_suffix(""))
        assert served(prompts, "-m", base, "--lora", lora) == expected
    if method != "pfd":
        merged = as_gguf(model.merge_and_unload(), tmp_path / "merged")
        assert served(prompts, "-m", merged) == expected
