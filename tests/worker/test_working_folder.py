"""Each call of a warm worker starts in the script's working folder."""

import os
from pathlib import Path

import pytest

import coexist


def test_a_call_that_changes_folder_does_not_move_the_next(worker, tmp_path):
    worker.call(os.chdir, str(tmp_path))
    with pytest.warns(coexist.IsolationWarning, match="changed the working folder"):
        assert worker.call(os.getcwd) == os.getcwd()


@pytest.mark.filterwarnings("error::coexist.IsolationWarning")
def test_the_folder_of_setup_lasts_and_one_that_is_made_again_is_followed(tmp_path, monkeypatch):
    run = tmp_path / "run"
    run.mkdir()
    with coexist.Worker("numpy", setup=lambda: os.chdir(tmp_path)) as worker:
        assert [worker.call(os.getcwd), worker.call(os.getcwd)] == [str(tmp_path)] * 2
        monkeypatch.chdir(run)
        assert worker.call(os.listdir) == []
        run.rmdir()
        run.mkdir()
        os.chdir(run)
        Path("new").touch()
        assert worker.call(os.listdir) == ["new"]
