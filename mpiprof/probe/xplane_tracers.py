"""The profilers of TensorFlow and JAX, which both write an xplane: mpiprof's windows, and the script's own captures."""

from __future__ import annotations

import glob
import os
import shutil
import sys
from time import monotonic_ns

from . import hooks
from .tracer import Tracer, host_has_gpu

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .probe import Probe

ANCHOR = "mpiprof anchor"


def install(probe: Probe) -> None:
    def tensorflow(profiler: Any) -> None:
        tracer = probe.tracers["tf"] = _TensorFlowTracer(profiler)
        _ScriptCaptures(probe, tracer).share(profiler, "start", "stop", "logdir")

    def jax(profiler: Any) -> None:
        tracer = probe.tracers["jax"] = _JaxTracer(profiler)
        _ScriptCaptures(probe, tracer).share(profiler, "start_trace", "stop_trace", "log_dir")

    def offer_after(owner: Any, method: str, name: str) -> None:
        # A profiler starts CUDA. It must wait until the framework has done that, with the script's settings.
        offer = probe.process.guarded("tracer", lambda: probe.offer_tracer(name))
        hooks.after_first_call(owner, method, offer)

    def tensorflow_imported(_: Any) -> None:
        offer_after(sys.modules["tensorflow.python.eager.context"].Context, "ensure_initialized", "tf")
        offer_after(sys.modules["tensorflow.python.client.session"].BaseSession, "__init__", "tf")

    probe.when_imported("tensorflow.python.profiler.profiler_v2", "tracer", tensorflow)
    probe.when_imported("tensorflow", "tracer", tensorflow_imported)
    probe.when_imported("jax._src.profiler", "tracer", jax)
    probe.when_imported("jax", "tracer", lambda _: offer_after(sys.modules["jax._src.xla_bridge"], "backends", "jax"))


class _XplaneTracer(Tracer):
    """Ranks that share a directory overwrite each other's files, so each capture is written to one of its own."""

    annotation: Callable[..., Any]
    stem = ""
    anchors_ns: list[int]

    def drop_anchors(self) -> None:
        """An xplane has its own clock. Each anchor is an event in it, during which the host's clock was read."""
        self.anchors_ns = []
        for _ in range(5):
            with self.annotation(ANCHOR):
                self.anchors_ns.append(monotonic_ns())

    def collect(self) -> dict[str, object]:
        written = glob.glob(os.path.join(glob.escape(self.stem), "plugins", "profile", "*", "*.xplane.pb"))
        if written:
            os.replace(written[0], self.stem + ".xplane.pb")
        shutil.rmtree(self.stem, ignore_errors=True)
        name = os.path.join("traces", os.path.basename(self.stem) + ".xplane.pb")
        return {"file": name, "anchors_ns": self.anchors_ns} if written else {}

    def marker(self, number: int) -> Any:
        marker = self.annotation("train", step_num=number, _r=1)  # XProf finds steps by these two.
        marker.__enter__()
        return marker

    def without_gpu(self, args: list[Any], kwargs: dict[str, Any]) -> bool:
        """Changes the arguments of the script's call so that it leaves CUPTI alone, if that can be done."""
        return False

    def deliver(self, source: str, destination: str) -> None:
        shutil.copytree(source, destination, dirs_exist_ok=True, copy_function=shutil.copyfile)


class _TensorFlowTracer(_XplaneTracer):
    name = "tf"

    def __init__(self, profiler: Any) -> None:
        self._start, self._stop, self._options = profiler.start, profiler.stop, profiler.ProfilerOptions

    def start(self, stem: str) -> None:
        self.stem = stem
        self._start(stem)
        self.drop_anchors()

    def stop(self, keep: bool) -> dict[str, object]:
        self._stop(save=keep)
        return self.collect()

    def annotation(self, name: str, **stats: Any) -> Any:
        return sys.modules["tensorflow.python.profiler.trace"].Trace(name, **stats)

    def without_gpu(self, args: list[Any], kwargs: dict[str, Any]) -> bool:
        release = tuple(int(part) for part in sys.modules["tensorflow"].__version__.split(".")[:2])
        if release >= (2, 20):  # 2.21 and 2.22 ignore the options; 2.20 is untried.
            return False
        options = (args.pop() if args else kwargs.get("options")) or self._options()
        kwargs["options"] = options._replace(device_tracer_level=0)
        return True

    def deliver(self, source: str, destination: str) -> None:
        files = sys.modules["tensorflow"].io.gfile  # The destination may be a bucket.
        for directory, _, names in os.walk(source):
            target = destination.rstrip("/") + directory[len(source) :]
            files.makedirs(target)
            for name in names:
                files.copy(os.path.join(directory, name), f"{target}/{name}", overwrite=True)


class _JaxTracer(_XplaneTracer):
    name = "jax"

    def __init__(self, profiler: Any) -> None:
        self._profiler, self._start, self._stop = profiler, profiler.start_trace, profiler.stop_trace
        self.annotation = profiler.TraceAnnotation

    def start(self, stem: str) -> None:
        self.stem = stem
        if hasattr(self._profiler, "ProfileOptions"):
            options = self._profiler.ProfileOptions()
            options.python_tracer_level = 0  # It records every Python call.
            self._start(stem, profiler_options=options)
        else:
            self._start(stem)
        self.drop_anchors()

    def stop(self, keep: bool) -> dict[str, object]:
        self._stop()
        if not keep:
            shutil.rmtree(self.stem, ignore_errors=True)
        return self.collect()


class _ScriptCaptures:
    """Lets the script's own start and stop work as they would, and keeps this rank's copy of what they write."""

    def __init__(self, probe: Probe, tracer: _XplaneTracer) -> None:
        self._probe, self._tracer = probe, tracer
        self._destination: str | None = None
        self._is_running = self._is_withheld = False
        self._start_ns = self._saved = 0

    def share(self, profiler: Any, start_name: str, stop_name: str, directory_keyword: str) -> None:
        start, stop = getattr(profiler, start_name), getattr(profiler, stop_name)
        withhold, prepare, started, give_way, keep = (
            self._probe.process.guarded("copy of the script's own profile", function)
            for function in (
                self._withhold,
                self._prepare,
                self._started,
                self._probe.windows.script_starts,
                self._keep,
            )
        )

        def script_start(*args: Any, **kwargs: Any) -> Any:
            if self._is_running or not (args or directory_keyword in kwargs):
                return start(*args, **kwargs)
            give_way()
            directory, *rest = args or [kwargs.pop(directory_keyword)]
            if withhold(rest, kwargs):
                return None
            try:
                result = start(prepare(directory) or directory, *rest, **kwargs)
            except BaseException:
                self._probe.windows.script_stops()
                raise
            self._is_running = True
            started()
            return result

        def script_stop(*args: Any, **kwargs: Any) -> Any:
            if self._is_withheld:
                self._is_withheld = False
                return None
            give_way()  # A stop with no start must fail as it would, and not end mpiprof's window.
            end_ns, destination, self._destination = monotonic_ns(), self._destination, None
            try:
                result = stop(*args, **kwargs)
                if destination is not None and os.path.isdir(os.path.join(self._tracer.stem, "plugins")):
                    self._tracer.deliver(self._tracer.stem, destination)
                return result
            finally:
                self._is_running = False
                if destination is not None:
                    keep(end_ns)
                self._probe.windows.script_stops()

        hooks.replace(profiler, start_name, script_start)
        hooks.replace(profiler, stop_name, script_stop)

    def _withhold(self, args: list[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the script's profiler must not start: two clients of CUPTI spoil each other's traces."""
        if self._probe.windows.under_nvidia_tool:
            is_off_gpu = self._tracer.without_gpu(args, kwargs) or not host_has_gpu()
            self._probe.windows.warn_of_second_client(is_off_gpu)
            self._is_withheld = not is_off_gpu
        return self._is_withheld

    def _prepare(self, directory: Any) -> str | None:
        """Returns the directory to write to instead."""
        process, tracer = self._probe.process, self._tracer
        self._destination = None
        is_plain_path = isinstance(directory, (str, os.PathLike)) and os.fspath(directory)
        if not is_plain_path or (tracer.name == "jax" and "://" in str(directory)) or not process.could_claim():
            return None
        stem = os.path.join(process.rank_dir, "traces", f"script.{os.getpid()}.{self._saved + 1}")
        os.makedirs(stem, exist_ok=True)
        tracer.stem, self._destination = stem, os.fspath(directory)
        return stem

    def _started(self) -> None:
        self._start_ns = monotonic_ns()
        self._tracer.drop_anchors()

    def _keep(self, end_ns: int) -> None:
        saved = self._tracer.collect()
        if saved:
            self._saved += 1
            self._probe.process.log(
                "script_capture", name=f"script_{self._saved}", start_ns=self._start_ns, end_ns=end_ns, **saved
            )
