"""A job with each model type: a fit, then a refit after an append."""

import numpy as np
import pandas as pd
import pytest
from model_kinds import MODEL_TYPES, make_visits
from nightly import Lake, get_failed_gates, get_gate_result

import bigglm

pytestmark = pytest.mark.filterwarnings("ignore::bigglm.BigGLMWarning")

HOLDOUT_CONDITION = "fold(id, 4) == 0"
HOLDOUT = {
    "where": HOLDOUT_CONDITION,
    "max_deviance_increase": 0.1,
    "max_ae_error": 0.4,
    "max_ae_change": 0.2,
}


def create_lake(directory, model_type):
    lake = Lake(directory)
    for day in (1, 2, 3):
        lake.add_day(day, make_visits(500, day))
    lake.tables["model"] = {}
    lake.update_job(model=MODEL_TYPES[model_type], gates={"max_drift": 5, "holdout": HOLDOUT})
    return lake


def build_holdout_dataset(lake):
    return bigglm.dataset(lake.data, where=HOLDOUT_CONDITION)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_fit_then_refit_passes_gates(tmp_path, model_type):
    lake = create_lake(tmp_path, model_type)
    lake.run_job(3)
    lake.add_day(4, make_visits(300, 4, group_count=32))
    outcome = lake.run_job(4)
    assert {gate.result for gate in outcome.gates} == {"passed"}
    record, model = lake.read_record(outcome.version), lake.load_live_model()
    assert record["method"] == "refit"
    expected = {
        "theta": lambda: {"theta": model.family.theta},
        "no overdispersion": lambda: {"theta": "inf"},
        "power": lambda: {"power": model.family.power},
        "cv": lambda: {"alpha": model.alpha},
        "random": lambda: {"edf": dict(model.edf), "random_sd": dict(model.random_sd)},
        "gee": lambda: {"working_correlation": model.working_correlation},
    }.get(model_type, dict)()
    assert {key: record["estimates"][key] for key in expected} == expected
    table = pd.read_csv(lake.output / "versions" / outcome.version / "coefficients.csv")
    assert list(table.term) == list(model.coef.index)
    np.testing.assert_allclose(table.std_error, model.std_error)
    assert list(table.status.isin(["shrunk", "at_bound"])) == list(model.std_error.isna())


def test_both_deviances_use_the_live_theta(tmp_path):
    lake = create_lake(tmp_path, "theta")
    lake.run_job(3)
    old = lake.load_live_model()
    lake.add_day(4, make_visits(600, 4))
    outcome, new, theta = lake.run_job(4), lake.load_live_model(), old.family.theta
    assert new.family.theta != theta
    y = (
        bigglm.fit("n ~ 0 + offset(n)", build_holdout_dataset(lake))
        .predict(build_holdout_dataset(lake))
        .to_numpy()
    )

    def compute_deviance(model):
        mu = model.predict(build_holdout_dataset(lake)).to_numpy()
        log_ratio_term = y * np.log(np.maximum(y, 1) / mu)
        return 2 * (log_ratio_term - (y + theta) * np.log((y + theta) / (mu + theta))).sum()

    increase = get_gate_result(outcome, "holdout.max_deviance_increase").value
    assert increase == pytest.approx(compute_deviance(new) / compute_deviance(old) - 1, rel=1e-6)


def test_shift_in_class_proportions_is_gated(tmp_path):
    lake = create_lake(tmp_path, "multinomial")
    lake.run_job(3)
    lake.add_day(4, make_visits(1000, 4).assign(mode="bus"))
    outcome = lake.run_job(4, "gated")
    assert get_failed_gates(outcome) == ["holdout.max_ae_change"]
    assert "actual/expected of 'bus'" in get_gate_result(outcome, "holdout.max_ae_change").message


def test_a_standard_deviation_can_be_gated(tmp_path):
    lake = create_lake(tmp_path, "random")
    lake.update_job(gates={"max_drift_by_term": {"sd(1 | site)": 0}})
    lake.run_job(3)
    lake.add_day(4, make_visits(300, 4))
    assert get_failed_gates(lake.run_job(4, "gated")) == ["max_drift_by_term.sd(1 | site)"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"penalty": {"alfa": 1}}, "alfa"),
        ({"penalty": 3}, "penalty must be"),
        ({"prior": "normal(-1)"}, "scale"),
        ({"bounds": {"age": [1, 0]}}, "lower bound of age exceeds the upper"),
        ({"bounds": {"agee": [0, 1]}}, "no term or coefficient"),
        ({"correlation": "ar2", "cluster": "id"}, "Unknown correlation"),
        ({"penalty": "lasso(1)", "cov": "HC1"}, "cannot have both"),
    ],
)
def test_dry_run_rejects_an_invalid_model(tmp_path, keys, message):
    lake = Lake(tmp_path)
    lake.update_job(model=keys)
    with pytest.raises(bigglm.UsageError, match=message):
        lake.run_job(3, dry_run=True)
    assert not lake.output.exists()
