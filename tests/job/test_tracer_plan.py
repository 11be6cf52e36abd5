"""What is refused, chosen or said before a launch under one of NVIDIA's tools."""

import pytest

from mpiprof.errors import MpiprofError
from mpiprof.job.tracer_plan import settle_tracer
from mpiprof.rank.settings import Settings
from tests.rigs import nvidia
from tests.rigs.commands import mpiprof

PYTHON = ["python3", "-c", "pass"]


def dry_run(tmp_path, capabilities, *options, status=0):
    variables = nvidia.gpus_of(tmp_path, *capabilities) | nvidia.on_path("nsys", "ncu", "nvprof")
    return mpiprof("-np", 1, "--dry-run", *options, *PYTHON, env=variables, status=status).stderr


def settled(command=PYTHON, **options):
    return settle_tracer(Settings(command=command, run_dir="/run", **options), 4)


@pytest.mark.parametrize(
    ("capability", "options", "said"),
    [
        (90, ["--tracer", "nvprof"], "(compute capability 9.0; it stops at 7.5). Use --tracer nsys"),
        (75, ["--tracer", "nvprof", "--metrics", "ipc"], "(compute capability 7.5; it stops at 7.2). Use --tracer ncu"),
        (60, ["--tracer", "ncu"], "(compute capability 6.0; it starts at 7.0). Use --tracer nvprof"),
    ],
)
def test_tool_that_cannot_record_the_gpu_is_refused(tmp_path, capability, options, said):
    assert said in dry_run(tmp_path, [capability], *options, status=2)


def test_only_the_jobs_own_gpus_count(tmp_path):
    assert dry_run(tmp_path, [90, 75], "--gpus", "1", "--tracer", "nvprof") == ""


@pytest.mark.parametrize(("capability", "tool"), [(60, "nvprof"), (70, "nvprof"), (75, "ncu"), (90, "ncu")])
def test_metrics_choose_the_tool_by_the_gpu(tmp_path, capability, tool):
    assert f"{tool} replays each kernel" in dry_run(tmp_path, [capability], "--metrics", "ipc")


def test_metrics_cover_one_rank_one_step_and_no_nccl_kernel_and_say_their_cost():
    settings, warnings = settled(metrics=["ipc"], tracer="ncu", environment=nvidia.on_path("ncu"))
    assert (settings.trace_ranks, settings.steps) == ([0], (3, 3))
    assert any("step 3 on rank 0, but none of NCCL's" in text and "a kernel" in text for text in warnings)


def test_ranks_and_steps_that_were_asked_for_are_kept():
    asked = {"trace_ranks": [1, 2], "steps": (5, 6), "environment": nvidia.on_path("ncu")}
    settings, warnings = settled(tracer="ncu", **asked)
    assert (settings.trace_ranks, settings.steps) == ([1, 2], (5, 6))
    assert any("can hang" in text for text in warnings)


@pytest.mark.parametrize(
    "options",
    [
        {"tracer": "tf", "metrics": ["ipc"]},
        {"tracer": "nsys", "metrics": ["ipc"]},
        {"tracer": "tf", "command": ["nsys", "profile", *PYTHON]},
        {"tracer": "nsys", "command": ["numactl", "--localalloc", "/cuda/bin/nvprof", "./solver"]},
        {"tracer": "torch", "environment": {"NSYS_PROFILING_SESSION_ID": "1"}},
    ],
)
def test_two_cupti_clients_are_refused(options):
    with pytest.raises(MpiprofError, match="CUPTI serves one client"):
        settled(**options)


def test_auto_gives_way_to_the_users_own_tool_and_says_so():
    settings, (warning,) = settled(["nsys", "profile", *PYTHON])
    assert settings.tracer == "none" and "already runs under nsys" in warning


@pytest.mark.parametrize("command", [["python3", "train.py", "nsys", "x"], ["./solver", "--profiler", "nsys", "-v"]])
def test_a_tools_name_among_the_jobs_arguments_is_no_tool(command):
    assert settled(command) == (Settings(command=command, run_dir="/run"), [])


def test_missing_tool_is_refused_with_where_to_get_it(tmp_path):
    with pytest.raises(MpiprofError, match=r"there is no nvprof.*gone from 13"):
        settled(tracer="nvprof", environment={"PATH": str(tmp_path), "CUDA_HOME": ""})


def test_nvprof_is_refused_for_cuda_13(tmp_path):
    (tmp_path / "lib/python3.12/site-packages/nvidia_cuda_runtime-13.0.96.dist-info").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").touch(0o755)
    with pytest.raises(MpiprofError, match=r"cannot record CUDA 13.*--tracer nsys"):
        settled([str(tmp_path / "bin/python"), "train.py"], tracer="nvprof")
