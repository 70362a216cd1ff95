"""Invariants of every estimated family parameter, categorical family and penalty."""

import json
import subprocess
import sys

import numpy as np
import pytest
from synthetic import assert_same_bits, make_responses, write_parts

import bigglm
from bigglm import ElasticNet
from bigglm.fitting.context import FitContext
from bigglm.fitting.passes import FittingPass

MODEL_TYPES = {
    "theta": ("count", {"family": "negative_binomial", "offset": "o"}),
    "power": ("loss", {"family": "tweedie", "offset": "o"}),
    "quasi": ("loss", {"family": "quasi(1.3)"}),
    "multinomial": ("kind", {"family": "multinomial"}),
    "probit": ("kind", {"family": "multinomial", "link": "probit"}),
    "ordinal": ("grade", {"family": "ordinal", "offset": "o"}),
    "lasso": ("count", {"family": "poisson", "penalty": ElasticNet(0.003)}),
    "cv": ("hit", {"family": "binomial", "penalty": ElasticNet("cv", 0.5, alphas=4, folds=3)}),
    "bounds": ("count", {"family": "poisson", "bounds": {"g": (-0.1, 0.2)}}),
    "firth": ("hit", {"family": "binomial", "penalty": "firth"}),
    "prior": ("y", {"prior": "normal(0.1)"}),
}
parametrize_model_types = pytest.mark.parametrize("model_type", MODEL_TYPES)


def fit_model(model_type, data, **options):
    response, model_options = MODEL_TYPES[model_type]
    return bigglm.fit(
        f"{response} ~ x + z + g", data, weights="w", **{"client": False} | model_options | options
    )


def assert_close(model, expected):
    np.testing.assert_allclose(model.coef, expected.coef, atol=1e-6)
    np.testing.assert_allclose(model.std_error, expected.std_error, rtol=2e-5)
    for name in ("nobs", "deviance", "null_deviance", "dispersion", "loglik", "df_resid"):
        np.testing.assert_allclose(
            getattr(model, name), getattr(expected, name), 1e-6, 0, True, name
        )


@parametrize_model_types
def test_fit_survives_frequency_expansion_refit_and_serialization(model_type, tmp_path):
    frame = make_responses(500)
    model = fit_model(model_type, frame, freq_weights="f")
    repeated = frame.loc[frame.index.repeat(frame.f)].sort_values("g")
    assert_close(fit_model(model_type, str(write_parts(tmp_path / "rows", repeated, 5))), model)
    fit_model(model_type, frame[:400], freq_weights="f").save(tmp_path / "early")
    assert_close(bigglm.load(tmp_path / "early").refit(frame, client=False), model)
    model.save(tmp_path / "model")
    loaded = bigglm.load(tmp_path / "model")
    assert_same_bits(loaded, model)
    assert str(loaded.summary()) == str(model.summary())
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))


@pytest.fixture(scope="module")
def large_data(tmp_path_factory):
    """Write enough rows for a pilot, and enough levels for the factor to be eliminated."""
    return str(
        write_parts(tmp_path_factory.mktemp("large"), make_responses(140_000, levels=210), 2)
    )


@pytest.mark.parametrize(
    "model_type",
    [model_type for model_type in MODEL_TYPES if model_type not in ("probit", "quasi")],
)
def test_fit_is_independent_of_executor_and_pilot(model_type, large_data, cluster, monkeypatch):
    model = fit_model(model_type, large_data)
    assert_same_bits(fit_model(model_type, large_data, client=cluster), model)
    monkeypatch.setattr(FitContext, "has_small_pilot", False)
    assert_close(fit_model(model_type, large_data), model)


@pytest.mark.parametrize(
    "model_type", ["theta", "power", "multinomial", "ordinal", "firth", "prior"]
)
def test_eliminated_factor_equals_dummy_columns(model_type):
    frame = make_responses(12_000, levels=205)
    dummies = {f"d{level}": 1.0 * (frame.g == level) for level in sorted(set(frame.g))[1:]}
    (response, options), model = MODEL_TYPES[model_type], fit_model(model_type, frame)
    with_dummies = frame.join(type(frame)(dummies))
    terms = " + ".join(dummies)
    assert_close(
        bigglm.fit(f"{response} ~ x + z + {terms}", with_dummies, weights="w", **options), model
    )


@pytest.mark.parametrize("model_type", ["power", "ordinal", "cv", "firth"])
def test_fit_resumes_from_checkpoint(model_type, tmp_path, monkeypatch):
    data, map_unit, calls = (
        str(write_parts(tmp_path / "rows", make_responses(500))),
        FittingPass.map_unit,
        [],
    )

    def count_and_map_unit(self, *args):
        calls.append(1)
        if len(calls) == failing_call_number:
            raise KeyboardInterrupt
        return map_unit(self, *args)

    monkeypatch.setattr(FittingPass, "map_unit", count_and_map_unit)
    failing_call_number, control = 0, bigglm.Control(checkpoint=str(tmp_path / "checkpoint"))
    expected, full_call_count = fit_model(model_type, data), len(calls)
    failing_call_number = 2 * full_call_count
    with pytest.raises(KeyboardInterrupt):
        fit_model(model_type, data, control=control)
    assert_same_bits(fit_model(model_type, data, control=control), expected)
    assert len(calls) < 3 * full_call_count


def test_command_line(tmp_path):
    frame, penalty = make_responses(300), "elastic_net(cv, 0.5, alphas=4, folds=3)"
    flags = ["--family", "binomial", "--weights", "w", "--penalty", penalty, "--json"]
    command = ["-m", "bigglm", "fit", "hit ~ x + z + g", write_parts(tmp_path, frame), *flags]
    process = subprocess.run([sys.executable, *command], capture_output=True, check=True)
    actual = [row["estimate"] for row in json.loads(process.stdout)["coefficients"]]
    np.testing.assert_allclose(actual, fit_model("cv", frame).coef, atol=1e-9)
