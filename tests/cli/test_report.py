import json

import numpy as np
import pytest

from mpiprof.cli.main import main
from tests.rigs.reports import training_run


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return training_run(tmp_path / "slow", size=3, extra_ms={"backward": np.array([[0], [9], [0]])})


def test_the_summary_the_page_and_the_json_give_one_verdict(run, capsys):
    assert main(["report", "slow", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["findings"][0]["rank"] == 1
    assert main(["report", "slow"]) == 0
    summary = capsys.readouterr().out
    assert summary.startswith(report["verdict"])
    assert "slow/report.html" in summary
    assert "Straggler: rank 1" in (run.directory / "report.html").read_text()


def test_where_the_run_cannot_be_written_the_page_goes_to_the_current_directory(run, tmp_path, capsys):
    (run.directory / "report.html").mkdir()  # Stops root too, as permissions would not.
    assert main(["report", "slow"]) == 0
    printed = capsys.readouterr()
    assert "cannot write slow/report.html" in printed.err
    assert " slow.report.html" in printed.out
    assert (tmp_path / "slow.report.html").is_file()


def test_where_nothing_can_be_written_it_still_answers(run, tmp_path, capsys):
    (run.directory / "report.html").mkdir()
    (tmp_path / "slow.report.html").mkdir()
    assert main(["report", "slow", "--json"]) == 0
    printed = capsys.readouterr()
    assert len(json.loads(printed.out)["ranks"]) == 3
    assert printed.err.count("cannot write") == 2
    assert not list(tmp_path.rglob("*.partial"))
