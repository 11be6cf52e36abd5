"""Runs the heavy tracer in windows, one at a time, and gives way to the script's own profiler.

Nobody knows at the start whether a job will reach the steps asked for, or have steps at all. So a *fallback* window
opens as soon as the framework is up. It is thrown away for a window that was asked for.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import os
import time
from time import monotonic_ns

from .ranges import OWN_TIME, TRACER_WINDOW
from .tracer import NVIDIA_TOOLS, NvidiaTool, Tracer
from .window import Request, Window

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .process import Process
    from .ranges import Ranges

DEFAULT_STEPS = (3, 12)
FALLBACK_STEPS = 2
_POLL_SECONDS = 0.1


class Windows:
    """Any thread may call `request`. Each window is logged as `window_opened`, then `window_closed`."""

    def __init__(self, process: Process, ranges: Ranges, at_exit: Callable[[], None]) -> None:
        self._process, self._ranges, self._at_exit = process, ranges, at_exit
        self._choice: str = process.settings["tracer"]
        self.under_nvidia_tool = self._choice in NVIDIA_TOOLS
        self._tracer: Tracer | None = NvidiaTool(self._choice) if self.under_nvidia_tool else None
        self._tracer_is_busy = False  # whether its framework has done any work
        first, last = process.settings["steps"] or DEFAULT_STEPS
        self.planned = Request(f"steps_{first}-{last}", first, last)
        self._requests = [self.planned]
        self._fallback = Request("start", last=FALLBACK_STEPS)
        self._fallback_file: object = None
        self._wants_fallback = self._choice != "ncu" and not (self.under_nvidia_tool and process.settings["steps"])
        self.when_offered: Callable[[], None] = lambda: None
        self._open: Window | None = None
        self._script_is_tracing = self._is_over = False
        self._has_rested = True  # whether a step has begun since the last stop
        self._switching_thread: int | None = None
        self._lock = _thread.RLock()
        self._flag = os.path.join(process.rank_dir, "window.open")
        # After either of these, the launcher may kill this rank at any moment.
        self._stop_files = [os.path.join(process.settings["run_dir"], "control", name) for name in ("stop", "failed")]
        self._pending_close = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._close_if_due)
        os.register_at_fork(after_in_child=process.guarded("tracer", self._forked, in_workers=True))

    @property
    def is_open(self) -> bool:
        return self._open is not None and not self._open.is_fallback

    @property
    def has_tracer(self) -> bool:
        return self._tracer is not None

    @property
    def obstacle(self) -> str | None:
        """Why no window can open now."""
        if self._script_is_tracing and not self.under_nvidia_tool:
            return "the script's own profiler is running"
        return "the job is ending, or its tracer has failed" if self._is_over else None

    def is_switching_here(self) -> bool:
        """Whether the caller was reached from mpiprof's own start or stop of a tracer."""
        return self._switching_thread == _thread.get_ident()

    def offer(self, tracer: Tracer, is_busy: bool = True) -> None:
        """A framework is ready to be traced. `auto` prefers one that works to one that was only imported."""
        if self._choice in ("auto", tracer.name) and (self._tracer is None or is_busy > self._tracer_is_busy):
            self.prefer(tracer, is_busy)
        self.open_fallback()

    def prefer(self, tracer: Tracer, is_busy: bool = True) -> None:
        """The steps come from this tracer's framework."""
        if self._choice not in ("auto", tracer.name):
            return
        is_change = tracer is not self._tracer
        self._tracer, self._tracer_is_busy = tracer, is_busy
        self.when_offered()
        if is_change and self._open and self._open.is_fallback:
            self._close(keep=False)
            self._wants_fallback = True
            self.open_fallback()

    def open_fallback(self) -> None:
        self.when_offered()
        if self._wants_fallback and self._tracer and self._process.could_claim():
            self._wants_fallback = False
            self._start(self._fallback)

    def request(self, request: Request) -> None:
        """One that names no first step opens now, if the tracer allows; else it opens with the next step."""
        with self._lock:
            self._requests = [*self._requests, request]
            if not request.first:
                self.open_now(request)

    def open_now(self, request: Request) -> None:
        if self._tracer and self._tracer.any_thread:
            self._start(request)

    def withdraw(self, request: Request) -> bool:
        """Returns False, and leaves the request, while its window is open."""
        with self._lock:
            if self._open and self._open.request is request:
                return False
            self._forget(request)
            return True

    def before_step(self, first: int, last: int) -> bool:
        """Returns whether a tracer took time to start."""
        request = self._request_for(first, last)
        took_time = request is not None and self._start(request)
        window = self._open
        if window is not None:
            window.count_step(first, last)
        self._has_rested = True
        return took_time

    def switches_after(self, count: int) -> bool:
        if self._open and not self._open.is_fallback:
            return count >= self._open.request.last
        is_due = self._tracer is not None and self._request_for(count + 1, count + 1) is not None
        return is_due or (self._open is not None and count >= FALLBACK_STEPS)

    def open_early(self, number: int) -> None:
        """For a step that may never come. Then the window is thrown away, so the fallback is kept."""
        request = self._request_for(number, number)
        if request is not None:
            self._start(request, keep_fallback=True)

    def after_step(self, count: int) -> bool:
        """Returns whether a tracer took time to stop."""
        window = self._open
        if window is None or count < window.request.last:
            return False
        if window.is_fallback and (self.under_nvidia_tool or self.planned.first == count + 1):
            return False  # The next step, if there is one, ends it without the cost of saving.
        return self._close()

    def marker(self, number: int) -> Any:
        window = self._open
        return window.tracer.marker(number) if window else None

    def recount(self) -> None:
        """Steps count from 1 again, so a window that the old count placed was in the wrong place."""
        if self._open and self._open.request is self.planned and not self.under_nvidia_tool:
            self._close(keep=False)
        self._requests = [self.planned, *(request for request in self._requests if request is not self.planned)]

    def script_starts(self) -> None:
        """A process has one profiler, and the script's own comes first."""
        with self._lock:
            self._script_is_tracing, self._wants_fallback = True, False
            if self._open and not self.under_nvidia_tool:
                self._close(keep=not self._open.is_fallback)

    def script_stops(self) -> None:
        self._script_is_tracing = False

    def warn_of_second_client(self, was_kept_off_gpu: bool) -> None:
        outcome = "so it records only the host" if was_kept_off_gpu else "so mpiprof did not let it start"
        self._process.warn(
            f"The script starts a profiler of its own, but CUPTI serves one client and {self._choice} has it, "
            f"{outcome}. Leave out --tracer {self._choice} to give it the GPU."
        )

    def finish(self, steps: int | None) -> None:
        """Saves what is open and opens no more. `steps` is how many the job had, if it ran to its end."""
        self._is_over = True
        self._close()
        planned = self.planned
        if steps is None or steps >= planned.first or not (self._fallback.parts or self._process.has_claim):
            return
        if self._tracer:
            found = f"only {steps} step{'s' * (steps > 1)}" if steps else "no steps that mpiprof could follow"
            traced = "the tracer covers its start instead" if self._fallback.parts else "they were not traced"
            remedy = "Choose others with --steps." if steps else "Mark them with `with mpiprof.step():`."
            message = f"The job had {found}, not steps {planned.first} to {planned.last}: {traced}. {remedy}"
            self._process.log("window_missed", message=message)

    def _request_for(self, first: int, last: int) -> Request | None:
        for request in self._requests:
            if request.first <= last and first <= request.last:
                return request
        return None

    def _start(self, request: Request, keep_fallback: bool = False) -> bool:
        with self._lock:
            tracer, window = self._tracer, self._open
            if tracer is None or self.obstacle or request.problem:
                return False
            if window and (not window.is_fallback or request is self._fallback):
                return False
            if tracer.needs_rest and not window and not self._has_rested:
                return False
            request.parts += 1
            if window and window.tracer is tracer and tracer.goes_on:
                window.take_on(request)
                if window.range_id is None:
                    window.range_id = self._ranges.start(TRACER_WINDOW)
                tracer.go_on(self._stem(request))
                return False
            self._close(keep_fallback)
            return bool(self._process.guarded("tracer", self._switch_on)(request, tracer))

    def _stem(self, request: Request) -> str:
        return os.path.join(self._process.rank_dir, "traces", f"{request.name}.{os.getpid()}.{request.parts}")

    def _switch_on(self, request: Request, tracer: Tracer) -> bool:
        began_ns, stem = monotonic_ns(), self._stem(request)
        os.makedirs(os.path.dirname(stem), exist_ok=True)
        self._switching_thread = _thread.get_ident()
        try:
            tracer.start(stem)
        except Exception as error:
            if request is self.planned or request is self._fallback:
                raise
            # A profiler server of the script's own may be in the middle of a capture. The next one can work.
            request.problem = f"the tracer would not start: {type(error).__name__}: {error}"
            return False
        finally:
            self._switching_thread = None
        is_fallback = request is self._fallback
        self._process.log("window_opened", name=request.name, tracer=tracer.name, fallback=is_fallback)
        if not self.under_nvidia_tool:
            with contextlib.suppress(OSError):
                open(self._flag, "w").close()
        self._ranges.until_now(OWN_TIME, began_ns)
        # Gather gives a fallback its range, if it uses it.
        range_id = None if is_fallback and not self.under_nvidia_tool else self._ranges.start(TRACER_WINDOW)
        self._open = Window(request, tracer, is_fallback, range_id)
        # The last handler runs first: this one must come before the framework takes itself down.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        _thread.start_new_thread(self._process.guarded("tracer", self._watch), (self._open,))
        return True

    def _close(self, keep: bool = True) -> bool:
        with self._lock:
            window, self._open = self._open, None
            if window is None:
                return False
            end_ns, self._switching_thread = monotonic_ns(), _thread.get_ident()
            window.settle()
            self._has_rested = False
            if window.range_id is not None:
                self._ranges.end(window.range_id)
            overhead = self._ranges.start(OWN_TIME)
            try:
                saved = self._switch_off(window.tracer, keep and (window.steps > 0 or not window.request.first))
                extent = {"start_ns": window.start_ns, "end_ns": end_ns, "steps": window.steps}
                extent.update(first=window.first, last=window.last)
                self._process.log(
                    "window_closed", name=window.request.name, fallback=window.is_fallback, **extent, **saved
                )
                if window.is_fallback:
                    self._fallback_file = saved.get("file")
                elif saved and self._fallback_file:
                    with contextlib.suppress(OSError):
                        os.remove(os.path.join(self._process.rank_dir, str(self._fallback_file)))
                if window.request.seconds is not None:
                    self._forget(window.request)
            finally:
                self._switching_thread = None
                self._ranges.end(overhead)
                with contextlib.suppress(OSError):
                    os.remove(self._flag)
            return True

    def _switch_off(self, tracer: Tracer, keep: bool) -> dict[str, object]:
        """Not behind the guard: after a fault elsewhere, a tracer that runs must still be stopped."""
        try:
            return tracer.stop(keep)
        except Exception as error:
            self._is_over = True
            self._process.warn(f"mpiprof could not save the tracer's window: {type(error).__name__}: {error}")
            return {}

    def _forget(self, request: Request) -> None:
        self._requests = [other for other in self._requests if other is not request]

    def _watch(self, window: Window) -> None:
        """Runs in a thread of its own, since the script's may be blocked in a collective."""
        while self._open is window:
            time.sleep(_POLL_SECONDS)
            if any(map(os.path.exists, self._stop_files)):
                self._is_over = True
            if self._is_over or window.is_overdue():
                if window.tracer.any_thread:
                    self._close_if_due()
                else:
                    ctypes.pythonapi.Py_AddPendingCall(self._pending_close, None)  # The main thread will run it.

    def _close_if_due(self, _: object = None) -> int:
        with self._lock:
            window = self._open
            if window and window.can_close_here() and (self._is_over or window.is_overdue()):
                self._close()
        return 0

    def _forked(self) -> None:
        window, self._open = self._open, None
        if window:
            window.tracer.forked()
