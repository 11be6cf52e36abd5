"""Why a rank was late, from its ranges and its counters beside those of its peers."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.job import Job
from mpiprof.analysis.model.spans import Floats
from mpiprof.analysis.stragglers import pricing
from mpiprof.analysis.stragglers.cpu_contention import contention_of
from mpiprof.analysis.stragglers.lateness import Delay
from mpiprof.analysis.stragglers.lines import Line, Samples, Stretch, ever_ran, steps_of
from mpiprof.analysis.stragglers.peer_counters import PeerCounters
from mpiprof.analysis.stragglers.places import Place, places_of
from mpiprof.analysis.thresholds import MOST
from mpiprof.text import formats
from mpiprof.trace import counter_names
from mpiprof.trace.tables import GARBAGE_COLLECTION

# Whole words of the user's own ranges, in snake_case, CamelCase or plain text.
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_IO_WORDS = {"checkpoint", "checkpointing", "ckpt", "save", "saving", "write", "writing", "dump", "fsync", "io"}
_COMPUTE_WORDS = {
    *("compute", "computation", "forward", "fwd", "backward", "bwd", "optimizer", "matmul", "gemm", "solve", "solver"),
    *("stencil", "kernel", "loss"),
}
WAIT_ELSEWHERE = "See what it waits for there, and do that less often or in a thread that the loop does not wait for."
_SHARE_THE_WORK = "Give it the same work as the others: check its share of the data, and any work that only it does."
_OR_A_SLOW_CORE = "If its work is the same, its cores are slower: throttled, or shared with another virtual machine."


@dataclass(frozen=True)
class Cause:
    name: str
    reason: str  # a sentence
    remedy: str
    evidence: dict[str, Any] = field(default_factory=dict)
    is_sure: bool = True


class Suspect:
    """A delay's worst rank beside a few that were not late. Times are sums over the periods in which it was late."""

    def __init__(self, job: Job, delay: Delay) -> None:
        worst = int((delay.amount * delay.late).sum(axis=1).argmax())
        self.job, self.row, self.late = job, int(delay.rows[worst]), delay.late[worst] & ~np.array(delay.covered)
        self._all_late, self._is_for_its_inputs = self.late, delay.is_for_its_inputs
        late_too = delay.rows[2 * (delay.late & self.late).sum(axis=1) > self.late.sum()]
        among = pricing.peers_of(job, delay.rows)
        peers = job.comparable(np.setdiff1d(among, late_too if len(late_too) < len(among) else self.row))
        peers = peers[np.argsort(job.own[peers][:, self.late].sum(axis=1))]
        self.peers: list[int] = peers[max((len(peers) - thresholds.PEERS_READ + 1) // 2, 0) :][
            : thresholds.PEERS_READ
        ].tolist()
        # Ranges say nothing of the steps from which they were dropped.
        kept = self.late & ~(job.times.ranges_lost | job.times.calls_lost)[[self.row, *self.peers]].any(axis=0)
        self.late = kept if kept.any() else self.late
        amount = -pricing.cure(job, [delay])[self.row] if delay.is_uneven else delay.amount[worst]
        self.excess_ns = max(float(amount[self.late].sum()), 1)
        self.contention = contention_of(job, self.row, peers, self.late, self.excess_ns)
        self._counters = PeerCounters(job, self.row, self.peers, self.late)
        self.on_gpu = self._is_on_gpu()
        self.places = places_of(job, self.row, self.peers, self.late, self.excess_ns / self.late.sum(), self.on_gpu)
        slow, *usual = (steps_of(job, row, self._all_late) for row in (self.row, *self.peers))
        self._samples = Samples(job, slow, usual)
        self._delay_ns = float(amount[self._all_late].sum()) / slow.count
        line = self._samples.line(self._delay_ns)
        self.line = line if line and (not self.on_gpu or self._gives_gpu_work(line, slow)) else None

    def cause(self) -> Cause:
        """The first that the evidence supports. A starved rank is slow in every range, so that comes before names."""
        on_host = (self._gc, self._contention, self._input, self._throttle, self._io, self._blocked, self._compute)
        tests = (self._throttle, self._gpu) if self.on_gpu else on_host
        cause = next(filter(None, (test() for test in tests)), None) or self._unexplained()
        cause = replace(cause, evidence=self._place_evidence(self._place()) | cause.evidence)
        if self.line is None or cause.name in ("cpu_contention", "gpu_throttle"):
            return cause
        found = self.line.sentence(" a step" * self.job.has_steps)
        if cause.name in ("gc", "io") or (cause.evidence["range"] and cause.name != "blocked"):
            reason = f"{cause.reason} The line is {self.line.where}."
        else:
            lead = {"input": "The time goes to input, in", "blocked": "It sleeps or waits in"}
            reason = f"{lead.get(cause.name, 'The time goes to')} {found}."
        return replace(cause, reason=reason, evidence=cause.evidence | self.line.evidence)

    def _is_on_gpu(self) -> bool:
        """Otherwise the delay is the host's: the GPU stood idle for want of work, or the job has none."""
        times, shown = self.job.times, self.late & (self.job.times.kernels[self.row] > 0)
        if 2 * shown.sum() > self.late.sum() or (shown.any() and not times.on_gpu[self.row, self.late].any()):
            kernels = times.in_kernels[self.row, shown].mean() - np.median(
                times.in_kernels[self.peers][:, shown].mean(1)
            )
            return bool(kernels * self.late.sum() >= MOST * self.excess_ns)
        starved_ns = self.job.starved_ns(self.row, self.late, self.peers)
        timed = times.on_gpu[self.row, self.late].any() and not times.calls_lost[self.row, self.late].all()
        # Where only summaries are left, the host's own measurements are all that can put the delay there.
        on_host = starved_ns if timed else np.subtract(*self._sums(times.fetching + times.collecting))
        return bool(times.on_gpu[self.row, self.late].any() and on_host < MOST * self.excess_ns)

    def _gives_gpu_work(self, line: Line, slow: Stretch) -> bool:
        """A host may only be waiting there for a slow GPU, as it did in its usual steps: a rank that logs does."""
        if ever_ran(self.job, self.peers, line.frame):
            return False
        if (past := pricing.without(self.job, self._all_late)).any():
            usual = steps_of(self.job, self.row, past)
            before = Samples(self.job, slow, [usual]).line(self._delay_ns)
            least_ns = thresholds.LEAST_DELAY * usual.spans.total_ns / usual.count
            return bool(before and before.frame == line.frame and before.elsewhere_ns < least_ns)
        return self._runs_more_kernels()

    def _runs_more_kernels(self) -> bool:
        kernels, usual = self._sums(self.job.times.kernels)
        return kernels > usual * (1 + thresholds.LEAST_DELAY)

    def _gpu(self) -> Cause:
        times, place = self.job.times, self._place()
        seen = f": {self._takes(place)}" if place else ""
        if self.line:
            return Cause("compute", f"Its GPU has work that the others' do not{seen}.", _SHARE_THE_WORK)
        size, usual_size = self._sums(times.input_size)
        is_another_stage = self.job.stages[self.row] != self.job.stages[self.peers[0]]
        delay = self.excess_ns / max(self.job.own[self.row, self.late].sum(), 1)
        if is_another_stage:
            if not (past := pricing.without(self.job, self._all_late)).any():
                return Cause("compute", f"Its GPU has more to compute than the other stages'{seen}.", _SHARE_THE_WORK)
            # Another stage's inputs and kernels say nothing of this one's, but its own usual steps do.
            size, usual_size = (float(times.input_size[self.row, periods].mean()) for periods in (self.late, past))
        # Attention's work grows with the square of its input.
        more = np.inf if self._is_for_its_inputs else 1 + MOST * delay / 2
        if size > usual_size * more:
            ratio = round(size / max(usual_size, 1), 2)
            reason = f"Its GPU has more to compute: its model's inputs are {ratio} times the usual."
            return Cause("compute", reason, _SHARE_THE_WORK, {"input_size_ratio": ratio})
        dealt, usually_dealt = self._sums(times.dealt)
        if not is_another_stage and usually_dealt and dealt > usually_dealt * more:
            ratio = round(dealt / usually_dealt, 2)
            reason = f"Its GPU has more to compute: it is sent {ratio} times the usual data, as a popular expert is."
            remedy = "Balance what the ranks are sent: the router's load, or the placing of the experts."
            return Cause("compute", reason, remedy, {"received_bytes_ratio": ratio})
        if not is_another_stage and self._runs_more_kernels():
            return Cause("compute", f"Its GPU runs more kernels than the others'{seen}.", _SHARE_THE_WORK)
        if np.isnan(size + usual_size):
            reason = f"Its GPU is busy for longer{seen}. Whether it has more work or is slower cannot be told."
            remedy = "Compare its inputs' sizes with the others', then try it on another GPU."
            return Cause("compute", reason, remedy, is_sure=False)
        remedy = (
            "Try it on another GPU, and drain this one if the delay stays behind: packed sequences and experts differ "
            "in work at equal sizes."
        )
        return Cause("gpu_slow", f"Its GPU takes longer over inputs of the same size{seen}.", remedy)

    def _gc(self) -> Cause | None:
        here, elsewhere = self._sums(self.job.times.collecting)
        if here - elsewhere < MOST * self.excess_ns:
            return None
        place = Place("own", GARBAGE_COLLECTION, here / self.late.sum(), elsewhere / self.late.sum())
        reason = f"The time goes to Python's garbage collector: {self._takes(place, 'it')}."
        remedy = "Call gc.freeze() after setting up, or gc.disable() and collect at the same step on every rank."
        return Cause("gc", reason, remedy, self._place_evidence(place))

    def _contention(self) -> Cause | None:
        if not self.contention.starved:
            return None
        here, elsewhere = self.contention.stalled, self.contention.peers_stalled
        return Cause(
            "cpu_contention",
            f"It competes for its cores: it waits for one {here:.0%} of the time, and the others {elsewhere:.0%}.",
            "Find what else runs on its cores, or bind the ranks to cores of their own (--bind-cpu).",
            {"cpu_wait_fraction": round(here, 3), "cpu_wait_fraction_elsewhere": round(elsewhere, 3)},
        )

    def _throttle(self) -> Cause | None:
        """A power cap is usual under load, so each reason counts only as far as the others do not have it."""
        for reasons in (counter_names.SLOWDOWN_BITS, sum(counter_names.THROTTLE_REASONS)):
            here, bits = self._counters.throttled(self.row, reasons)
            elsewhere = np.median([self._counters.throttled(peer, reasons)[0] for peer in self.peers])
            if here - elsewhere >= MOST:
                named = [reason for bit, reason in counter_names.THROTTLE_REASONS.items() if bits & bit]
                return Cause(
                    "gpu_throttle",
                    f"Its GPU is throttled {here:.0%} of the time ({', '.join(named)}), "
                    f"and the others' {elsewhere:.0%}.",
                    "Check that GPU's cooling and power limit (nvidia-smi -q -d PERFORMANCE), or leave it out.",
                    {"throttled_fraction": round(here, 3), "throttle_reasons": named},
                )
        return None

    def _input(self) -> Cause | None:
        here, elsewhere = self._sums(self.job.times.fetching)
        place = next((place for place in self.places if place.is_input), None)
        if place is None and here - elsewhere < MOST * self.excess_ns:
            # A graph's wait for its batch shows only in the thread that makes the batch.
            if self.line is None or not self.line.is_input:
                return None
            steps = self.job.times.steps[self.row, self.late].sum() if self.job.has_steps else 1
            here, elsewhere = self.line.here_ns * steps, self.line.elsewhere_ns * steps
        place = place or Place("own", "input", here / self.late.sum(), elsewhere / self.late.sum())
        remedy = "Check its shard and what it waits for there, such as storage or its workers, and prefetch input."
        if self._is_busy():
            remedy = "It computes while it loads: check what its samples need, and use more loader workers for that."
        return Cause("input", f"The time goes to input: {self._takes(place)}.", remedy, self._place_evidence(place))

    def _io(self) -> Cause | None:
        written, read = (self._counters.extra(name) for name in (counter_names.WRITTEN, counter_names.READ))
        written = max(written, self._counters.extra(counter_names.DISK_WRITTEN))
        blocked_ns = self._counters.extra(counter_names.IO_WAIT) * 1e9
        place, steps = self._place(), self.job.times.steps[self.row, self.late].sum()
        moved = max(written, read) >= thresholds.IO_BYTES_A_SECOND * self.excess_ns / 1e9
        if not (moved or blocked_ns >= 0.3 * self.excess_ns or _is_named(place, _IO_WORDS)):
            return None
        verb, most = ("writes", written) if written >= read else ("reads", read)
        each = " a step" if self.job.has_steps else ""
        amount = formats.size(most / steps if each else most, brief=True)
        facts = [f"it {verb} {amount} more{each} than the others"] if moved else []
        facts += [self._takes(place)] if place else []
        reason = f"The time goes to file I/O: {', and '.join(facts) or 'its threads are blocked on storage'}."
        extra = {"extra_written_bytes": written, "extra_read_bytes": read, "extra_io_wait_ns": blocked_ns}
        remedy = f"{verb[:-1].capitalize()} less often, from a background thread, or on local disk."
        return Cause("io", reason, remedy, {name: round(value) for name, value in extra.items() if value > 0})

    def _is_busy(self) -> bool:
        if self.line:
            return not self.line.is_blocked
        return (self._counters.extra_running_ns() or 0) >= MOST * self.excess_ns

    def _blocked(self) -> Cause | None:
        """A thread that waits for a pool of others is not asleep. The counters have their time."""
        asleep = self.line.is_blocked if self.line else (self._samples.excess_ns(False) or 0) >= MOST * self._delay_ns
        is_own_line = self.line is not None and self.line.stack[0] == self.line.frame
        if not asleep or (not is_own_line and (self._counters.extra_running_ns() or 0) >= MOST * self.excess_ns):
            return None
        where = f": {self._takes(place)}" if (place := self._place()) else ""
        return Cause("blocked", f"It sleeps, or waits for a lock or a reply{where}.", WAIT_ELSEWHERE)

    def _compute(self) -> Cause | None:
        place, on_cpu = self._place(), self._counters.extra_running_ns()
        # Without counters an op is taken for work.
        working = (place is not None and place.kind == "op") if on_cpu is None else on_cpu >= MOST * self.excess_ns
        working |= self._is_busy() or (self._samples.excess_ns(running=True) or 0) >= MOST * self._delay_ns
        if not (working or _is_named(place, _COMPUTE_WORDS)):
            return None
        where = self._takes(place) if place else "its CPU is busy for longer than the others'"
        runs_other_code = self.line is not None and not self.line.elsewhere_ns
        remedy = _SHARE_THE_WORK if runs_other_code else f"{_SHARE_THE_WORK} {_OR_A_SLOW_CORE}"
        return Cause("compute", f"The time goes to compute: {where}.", remedy)

    def _unexplained(self) -> Cause:
        if place := self._place():
            reason = f"The cause is not known, but {self._takes(place)}."
            return Cause("unknown", reason, "Look at what that rank does there, or waits for.")
        reason = "The time goes to no range or op that mpiprof can see."
        if self.job.times.on_gpu[self.row, self.late].any():
            reason = "Its GPU idles, because its host is late to launch work, in no range or op that mpiprof can see."
        elif self._counters.extra_running_ns() is not None:
            reason += " It is not running for most of that time."
        if self.line:
            return Cause("unknown", reason, "Look at what that rank does there.")
        remedy = "Mark the parts of a step with mpiprof.range(name) and run again, to see where the time goes."
        return Cause("unknown", reason, remedy)

    def _place(self) -> Place | None:
        return next(iter(self.places), None)

    def _each(self, period_ns: float) -> int:
        """For a step, or over the run if it has none."""
        steps = self.job.times.steps[self.row, self.late].sum() if self.job.has_steps else 1
        return round(float(period_ns * self.late.sum() / steps))

    def _takes(self, place: Place, name: str | None = None) -> str:
        here, elsewhere = (
            formats.duration(self._each(time), brief=True) for time in (place.here_ns, place.elsewhere_ns)
        )
        elsewhere = elsewhere if self._each(place.elsewhere_ns) else "none"
        return f"{name or place.name} takes {here} there and {elsewhere} elsewhere"

    def _place_evidence(self, place: Place | None) -> dict[str, Any]:
        if place is None:
            return {"range": None}
        here, elsewhere = self._each(place.here_ns), self._each(place.elsewhere_ns)
        return {"range": place.name, "range_ns": here, "range_elsewhere_ns": elsewhere}

    def _sums(self, part: Floats) -> tuple[float, float]:
        return float(part[self.row, self.late].sum()), float(np.median(part[self.peers][:, self.late].sum(axis=1)))


def _is_named(place: Place | None, words: set[str]) -> bool:
    return place is not None and not words.isdisjoint(word.lower() for word in _WORD.findall(place.name))
