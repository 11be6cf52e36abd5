"""Records the collectives of `torch.distributed` for the whole run.

DDP calls them from C++, so wrapping Python's functions would miss them. All of them pass through PyTorch's dispatcher,
and the probe adds a kernel there that records the call and hands it on.
"""

from __future__ import annotations

import contextlib
import functools
import sys

from ...core import hooks
from ...protocol import BLOCKS, LAUNCH_ONLY, TORCH_REDUCTIONS, UNSTATED
from . import messages, waits
from .groups import described, size_in_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

    from ...core.probe import Probe

# The dispatcher's name, the public one, and which argument holds what this rank contributes.
_COLLECTIVES = (
    ("allreduce_", "all_reduce", 0),
    ("allreduce_coalesced_", "all_reduce", 0),
    ("broadcast_", "broadcast", 0),
    ("reduce_", "reduce", 0),
    ("allgather_", "all_gather", 1),
    ("_allgather_base_", "all_gather", 1),
    ("allgather_coalesced_", "all_gather", 1),
    ("allgather_into_tensor_coalesced_", "all_gather", 1),
    ("reduce_scatter_", "reduce_scatter", 1),
    ("_reduce_scatter_base_", "reduce_scatter", 1),
    ("reduce_scatter_tensor_coalesced_", "reduce_scatter", 1),
    ("gather_", "gather", 1),
    ("scatter_", "scatter", 0),
    ("alltoall_", "all_to_all", 1),
    ("alltoall_base_", "all_to_all", 1),
    ("barrier", "barrier", None),
    ("monitored_barrier_", "monitored_barrier", None),
)
# DDP's functions in C++ that wait for each collective that they begin.
_WAITING_FUNCTIONS = frozenset(
    ["_broadcast_coalesced", "_verify_params_across_processes", "_rebuild_buckets", "_delay_all_reduce"]
)
_COMPILER_WRAPPERS = ("torch._compile", "torch._dynamo.eval_frame")
_PART = waits.PART


def install(probe: Probe) -> None:
    probe.process.parts_that_show_waits |= {_PART, messages.PART}
    probe.when_imported("torch.distributed.distributed_c10d", _PART, _Collectives(probe).hook)


class _Collectives:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._libraries: list[Any] = []  # A kernel lasts as long as its library.
        self._counts: dict[int, int] = {}

    def hook(self, c10d: Any) -> None:
        self._c10d = c10d
        hooks.observe(c10d, "_new_process_group_helper", after=self._probe.process.guarded(_PART, self._register))
        if self._probe.process.has_joined:  # It was a worker until now, and is in the middle of that function.
            self._register()

    def _register(self, *_: Any, **__: Any) -> None:
        torch = self._c10d.torch
        if self._libraries or not self._probe.process.claim():
            return
        # Without these, as before PyTorch 2.5, a kernel in Python cannot read its arguments.
        if not hasattr(self._c10d.Work, "unbox") or not hasattr(self._c10d.ProcessGroup, "unbox"):
            self._probe.process.waits_unseen("this PyTorch is too old for mpiprof to record its collectives")
            return
        self._profiler = torch.autograd.profiler
        self._meta, self._cuda = torch._C.DispatchKey.Meta, torch._C.DispatchKey.CUDA
        self._waits = waits.Waits(self._probe, self._c10d, self._add_kernel)
        for name, public_name, payload in _COLLECTIVES:
            self._add_kernel("c10d", name, functools.partial(self._kernel, name, public_name, payload))
        if "torch-messages" not in self._probe.process.disabled and self._waits.is_on:
            messages.Messages(self._probe, self._c10d, self._waits).hook()

    def _add_kernel(self, namespace: str, name: str, make: Callable[..., Callable[..., Any]]) -> None:
        """`make` is given the way to hand a call on. An operator that this PyTorch lacks is passed over."""
        torch = self._c10d.torch
        if not hasattr(getattr(torch.ops, namespace), name):
            return
        redispatch = getattr(getattr(torch.ops, namespace), name).default.redispatch
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        kernel = make(lambda keys, *args, **kwargs: redispatch(keys & below, *args, **kwargs))
        self._libraries.append(torch.library.Library(namespace, "IMPL"))
        # Inside a compiled training step, the compiler would otherwise compile the kernel too.
        self._libraries[-1].impl(name, torch._disable_dynamo(kernel), "BackendSelect", with_keyset=True)

    def _kernel(
        self, operator: str, public_name: str, payload: int | None, redispatch: Callable[..., Any]
    ) -> Callable[..., Any]:
        schema = getattr(self._c10d.torch.ops.c10d, operator).default._schema
        names = [argument.name for argument in schema.arguments]
        name, has_work = f"torch.distributed.{public_name}".encode(), bool(schema.returns)
        begin, follow = (self._probe.process.guarded(_PART, function) for function in (self._begin, self._follow))

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = dict(zip(names, args))
            is_async = arguments.get("async_op", has_work)
            caller = _caller(sys._getframe().f_back) if is_async else None
            record = begin(name, arguments, () if payload is None else args[payload], keys, is_async, caller)
            result = None
            try:
                result = redispatch(keys, *args, **kwargs)
                return result
            finally:
                if record:
                    follow(record, result, is_async, args[0])

        return kernel

    def _begin(
        self, name: bytes, arguments: dict[str, Any], payload: Any, keys: Any, is_async: bool, caller: FrameType | None
    ) -> waits.Call | int | None:
        """A launch on a GPU gives only its range's id."""
        if keys.has(self._meta):  # The compiler is only tracing.
            return None
        ranges = self._probe.ranges
        group = described(self._c10d, self._c10d.ProcessGroup.unbox(arguments["process_group"]), ranges)
        ranks, completes = group.ranks, group.shows_completion(keys.has(self._cuda))
        number = self._counts.get(group.id, 0)
        self._counts[group.id] = number + 1
        root = ranks[arguments["root_rank"]] if 0 <= arguments.get("root_rank", -1) < len(ranks) else UNSTATED
        is_scripts = completes and self._waits.holds_script_up()
        blocks = is_scripts and (not is_async or _waits_in_cpp(caller))
        detail = (BLOCKS if blocks else 0) if completes else LAUNCH_ONLY
        if "reduce_op" in arguments and (reduction := arguments["reduce_op"].op()) < len(TORCH_REDUCTIONS):
            detail |= reduction + 1
        range_id = ranges.call(name, group.id, root, UNSTATED, detail, size_in_bytes(payload), number, 0)
        if not completes:
            return range_id
        return waits.Call(range_id, group.id, number, blocks, caller if is_scripts and not blocks else None)

    def _follow(self, call: waits.Call | int, result: Any, is_async: bool, outputs: Any) -> None:
        if isinstance(call, int):
            self._probe.ranges.end(call)
            return
        if result is None:
            self._waits.end_record(call)
            return
        work = self._c10d.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        is_profiled = getattr(self._profiler, "_is_profiler_enabled", True)  # It would count a wait into the call.
        if (is_async or is_profiled) and self._waits.follow(call, work, outputs):
            return
        if not is_async:
            # The caller is about to wait, and gets any error then. A callback would cost two handovers of the GIL.
            with contextlib.suppress(RuntimeError):
                work.wait()
        self._waits.end_record(call)


def _caller(frame: FrameType | None) -> FrameType | None:
    """The Python function that called into C++."""
    while frame is not None and frame.f_globals.get("__name__") in _COMPILER_WRAPPERS:
        frame = frame.f_back
    return frame


def _waits_in_cpp(caller: FrameType | None) -> bool:
    return caller is not None and not _WAITING_FUNCTIONS.isdisjoint(caller.f_code.co_names)
