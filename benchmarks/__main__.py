"""Run benchmarks on one thread, and store what they measure. Keep the machine otherwise idle."""

import argparse
from functools import partial
from statistics import median

import torch

from adapterbook.errors import unknown
from adapterbook.notebooks.costs import Benchmark, folders
from adapterbook.runs.training.process import quiet
from benchmarks import adamss, commands, lift, llama, new_classes, pfd, pipeline, steps
from benchmarks.harness import Bench

BENCHMARKS = {
    "training": pipeline.training,
    "adamss": steps.adamss,
    "adamss_start": adamss.start,
    "adamss_rivals": adamss.step,
    "sd_lora": steps.sd_lora,
    "pfd": steps.pfd,
    "pfd_rivals": pfd.rivals,
    "lift_step": lift.step,
    "lift_memory": lift.memory,
    "lift_refresh": lift.refresh,
    "coto": steps.coto,
    "evaluation": pipeline.evaluation,
    "images": pipeline.images,
    "growth": pipeline.growth,
    "start": pipeline.start,
    "llama_7b": llama.llama_7b,
    "comparison": commands.comparison,
    "monthly": commands.monthly,
    "monthly_frozen": commands.monthly_frozen,
}
for kind in new_classes.STREAMS:
    BENCHMARKS[f"classes_{kind}_frozen"] = partial(new_classes.frozen, kind)
    for method in new_classes.CONFIGS:
        BENCHMARKS[f"classes_{kind}_{method}"] = partial(new_classes.trained, kind, method)


def main() -> None:
    """Run the benchmarks named on the command line."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(BENCHMARKS)}")
    parser.add_argument("--publish", action="store_true", help="replace the book's measurements")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(BENCHMARKS):
        parser.error(str(unknown("benchmark", name, BENCHMARKS)))
    torch.set_num_threads(1)
    own, book = folders()
    for name in arguments.names or BENCHMARKS:
        with quiet():
            measurements = list(BENCHMARKS[name](Bench()))
        if not measurements:
            print(f"{name}: skipped, since it needs a GPU")
            continue
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        Benchmark.of(name, measurements, device).write(book if arguments.publish else own)
        for found in measurements:
            medians = ", ".join(f"{arm} {median(v):.4g}" for arm, v in found.samples.items())
            print(f"{name}, {found.name} ({found.unit}): {medians}", flush=True)


if __name__ == "__main__":
    main()
