"""NCCL's collectives, sends and receives in a Kineto trace.

From PyTorch 2.2 on the host's op `record_param_comms` describes each call. A kernel repeats that, unless it carries a
batch of calls.
"""

import numpy as np
import polars as pl

from mpiprof.readers.common.collectives import UNNAMED_NCCL, blocking
from mpiprof.readers.common.nccl_kernels import as_messages, may_be_messages, nccl_exchanges, with_kernel
from mpiprof.readers.common.source import integer_arg
from mpiprof.trace import operations as op
from mpiprof.trace.meaning import is_nccl, unless_empty

# By the names of ScalarType, which kernels carry, and of C++, which ops carry, in lower case.
ELEMENT_BYTES = {
    **dict.fromkeys(["byte", "char", "bool", "unsigned char", "signed char", "float8_e4m3fn", "float8_e5m2"], 1),
    **dict.fromkeys(["half", "bfloat16", "short", "short int", "c10::half", "c10::bfloat16"], 2),
    **dict.fromkeys(["float", "int"], 4),
    **dict.fromkeys(["double", "long", "long int", "complexfloat"], 8),
}
_CALL = pl.col("call")
_IS_MESSAGE = _CALL.is_in([op.SEND, op.RECV])
_LAUNCH_NOTHING = ["wait", "init", "coalesced"]


def with_nccl(events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """`events` with `comm` and `bytes` for NCCL's kernels, and their exchanges."""
    (rows,) = np.nonzero(events.select(is_nccl()).to_series().to_numpy())
    kernels = events[rows]
    if kernels.is_empty():
        return events, blocking(kernels)
    calls = _calls(kernels, events)
    totals = calls.group_by("id").agg(
        pl.col("comm", "comm_size", "seq").last(),
        bytes=pl.when(pl.col("bytes").count() > 0).then(pl.col("bytes").sum()),
        messages=_IS_MESSAGE.any(),
    )
    kernels = kernels.drop("comm", "bytes").join(totals, on="id", how="left", maintain_order="left")
    kernels = kernels.with_columns(unless_empty())

    place = pl.Series(np.searchsorted(rows, np.arange(len(events))).clip(max=len(rows) - 1))
    filled = (
        pl.when(is_nccl()).then(pl.lit(column.gather(place))).otherwise(column.name).alias(column.name)
        for column in kernels.select("comm", "bytes", "synchronises")
    )
    messages = calls.filter(_IS_MESSAGE).with_columns(pl.col("comm").fill_null(UNNAMED_NCCL))
    messages = kernels.drop("comm", "comm_size", "seq", "bytes", "peer").join(messages, on="id", maintain_order="left")
    others = nccl_exchanges(events, kernels.filter(pl.col("messages").ne_missing(True)))
    sides = as_messages(blocking(messages), messages["call"]).with_columns(fused=messages["id"].is_duplicated())
    return events.with_columns(filled), pl.concat([others, sides])


def rank_in_job(events: pl.DataFrame, otherwise: int | None) -> int | None:
    """As the calls on the default group state it. Those that have a root state that."""
    calls = events.filter(name="record_param_comms").filter(
        _text_arg("Process Group Description") == "default_pg",
        ~_text_arg("Collective name").str.contains(r"^_?(broadcast|reduce|gather|scatter|send|recv)(_oop)?$"),
    )
    ranks = calls.select(integer_arg("Rank").drop_nulls().unique()).to_series()
    return int(ranks[0]) if len(ranks) == 1 and ranks[0] >= 0 else otherwise


def _calls(kernels: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """A row for each call that a kernel is known to carry, with that kernel's id."""
    own = kernels.select("id", *_stated())
    on_host = _at_their_launches(events.filter(name="record_param_comms"), kernels, events)
    on_host = on_host.select("start_ns", "thread", *_stated())
    on_host = with_kernel(on_host.filter(~_CALL.is_in(_LAUNCH_NOTHING)), events).rename({"kernel_id": "id"})
    on_host = on_host.join(kernels.select("id", pairwise=may_be_messages()), on="id", maintain_order="left")
    # A call whose own kernel is not in the trace has been given a later one.
    is_last = pl.col("start_ns") == pl.col("start_ns").max().over("id")
    batched = _IS_MESSAGE.sort_by("start_ns").last().over("id") & pl.col("pairwise")
    on_host = on_host.filter(pl.when(_IS_MESSAGE).then(batched).otherwise(is_last)).select(own.columns)
    described = own.filter(~_CALL.is_in(_LAUNCH_NOTHING))
    calls = pl.concat([described, on_host.join(described, on="id", how="anti", maintain_order="left")])
    # A batch of unknown calls need not involve all of its group, and has a sequence of its own.
    rest = own.join(calls, on="id", how="anti").with_columns(
        pl.when(_CALL.is_null()).then(pl.col("comm_size", "seq")).name.keep()
    )
    return pl.concat([calls, rest])


def _at_their_launches(calls: pl.DataFrame, kernels: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Ops and launches are stamped by two clocks, which may differ by more than calls are apart. An id is surer."""
    link = integer_arg("External id").alias("link")
    launches = events.filter(kind="cuda_api").join(kernels, on="correlation", how="semi")
    launches = launches.select(link, launch_ns="start_ns").unique("link", keep="none")
    calls = calls.with_columns(link).join(launches, on="link", how="left", maintain_order="left")
    return calls.with_columns(start_ns=pl.coalesce(pl.when(pl.col("link").is_unique()).then("launch_ns"), "start_ns"))


def _stated() -> list[pl.Expr]:
    group = pl.concat_str(
        _text_arg("Process Group Name"), _text_arg("Process Group Ranks"), separator=" ", ignore_nulls=True
    )
    element = _text_arg("dtype").str.to_lowercase().replace_strict(ELEMENT_BYTES, default=None, return_dtype=pl.Int64)
    peer = pl.coalesce(integer_arg("Dst Rank"), integer_arg("Src Rank")).cast(pl.Int32, strict=False)
    return [
        _text_arg("Collective name").str.to_lowercase().alias("call"),
        pl.when(group != "").then(pl.lit("group ") + group).alias("comm"),
        integer_arg("Group size").cast(pl.Int32, strict=False).alias("comm_size"),
        (integer_arg("Seq", where=group != "") - 1).alias("seq"),
        (integer_arg("In msg nelems") * element).alias("bytes"),
        pl.when(peer >= 0).then(peer).alias("peer"),
    ]


def _text_arg(key: str) -> pl.Expr:
    return pl.col("args").str.extract(f'"{key}":"([^"]*)"')
