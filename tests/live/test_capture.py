"""Captures from running TensorFlow and PyTorch jobs, and hangs under the frameworks' own collectives."""

import contextlib
import json
import re
import subprocess
import sys

import polars as pl
import pytest

from mpiprof.trace.store import open_run
from mpiprof.trace.tables import TRACER_WINDOW
from tests.live.rig import JOBS, started
from tests.rigs.commands import MPIPROF, mpiprof, perfetto
from tests.rigs.environments import installed
from tests.rigs.jobs import rows, wait_until
from tests.rigs.nvidia import on_path

pytestmark = pytest.mark.slow


def training(directory, framework, *options, python=()):
    # A busy machine slows the job, and that finding would open a window that no test asked for.
    return started(
        directory, "--disable", "live-windows", *options, *python, JOBS / "training.py", framework, directory
    )


def order(job, name):
    (job.run.parent / name).touch()


def captured_steps(text, ranks):
    first, last = map(int, re.match(rf"{ranks}: captured steps (\d+) to (\d+)\n", text).groups())
    return set(range(first, last + 1))


def traced_steps(run, name):
    """By rank, the steps in which the framework's tracer saw an op of that name."""
    ops = open_run(run).scan("events").filter(pl.col("name").str.contains(name), kind="op").drop_nulls("step")
    return {rank: set(steps) for rank, steps in ops.group_by("rank").agg("step").collect().iter_rows()}


@pytest.fixture(scope="module")
def tensorflow(tmp_path_factory):
    home = tmp_path_factory.mktemp("tensorflow")
    with training(home, "tensorflow", "-np", 4, "--steps", "3:4", "--upload", home / "shelf") as job:
        job.until_step(10)
        first = subprocess.Popen([*MPIPROF, "capture", job.run, "--next", "3"], stdout=subprocess.PIPE, text=True)
        # The job is held back, so that the capture is still under way.
        wait_until((job.run / "control/capture_1.json").exists)
        order(job, "hang")
        seen = {"meanwhile": mpiprof("capture", job.run, status=2).stderr}
        (home / "hang").unlink()
        seen["first"] = first.communicate()[0]
        seen["live"] = perfetto(
            job.run / "captures/capture_1.pftrace", "select name from slice where name glob 'step *'"
        )
        seen["profile"] = sorted(path.name for path in job.run.glob("tensorboard/plugins/profile/capture_1/*"))
        seen["second"] = mpiprof("capture", job.run, "--ranks", "0,3", "--seconds", "0.5").stdout
        seen["unknown"] = mpiprof("capture", job.run, "--ranks", "4", status=2).stderr
        wait_until((home / "shelf/captures/capture_1.pftrace").exists)
        order(job, "end")
        job.wait(0)
    return seen | {"run": job.run}


def test_all_ranks_capture_the_same_steps_and_confirm_it(tensorflow):
    steps = captured_steps(tensorflow["first"], "ranks 0-3")
    assert len(steps) == 3
    assert sorted(row["name"] for row in tensorflow["live"][0]) == sorted(f"step {step}" for step in [*steps] * 4)
    assert [name.partition("_rank")[2] for name in tensorflow["profile"]] == [f"{rank}.xplane.pb" for rank in range(4)]


def test_every_capture_is_in_the_final_run_on_the_ranks_that_were_chosen(tensorflow):
    everywhere = {3, 4} | captured_steps(tensorflow["first"], "ranks 0-3")
    chosen = everywhere | captured_steps(tensorflow["second"], "ranks 0, 3")
    assert traced_steps(tensorflow["run"], "MatMul") == {0: chosen, 1: everywhere, 2: everywhere, 3: chosen}


def test_a_capture_under_way_an_unknown_rank_and_a_finished_job_are_errors(tensorflow):
    assert "already under way" in tensorflow["meanwhile"]
    assert "the job has no rank 4" in tensorflow["unknown"]
    assert "has finished" in mpiprof("capture", tensorflow["run"], status=2).stderr


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    """A PyTorch job that records on scratch, slows down and then hangs; beside it a Horovod job that hangs."""
    home = tmp_path_factory.mktemp("frameworks")
    options = ["-np", 2, "--steps", "3:4", "--capture-on-slow", 4, "--scratch", home / "scratch"]
    python = [installed("horovod") / "bin/python"]
    with contextlib.ExitStack() as stack:
        torch = stack.enter_context(training(home / "torch", "torch", *options))
        horovod = stack.enter_context(training(home / "horovod", "horovod", "-np", 2, python=python))
        torch.until_step(25)
        order(torch, "slow")
        horovod.until_step(20)
        order(horovod, "hang")
        wait_until(lambda: all("capture_ended" in log.read_text() for log in torch.run.glob("ranks/*/probe.jsonl")))
        order(torch, "hang")
        seen = {"torch": torch.until_hung(), "horovod": horovod.until_hung(), "run": torch.run}
        seen["captured"] = mpiprof("capture", torch.run, "--seconds", "0.2").stdout
        (home / "torch/hang").unlink()
        order(torch, "end")
        seen["said"] = torch.wait(0)
    return seen


@pytest.mark.parametrize(("framework", "call"), [("torch", "torch.distributed.all_reduce"), ("horovod", "`votes`")])
def test_the_rank_that_keeps_a_frameworks_collective_waiting_is_named(hung, framework, call):
    assert hung[framework]["waiting_for"] == [1]
    sentence = rf"rank 0 has waited \d+ s in .*{call}.* no\. \d+; rank 1 never entered it and is in `load_batch`\."
    assert re.fullmatch(sentence, hung[framework]["message"])


def test_slow_steps_are_captured_once_and_the_same_on_all_ranks(hung):
    asked = json.loads((hung["run"] / "control/capture_1.json").read_text())
    steps = {3, 4, *range(asked["first"], asked["last"] + 1)}
    assert traced_steps(hung["run"], "aten::linear") == {0: steps, 1: steps}
    assert hung["said"].count("Steps slowed to") == 1


def test_a_job_that_stands_still_is_captured_by_the_clock(hung):
    assert re.match(r"ranks? 0(-1)?: captured [\d.]+ m?s\n", hung["captured"])


def test_a_job_with_no_framework_is_told_why_nothing_was_captured(tmp_path):
    with started(tmp_path, "-np", 1, JOBS / "long.py", tmp_path / "end") as job:
        job.until_step(3)
        assert mpiprof("capture", job.run, status=1).stdout.startswith("rank 0: not captured: no tracer")


@pytest.mark.thorough
def test_the_scripts_own_profiler_server_works_before_and_after_a_capture(tmp_path):
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable]
    run, script = tmp_path / "run", JOBS / "profiler_server.py"
    said = mpiprof("-np", 1, "--steps", "1:2", "-o", run, *alone, script, run, tmp_path / "logs").stdout
    assert traced_steps(run, "MatMul") == {0: {1, 2} | captured_steps(said[said.index("rank 0: ") :], "rank 0")}
    assert sorted(path.parts[-5] for path in tmp_path.glob("logs/*/plugins/profile/*/*.xplane.pb")) == [
        "after",
        "before",
    ]


def test_under_nsys_a_capture_is_one_more_window(tmp_path):
    options = ["-np", 1, "--tracer", "nsys", "--steps", "2:3"]
    with started(tmp_path, *options, JOBS / "long.py", tmp_path / "end", env=on_path("nsys")) as job:
        job.until_step(5)
        said = mpiprof("capture", job.run, "--next", 2).stdout
        assert len(list(job.run.glob("ranks/0/*.sqlite"))) == 2, "both reports are read while the job runs"
        order(job, "end")
        job.wait(0)
    assert re.search(r"rank 0: captured steps \d+ to \d+\n", said)
    assert len(rows(open_run(job.run), "events", "name", name=TRACER_WINDOW)) == 2
    assert len(list(job.run.glob("ranks/0/**/*.nsys-rep"))) == 2
