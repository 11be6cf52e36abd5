"""How fast a Kineto trace becomes a table, beside HolisticTraceAnalysis, and in how much memory.

    python benchmarks/kineto_import.py [--megabytes 100] [--trace FILE] [--peer-python PYTHON | --no-peer]

Without --peer-python, HolisticTraceAnalysis is installed into a temporary venv. Each tool runs in a process of its
own, and is timed without its imports, by the clock and in CPU time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

MEASURE = """
import json, resource, sys, time
{setup}
wall, cpu = time.perf_counter(), time.process_time()
rows = {load}
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
print(json.dumps([rows, wall, cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]))
"""
MPIPROF = MEASURE.format(
    setup="from pathlib import Path; from mpiprof.readers import kineto",
    load="len(kineto.read(Path(sys.argv[1]))[0].trace.events)",
)
PEER = MEASURE.format(
    setup="from hta.common.trace import parse_trace_file", load="len(parse_trace_file(sys.argv[1])[1])"
)

# One launch, laid out as Kineto does it: two ops, the call, its kernel and the two ends of their arrow.
LAUNCH = """
  {{
    "ph": "X", "cat": "cpu_op", "name": "aten::linear", "pid": 900, "tid": 900,
    "ts": {ts}.125, "dur": 40.250,
    "args": {{
      "External id": {id}, "Sequence number": {id}, "Fwd thread id": 0, "Ev Idx": {id}
    }}
  }},
  {{
    "ph": "X", "cat": "cpu_op", "name": "aten::addmm", "pid": 900, "tid": 900,
    "ts": {ts}.500, "dur": 30.375,
    "args": {{
      "External id": {id}, "Input Dims": [[1024], [64, 1024], [1024, 1024]], "Ev Idx": {id}
    }}
  }},
  {{
    "ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 900, "tid": 900,
    "ts": {ts}.750, "dur": 6.001,
    "args": {{
      "External id": {id}, "cbid": 211, "correlation": {id}
    }}
  }},
  {{
    "ph": "s", "id": {id}, "pid": 900, "tid": 900, "ts": {ts}.750, "cat": "ac2g", "name": "ac2g"
  }},
  {{
    "ph": "X", "cat": "kernel", "name": "void at::native::gemm_kernel<{variant}, float>(int, float const*, float*)",
    "pid": 0, "tid": 7, "ts": {ts}.999, "dur": 21.500,
    "args": {{
      "External id": {id}, "queued": 0, "device": 0, "context": 1, "stream": 7, "correlation": {id},
      "registers per thread": 30, "shared memory": 0, "blocks per SM": 5.3, "warps per SM": 21.2,
      "grid": [4, 106, 1], "block": [128, 1, 1], "est. achieved occupancy %": 33
    }}
  }},
  {{
    "ph": "f", "id": {id}, "pid": 0, "tid": 7, "ts": {ts}.999, "cat": "ac2g", "name": "ac2g", "bp": "e"
  }},"""


def write_trace(path, megabytes):
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "deviceProperties": [], "distributedInfo": {"rank": 0}, "traceEvents": [')
        for number in range(1, megabytes * 10**6 // len(LAUNCH)):
            file.write(LAUNCH.format(id=number, ts=1_212_075_528_000 + number * 50, variant=number % 64))
        file.write('{"name": "process_name", "ph": "M", "pid": 900, "tid": 0, "args": {"name": "python"}}]}')
    return path


def install_peer(directory):
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    python = directory / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "HolisticTraceAnalysis"], check=True)
    return python


def measure(python, script, trace, repeats):
    """Rows, seconds by the clock, CPU seconds and peak kB: the least of each."""
    outputs = (
        subprocess.check_output([python, "-c", script, trace], stderr=subprocess.DEVNULL) for _ in range(repeats)
    )
    return [min(values) for values in zip(*(json.loads(output.splitlines()[-1]) for output in outputs), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=100, help="size of the generated trace")
    parser.add_argument("--trace", type=Path, help="a trace to read instead")
    parser.add_argument("--peer-python", type=Path)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trace = arguments.trace or write_trace(Path(scratch, "trace.json"), arguments.megabytes)
        results = {"mpiprof": measure(sys.executable, MPIPROF, trace, arguments.repeats)}
        if not arguments.no_peer:
            peer = arguments.peer_python or install_peer(Path(scratch, "peer"))
            results["HolisticTraceAnalysis"] = measure(peer, PEER, trace, arguments.repeats)
    for tool, (rows, wall, cpu, peak_kb) in results.items():
        print(
            f"{tool:<22}{rows:>11,} rows {wall:7.2f} s {cpu:7.2f} CPU s {rows / wall:>9,.0f}/s {peak_kb // 1024:>6} MiB"
        )
    if not arguments.no_peer:
        ours, theirs = results.values()
        print(f"mpiprof is {theirs[1] / ours[1]:.1f} times as fast; in CPU time, {theirs[2] / ours[2]:.1f}.")


if __name__ == "__main__":
    main()
