"""Five consecutive nightly runs of one job, against S3 and on a Dask cluster."""

import json
import re
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from nightly import Lake, get_date, make_daily_rows
from synthetic import assert_same_bits

import bigglm
from bigglm.jobs.config import read_job

pytestmark = pytest.mark.usefixtures("hang_guard")

FORMULA = "claims ~ {region} + fuel + bs(age, {knots}) + log(power) + offset(log(exposure))"

# Runs the real command, and kills the process during its Nth pass.
SELF_KILLING_SCRIPT = """
import os, signal, sys
from bigglm import cli
from bigglm.execution import progress

def report(self, stage, done, total):
    if not done:
        started_stages.append(stage)
    elif len(started_stages) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

started_stages = []
progress._LineReporter.__call__ = report
cli.run(sys.argv[2:])
"""


def test_five_nights(tmp_path, s3, cluster):
    lake, output, files = Lake(tmp_path), f"{s3.url}/models", {}
    lake.update_job(
        data={"path": f"{s3.url}/policies"},
        model={"formula": FORMULA.format(region="region", knots="df=5")},
        cluster={"scheduler": cluster.scheduler.address},
        output={"path": output},
        gates={"holdout": {"where": "id %% 10 == 0", "max_ae_change": 0.05}, "min_rows": 100_000},
    )

    def upload_day(day, frame):
        files[day] = frame
        s3.fs.pipe_file(f"{s3.prefix}/policies/{day}.parquet", frame.to_parquet(index=False))

    def run_nightly_job(day, code=0, program=("-m", "bigglm")):
        command = [
            sys.executable,
            *program,
            "run",
            lake.job,
            "--as-of",
            str(get_date(day)),
            "--json",
        ]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == code, process.stderr
        if not process.stdout:
            return None
        version = json.loads(process.stdout)["version"]
        record = json.loads(s3.fs.cat_file(f"{output}/versions/{version}/record.json"))
        return record | {"log": process.stderr}

    def get_training_rows():
        return pd.concat(files.values(), ignore_index=True).query("id % 10 != 0")

    def assert_live_matches_cold_fit():
        live, cold = (
            bigglm.load(output),
            bigglm.fit(explicit_formula, get_training_rows(), family="poisson"),
        )
        names = {
            name: name.replace(region, "region").replace(knots, "df=5") for name in cold.coef.index
        }
        assert list(names.values()) == list(live.coef.index)
        assert (live.nobs, live.n_dropped) == (cold.nobs, cold.n_dropped)
        assert np.abs((live.coef.to_numpy() - cold.coef) / cold.std_error).max() < 2e-6
        np.testing.assert_allclose(live.std_error, cold.std_error, rtol=2e-5)
        np.testing.assert_allclose(live.deviance, cold.deviance, rtol=2e-9)
        return live

    for day in range(4):
        upload_day(day, make_daily_rows(day, 70_000))
    # The first run's encoding, computed from its rows.
    low, *inner, high = np.quantile(get_training_rows().age, [0, 1 / 3, 2 / 3, 1])
    knots = f"knots=c({inner[0]:g}, {inner[1]:g}), Boundary.knots=c({low:g}, {high:g})"
    region = 'C(region, ref="centre")'
    explicit_formula = FORMULA.format(region=region, knots=knots)
    assert run_nightly_job(3)["method"] == "fit"
    assert_live_matches_cold_fit()

    # Append drivers young enough to move the knots if they were estimated again.
    upload_day(4, make_daily_rows(4, 40_000).query("age < 40"))
    assert np.quantile(get_training_rows().age, 1 / 3) < inner[0]
    assert run_nightly_job(4)["method"] == "refit"
    assert_live_matches_cold_fit()

    # A new level, which sorts before the baseline.
    upload_day(5, make_daily_rows(5, 10_000).replace({"region": {"east": "alps"}}))
    assert run_nightly_job(5)["changes"]["new_levels"] == {"region": ["alps"]}
    assert "region[alps]" in assert_live_matches_cold_fit().coef

    upload_day(1, files[1].iloc[:-9000].assign(exposure=lambda frame: 0.98 * frame.exposure))
    assert run_nightly_job(6)["changes"]["changed_files"] == [f"{s3.url}/policies/1.parquet"]
    before = assert_live_matches_cold_fit()

    upload_day(7, make_daily_rows(7, 90_000))
    passes = []
    control = bigglm.Control(progress=lambda stage, done, total: done or passes.append(stage))
    uninterrupted = before.refit(
        read_job(lake.job).build_training_dataset(get_date(7)), client=cluster, control=control
    )
    assert uninterrupted.passes > 1
    run_nightly_job(7, -signal.SIGKILL, ("-c", SELF_KILLING_SCRIPT, str(len(passes))))
    assert_same_bits(bigglm.load(output), before)
    assert s3.fs.find(f"{output}/checkpoints")
    resumed = re.findall(r"^(.*): \d+/\d+ tasks", run_nightly_job(7)["log"], re.MULTILINE)
    # Only the cheap warm start on the new file may be repeated, then the interrupted pass.
    assert resumed[:-2] in ([], passes[: -uninterrupted.passes])
    assert resumed[-2:] == [passes[-1], "hold-out"]
    assert not s3.fs.find(f"{output}/checkpoints")
    before = assert_live_matches_cold_fit()
    assert_same_bits(before, uninterrupted)

    # Exposure arrives in days rather than years.
    upload_day(8, make_daily_rows(8, 10_000).assign(exposure=lambda frame: 365 * frame.exposure))
    gate_results = {gate["gate"]: gate["result"] for gate in run_nightly_job(8, 5)["gates"]}
    assert gate_results["holdout.max_ae_change"] == "failed"
    assert_same_bits(bigglm.load(output), before)
    assert lake.get_statuses() == [*["retired"] * 4, "live", "gated"]
