import json

import pytest

from mpiprof.cli.main import main
from tests.rigs.reports import training_run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    training_run(directory / "a")
    training_run(directory / "b", extra_ms={"backward": 2.1})
    return [str(directory / "a"), str(directory / "b")]


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--threshold", "5%"], 1), (["--threshold", "12.5"], 0)])
def test_the_status_is_1_only_past_a_threshold(runs, capsys, options, status):
    assert main(["diff", *runs, "--json", *options]) == status
    assert json.loads(capsys.readouterr().out)["change_fraction"] == pytest.approx(0.1, abs=0.002)


def test_a_faster_run_passes_any_threshold(runs, capsys):
    assert main(["diff", *reversed(runs), "--threshold", "0"]) == 0
    assert capsys.readouterr().out.startswith("B is faster")


@pytest.mark.parametrize("threshold", ["nan", "-5", "five", ""])
def test_a_threshold_that_is_no_percentage_is_a_usage_error(runs, capsys, threshold):
    assert main(["diff", *runs, f"--threshold={threshold}"]) == 2
    assert "is not a percentage" in capsys.readouterr().err
