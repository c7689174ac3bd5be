"""Jupyter kernels that are forked from a process which has imported the slow libraries already."""

import gc
import multiprocessing
import os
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


def _serve(arguments, environment):
    from ipykernel.kernelapp import launch_new_instance

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    gc.freeze()
    sys.argv = ["ipykernel_launcher", *arguments]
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
