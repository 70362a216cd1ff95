"""Refits of degenerate models, and refits on unusual files."""

import functools
import http.server
import os
import threading

import numpy as np
import pandas as pd
import pytest

import bigglm


def make_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    y = rng.poisson(np.exp(0.3 * x))
    return pd.DataFrame({"x": x, "y": y, "g": rng.choice(list("bcd"), row_count)})


@pytest.mark.filterwarnings("ignore::bigglm.BoundaryWarning")
@pytest.mark.parametrize("link", ["identity", "sqrt"])
@pytest.mark.parametrize("file_stem", ["0", "1"])
def test_boundary_model_is_refitted_from_cold_start(tmp_path, link, file_stem):
    make_rows(900, 1).assign(y=0).to_parquet(tmp_path / "0.parquet")
    previous = bigglm.fit("y ~ g", tmp_path, family="poisson", link=link)
    make_rows(300, 2).to_parquet(tmp_path / f"{file_stem}.parquet")
    refitted, cold = previous.refit(), bigglm.fit("y ~ g", tmp_path, family="poisson", link=link)
    np.testing.assert_allclose(refitted.coef, cold.coef, atol=1e-6)
    assert refitted.passes <= cold.passes


def test_missing_ordinal_class_is_rejected():
    data = make_rows(600, 1).assign(y=lambda frame: frame.y.clip(upper=2))
    previous = bigglm.fit("y ~ x", data, family="ordinal")
    with pytest.raises(bigglm.DataError, match=r"class '1'.*relearn"):
        previous.refit(data[data.y != 1])
    assert previous.refit(data[data.y != 1], relearn=True).classes == ["0", "2"]


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("file_stem", ["0", "1"])
@pytest.mark.parametrize("extreme_value", [999.0, 9999.0])
def test_refit_converges_after_extreme_value_is_added(tmp_path, family, file_stem, extreme_value):
    make_rows(2000, 1).to_parquet(tmp_path / "0.parquet")
    previous = bigglm.fit("y ~ x + g", tmp_path, family=family)
    appended = make_rows(500, 2)
    appended.loc[0, "x"] = extreme_value
    appended.to_parquet(tmp_path / f"{file_stem}.parquet")
    refitted, cold = previous.refit(), bigglm.fit("y ~ x + g", tmp_path, family=family)
    np.testing.assert_allclose(refitted.coef, cold.coef, atol=1e-5)
    if family == "poisson":
        assert refitted.passes <= cold.passes + 2


@pytest.mark.filterwarnings("ignore::bigglm.BoundaryWarning")
def test_zero_variance_gives_least_squares_reml_likelihood():
    original = pd.concat([make_rows(300, 1).assign(g=group) for group in "aaabbbccc"])
    data = pd.concat([original, make_rows(300, 1).assign(g="d")])
    refitted = bigglm.fit("y ~ x + (1 | g)", original).refit(data)
    design, df = np.c_[np.ones(len(data)), data.x], len(data) - 2
    residual_sum_of_squares = np.linalg.lstsq(design, data.y)[1][0]
    reml_criterion = df * (1 + np.log(2 * np.pi * residual_sum_of_squares / df))
    reml_criterion += np.linalg.slogdet(design.T @ design)[1]
    assert refitted.loglik == pytest.approx(-reml_criterion / 2, abs=1e-4)


@pytest.mark.parametrize(
    ("relative_path", "frame"),
    [
        ("r=1/1.parquet", pd.DataFrame()),
        ("r=1/1.parquet", pd.DataFrame({"y": [], "x": [], "g": []})),
        ("r=1/1.parquet", make_rows(30, 2).assign(g=np.nan)),
        ("r=2/1.parquet", make_rows(30, 2).drop(columns="g")),
    ],
)
def test_new_file_without_usable_rows(tmp_path, relative_path, frame):
    for partition in ("r=1", "r=2"):
        (tmp_path / partition).mkdir()
    make_rows(300, 1).to_parquet(tmp_path / "r=1/0.parquet")
    previous = bigglm.fit("y ~ x + g", tmp_path, where="r < 2")
    frame.to_parquet(tmp_path / relative_path)
    refitted, cold = previous.refit(), bigglm.fit("y ~ x + g", tmp_path, where="r < 2")
    np.testing.assert_allclose(refitted.coef, cold.coef)
    assert (refitted.n_dropped, refitted.refit().passes) == (cold.n_dropped, 0)


@pytest.mark.parametrize("sends_last_modified", [True, False])
def test_http_file_rewritten_with_same_size_is_detected(tmp_path, sends_last_modified):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if sends_last_modified or name != "Last-Modified":
                super().send_header(name, value)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            (path := tmp_path / "a.csv").write_text("y\n1\n2\n3\n")
            os.utime(path, (1e9, 1e9))
            previous = bigglm.fit("y ~ 1", f"http://127.0.0.1:{server.server_port}/a.csv")
            assert (previous.refit().passes == 0) == sends_last_modified
            path.write_text("y\n7\n8\n9\n")
            assert previous.refit().coef["Intercept"] == pytest.approx(8)
        finally:
            server.shutdown()


def test_checkpoint_from_another_time_zone_is_ignored(tmp_path):
    def interrupt_second_pass(stage, completed, total):
        if stage == "pass 2":
            raise KeyboardInterrupt

    utc = make_rows(200, 1).assign(t=pd.date_range("2024-01-30", periods=200, freq="h", tz="UTC"))
    tokyo = utc.assign(t=utc.t.dt.tz_convert("Asia/Tokyo"))
    options = {"family": "poisson", "where": 't >= "2024-02-01"', "client": False}
    control = bigglm.Control(checkpoint=tmp_path, progress=interrupt_second_pass)
    with pytest.raises(KeyboardInterrupt):
        bigglm.fit("y ~ x", utc, **options, control=control)
    resumed = bigglm.fit("y ~ x", tokyo, **options, control=bigglm.Control(checkpoint=tmp_path))
    assert resumed.nobs == (tokyo.t.dt.month == 2).sum()


def test_zero_padded_code_is_not_parsed_as_integer(tmp_path):
    (tmp_path / "a.csv").write_text("y,g\n" + "1,1\n2,2\n4,1\n3,2\n" * 9)
    previous = bigglm.fit("y ~ factor(g)", tmp_path)
    (tmp_path / "b.csv").write_text("y,g\n7,01\n")
    with pytest.raises(bigglm.DataError, match="'g'"):
        previous.refit()
