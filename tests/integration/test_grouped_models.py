"""Smooths, GEE and mixed models over files, on a cluster, interrupted, saved and refitted."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from panel import (
    PANEL,
    PREDICTION_ROWS,
    assert_same_fit,
    fit_panel,
    make_grouped_data,
    write_shuffled_files,
)

import bigglm
from bigglm.execution.threads import ThreadExecutor

MODELS = {
    "smooth": {"formula": "event ~ f + s(x, by=f)"},
    "exchangeable": {"formula": "event ~ x + f", "cluster": "g", "correlation": "exchangeable"},
    "ar1": {"formula": "event ~ x + f", "cluster": "g", "correlation": "ar1(t)"},
    "mixed": {"formula": "event ~ x + (1 | g) + (1 | h)"},
}


@pytest.fixture(params=MODELS)
def options(request):
    return {**MODELS[request.param], "family": "binomial"}


def test_fit_is_independent_of_partitioning_and_executor(options, tmp_path, cluster):
    frame = make_grouped_data(130_000, 4000)
    data = write_shuffled_files(frame, tmp_path)
    model = fit_panel(data=data, **options)
    assert model.passes <= 13
    assert_same_fit(model, fit_panel(data=frame, **options))
    assert fit_panel(data=data, client=cluster, **options).table().equals(model.table())


def test_saved_model_round_trips(options, tmp_path):
    model = fit_panel(**options)
    model.save(tmp_path / "model.bigglm")
    loaded = bigglm.load(tmp_path / "model.bigglm")
    assert str(loaded.summary()) == str(model.summary())
    arguments = {"data": PREDICTION_ROWS, "interval": "confidence"}
    assert loaded.predict(**arguments).equals(model.predict(**arguments))


def test_refit_adds_new_groups_and_reuses_knots(options, tmp_path):
    early = PANEL[(PANEL.g > 20) & (PANEL.x < 0.9)]
    model = fit_panel(data=write_shuffled_files(early, tmp_path), **options)
    PANEL.drop(early.index).to_parquet(tmp_path / "part-9.parquet", index=False)
    margin = (early.x.max() - early.x.min()) / 1000
    knots = f"s(x, knots=c({early.x.min() - margin}, {early.x.max() + margin})"
    expected = fit_panel(**options | {"formula": options["formula"].replace("s(x", knots)})
    refitted = model.refit(client=False)
    np.testing.assert_allclose(
        refitted.predict(PREDICTION_ROWS), expected.predict(PREDICTION_ROWS), atol=1e-4
    )
    assert_same_fit(model.refit(relearn=True, client=False), fit_panel(**options))


def test_interrupted_fit_resumes(options, tmp_path, monkeypatch):
    data, reduce, calls = write_shuffled_files(PANEL, tmp_path / "rows"), ThreadExecutor.reduce, []
    expected = fit_panel(data=data, **options)

    def interrupt_reduce(*arguments):
        calls.append(arguments)
        if len(calls) == expected.passes - 2:
            raise KeyboardInterrupt
        return reduce(*arguments)

    monkeypatch.setattr(ThreadExecutor, "reduce", interrupt_reduce)
    control = bigglm.Control(checkpoint=str(tmp_path / "passes"))
    with pytest.raises(KeyboardInterrupt):
        fit_panel(data=data, control=control, **options)
    assert fit_panel(data=data, control=control, **options).table().equals(expected.table())
    assert len(calls) <= expected.passes + 1


@pytest.mark.parametrize("name", ["ar1", "mixed"])
def test_command_line(name, tmp_path):
    options = dict(MODELS[name], family="binomial")
    formula, flags = (
        options.pop("formula"),
        [f"--{key}={value}" for key, value in options.items() if key != "formula"],
    )
    command = [
        sys.executable,
        "-m",
        "bigglm",
        "fit",
        formula,
        write_shuffled_files(PANEL, tmp_path),
        "--json",
    ]
    stdout = subprocess.run([*command, *flags], capture_output=True, check=True).stdout
    table = pd.DataFrame(json.loads(stdout)["coefficients"]).set_index("term")
    assert_same_fit(table.rename(columns={"estimate": "coef"}), fit_panel(formula, **options))
