"""Puts the recorder in front of Horovod's TensorFlow kernels, which graphs run with no Python in between.

A kernel's `ComputeAsync` is virtual, so one word of its class's vtable is replaced. Every symbol is looked up by its
mangled name, which spells out the types and the C++ library that recorder/horovod_kernels.c relies on.
"""

from __future__ import annotations

import ctypes
import mmap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .probe import Probe

PART = "hook on Horovod's TensorFlow kernels"

_STRING_VIEW = "St17basic_string_viewIcSt11char_traitsIcEE"
_TENSORFLOW = (  # in the order of mpiprof_tensorflow
    "TF_GetOpKernelName",
    "TF_NumInputs",
    "_ZNK10tensorflow15OpKernelContext5inputEi",
    "_ZNK10tensorflow6Tensor10TotalBytesEv",
    "_ZN10tensorflow9AttrSliceC1ERKNS_7NodeDefE",
    f"_ZN10tensorflow14TryGetNodeAttrERKNS_9AttrSliceE{_STRING_VIEW}Pi",
    f"_ZN10tensorflow14TryGetNodeAttrERKNS_9AttrSliceE{_STRING_VIEW}Pb",
    "_ZTVN10tensorflow7NodeDefE",
)
_ASYNC = "12ComputeAsyncEPN10tensorflow15OpKernelContextESt8functionIFvvEE"
_BLOCKING = "7ComputeEPN10tensorflow15OpKernelContextE"
_NO_INPUT, _FIRST_INPUT, _ALL_INPUTS = range(3)  # which of them are the rank's contribution
_KERNELS = (
    ("18HorovodAllreduceOp", _ASYNC, "allreduce", _FIRST_INPUT),
    ("25HorovodGroupedAllreduceOp", _ASYNC, "grouped_allreduce", _ALL_INPUTS),
    ("18HorovodAllgatherOp", _ASYNC, "allgather", _FIRST_INPUT),
    ("25HorovodGroupedAllgatherOp", _ASYNC, "grouped_allgather", _ALL_INPUTS),
    ("18HorovodBroadcastOp", _ASYNC, "broadcast", _FIRST_INPUT),
    ("25HorovodBroadcastInplaceOpIN5Eigen16ThreadPoolDeviceEE", _BLOCKING, "broadcast", _NO_INPUT),
    ("25HorovodBroadcastInplaceOpIN5Eigen9GpuDeviceEE", _BLOCKING, "broadcast", _NO_INPUT),
    ("17HorovodAlltoallOp", _ASYNC, "alltoall", _FIRST_INPUT),
    ("22HorovodReducescatterOp", _ASYNC, "reducescatter", _FIRST_INPUT),
    ("29HorovodGroupedReducescatterOp", _ASYNC, "grouped_reducescatter", _ALL_INPUTS),
    ("13HorovodJoinOp", _ASYNC, "join", _NO_INPUT),
)
_MOST_SLOTS = 12  # an AsyncOpKernel's vtable has 10
_WORD = ctypes.sizeof(ctypes.c_void_p)


class _UnknownBuild(Exception):
    pass


def hook(probe: Probe, recorder: Any, mpi_ops: Any) -> None:
    def give_up(reason: object) -> None:
        probe.process.warn(f"mpiprof does not know this build of Horovod and TensorFlow ({reason}): no tensor names.")

    def check_layout() -> None:
        if ctypes.c_bool.in_dll(recorder, "mpiprof_horovod_gave_up").value:
            give_up("its kernels are laid out differently")

    try:
        _replace_kernels(recorder, mpi_ops._basics.MPI_LIB_CTYPES)
    except _UnknownBuild as error:
        give_up(error)
    probe.at_finish.append(check_layout)


def _replace_kernels(recorder: Any, library: Any) -> None:
    """Changes nothing until everything has been found."""
    functions = [_address(library, symbol) for symbol in _TENSORFLOW]
    found = []
    for name, method, operation, inputs in _KERNELS:
        vtable_symbol = f"_ZTVN7horovod10tensorflow{name}E"
        if operation == "allreduce" or hasattr(library, vtable_symbol):  # The others came with later versions.
            vtable = _address(library, vtable_symbol)
            slot = _slot(vtable, _address(library, f"_ZN7horovod10tensorflow{name}{method}"), operation)
            found.append((vtable, slot, method == _ASYNC, operation, inputs))

    (ctypes.c_void_p * len(functions)).in_dll(recorder, "mpiprof_tensorflow")[:] = [*functions]
    wrap = recorder.mpiprof_horovod_wrap_kernel
    wrap.restype = ctypes.c_void_p
    wrap.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_bool, ctypes.c_char_p, ctypes.c_int)
    for vtable, slot, is_async, operation, inputs in found:
        if wrapper := wrap(vtable, slot.value, is_async, operation.encode(), inputs):
            _overwrite(slot, wrapper)


def _address(library: Any, symbol: str) -> int:
    if not hasattr(library, symbol):
        raise _UnknownBuild(f"it has no {symbol}")
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


def _slot(vtable: int, method: int, operation: str) -> ctypes.c_void_p:
    end = min(_mapping(vtable)[0], vtable + _MOST_SLOTS * _WORD)
    for slot in map(ctypes.c_void_p.from_address, range(vtable, end, _WORD)):
        if slot.value == method:
            return slot
    raise _UnknownBuild(f"its {operation} kernel is not where it was expected")


def _mapping(address: int) -> tuple[int, int]:
    """The end and the protection of the memory that holds `address`."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions = line.split()[:2]
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                flags = zip((mmap.PROT_READ, mmap.PROT_WRITE, mmap.PROT_EXEC), permissions)
                return end, sum(flag for flag, letter in flags if letter != ord("-"))
    raise _UnknownBuild("its kernels are in no known memory")


def _overwrite(slot: ctypes.c_void_p, value: int) -> None:
    address, mprotect = ctypes.addressof(slot), ctypes.CDLL(None).mprotect
    mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    page, protection = address - address % mmap.PAGESIZE, _mapping(address)[1]
    if mprotect(page, mmap.PAGESIZE, protection | mmap.PROT_WRITE):
        raise _UnknownBuild("its kernels cannot be replaced")
    slot.value = value
    mprotect(page, mmap.PAGESIZE, protection)
