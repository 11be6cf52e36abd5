"""Steps whose work follows the size of their inputs."""

import numpy as np
import polars as pl
import pytest

from mpiprof.analysis.analyse import analyse
from mpiprof.trace.store import open_run, write_table
from tests.analysis.simulated import found, gpu_training

STEPS, FIRST = 80, 31


def analysed(directory, sizes, slower):
    """`sizes` is by rank and step, and rank 2 is `slower` from FIRST on. Also gives the steps' milliseconds."""
    ms = 2 * sizes + sizes**2 / 5.0
    ms[2, FIRST - 1 :] *= slower
    gpu_training(4, STEPS, ms=lambda rank, step: ms[rank, step - 1]).report(directory)
    run = open_run(directory)
    for rank in run.ranks:
        steps = run.scan("steps", [rank]).collect()
        write_table(run.directory, "steps", rank, steps.with_columns(input_size=pl.Series(sizes[rank] * 1024)))
    return analyse(open_run(directory)), ms


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("slower", [1, 1.5])
def test_a_slow_gpu_is_told_from_long_sequences(tmp_path, seed, slower):
    report, _ = analysed(tmp_path, np.random.default_rng(seed).integers(4, 17, (4, STEPS)), slower)
    named = [(each.rank, each.cause, each.evidence["since_step"]) for each in found(report) if each.rank is not None]
    # Only a step in which the rank waited for nobody shows its speed.
    assert named == [(2, "gpu_slow", pytest.approx(FIRST + 2, abs=2))] * (slower > 1)
    assert [each.evidence["pattern"] for each in found(report) if each.rank is None] == ["rotating"]


def test_a_rank_whose_sequences_are_always_longer_has_more_work(tmp_path):
    sizes = np.random.default_rng(0).integers(8, 10, (4, STEPS))
    sizes[2] += 4
    assert [(each.rank, each.cause) for each in found(analysed(tmp_path, sizes, 1)[0])] == [(2, "compute")]


def test_a_delay_that_shrinks_with_the_last_steps_work_has_not_ended(tmp_path):
    sizes = np.random.default_rng(0).integers(10, 17, STEPS)
    sizes[-8:] = 8
    report, ms = analysed(tmp_path, np.tile(sizes, (4, 1)), 1.5)
    [finding] = found(report)
    assert finding.evidence["still_slow"]
    assert finding.cost_fraction == pytest.approx((ms[2] - ms[0]).sum() / (ms[2, 1:] + 1).sum(), abs=0.005)
