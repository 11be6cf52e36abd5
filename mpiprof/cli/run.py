import argparse
import dataclasses
import re
import sys
from pathlib import Path

from mpiprof.cli import values
from mpiprof.job.request import Request
from mpiprof.trace.selection import parse_ranks, parse_steps

EXAMPLES = """\
  mpiprof -np 2 vgg.py --layers 16
  mpiprof -np 4 --steps 2:12 -o RUN python -m train
  mpiprof -np 2 --gpus 0,1 numactl -N 0 -m 0 python vgg.py
  mpiprof -np 8 ./solver input.dat"""

_TRACERS = ["auto", "tf", "torch", "jax", "nvprof", "nsys", "ncu", "none"]
_SWITCHES = {"-h", "--help", "--force", "--dry-run", "--quiet"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mpiprof [run] -np N [options] SCRIPT.py|COMMAND [its arguments]"
    add = parser.add_argument_group("launching").add_argument
    add("-np", "-n", dest="size", metavar="N", type=values.positive, help="number of ranks")
    add("-x", dest="exports", metavar="NAME[=VALUE]", action="append", default=[], help="a variable for every rank")
    add("--launcher", metavar="NAME|PATH", help="default: the mpiexec of the MPI that the ranks will load")
    add(
        "--launcher-args",
        dest="launcher_arguments",
        metavar="WORDS",
        type=values.shell_words,
        action="extend",
        default=[],
        help="more options for the launcher",
    )
    add("--dry-run", action="store_true", help="print the command and each rank's binding, and start nothing")

    add = parser.add_argument_group("binding").add_argument
    add("--gpus", metavar="LIST", type=values.gpu_list, help="default: CUDA_VISIBLE_DEVICES, else all")
    add("--gpus-per-rank", metavar="N", type=values.positive, help="default: 1, or all for a lone rank")
    add("--bind-gpu", choices=["auto", "mask", "none"], help="mask: a rank never sees the other GPUs")
    add("--bind-cpu", choices=["auto", "share", "none"], help="auto: a share of the cores, unless that is one CPU")

    add = parser.add_argument_group("recording").add_argument
    add("--tracer", choices=_TRACERS, default="auto", help="auto follows the framework that the script imports")
    add("--steps", metavar="A:B", type=parse_steps, help="the tracer's window; default: about ten after warm-up")
    add("--trace-ranks", metavar="LIST", type=parse_ranks, help="the ranks that run the tracer, as 0-3,7")
    add("--metrics", metavar="LIST", type=values.names, default=[], help="hardware counters, through ncu or nvprof")
    add("--capture-on-slow", metavar="FACTOR", type=values.factor, help="trace when steps become this much slower")
    add(
        "--hang-timeout",
        dest="hang_timeout_s",
        metavar="S",
        type=values.seconds,
        help="explain a hang that lasts this long, and end the job",
    )
    add("--max-size", dest="max_bytes", metavar="SIZE", type=values.size_in_bytes, help="default: 512M a rank")

    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="RUN", type=Path, help="the run directory; default: a new one")
    add("--force", action="store_true", help="replace an earlier run there")
    add("--upload", metavar="URL", help="copy the outputs to a bucket or directory")
    add("--quiet", action="store_true", help="print no summary")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Our options end at the script's name. argparse would read on, and refuse values that begin with a dash."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        is_whole = word in _SWITCHES or "=" in word or re.fullmatch(r"-n\d+|-[ox].+", word)
        options.append(word if is_whole or not rest else f"{word}={rest.pop(0)}")
    arguments = parser.parse_args(options)
    if not rest:
        parser.error("name the script or command to run")
    arguments.command = rest
    return arguments


def execute(arguments: argparse.Namespace) -> int:
    from mpiprof.job.plan import describe, plan_job
    from mpiprof.job.run import run_job

    plan = plan_job(Request(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Request)}))
    for warning in plan.warnings:
        print(f"mpiprof: {warning}", file=sys.stderr)
    if arguments.dry_run:
        print(describe(plan))
        return 0
    outcome = run_job(plan, arguments.force)
    if outcome.problem:
        print(f"mpiprof: {outcome.problem}", file=sys.stderr)
    elif not arguments.quiet:
        print(outcome.summary, file=sys.stderr)
    return outcome.status
