"""The work that every benchmark job does in a step, and the fault that one of its ranks may have.

The fault has no range or name of its own: mpiprof sees only its effects. This runs under the job's interpreter.
"""

import ctypes
import gc
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

PLAN = SimpleNamespace(**json.loads(sys.argv[1]))
STEP_S = 0.08 if PLAN.device == "gpu" else 0.02 if PLAN.job in ("mpi", "lammps") else 0.05  # about, when healthy
_LINK_SLOWDOWN = 10  # for a fault of size 1: transfers are a small part of a step, and partly hidden


def spin(seconds):
    """A fixed amount of work, which takes longer on a core that is shared."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(500))


def _is_faulty(step):
    """A run that only prices the fault has it off and on by turns."""
    if PLAN.turn_steps:
        return step > 0 and (step - 1) // PLAN.turn_steps % 2 == 1
    return PLAN.first <= step <= PLAN.last


class Workload:
    """A job calls `begin_step` at the top of each step, and `finish` after the last."""

    def __init__(self, rank):
        self.rank, self.step = rank, 0
        self._fault = PLAN.fault if rank == PLAN.rank else None
        self._seconds = PLAN.size * STEP_S * PLAN.every
        self._starts, self._delays_s, self._work_s = [], [], 0.0
        if PLAN.pinned:
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), [PLAN.cores[rank % len(PLAN.cores)]])
        if self._fault == "gc":
            self._heap = self._heap_to_collect()

    def has(self, fault):
        """Whether this rank has that fault in this step."""
        return fault == self._fault and _is_faulty(self.step) and self.step % PLAN.every == 0

    def begin_step(self):
        self.step += 1
        self._starts.append(self.now())
        if self._fault and _is_faulty(self.step) != _is_faulty(self.step - 1):
            self._switch(_is_faulty(self.step))
        began = time.perf_counter()
        if self.has("gc"):
            gc.collect()
        elif self.has("io"):
            self._write()
        elif self.has("blocked") or self.has("host_delay"):
            time.sleep(self._seconds)
        elif self.has("compute") and PLAN.device == "cpu" and PLAN.job != "pipeline":
            spin(self._seconds)
        if self.has("gc") or self.has("io"):
            self._delays_s.append(time.perf_counter() - began)

    def load(self, share=1.0):
        time.sleep((0.0005 + self._seconds * self.has("input")) * share)

    def compute(self, share=1.0):
        """That share of a healthy step. Where busy threads outnumber cores, part of it is a sleep."""
        self._work_s += STEP_S * share
        spin(STEP_S * share * PLAN.on_cpu)
        time.sleep(STEP_S * share * (1 - PLAN.on_cpu))

    def now(self):
        return time.perf_counter()

    def seconds_between(self, earlier, later):
        return later - earlier

    def finish(self):
        """Leaves the job's own measure of its steps, from which the true saving comes."""
        if self._fault:
            self._switch(False)
        Path(f"work-{self.rank}.json").write_text(json.dumps(self._work_s))
        if self._delays_s:
            Path("delays.json").write_text(json.dumps(self._delays_s))
        if self.rank == 0:
            steps_s = list(map(self.seconds_between, self._starts, self._starts[1:]))
            Path("steps.json").write_text(json.dumps(steps_s))

    def _switch(self, on):
        """The faults that last until they are switched off."""
        if self._fault == "cpu_contention":
            Path("compete").touch() if on else Path("compete").unlink(missing_ok=True)
        settings = {
            "gpu_slow": {b"compute": 1 + PLAN.size * on},
            "gpu_throttle": {b"compute": 1 + PLAN.size * on, b"throttled": on},
            **{fault: {b"link": 1 + _LINK_SLOWDOWN * PLAN.size * on} for fault in ("link", "slow_network")},
        }
        for name, value in settings.get(self._fault, {}).items():
            ctypes.CDLL("libsimgpu.so").simgpu_set(self.rank, name, ctypes.c_double(value))

    def _write(self):
        until, block = time.perf_counter() + self._seconds, bytes(1 << 18)
        with tempfile.TemporaryFile() as file:
            while time.perf_counter() < until:
                file.write(block)
                file.flush()
                os.fsync(file.fileno())

    def _heap_to_collect(self):
        gc.freeze()
        heap = []
        while True:
            heap.extend([] for _ in range(max(len(heap) // 4, 10_000)))
            before = time.thread_time()
            gc.collect()
            if time.thread_time() - before >= self._seconds:
                return heap
