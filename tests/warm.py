"""Kernels and ranks that are forked from a process which has imported the slow libraries."""

import gc
import multiprocessing
import os
import runpy
import socket
import sys
import time

_FAMILIES = ("bert", "clip", "deberta_v2", "dinov2", "llama", "roberta", "t5", "vit")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("adapterbook.runs.training", "adapterbook.data.loading", "adapterbook.report"),
        *("ipykernel.kernelapp", "matplotlib.pyplot", "scipy.stats", "seaborn", "pytest"),
        *(f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES),
    ]
)


def _become(environment, arguments):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = list(map(str, arguments))
    gc.freeze()
    gc.set_threshold(50_000)  # as in conftest


def _run_script(environment, arguments):
    _become(environment, arguments)
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_on_two_ranks(*arguments):
    """Run a script in two processes, with the variables that ``torchrun`` would give them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    environments = [{**os.environ, **shared, "RANK": n, "LOCAL_RANK": n} for n in "01"]
    ranks = [_CONTEXT.Process(target=_run_script, args=(each, arguments)) for each in environments]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0, 0]


def _serve(arguments, environment):
    from ipykernel.kernelapp import launch_new_instance

    os.setsid()
    _become(environment, ["ipykernel_launcher", *arguments])
    launch_new_instance()


class WarmKernel:
    """Takes the place of ``jupyter_client.launch_kernel``, and of the ``Popen`` that it returns."""

    stdin = stdout = stderr = None

    def __init__(self, command, env, **_):
        arguments = command[command.index("-f") :]
        environment = {**env, "JPY_PARENT_PID": "0"}
        self._process = _CONTEXT.Process(target=_serve, args=(arguments, environment))
        self._process.start()
        self.pid = self._process.pid
        while os.getpgid(self.pid) != self.pid:  # Jupyter will end the kernel's whole group
            time.sleep(0.01)

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)
