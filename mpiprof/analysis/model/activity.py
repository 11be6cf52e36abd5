"""What one rank was doing at each moment: blocked, waiting for whom, reading input, or keeping its GPU busy."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mpiprof.analysis import thresholds
from mpiprof.analysis.model.events import Events
from mpiprof.analysis.model.matching import NEVER, Sides, ints
from mpiprof.analysis.model.spans import Ints, Mask, Spans
from mpiprof.trace import operations
from mpiprof.trace.tables import GARBAGE_COLLECTION, INPUT
from mpiprof.trace.texts import coded


@dataclass(frozen=True)
class Waits:
    """Each time that a rank was blocked until another arrived."""

    start: Ints
    end: Ints
    awaited: Ints


@dataclass(frozen=True)
class Activity:
    gpu_compute: Spans
    kernels: tuple[Ints, Ints]  # when each compute kernel was enqueued, and when it ended
    in_mpi: Spans
    host_blocked: Spans
    blocked: Spans  # in communication on the host or the GPU, waiting or not, while no compute kernel is seen to run
    waiting: Spans  # the part of that before the last rank arrived
    waits: Waits
    one_sided: Spans  # in calls that have no other side to be matched with, such as MPI_Win_wait
    polling: Spans  # between polls for a rank that had not arrived, at intervals long enough for work or for sleep
    blocks: Mask  # for each side, whether the rank stopped for it, and from when
    begin: Ints
    unlaunched: Spans  # the GPU had finished its exchanges, and the host had not yet enqueued the next
    collecting: Spans  # Python's garbage
    input: Spans
    input_ops: Spans  # a part of `input` that only the tracer's window shows

    def kernels_done(self, enqueued: Ints) -> Ints:
        """When the GPU had done all that the host enqueued before those times."""
        if not len(enqueued):
            return enqueued
        launches, ends = self.kernels
        order = np.argsort(launches)
        done = np.append(NEVER, np.maximum.accumulate(ends[order]))
        ready: Ints = np.maximum(done[np.searchsorted(launches[order], enqueued)], enqueued)
        return ready


def activity_of(events: Events, sides: Sides) -> Activity:
    kernels = events.rows("kernel")
    communicates = events.doing(kernels, *operations.EXCHANGING)
    begin, on_gpu = sides.entry.copy(), sides.on_gpu
    blocks = (sides.end != NEVER) & (on_gpu | sides.table["waited"].to_numpy())
    in_mpi = one_sided = polling = Spans.none()
    if len(calls := _blocking_calls(events)):
        in_mpi, leads, polling = _time_in_calls(events, calls)
        one_sided = events.spans(calls[events.doing(calls, "")])  # They have no operation.
        if one_sided.total_ns or polling.total_ns:
            one_sided -= Spans.of(sides.start, sides.end)
            polling -= Spans.of(np.maximum(sides.start, sides.ready)[sides.matched], sides.end[sides.matched])
        in_call = ~on_gpu & ~sides.table["background"].to_numpy()
        begin[in_call] = _with_leading_polls(
            begin[in_call], ints(sides.table["entry_id"])[in_call], events, calls, leads
        )
        track = events.table["track"][int(calls[0])]
        blocks &= sides.table["track"].is_in([track, ""]).to_numpy() | ~in_call

    waited = blocks & (sides.ready > begin)
    waits = _one_at_a_time(begin[waited], sides.ready[waited], sides.awaited[waited])
    host_blocked = in_mpi | Spans.of(begin[blocks & ~on_gpu], sides.end[blocks & ~on_gpu])
    gpu_start, gpu_end = sides.start[blocks & on_gpu], sides.end[blocks & on_gpu]
    computing = kernels[~communicates]
    gpu_compute = events.spans(computing)
    launches = ints(events.table["enqueue_ns"].gather(computing))
    enqueued = np.minimum(ints(sides.table["enqueue_ns"])[blocks & on_gpu], gpu_start)
    ranges, ops = events.rows("nvtx"), events.rows("op")
    ranges = ranges[events.doing(ranges, operations.INPUT)]
    input_ops = events.spans(ops[events.doing(ops, operations.INPUT)])
    return Activity(
        gpu_compute=gpu_compute,
        kernels=(np.where(launches == NEVER, events.start[computing], launches), events.end[computing]),
        in_mpi=in_mpi,
        host_blocked=host_blocked,
        blocked=(host_blocked | Spans.of(gpu_start, gpu_end) | events.spans(kernels[communicates])) - gpu_compute,
        waiting=Spans.of(waits.start, waits.end) - gpu_compute,
        waits=waits,
        one_sided=one_sided - gpu_compute,
        polling=polling - gpu_compute,
        blocks=blocks,
        begin=begin,
        unlaunched=Spans.of(np.maximum.accumulate(gpu_end)[:-1], enqueued[1:]) - gpu_compute,
        collecting=events.spans(events.rows(GARBAGE_COLLECTION)),
        # A thread that fetches ahead holds nobody up.
        input=events.spans(events.rows(INPUT)) | events.spans(ranges[events.on_steps_thread(ranges)]) | input_ops,
        input_ops=input_ops,
    )


def _blocking_calls(events: Events) -> Ints:
    """The MPI calls of the one thread whose time is the rank's: not a library's own, nor one that only listens."""
    calls = events.rows("mpi")
    calls = calls[
        ~events.doing(calls, operations.INIT, operations.FINALIZE, operations.FILE) & ~events.in_background(calls)
    ]
    if not len(calls):
        return calls
    _, tracks = coded(events.table["track"].gather(calls))
    stepping = events.on_steps_thread(calls)
    eligible = stepping if 2 * stepping.sum() >= max(len(events.rows("step")), 1) else np.ones(len(calls), bool)
    chosen: Ints = calls[tracks == np.bincount(tracks[eligible]).argmax()]
    return chosen


def _time_in_calls(events: Events, calls: Ints) -> tuple[Spans, Mask, Spans]:
    """The time in `calls`, which of them only lead up to the next, and the runs of polls that may or may not."""
    start, end = events.start[calls], events.end[calls]
    count, busy = events.column("count", calls), events.column("busy_ns", calls)
    is_run = (count > 1) & (busy != NEVER)
    pause = np.append(start[1:] - end[:-1], 0)
    leads = events.doing(calls, operations.TEST, operations.POLL, operations.PROBE)
    if not leads.any():
        return Spans.of(start, end), leads, Spans.none()
    name = events.name_codes[calls]
    succeeded = np.append(name[:-1] == name[1:], False)
    gap = (end - start - np.where(is_run, busy, 0)) // np.maximum(count - 1, 1)
    spun = is_run & ((gap <= thresholds.SPIN_GAP_NS) | (succeeded & (count > 2) & (gap <= thresholds.NAP_GAP_NS)))
    found = ~is_run & events.doing(calls, operations.PROBE)
    leads &= np.where(spun | found, pause <= 5 * thresholds.NAP_GAP_NS, ~is_run & (pause <= 5 * thresholds.SPIN_GAP_NS))
    # A run of polls with work between them counts only for the time inside the polls.
    in_doubt = is_run & ~spun & succeeded
    polling = Spans.of(start[in_doubt], (end + np.minimum(pause, gap))[in_doubt])
    return Spans.of(np.where(is_run & ~spun, end - busy, start), end), leads, polling


def _with_leading_polls(begin: Ints, call_ids: Ints, events: Events, calls: Ints, leads: Mask) -> Ints:
    """A receive that follows a probe, or a loop of tests, did its waiting there. Ids rise with the events' rows."""
    is_first = np.append(True, ~leads[:-1])
    first = np.maximum.accumulate(np.where(is_first, np.arange(len(leads)), 0))
    ids = events.column("id", calls)
    call = np.minimum(np.searchsorted(ids, call_ids), len(leads) - 1)
    return np.where(ids[call] == call_ids, events.start[calls[first[call]]], begin)


def _one_at_a_time(start: Ints, end: Ints, awaited: Ints) -> Waits:
    """A call that completes many exchanges waits once, for the last to arrive; overlapping waits count once."""
    order = np.lexsort((-end, start))
    start, end, awaited = start[order], end[order], awaited[order]
    start = np.maximum(start, np.append(NEVER, np.maximum.accumulate(end))[:-1])
    keep = end > start
    return Waits(start[keep], end[keep], awaited[keep])
