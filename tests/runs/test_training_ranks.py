"""Two ranks give the result of one. Each rank runs this file as a script."""

import os
import sys
from pathlib import Path

import pytest
import torch

from adapterbook.runs.record import Outcome
from adapterbook.runs.training import saved, train
from training_specs import make, weights
from warm import run_on_two_ranks

# Adam would magnify the rounding in gradients that are next to zero. Seven rows split unevenly.
SGD = {"optimizer": "sgd", "lr": 0.05, "batch_size": 7, "steps": 6}
SPECS = {
    "coto": make("llama", "coto", {"group": "module"}, accumulate=2, checkpointing=True, **SGD),
    "lift": make("vit", "lift", {"r": 1, "refresh_every": 2}, **{**SGD, "optimizer": "adamw"}),
    "adamss": make("vit", "adamss", {"subspaces": 3, "target_subspaces": 2}, **SGD),
    "sd_lora": make("roberta", "sd_lora", data={"tasks": 2}, **SGD),
    "pfd": make("llama", "pfd", {"top_k": None}, data={"tasks": 2}, **SGD),
    "frozen": make("vit", "frozen", data={"tasks": 2}, **SGD),
}


class Stop(Exception):
    pass


def stop_early(done, total):
    if done == total - 3:
        raise Stop


def main(folder):
    """Train every spec, with a restart from a checkpoint on the way."""
    saved.INTERVAL = 0.0
    for name, spec in SPECS.items():
        with pytest.raises(Stop):
            train(spec, folder / name, stop_early)
        torch.distributed.barrier()
        outcome = train(spec, folder / name)
        (folder / f"{name}-{os.environ['RANK']}.json").write_text(outcome.model_dump_json())
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_on_two_ranks(__file__, folder)
    return folder


def test_two_ranks_equal_one(shared, tmp_path):
    curves = {}
    for name, spec in SPECS.items():
        alone = train(spec, tmp_path / name)
        first, second = (
            Outcome.model_validate_json((shared / f"{name}-{rank}.json").read_text())
            for rank in (0, 1)
        )
        assert first.metrics == second.metrics == alone.metrics, name
        assert first.curves["loss"] == pytest.approx(alone.curves["loss"], rel=1e-3), name
        together, expected = weights(shared / name), weights(tmp_path / name)
        torch.testing.assert_close(together, expected, rtol=1e-3, atol=1e-4)
        curves[name] = first.curves
    for name, curve in (("coto", "p"), ("lift", "changed_entries"), ("adamss", "active_subspaces")):
        assert len(set(curves[name][f"adapterbook/{curve}"])) > 1  # the method did act


if __name__ == "__main__":
    main(Path(sys.argv[1]))
