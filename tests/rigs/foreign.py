"""Writes small files in other tools' formats, by their schemas."""

import contextlib
import json
import sqlite3
import struct

from tests.rigs.environments import REPO

DATA = REPO / "tests" / "data"
EPOCH_NS = 1_700_000_000 * 10**9
ALLREDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*, unsigned long, ncclWork*)"
ACTIVITY = "CUPTI_ACTIVITY_KIND_"


def op(name, ts, dur, cat="cpu_op", pid=100, tid=100, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def kernel(name, ts, dur, correlation=None, stream=7, **args):
    return op(name, ts, dur, "kernel", 0, stream, device=0, stream=stream, correlation=correlation, **args)


def launch(ts, correlation):
    return op("cudaLaunchKernel", ts, 5, "cuda_runtime", correlation=correlation)


def kineto_file(path, events, rank=None, size=None, base_ns=EPOCH_NS, pid=100, **header):
    process = {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": "python"}}
    job = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": size}}
    trace = {"schemaVersion": 1, **job, **header, "traceEvents": [*events, process], "baseTimeNanoseconds": base_ns}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(trace, indent=1))
    return path


def horovod_file(path, tensors, size, rounds=1, late=0):
    """Not closed, as Horovod leaves it. In each negotiation the rank `late` is ready 500 us after the others."""
    events = [
        {"name": "process_name", "ph": "M", "pid": 0, "args": {"start_time_since_epoch_in_micros": EPOCH_NS // 1000}}
    ]
    for pid in range(1, tensors + 1):
        events.append({"name": "process_name", "ph": "M", "pid": pid, "args": {"name": f"grad_{pid}"}})
        for ts in range(0, rounds * 1000, 1000):
            order = sorted(range(size), key=lambda rank: rank == late)
            events += [
                {"ph": "B", "name": "NEGOTIATE_ALLREDUCE", "ts": ts, "pid": pid},
                *({"ph": "X", "name": str(r), "ts": ts + 500 * (r == late), "pid": pid, "dur": 0} for r in order),
                {"ph": "E", "ts": ts + 500, "pid": pid},
                {"ph": "B", "name": "ALLREDUCE", "ts": ts + 500, "pid": pid},
                {"ph": "E", "ts": ts + 600, "pid": pid, "args": {"dtype": "float32", "shape": "[1801, 10]"}},
            ]
    path.write_text("[\n" + "".join(json.dumps(event) + ",\n" for event in events))
    return path


def sqlite_file(path, **tables):
    """Each table is a list of dicts. Names in capitals that are not nsys's own get CUPTI's prefix."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        for name, rows in tables.items():
            table = ACTIVITY + name if name.isupper() and not name.startswith(("MPI", "NVTX", "META", "DIAG")) else name
            columns = list(dict.fromkeys(column for row in rows for column in row))
            database.execute(f"create table {table} ({', '.join(map(json.dumps, columns))})")
            marks = ",".join("?" * len(columns))
            database.executemany(
                f"insert into {table} values ({marks})", ([row.get(c) for c in columns] for row in rows)
            )
    return path


def nvprof_file(path, kernels, pid=4242, strings=(), **tables):
    """`kernels` are (launch, start, end) in Unix time. The strings get ids from 2."""
    texts = ["-- null --", "_Z4axpyfPKfPf", *strings]
    return sqlite_file(
        path,
        StringTable=[{"_id_": index, "value": text} for index, text in enumerate(texts)],
        RUNTIME=[
            {"cbid": 211, "start": at, "end": at + 5000, "processId": pid, "threadId": -2, "correlationId": index}
            for index, (at, _, _) in enumerate(kernels)
        ],
        CONCURRENT_KERNEL=[
            {"start": start, "end": end, "deviceId": 0, "streamId": 7, "correlationId": index, "name": 1}
            for index, (_, start, end) in enumerate(kernels)
        ],
        **tables,
    )


def object_id(pid, thread=0):
    return struct.pack("<III", pid, thread, 0)


def xplane_file(path, planes, warning=None):
    """`planes` is {plane: {line: [(name, start_ns, dur_ns, stats)]}}."""
    space = b""
    for plane, lines in planes.items():
        names, keys = {}, {}
        body = _field(2, plane)
        for line, events in lines.items():
            packed = _field(2, line)
            for name, start_ns, dur_ns, stats in events:
                event = _field(1, names.setdefault(name, len(names) + 1))
                event += _field(2, start_ns * 1000) + _field(3, dur_ns * 1000)
                for key, value in stats.items():
                    stat = _field(1, keys.setdefault(key, len(keys) + 1)) + _field(
                        4 if type(value) is int else 5, value
                    )
                    event += _field(4, stat)
                packed += _field(4, event)
            body += _field(3, packed)
        for number, table in ((4, names), (5, keys)):
            body += b"".join(_field(number, _field(1, key) + _field(2, _field(2, text))) for text, key in table.items())
        space += _field(1, body)
    path.write_bytes(space + (_field(3, warning) if warning else b""))
    return path


def _field(number, value):
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    value = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value):
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
