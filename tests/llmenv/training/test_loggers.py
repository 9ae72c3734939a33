"""Each tracker's real library, offline."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec

import pytest

from llmenv.training.reporting.loggers import Logger
from tests.support.runs import ENVIRONMENT, SMALL

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
OFFLINE |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs for each logger, in a process of their own, as trackers keep global state."""
    folder = tmp_path_factory.mktemp("loggers")
    names = [name for name in ("mlflow", "trackio", "wandb") if find_spec(name)]
    script = f"""import llmenv
for name in {names}:
    for run in "ab":
        llmenv.train("moves", out=f"{{name}}/{{run}}", settings={SMALL} | {{"logger": name}})
if "wandb" in {names}:
    llmenv.train(resume="wandb/b", settings={{"iterations": 4}})"""
    places = dict.fromkeys(["TRACKIO_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], os.fspath(folder))
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=ENVIRONMENT | OFFLINE | places, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return folder


def query(database, sql):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(sql).fetchall()


@pytest.mark.skipif(not find_spec("mlflow"), reason="needs mlflow")
def test_mlflow_holds_each_iteration_of_a_finished_run(runs):
    database = runs / "mlflow/a/mlflow.db"
    assert query(database, "select step from metrics where key = 'ppo/loss' order by step") == [(1,), (2,), (3,)]
    assert query(database, "select substr(name, 1, 2), status from runs") == [("a-", "FINISHED")]


@pytest.mark.skipif(not find_spec("trackio"), reason="needs trackio")
def test_trackio_keeps_runs_apart(runs):
    found = query(
        runs / "llmenv.db",
        "select run_name, count(*) from metrics where cast(metrics as text) like '%ppo/loss%' group by 1",
    )
    assert [(name[:2], count) for name, count in found] == [("a-", 3), ("b-", 3)]


@pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
def test_wandb_keeps_runs_apart(runs):
    for run in "ab":
        record = min((runs / "wandb" / run).glob("wandb/offline-run-*/*.wandb"))
        assert (
            b"ppo/loss" in record.read_bytes()
            and Logger(runs / "wandb" / run, False).name.encode() in record.read_bytes()
        )


@pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
def test_a_resumed_run_goes_on_in_the_same_wandb_run(runs):
    (other,), (first, second) = (list(runs.glob(f"wandb/{run}/wandb/offline-run-*/run-*.wandb")) for run in "ab")
    assert other.name != first.name == second.name
