"""A late rank's resource counters beside those of a few ranks that were not late."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from mpiprof.analysis.job import Job
from mpiprof.analysis.resources import Counter, Resources, weighted_mean
from mpiprof.analysis.spans import Mask, Spans
from mpiprof.trace import counter_names

_SAMPLE_NS = 100_000_000


class PeerCounters:
    def __init__(self, job: Job, row: int, peers: list[int], late: Mask) -> None:
        self.job, self.row, self.peers, self.late = job, row, peers, late
        self._resources = {each: Resources(job.run, int(job.ledger.ranks[each])) for each in (row, *peers)}

    @cached_property
    def _sampled(self) -> Mask:
        """A sample is longer than a short step. So counters are read over all judged periods and not only the late
        ones, but for those so close to mpiprof's own time that they may share a sample with it."""
        ledger, judged = self.job.ledger, self.job.scope.judged
        starts, stops = ledger.start[self.row], ledger.stop[self.row]
        disturbed = (ledger.profiler > _SAMPLE_NS / 100).any(axis=0)
        calm = Spans.of(starts[disturbed] - _SAMPLE_NS, stops[disturbed] + _SAMPLE_NS).within(starts, stops) == 0
        return judged & calm if 2 * (self.late & calm).sum() >= self.late.sum() else judged

    def _whole_ns(self, row: int) -> float:
        return float(self.job.ledger.length[row, self.job.scope.judged].sum())

    def extra(self, counter: str) -> float:
        """How much more of what a rate counts it had than its peers."""
        ledger, sampled = self.job.ledger, self._sampled

        def amount(row: int) -> float:
            rates = self._resources[row].mean_over(counter, ledger.start[row, sampled], ledger.stop[row, sampled])
            return (weighted_mean(rates, ledger.length[row, sampled]) or 0) * self._whole_ns(row) / 1e9

        return amount(self.row) - float(np.median([amount(peer) for peer in self.peers]))

    def extra_running_ns(self) -> float | None:
        """How much longer than its peers it was on a core, or in the queue for one, outside MPI."""
        ledger, sampled, rows = self.job.ledger, self._sampled, [self.row, *self.peers]
        on_core, queued = np.zeros((2, len(rows)))
        for index, row in enumerate(rows):
            cpu, wait = (
                weighted_mean(r[row, sampled], ledger.length[row, sampled]) for r in (ledger.cpu, ledger.cpu_wait)
            )
            if cpu is None:
                return None
            on_core[index], queued[index] = cpu * self._whole_ns(row), (wait or 0) * self._whole_ns(row)
        running, in_mpi = on_core + queued, ledger.in_mpi[rows][:, self.job.scope.judged].sum(axis=1)
        # A rank that waits in MPI nearly always spins, which is no work.
        spins = (running[1:] >= 0.8 * in_mpi[1:]).all()
        # A framework's idle threads can fill the queue; time on a core is then the surer sign.
        return max(float(time[0] - np.median(time[1:])) for time in (running - in_mpi * spins, on_core))

    def throttled(self, row: int) -> tuple[float, int]:
        """The share of the late time in which its GPU was throttled, and the bits that say why."""
        ledger, worst = self.job.ledger, (0.0, 0)
        starts, stops = ledger.start[row, self.late], ledger.stop[row, self.late]
        for counter in self._resources[row].of_each_gpu(counter_names.GPU_THROTTLE).values():
            bits = counter.values.astype(np.int64) & sum(counter_names.THROTTLE_REASONS)
            throttled = Counter(counter.times_ns, (bits > 0).astype(float)).mean_over(starts, stops)
            worst = max(worst, (weighted_mean(throttled, stops - starts) or 0.0, int(np.bitwise_or.reduce(bits))))
        return worst
