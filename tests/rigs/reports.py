"""A report with every part filled in, for any number of ranks, and a run of simulated training."""

import numpy as np
import polars as pl

from mpiprof.analysis import report as parts
from mpiprof.trace.tables import INPUT, OWN_DOMAIN, Trace
from tests.rigs.runs import stored_run

MS = 1_000_000


def full_report(size, text="forward", **changes):
    """The last rank computes for 30 ms of each step and the others for 20. `text` is wherever a user's text can be."""
    slow, steps = size - 1, 100

    def rank(number):
        waiting_ns = 0 if number == slow else 10 * MS
        return parts.RankReport(
            rank=number,
            host=f"node{number // 4:03}",
            gpu=f"GPU-{number:08x}-0000",
            gpu_index=str(number % 4),
            gpu_name=text,
            cpus=[0, 1, 2, 3],
            exit_code=0,
            steps=steps,
            real_ns=5000 * MS,
            user_ns=4000 * MS,
            system_ns=250 * MS,
            mpi_ns=steps * (waiting_ns + 2 * MS),
            step_time=step_time,
            breakdown=breakdown(waiting_ns),
            gpu_figures=parts.GpuFigures(**dict.fromkeys(parts.GpuFigures.__struct_fields__, MS)),
        )

    def breakdown(waiting_ns):
        return parts.Breakdown(
            total_ns=40 * MS,
            input_ns=8 * MS,
            compute_ns=30 * MS - waiting_ns,
            communication_ns=2 * MS,
            waiting_ns=waiting_ns,
            other_ns=0,
            steps=1,
        )

    step_time = parts.StepTime(
        count=steps, mean_ns=40 * MS, median_ns=40 * MS, p95_ns=41 * MS, min_ns=0, max_ns=42 * MS
    )
    rows = [(int(row[0]), int(row[-1])) for row in np.array_split(np.arange(size), min(size, 256))]
    top = [parts.NamedTime(kind="op", name=text, calls=4, total_ns=MS, slowest_rank=slow, slowest_rank_ns=MS)]
    message = f"rank {slow} holds up the others in {text}."
    finding = parts.Finding(
        kind="straggler", rank=slow, cost_fraction=0.25, message=message, remedy="Balance it.", evidence={"range": text}
    )
    sent = np.roll(np.eye(len(rows), dtype=int), 1, axis=1)
    fields = {
        "size": size,
        "ranks": [rank(number) for number in range(size)],
        "findings": [finding],
        "verdict": message,
        "basis": "steps",
        "step_time": step_time,
        "breakdown": breakdown(10 * MS * slow // size),
        "efficiency": parts.Efficiency(load_balance=0.8, communication=0.95, parallel=0.76),
        "heat_map": parts.HeatMap(
            ranks=rows,
            steps=[(step, step) for step in range(1, steps + 1)],
            measured=[step > 1 for step in range(steps)],
            step_ns=[[40 * MS] * steps for _ in rows],
            waiting_ns=[[0 if last == slow else 10 * MS] * steps for _, last in rows],
        ),
        "matrix": parts.Matrix(ranks=rows, bytes=(sent * 4096).tolist(), messages=sent.tolist()),
        "bandwidth": [
            parts.Bandwidth(name=text, min_bytes=1, max_bytes=8, calls=1, bytes=8, transfer_ns=8, bytes_per_second=1e9)
        ],
        **dict.fromkeys(("top_mpi", "top_ranges", "top_ops", "top_kernels", "top_copies"), top),
    }
    return parts.Report(**{**fields, **changes})


def training_run(directory, size=2, steps=30, extra_ms=None, noise=0.01, seed=0, forward="forward"):
    """Each step is 2 ms of input, 8 of `forward` with a kernel, 10 of backward, and an allreduce that waits for the
    last rank and then takes 1. `extra_ms[name]` is added to a part, and broadcast to `[rank, step]`."""
    random = np.random.default_rng(seed)
    lengths_ns = {
        name: ((ms * random.normal(1, noise, (size, steps)) + (extra_ms or {}).get(name, 0)) * MS).astype(int)
        for name, ms in {INPUT: 2, forward: 8, "backward": 10, "transfer": 1}.items()
    }
    transfer_ns = lengths_ns.pop("transfer")[0]
    step_ns = sum(lengths_ns.values()).max(axis=0) + transfer_ns
    step_start_ns, numbers = step_ns.cumsum() - step_ns, np.arange(1, steps + 1)

    def events(kind, name, start_ns, dur_ns, **columns):
        return Trace(pl.DataFrame({"kind": kind, "name": name, "start_ns": start_ns, "dur_ns": dur_ns, **columns}))

    def trace(rank):
        pieces = [events("step", [f"step {n}" for n in numbers], step_start_ns, step_ns, step=numbers, track="steps")]
        now_ns = step_start_ns
        for name, length_ns in lengths_ns.items():
            domain = OWN_DOMAIN if name == INPUT else None
            pieces.append(events("nvtx", name, now_ns, length_ns[rank], track="main", domain=domain))
            if name == forward:
                pieces.append(events("kernel", "sgemm", now_ns, length_ns[rank], track="stream 7", stream=7))
            now_ns = now_ns + length_ns[rank]
        end_ns = step_start_ns + step_ns
        call = events("mpi", "MPI_Allreduce", now_ns, end_ns - now_ns, track="main", comm="world", bytes=4096)
        exchanges = call.events.with_columns(
            role=pl.lit("collective"), comm_size=size, seq=numbers, end_ns=end_ns
        ).with_columns(wait_start_ns="start_ns", wait_track="track")
        counters = pl.DataFrame({"name": "cpu", "unit": "cores", "time_ns": end_ns, "value": 1.0})
        return Trace.joined([*pieces, call, Trace(exchanges=exchanges, counters=counters)])

    return stored_run(directory, [trace(rank) for rank in range(size)])
