"""Full fine-tuning under FSDP2 gives the result of one process. Each rank runs this as a script."""

import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from adapterbook.runs.record import Outcome
from adapterbook.runs.training import loop, saved, score, sharding, train
from fsdp_on_cpus import shard_on_cpus
from toy_book import wait_until
from training_specs import make, weights
from warm import run_on_two_ranks

# Adam would magnify the rounding in gradients that are next to zero. Seven rows split unevenly.
SGD = {"optimizer": "sgd", "lr": 0.02, "batch_size": 7, "steps": 4, "clip": 1.0, "snapshots": 2}
SPECS = {
    "llama": make("llama", "full", accumulate=7, checkpointing=True, **SGD),
    "adamw": make("llama", "full", **{**SGD, "optimizer": "adamw", "lr": 1e-3}),
    "bf16": make("llama", "full", {"layers_to_transform": [-1]}, precision="bf16", **SGD),
    "t5": make("t5", "full", **SGD),
    "vit": make("vit", "full", data={"tasks": 2}, **SGD),
}


class Stop(Exception):
    pass


def stop_halfway(spec, workdir):
    def stop(done, total):
        if done == total - 2:
            raise Stop

    with patch.object(saved, "INTERVAL", 0.0), pytest.raises(Stop):
        train(spec, workdir, stop)


def watched(learner, examples, on_step, **options):
    """Train, and check that a rank holds half of the optimiser's values, and frees all others."""

    def check(step, logs, optimizer):
        for weight, state in optimizer.state.items():
            for held in (weight, *(value for value in state.values() if value.ndim)):
                assert len(held.to_local()) <= (len(held) + 1) // 2
                shards.append(StorageWeakRef(held.to_local().untyped_storage()))
        assert shards
        assert all(storage.expired() for storage in whole)
        on_step(step, logs, optimizer)

    whole = [StorageWeakRef(weight.untyped_storage()) for weight in learner.model.parameters()]
    shards = []
    loop.fit(learner, examples, check, **options)
    # Gloo's own thread lets go of the last gather's input a moment after the gather has returned.
    wait_until(lambda: all(shard.expired() for shard in shards))


def main(folder):
    def note(name, outcome):
        (folder / f"{name}-{dist.get_rank()}.json").write_text(outcome.model_dump_json())

    sharding.LARGEST_COPIED = 0
    with (
        patch.object(AcceleratorState, "__init__", shard_on_cpus),
        patch("adapterbook.runs.training.run.fit", watched),
    ):
        for name, spec in SPECS.items():
            stop_halfway(spec, folder / name)
            note(name, train(spec, folder / name))
        note("taken up", train(SPECS["adamw"], folder / "taken up"))
        stop_halfway(SPECS["adamw"], folder / "handed back")
        note("diverged", train(make("llama", "full", optimizer="sgd", lr=1e30), folder / "nan"))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    stop_halfway(SPECS["adamw"], folder / "taken up")
    run_on_two_ranks(__file__, folder)
    return folder


def outcomes(folder, name):
    return (Outcome.model_validate_json((folder / f"{name}-{r}.json").read_text()) for r in (0, 1))


@pytest.mark.parametrize("name", SPECS)
def test_a_sharded_run_that_was_resumed_equals_one_process(shared, tmp_path, name):
    alone, (first, second) = train(SPECS[name], tmp_path), outcomes(shared, name)
    close = {"rtol": 1e-2, "atol": 1e-3} if name == "bf16" else {"rtol": 1e-3, "atol": 2e-5}
    assert first.metrics == second.metrics == pytest.approx(alone.metrics, rel=close["rtol"])
    assert first.curves["loss"] == pytest.approx(alone.curves["loss"], rel=close["rtol"])
    assert first.sizes == alone.sizes
    torch.testing.assert_close(weights(shared / name), weights(tmp_path), **close)
    snapshots = [path.relative_to(tmp_path) for path in tmp_path.glob("snapshots/*/*")]
    assert len(snapshots) == 2 * SPECS[name].data.tasks
    for path in snapshots:
        torch.testing.assert_close(
            load_file(shared / name / path), load_file(tmp_path / path), **close
        )
    assert score(shared / name / "adapter") == first.metrics["validation"]


def test_a_checkpoint_resumes_on_another_number_of_processes(shared):
    done = []
    train(SPECS["adamw"], shared / "handed back", lambda step, _: done.append(step))
    assert done == [3, 4]
    for name in ("taken up", "handed back"):
        expected = weights(shared / "adamw")
        torch.testing.assert_close(weights(shared / name), expected, rtol=1e-3, atol=2e-5)


def test_a_sharded_run_that_diverges_is_recorded(shared):
    for outcome in outcomes(shared, "diverged"):
        assert outcome.status == "diverged"
        assert outcome.sizes["trainable"] == next(outcomes(shared, "adamw")).sizes["trainable"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
