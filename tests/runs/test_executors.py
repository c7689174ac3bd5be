import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from adapterbook.errors import InputError
from adapterbook.runs import RunsFailed, machine, slurm
from adapterbook.runs.job import Job
from adapterbook.runs.parameters import Session
from adapterbook.runs.runner import Runner
from adapterbook.runs.store import Store
from toy_book import gone, spec, wait_until

pytestmark = pytest.mark.usefixtures("book", "trained")
EXECUTORS = {
    "here": Session(workers=0),
    "workers": Session(workers=2),
    "submitit": Session(slurm={"cluster": "local"}),
}
OWNER = """
import sys
from adapterbook.runs import Lab, Spec
Lab("toy").run([Spec.model_validate_json(sys.argv[1])])
"""


def runner(name="workers", **arguments):
    return Runner(Store.open(), EXECUTORS[name], **arguments)


def start_owner(run):
    return subprocess.Popen([sys.executable, "-c", OWNER, run.model_dump_json()])


def release():
    Path(os.environ["FAKE_TRAINING_LOG"]).with_suffix(".go").touch()


@pytest.mark.parametrize("name", EXECUTORS)
def test_each_spec_is_trained_once_and_a_failure_loses_no_other(name, trained):
    good = [spec(1), spec(0), spec(1)]
    with pytest.raises(RunsFailed, match=r"(?s)1 of 3 runs failed.*ZeroDivisionError: no luck"):
        runner(name).run([spec(act="raise"), *good])
    assert [record.score for record in runner(name).run(good)] == [81, 80, 81]
    assert len(trained()) == 3
    assert "Traceback" in Store.open().note(spec(act="raise"), "log").read_text()


def test_bad_input_in_a_worker_stays_bad_input_and_is_said_once():
    with pytest.raises(InputError) as caught:
        runner().run([spec(seed, act="refuse") for seed in range(3)])
    assert str(caught.value).count("No such data. Supply it.") == 1


def test_a_killed_worker_is_replaced():
    alone = Runner(Store.open(), Session(workers=1))
    with pytest.raises(RunsFailed, match=r"(?s)1 of 3 .*ended without a result"):
        alone.run([spec(0), spec(act="die"), spec(1)])
    assert len(Store.open().paths()) == 2


def test_workers_persist_and_keep_their_noise_to_the_log(trained, capfd):
    for batch in range(3):
        runner().run([spec(2 * batch + seed, act="noisy") for seed in range(2)])
    assert len({pid for _, pid in trained()}) <= 2
    assert "noise" not in "".join(capfd.readouterr())
    assert "more noise" in Store.open().note(spec(act="noisy"), "log").read_text()


def test_an_edit_beside_the_notebooks_gets_new_workers(book, trained):
    for seed in range(2):
        (book / "notebooks" / "helper.py").write_text(f"K = {seed}")
        runner().run([spec(seed)])
    assert len({pid for _, pid in trained()}) == 2


def test_fresh_retrains_once_from_the_start(trained):
    runner("here").run([spec()])
    stale = Store.open().workdir(spec()) / "checkpoint"
    stale.touch()
    Store.open().locate(spec().key).write_text("{")
    again = runner("here", fresh=True)
    again.run([spec()])
    assert again.run([spec()])[0].score == 80
    assert len(trained()) == 2
    assert not stale.exists()


def test_a_failed_fresh_run_keeps_the_old_record(monkeypatch):
    runner("here").run([spec()])
    monkeypatch.setenv("FAKE_DRIFT", "not a number")
    with pytest.raises(RunsFailed):
        runner("here", fresh=True).run([spec()])
    assert Store.open().get(spec()).score == 80


def test_two_owners_never_train_one_spec(trained):
    held = spec(act="hold")
    first = start_owner(held)
    wait_until(trained)
    log = Store.open().note(held, "log")
    log.unlink()
    second = start_owner(held)
    wait_until(log.exists)  # the second worker has its job
    release()
    assert (first.wait(), second.wait()) == (0, 0)
    assert len(trained()) == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_owner_leaves_no_worker_and_no_claim(how, trained):
    held = spec(act="hold")
    owner = start_owner(held)
    wait_until(trained)
    owner.send_signal(how)
    assert owner.wait() != 0
    wait_until(lambda: gone(trained()[0][1]))
    release()
    assert runner("here").run([held])[0].score == 80


def test_two_ranks_share_a_run_and_leave_one_record(trained):
    (record,) = Runner(Store.open(), Session(processes=2)).run([spec()])
    assert len({pid for _, pid in trained()}) == record.hardware["processes"] == 2
    assert len(Store.open().paths()) == 1


def test_a_run_takes_no_more_processes_than_it_has_rows_in_a_step(trained):
    one_row = spec().but(training=spec().training.but(batch_size=1))
    no_steps = spec().but(training=spec().training.but(steps=0))
    records = Runner(Store.open(), Session(workers=0, processes=8)).run([one_row, no_steps])
    assert [record.hardware["processes"] for record in records] == [1, 1]


@pytest.fixture
def sbatch(tmp_path, monkeypatch):
    """A Slurm that refuses every job. Call it for the flags of the script that it was given."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("sbatch", "srun"):
        (folder / name).write_text(f'#!/bin/sh\ncp "$1" "{folder}/script"\nexit 1\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def flags(specs, error="Slurm refused", **settings):
        with pytest.raises(InputError, match=error):
            Runner(Store.open(), Session(slurm={"time": 5, **settings})).run(specs)
        return [word for script in folder.glob("script") for word in script.read_text().split()]

    return flags


def test_slurm_is_asked_for_memory_and_to_requeue(sbatch):
    assert not sbatch([spec().but(model="some/model")], "gated")
    assert {"--mem=19G", "--requeue"} <= set(sbatch([spec(gain=10), spec()]))
    flags = sbatch([spec()], mem_per_cpu="1G", additional_parameters={"nice": 5})
    assert {"--requeue", "--nice=5"} <= set(flags)
    assert [flag for flag in flags if flag.startswith("--mem")] == ["--mem-per-cpu=1G"]


def test_a_job_whose_time_is_up_goes_back_into_the_queue(trained):
    def warn_and_release():
        wait_until(trained)
        psutil.Process(trained()[0][1]).parent().send_signal(signal.SIGUSR2)
        wait_until(lambda: len(trained()) == 2)
        release()

    threading.Thread(target=warn_and_release, daemon=True).start()
    # With so short a limit, submitit takes any warning for the end of the job's time.
    session = Session(slurm={"cluster": "local", "time": 5})
    assert Runner(Store.open(), session).run([spec(act="hold")])[0].finished
    assert gone(trained()[0][1])


def test_a_job_that_wrote_no_checkpoint_in_its_time_is_not_requeued():
    job, task = Job(spec=spec(), store=Store.open()), slurm.Task(minutes=10)
    task.start, task.resumed = time.monotonic() - 500, []
    assert task.checkpoint(job.model_dump_json()) is None
    assert "Raise --slurm time" in job.failure()[0]
    (job.store.workdir(job.spec) / "checkpoints" / "0").mkdir(parents=True)
    assert task.checkpoint(job.model_dump_json()).args == (job.model_dump_json(),)


def test_gpus_are_shared_out(monkeypatch):
    def visible(workers, processes):
        return [slot["CUDA_VISIBLE_DEVICES"] for slot in machine.slots("cuda", workers, processes)]

    monkeypatch.setattr(machine, "gpus", lambda: ("4", "5", "6", "7"))
    assert visible(None, 1) == ["4", "5", "6", "7"]
    assert visible(None, 2) == ["4,5", "6,7"]
    assert visible(3, 2) == ["4,5", "6,7", "4,5"]
    with pytest.raises(InputError, match=r"needs 8 CUDA.*finds 4"):
        visible(None, 8)


def test_several_workers_train_on_one_gpu(trained, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: ("3",))
    specs = [spec(seed).but(device="cuda") for seed in range(3)]
    assert all(record.finished for record in Runner(Store.open(), Session(workers=3)).run(specs))
    workers = {pid for _, pid in trained()}
    assert [psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in workers] == ["3"] * 3
