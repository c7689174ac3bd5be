"""How a command ends when it cannot go on."""

import os
import signal
import subprocess
import sys

import pytest

from adapterbook import cli
from adapterbook.errors import InputError
from adapterbook.runs.parameters import Session
from adapterbook.runs.runner import Runner
from adapterbook.runs.store import Store
from toy_book import spec

pytestmark = pytest.mark.usefixtures("book", "trained")
LAUNCHES = [
    {"ACCELERATE_MIXED_PRECISION": "no"},
    {"ACCELERATE_USE_FSDP": "true"},
    {"ACCELERATE_USE_DEEPSPEED": "true"},
    {"FORK_LAUNCHED": "1"},
    {"LOCAL_RANK": "0", "WORLD_SIZE": "1"},
    {"OMPI_COMM_WORLD_SIZE": "2"},
]


def refusal(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    return capsys.readouterr().err


@pytest.mark.parametrize("variables", LAUNCHES, ids=lambda each: next(iter(each)))
def test_what_trains_refuses_under_a_launcher(variables, book, monkeypatch, capsys):
    runner = Runner(Store.open(), Session(workers=0))
    recorded = runner.run([spec(0)])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for line in ("run toy", "verify", "compare rows.csv"):
        assert "accelerate launch" in refusal(line, capsys)
    with pytest.raises(InputError, match="accelerate launch"):
        runner.run([spec(1)])
    assert runner.run([spec(0)]) == recorded


def test_accelerate_launch_itself_is_recognised():
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1"]
    done = subprocess.run([*launch, "-m", "adapterbook", "verify"], capture_output=True, text=True)
    assert "cannot train under accelerate launch" in done.stderr


@pytest.mark.parametrize("content", [b"\xff\xfe\x00", b"[1, 2]"])
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("book/claims.csv", "claims"),
        ("notebooks/toy.ipynb", "claims"),
        ("_config.yml", "build"),
        ("_toc.yml", "build"),
    ],
)
def test_a_damaged_file_of_the_book_is_named(name, line, content, book, capsys):
    (book / name).write_bytes(content)
    assert name in refusal(line, capsys)


def test_ctrl_c_is_quiet_even_if_a_library_turns_it_into_another_error():
    program = """
import time
from adapterbook.exits import without_tracebacks
without_tracebacks()
try:
    print(flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    raise RuntimeError("the kernel died")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("\nInterrupted.\n", 130)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_that_cannot_be_written_is_named():
    line = [sys.executable, "-m", "adapterbook", "claims", "--json"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "Error: [Errno 28] No space left on device: 'standard output'\n"
