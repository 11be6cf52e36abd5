"""The verdict while the job runs, and who is told."""

import json
import subprocess
import sys
import time

import pytest

from mpiprof.analysis.analyse import analyse
from mpiprof.analysis.report import Finding
from mpiprof.live import hook
from mpiprof.live.alerts import Alerts, LiveVerdict
from mpiprof.live.monitoring import Scalars, write_metrics
from mpiprof.live.pace import Pace, PaceWatch
from mpiprof.rundir.paths import RunDir
from mpiprof.rundir.raw import Heartbeat, Instant, Progress
from mpiprof.trace.store import open_run
from tests.live.rig import JOBS, started
from tests.rigs.commands import mpiprof
from tests.rigs.environments import REPO, installed
from tests.rigs.jobs import wait_until

MS = 10**6
PACE = Pace(step=300, step_ns=50e6, waiting_share=0.25, slowest_rank=3, middling_rank=0, lead_share=0.5)


def alerts_in(directory):
    path = directory / "alerts"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def followed(directory, *options):
    told = ["--on-finding", f"cd {directory} && cat >> alerts"]
    return started(directory, "-np", 2, *told, *options, JOBS / "phases.py", directory)


def metric(run, name):
    lines = (run / "metrics.prom").read_text().splitlines() if (run / "metrics.prom").exists() else []
    return next((float(line.split()[-1]) for line in lines if line.startswith(f"mpiprof_{name}{{")), None)


@pytest.mark.slow
@pytest.mark.timing
@pytest.mark.parametrize("is_copied", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_a_rank_that_turns_slow_is_named_while_the_job_runs_and_so_is_the_end_of_that(tmp_path, is_copied):
    with followed(tmp_path, *["--scratch", tmp_path / "local"] * is_copied) as job:
        wait_until(lambda: metric(job.run, "step"))
        (tmp_path / "slow").touch()
        assert "mpiprof: rank 1 (" in job.process.stderr.readline()
        status = json.loads(mpiprof("status", job.run, "--json").stdout)
        assert [(finding["rank"], finding["cause"]) for finding in status["findings"]] == [(1, "blocked")]
        assert (status["verdict_state"], metric(job.run, "slowest_rank"), metric(job.run, "finding")) == ("found", 1, 1)
        (tmp_path / "slow").unlink()
        assert "mpiprof: no longer so: rank 1 (" in job.process.stderr.readline()
        (tmp_path / "end").touch()
        job.wait(0)
    [alert] = alerts_in(tmp_path)
    assert (alert["kind"], alert["rank"], alert["run"]) == ("straggler", 1, str(job.run))
    assert alert["evidence"]["frame"]["function"] == "look_up"
    assert (metric(job.run, "running"), metric(job.run, "findings")) == (0, 0)
    assert not (job.run / "debug.log").exists() and not list(job.run.glob("hosts/*"))


def test_the_hook_hears_of_a_failure_and_none_of_its_text_reaches_a_shell(tmp_path):
    (tmp_path / "fail").touch()
    with followed(tmp_path) as job:
        job.wait(1)
    [alert] = [alert for alert in alerts_in(tmp_path) if alert["kind"] == "failure"]
    assert alert["rank"] == 1 and "$(touch injected)" in alert["message"] and not (tmp_path / "injected").exists()
    assert "alerts" not in (job.run / "run.json").read_text() + (job.run / "job.json").read_text()


@pytest.mark.thorough
def test_the_hook_hears_of_a_hang_while_it_lasts(tmp_path):
    with followed(tmp_path) as job:
        job.until_step(20)
        (tmp_path / "hang").touch()
        assert "mpiprof: The job hangs: rank 0 has waited" in job.process.stderr.readline()
        (tmp_path / "hang").unlink()
        assert "no longer so" in job.process.stderr.readline()
        (tmp_path / "end").touch()
        job.wait(0)
    assert (alerts_in(tmp_path)[0]["kind"], alerts_in(tmp_path)[0]["rank"]) == ("hang", 1)
    assert analyse(open_run(job.run)).exit_code == 0


def test_a_hook_that_hangs_fails_or_signals_its_group_harms_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(hook, "TIME_LIMIT_S", 0.3)
    for command in (f"(sleep 0.6; touch {tmp_path}/late) & wait", "echo out; exit 3", "kill -TERM 0"):
        called = hook.Hook(command, RunDir(tmp_path))
        called.call(Finding(kind="straggler", message="x" * 10**6))
        called.finish()
    time.sleep(0.5)
    output, said = capfd.readouterr()
    assert not output and not (tmp_path / "late").exists()
    assert "was ended after" in said and "out\n" in said and "status 3" in said and "status -15" in said


def test_the_pace_of_an_interval():
    def beats(steps):
        totals = (Progress(steps, steps * 100 * MS, 0, steps * blocked * MS, 0, 0) for blocked in (40, 10, 40, 50))
        return {rank: Heartbeat(at=Instant(0, 0), progress=each) for rank, each in enumerate(totals)}

    watch = PaceWatch()
    assert [watch.add(beats(10)), watch.add(beats(39))] == [None, None]
    assert watch.add(beats(40)) == Pace(40, 100 * MS, 0.25, slowest_rank=1, middling_rank=2, lead_share=0.3)
    assert [watch.add(beats(2)), watch.add(beats(20))] == [None, None]  # It has been restarted.


def test_a_slowdown_lasts_until_the_steps_are_faster_again():
    slowdown, alerts = Finding(kind="slowdown", message="", evidence={"still_slow": True}), Alerts()
    assert alerts.update(LiveVerdict(findings=[slowdown], step_ns=200)) == ([slowdown], [])
    assert alerts.update(LiveVerdict(findings=[slowdown], step_ns=200)) == ([], [])
    assert alerts.update(LiveVerdict(step_ns=199)) == ([], []) and alerts.findings == [slowdown]
    assert alerts.update(LiveVerdict(step_ns=100)) == ([], [slowdown])


def test_a_rank_with_two_causes_is_announced_once_by_the_larger():
    findings = [Finding(kind="straggler", rank=1, cause=cause, message="") for cause in ("input", "compute")]
    assert Alerts().update(LiveVerdict(findings=findings)) == (findings[:1], [])


@pytest.mark.parametrize(("stalls", "is_told"), [(2, False), (3, True)])
def test_what_comes_and_goes_is_told_once_it_has_recurred(stalls, is_told):
    stall = Finding(kind="stall", message="", evidence={"stalls": stalls})
    assert Alerts().update(LiveVerdict(findings=[stall]))[0] == [stall] * is_told


@pytest.mark.slow
def test_promtool_takes_the_metrics_and_the_alert_rules_and_the_dashboard_uses_only_those(tmp_path):
    run, promtool = RunDir(tmp_path / 'a "run"\\\n'), installed("promtool") / "usr/bin/promtool"
    run.path.mkdir()
    findings = [Finding(kind="straggler", rank=3, cause="gc", cost_fraction=0.2, message="")] * 2
    write_metrics(run, True, 4, PACE, LiveVerdict(verdict_state="found", findings=findings))
    text = run.metrics.read_text()
    subprocess.run([promtool, "check", "metrics"], input=text, text=True, check=True)
    subprocess.run([promtool, "test", "rules", REPO / "tests/live/alert_rules.yaml"], check=True)
    panels = json.loads((REPO / "launch/grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) > 4 and all(f"\n{query.partition('{')[0]}{{" in text for query in queries)


@pytest.mark.slow
def test_tensorboard_reads_the_scalars(tmp_path):
    installed("frameworks")
    scalars = Scalars(RunDir(tmp_path))
    scalars.add(PACE)
    scalars.flush()
    source = """if True:
        import sys
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        read = EventAccumulator(sys.argv[1]).Reload()
        print([(each.step, each.value) for tag in sorted(read.Tags()["scalars"]) for each in read.Scalars(tag)])"""
    output = subprocess.check_output([sys.executable, "-c", source, tmp_path / "tensorboard"], text=True)
    assert output == "[(300, 3.0), (300, 50.0), (300, 0.25)]\n"
