"""The command line's output, streams and exit codes."""

import contextlib
import inspect
import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from synthetic import FORMULA, assert_same_bits, make_policies, write_parts

import bigglm
from bigglm import cli
from bigglm.cli.options import parse_storage_options

DATA = make_policies(1_500)
FIT = ["fit", FORMULA, "data", "--family", "poisson"]
PREDICT = ["predict", "m.bigglm", "data", "-o", "out"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The model that `FIT` produces, saved with its data in the working directory."""
    monkeypatch.chdir(tmp_path)
    model = bigglm.fit(FORMULA, write_parts("data", DATA, 2), family="poisson", client=False)
    model.save("m.bigglm")
    return model


@pytest.fixture
def run_cli(model, capsys):
    def run_cli(*arguments, exit_code=0):
        actual_code, captured = cli.run(arguments), capsys.readouterr()
        assert actual_code == exit_code, captured.err
        return captured

    return run_cli


def test_fit_prints_summary_to_stdout_and_progress_to_stderr(run_cli, model):
    out, err = run_cli(*FIT, "-o", "new.bigglm")
    assert out == f"{model.summary()}\n" == run_cli("summary", "new.bigglm").out
    assert len(re.findall(r"^[\w ]+: \d+/\d+ tasks", err, re.MULTILINE)) == model.passes
    assert err.endswith("new.bigglm\n")
    assert_same_bits(bigglm.load("new.bigglm"), model)
    assert run_cli(*FIT, "-q", "-o", "new.bigglm").err == ""


def test_json_output_matches_the_model(run_cli, model):
    document = json.loads(run_cli(*FIT, "--json").out)
    assert document == json.loads(run_cli("summary", "m.bigglm", "--json").out)
    assert document["coefficients"] == model.table().reset_index().to_dict("records")
    assert (document["family"], document["deviance"]) == ("poisson", model.deviance)


def test_json_has_null_for_nan(run_cli):
    out = run_cli("fit", "claims ~ age + I(-age)", "data", "--family", "quasipoisson", "--json").out
    document = json.loads(out, parse_constant=pytest.fail)
    assert document["aic"] is document["coefficients"][2]["estimate"] is None


def test_fit_flags_are_passed_to_the_library(run_cli):
    options = {"family": "tweedie(1.5)", "link": "sqrt", "weights": "exposure", "missing": "error"}
    options |= {"freq_weights": "age %% 3", "offset": "exposure / 9", "where": "age > 30"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    run_cli("fit", "claims ~ fuel", "data", "-o", "new", "--memory=1GB", "--threads=1", *flags)
    assert_same_bits(bigglm.load("new"), bigglm.fit("claims ~ fuel", "data", **options))


def test_data_flags_are_parsed(run_cli):
    DATA.to_csv("data.csv", sep=";", decimal=",", index=False)
    flags = ["--decimal", ",", "--type", "claims=text", "--json"]
    document = json.loads(run_cli("fit", "power ~ claims", "data.csv", *flags).out)
    baseline, first = document["coefficients"][:2]
    assert baseline["estimate"] == pytest.approx(DATA.power[DATA.claims == 0].mean())
    assert first["term"] == "claims[1]"
    parsed = parse_storage_options(["anon=True", "key=123", "token=a=b", 'client_kwargs={"a": 1}'])
    assert parsed == {"anon": True, "key": "123", "token": "a=b", "client_kwargs": {"a": 1}}


def test_predict_writes_parquet(run_cli, model):
    assert run_cli(*PREDICT, "--keep", "age", "--keep", "fuel").out == ""
    pd.testing.assert_frame_equal(
        pd.read_parquet("out"), DATA[["age", "fuel"]].join(model.predict(DATA))
    )
    assert "--overwrite" in run_cli(*PREDICT, exit_code=2).err
    flags = ["--type", "link", "--type", "age=number", "--no-offset", "--where", "age < 40"]
    run_cli(*PREDICT, "--overwrite", *flags)
    expected = model.predict(DATA[DATA.age < 40], type="link", offset=False)
    assert_array_equal(pd.read_parquet("out").prediction, expected)


def test_predict_handles_unseen_levels(run_cli):
    write_parts("data", DATA.assign(region="moon"), 2)
    assert "--unseen" in run_cli(*PREDICT, exit_code=3).err
    run_cli(*PREDICT, "--unseen", "nan")
    assert np.isnan(pd.read_parquet("out").prediction).all()


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["fot"], 2, "No such command"),
        (["fit", FORMULA], 2, "Missing argument"),
        ([*FIT, "--famly", "gamma"], 2, "--family"),
        ([*FIT, "--threads", "two"], 2, "--threads"),
        ([*FIT, "--type", "age"], 2, "COLUMN=TYPE"),
        ([*FIT, "--memory", "lots"], 2, "4GB"),
        ([*FIT, "-o", "data/part-000.parquet"], 2, "will not be replaced"),
        (["fit", "claims ~ agee", "data"], 2, "Did you mean 'age'"),
        (["fit", "claims ~ age", "absent"], 2, "absent"),
        (["summary", "absent"], 2, "absent"),
        ([*PREDICT, "--type", "mean"], 2, "response, link"),
        ([*PREDICT[:-1], "data/out"], 2, "overlaps the input"),
        (["summary", "data/part-000.parquet"], 3, "not a bigglm model"),
        ([*FIT, "-q", "--family", "gamma"], 3, "claims > 0"),
        ([*FIT, "-q", "--max-iterations", "1"], 4, "did not converge"),
    ],
)
def test_error_prints_one_message_and_sets_exit_code(run_cli, arguments, exit_code, message):
    out, err = run_cli(*arguments, exit_code=exit_code)
    assert out == ""
    assert err.startswith("error: ") and message in err and err.count("\n") <= 2


@pytest.mark.parametrize(
    ("error", "exit_code"),
    [
        (bigglm.StorageError("down"), 75),
        (bigglm.ClusterError("lost"), 75),
        (KeyboardInterrupt, 130),
    ],
)
def test_transient_errors_and_interrupts_set_exit_code(run_cli, monkeypatch, error, exit_code):
    def raise_error(*arguments, **options):
        raise error

    monkeypatch.setattr("bigglm.api.fit_model", raise_error)
    run_cli(*FIT, exit_code=exit_code)


def test_a_warning_is_one_line_on_stderr(run_cli):
    formula = "I(claims * (region != 'west')) ~ region"
    out, err = run_cli("fit", formula, "data", "--family", "poisson", "--json", "-q")
    assert json.loads(out)["separated"] == ["region[west]"]
    assert err.startswith("warning: Separation") and err.count("\n") == 1


def test_every_argument_has_its_flag(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    excluded_names = {"self", "formula", "data", "client", "control", "storage_options"}
    for command, function in (("fit", bigglm.fit), ("predict", bigglm.Model.predict)):
        text = re.sub(r"\x1b\[[\d;]*m", "", run_cli(command, "--help").out)
        for name in inspect.signature(function).parameters.keys() - excluded_names:
            assert f"--{name.replace('_', '-')} " in text
    assert "predict" in run_cli().out
    assert run_cli("--version").out == f"bigglm {bigglm.__version__}\n"


def test_help_does_not_import_numerical_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "bigglm", "fit", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(numpy|pandas|pyarrow|numba|dask)$", imports, re.MULTILINE)


def test_progress_bar_on_terminal_and_escaped_summary_on_ascii_pipe(model):
    pty = pytest.importorskip("pty")
    write_parts("data", DATA.replace("west", "wëst"), 2)
    controller, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "bigglm", *FIT],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "ascii"},
    ) as process:
        os.close(terminal)
        stderr_bytes = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(controller, 4096):
                stderr_bytes += chunk
        out = process.stdout.read()
    os.close(controller)
    assert process.returncode == 0
    assert b"100%" in stderr_bytes and b"tasks" not in stderr_bytes
    assert out.startswith(b"GLM: poisson") and rb"w\xebst" in out


def test_window_and_bounds_flags_are_applied(run_cli, tmp_path):
    days = pd.Timestamp("2026-01-01") + pd.to_timedelta(range(40), "D")
    pd.DataFrame({"day": days, "x": range(40), "y": np.arange(40.0) ** 2}).to_parquet(
        "days.parquet"
    )
    options = ["--window", "day:2026-01-03:2026-01-12", "--bounds", "x=:2", "--json"]
    document = json.loads(run_cli("fit", "y ~ x", "days.parquet", *options).out)
    assert document["nobs"] == 10 and document["coefficients"][1]["estimate"] == 2


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["export", "m.bigglm", "--to", "tables"], "tables.XLSX"),
        (["export", "m.bigglm", "--to", "csv"], "coefficients.csv.gz"),
        (["export", "m.bigglm", "--to", "sql"], "score.csv"),
        (["predict", "m.bigglm", "data"], "scores.csv"),
        (["report", "m.bigglm", "data"], "report.pdf"),
    ],
)
def test_extension_of_another_format_is_rejected(run_cli, arguments, name):
    assert "names another format" in run_cli(*arguments, "-o", name, exit_code=2).err
    assert not os.path.exists(name)


CONTROL_TEXT = "\x1b]0;title\x07\x9b2J\r\u202e"


def assert_printable(text):
    assert r"\x1b" in text
    assert text.replace("\n", "").isprintable()


def test_control_characters_are_escaped(run_cli, monkeypatch):
    rows = DATA.assign(region=DATA["region"].replace("west", f"west{CONTROL_TEXT}"))
    rows["claims"] *= DATA["region"] != "west"
    rows = rows[["claims", "region", "age"]].rename(columns={"age": f"age{CONTROL_TEXT}"})
    rows.to_parquet("control.parquet")
    fit = ["fit", "claims ~ .", "control.parquet", "--family", "poisson", "-q"]
    out, err = run_cli(*fit, "-o", "control.bigglm")
    assert_printable(out)
    assert_printable(err)
    assert_printable(run_cli("fit", "claims ~ absent", "control.parquet", exit_code=2).err)
    assert_printable(run_cli("summary", f"absent{CONTROL_TEXT}", exit_code=2).err)
    export = ["export", "control.bigglm", "--to", "tables", "-q"]
    assert CONTROL_TEXT in run_cli(*export).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert_printable(run_cli(*export).out)
    with pytest.warns(bigglm.SeparationWarning) as warned:
        bigglm.fit("claims ~ .", rows, family="poisson")
    assert_printable(str(warned[0].message))
    with pytest.raises(bigglm.UsageError) as raised:
        bigglm.fit("claims ~ absent", rows)
    assert_printable(str(raised.value))


def run_process(arguments, **streams):
    return subprocess.run([sys.executable, "-m", "bigglm", *arguments], check=False, **streams)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["export", "m.bigglm", "--to", "csv"]]
)
def test_full_stdout_is_a_one_line_error(model, arguments):
    with open("/dev/full", "w") as full_device:
        result = run_process(arguments, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 75
    assert re.fullmatch("error: Cannot write to stdout: .*\n", result.stderr)


def test_closed_pipes_do_not_prevent_saving(model):
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = run_process([*FIT, "-o", "new.bigglm"], stdout=write_end, stderr=write_end)
    os.close(write_end)
    assert result.returncode == 141
    assert_same_bits(bigglm.load("new.bigglm"), model)
