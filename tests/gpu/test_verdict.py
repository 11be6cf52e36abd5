"""The verdict on real PyTorch on simulated GPUs, for faults that begin after the tracer's window."""

import json

import polars as pl
import pytest

from mpiprof.analysis.analyse import analyse
from tests.analysis.simulated import found
from tests.rigs.gpus import JOBS, cuda_bin, recorded_on_gpus, torchrun

pytestmark = pytest.mark.slow


@pytest.mark.timing
@pytest.mark.parametrize(
    ("mode", "fault", "by", "cause", "function"),
    [
        ("ddp", "slow-gpu", 6, "gpu_slow", None),
        pytest.param("fsdp", "slow-host", 60, "blocked", "<lambda>", marks=pytest.mark.thorough),
    ],
)
def test_a_fault_from_step_21_has_its_rank_its_cause_and_no_innocent_line(tmp_path, mode, fault, by, cause, function):
    job = [JOBS / "training.py", mode, "--steps", 60, "--fault", fault, "--by", by, "--from-step", 21]
    [finding] = found(analyse(recorded_on_gpus(tmp_path, *torchrun(2, *job))[0]))
    assert (finding.rank, finding.cause, finding.evidence["still_slow"]) == (1, cause, True)
    assert finding.evidence["since_step"] == pytest.approx(21, abs=4)  # Noise just before it counts too.
    assert finding.evidence.get("frame", {}).get("function") == function


def test_a_link_that_turns_slow_under_all_to_alls_is_found(tmp_path):
    job = [JOBS / "training.py", "alltoall", "--steps", 50, "--fault", "link", "--by", 30, "--from-step", 21]
    report = analyse(recorded_on_gpus(tmp_path, *torchrun(2, *job))[0])
    [finding] = found(report, "slow_network")
    assert (finding.evidence["since_step"], finding.evidence["groups"][0]["ranks"]) == (21, [0, 1])
    assert report.groups[0].name == "default" and report.groups[0].bus_bytes_per_second < 20e9 / 10


@pytest.mark.timing
@pytest.mark.parametrize(("cause", "line"), [("synchronize", 17), pytest.param("host", 22, marks=pytest.mark.thorough)])
def test_an_idle_gpu_has_the_line_that_leaves_it_so(tmp_path, cause, line):
    run, _ = recorded_on_gpus(
        tmp_path, "--steps", "3:78", "-np", 1, cuda_bin() / "python", JOBS / "idle.py", cause, gpus=1
    )
    [finding] = found(analyse(run), "gpu_idle")
    assert (finding.cause, finding.evidence["frame"]["line"]) == (cause, line)


@pytest.mark.timing
def test_a_gpu_that_turns_slow_at_step_500_is_named_live_with_its_hook_and_its_window(tmp_path):
    told = ["--on-finding", f"cat >> {tmp_path}/alerts", "--capture-on-slow", 100]
    job = [JOBS / "training.py", "ddp", "--steps", 1000, "--fault", "slow-gpu", "--by", 6, "--from-step", 500]
    run, result = recorded_on_gpus(tmp_path, *told, *torchrun(2, *job))
    alerts = map(json.loads, (tmp_path / "alerts").read_text().splitlines())
    [alert] = [alert for alert in alerts if alert["cause"] == "gpu_slow"]
    assert alert["rank"] == 1 and alert["evidence"]["since_step"] == pytest.approx(500, abs=5)
    assert alert["evidence"]["steps"][-1][1] < 900 and f"mpiprof: {alert['message']}" in result.stderr
    traced = run.scan("events").filter(pl.col("step") > 500, kind="kernel").select("rank", "step").unique().collect()
    assert sorted(traced["rank"]) == [0, 0, 0, 1, 1, 1]
