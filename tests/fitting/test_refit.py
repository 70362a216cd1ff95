"""A refit equals a cold fit of the current data with the previous encoding, in few passes."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
from synthetic import assert_same_bits, assert_same_fit, make_policies, write_parts

import bigglm

SPLINE = "bs(age, knots=c(40, 60), Boundary.knots=c(18, 85))"
POISSON_FORMULA = f"claims ~ region + fuel + {SPLINE} + log(power) + offset(log(exposure))"
LINEAR_FORMULA = f"log(power) ~ region * fuel + {SPLINE} + exposure"


def assert_exact(model, expected):
    assert_same_fit(model, expected)
    for name in ("null_deviance", "loglik", "dispersion", "n_dropped", "df_resid"):
        assert getattr(model, name) == pytest.approx(getattr(expected, name), rel=1e-6), name


@pytest.fixture
def data_directory(tmp_path):
    return write_parts(tmp_path / "lake", make_policies(200_000, seed=2), 4)


def write_file(data_directory, row_count=10_000, seed=3, name="new", **columns):
    make_policies(row_count, seed).assign(**columns).to_parquet(data_directory / f"{name}.parquet")
    return str(data_directory / f"{name}.parquet")


def corrupt_original_files(data_directory):
    """Overwrite the original files with zeros, preserving their sizes and modification times."""
    for path in data_directory.glob("part-*"):
        status = path.stat()
        with path.open("r+b") as file:
            file.write(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (POISSON_FORMULA, {"family": "poisson"}),
        ("power ~ region + age", {"family": "gamma", "link": "log", "weights": "exposure"}),
        ("I(claims > 0) ~ region + age", {"family": "binomial", "link": "probit"}),
    ],
)
def test_five_percent_more_rows_take_at_most_two_passes(data_directory, client, formula, options):
    previous = bigglm.fit(formula, data_directory, client=client, **options)
    added_path = write_file(data_directory)
    refitted = previous.refit(client=client)
    assert_exact(refitted, bigglm.fit(formula, data_directory, client=False, **options))
    assert 1 <= refitted.passes <= 2
    assert (refitted.changes.new_files, refitted.changes.changed_files) == ([added_path], [])
    assert len(refitted.inputs) == 5 and previous.changes is None


def test_linear_model_reads_only_appended_files(data_directory, tmp_path):
    model = bigglm.fit(LINEAR_FORMULA, data_directory, weights="exposure")
    all_rows = pd.read_parquet(data_directory)
    corrupt_original_files(data_directory)
    for increment, columns in enumerate(
        [{}, {"region": "alps"}, {"age": np.nan}, {"fuel": "petrol"}]
    ):
        model.save(tmp_path / "model")
        added_path = write_file(data_directory, 5000, increment, f"night{increment}", **columns)
        all_rows = pd.concat([all_rows, pd.read_parquet(added_path)])
        model = bigglm.load(tmp_path / "model").refit()
        assert model.passes == 0
    cold = bigglm.fit(
        LINEAR_FORMULA.replace("region", "C(region, ref='centre')"), all_rows, weights="exposure"
    )
    assert len(model.aliased) == len(cold.aliased) > 0
    np.testing.assert_allclose(model.coef, cold.coef, rtol=0, atol=1e-9)
    np.testing.assert_allclose(model.std_error, cold.std_error, rtol=1e-7)
    for name in ("deviance", "null_deviance", "loglik", "n_dropped", "dispersion"):
        assert getattr(model, name) == pytest.approx(getattr(cold, name), rel=1e-9)


def test_ill_conditioned_linear_model_rereads_all_files(data_directory):
    formula = "power ~ poly(age + 1000, 4, raw=TRUE)"
    previous = bigglm.fit(formula, data_directory)
    write_file(data_directory)
    refitted = previous.refit()
    assert refitted.passes > 0
    np.testing.assert_allclose(
        refitted.predict(data_directory),
        bigglm.fit(formula, data_directory).predict(data_directory),
        1e-7,
    )


def test_unchanged_input_is_not_read(data_directory):
    previous = bigglm.fit(POISSON_FORMULA, data_directory, family="poisson")
    corrupt_original_files(data_directory)
    refitted = previous.refit()
    assert_same_bits(refitted, previous)
    assert refitted.passes == 0 and not any(vars(refitted.changes).values())


@pytest.mark.parametrize(
    "formula, family", [(POISSON_FORMULA, "poisson"), (LINEAR_FORMULA, "gaussian")]
)
def test_rewritten_and_deleted_files(data_directory, formula, family):
    previous = bigglm.fit(formula, data_directory, family=family)
    changed_path = write_file(data_directory, 30_000, name="part-001")
    (data_directory / "part-003.parquet").unlink()
    refitted = previous.refit()
    assert_exact(refitted, bigglm.fit(formula, data_directory, family=family))
    assert refitted.changes.changed_files == [changed_path]
    assert refitted.changes.gone_files == [str(data_directory / "part-003.parquet")]


def test_transform_state_is_reused_and_values_beyond_knots_are_counted(data_directory):
    previous = bigglm.fit("claims ~ ns(age, df=3) + scale(power)", data_directory, family="poisson")
    original = pd.read_parquet(data_directory)
    write_file(data_directory, 500, age=99, power=300.0)
    refitted = previous.refit()
    lower_knot, upper_knot = map(float, original.age.quantile([1 / 3, 2 / 3]))
    spline = f"ns(age, knots=c({lower_knot}, {upper_knot}), Boundary.knots=c(18, 85))"
    scaled = f"scale(power, {original.power.mean()}, {original.power.std()})"
    cold = bigglm.fit(f"claims ~ {spline} + {scaled}", data_directory, family="poisson")
    np.testing.assert_allclose(refitted.coef, cold.coef, rtol=0, atol=1e-8)
    assert refitted.changes.beyond_knots == {"ns(age, df=3)": 500}
    assert "beyond" in str(refitted.summary())
    assert_same_bits(
        previous.refit(relearn=True), bigglm.fit(previous.formula, data_directory, family="poisson")
    )


def test_new_level_does_not_replace_baseline(data_directory):
    previous = bigglm.fit("claims ~ region + age", data_directory, family="poisson")
    write_file(data_directory, region="alps")
    refitted = previous.refit()
    cold = bigglm.fit("claims ~ C(region, ref='centre') + age", data_directory, family="poisson")
    np.testing.assert_allclose(refitted.coef, cold.coef, rtol=0, atol=1e-8)
    assert refitted.changes.new_levels == {"region": ["alps"]} and refitted.passes <= 2


@pytest.mark.parametrize("term", ["region", "C(region, ref='centre')"])
def test_missing_baseline_is_replaced(term):
    frame = make_policies(20_000)
    previous = bigglm.fit(f"claims ~ {term} * age", frame, family="poisson")
    without_baseline = frame[frame.region != "centre"]
    refitted = previous.refit(without_baseline)
    cold = bigglm.fit("claims ~ region * age", without_baseline, family="poisson")
    np.testing.assert_allclose(refitted.coef, cold.coef, rtol=0, atol=1e-7)
    assert refitted.changes.replaced_baselines == {term: ["centre", "east"]}
    assert refitted.changes.gone_levels == {term: ["centre"]}
    assert "baseline" in str(refitted.summary())


@pytest.mark.parametrize("seed", range(12))
def test_refit_matches_cold_fit_after_random_file_changes(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def make_rows(row_count, min_level, level_stop):
        frame = pd.DataFrame({"x": rng.normal(size=row_count), "w": rng.integers(1, 4, row_count)})
        frame["g"], frame["h"] = (
            rng.integers(min_level, level_stop, row_count),
            rng.choice([*"abc"], row_count),
        )
        return frame.assign(y=rng.poisson(np.exp(2 + 0.2 * frame.x + np.sin(frame.g) / 4)))

    level_count = [6, 199, 230][seed % 3]
    terms = ["factor(g) + h * x", "0 + factor(g) + x", "C(g, contrast='sum') + h", "factor(g):h"]
    formula, family = f"y ~ {terms[seed % 4]}", ["gaussian", "poisson"][seed // 6]
    write_parts(tmp_path, make_rows(20_000, 0, level_count), 3)
    model = bigglm.fit(formula, tmp_path, family=family, freq_weights="w")
    for increment in range(3):
        make_rows(3000, -increment, level_count + increment).to_parquet(
            tmp_path / f"night{increment}.parquet"
        )
        if increment == 2:
            (tmp_path / "night1.parquet").unlink()
        model, cold = model.refit(), bigglm.fit(formula, tmp_path, family=family, freq_weights="w")
        np.testing.assert_allclose(model.predict(tmp_path), cold.predict(tmp_path), rtol=1e-7)
        assert model.deviance == pytest.approx(cold.deviance, rel=1e-9)
        assert model.rank == cold.rank


def test_pooled_level_reaching_min_count_gets_coefficient(data_directory):
    write_file(data_directory, 10, name="few", region="isles")
    previous = bigglm.fit("power ~ C(region, min_count=100)", data_directory)
    write_file(data_directory, 200, region="isles")
    assert_exact(previous.refit(), bigglm.fit(previous.formula, data_directory))


def test_rolling_window_is_recorded(tmp_path):
    frame = make_policies(30_000)
    frame["day"] = pd.Timestamp("2026-01-01 13:00") + pd.to_timedelta(frame.index % 30, "D")
    write_parts(tmp_path, frame, 2)

    def select_days(first_day, last_day):
        window = bigglm.Window("day", f"2026-01-{first_day:02}", f"2026-01-{last_day:02}")
        return bigglm.dataset(tmp_path, window=window)

    refitted = bigglm.fit(POISSON_FORMULA, select_days(1, 20), family="poisson").refit(
        select_days(2, 21)
    )
    assert_exact(
        refitted,
        bigglm.fit(POISSON_FORMULA, frame[frame.day.dt.day.between(2, 21)], family="poisson"),
    )
    assert str(refitted.window.last) == "2026-01-21" and refitted.refit().window == refitted.window


def test_files_pruned_by_filter_do_not_trigger_refit(tmp_path):
    for year in (2024, 2025):
        write_parts(tmp_path / f"year={year}", make_policies(5000, year))
    previous = bigglm.fit("claims ~ age", tmp_path, family="poisson", where="year > 2024")
    write_parts(tmp_path / "year=2024", make_policies(700), 2)
    refitted = previous.refit()
    assert_same_bits(refitted, previous)
    assert refitted.passes == 0 and list(refitted.inputs.path) == list(previous.inputs.path)


def test_storage_options_are_not_serialized(s3, data_directory, tmp_path):
    url, options = s3.upload(data_directory), s3.storage_options
    previous = bigglm.fit("power ~ age", bigglm.dataset(url, storage_options=options))
    previous.save(tmp_path / "model")
    for content in ((tmp_path / "model").read_bytes(), pickle.dumps(previous)):
        assert options["secret"].encode() not in content
    assert previous.refit().passes == 0
    with pytest.raises(bigglm.UsageError, match="storage_options"):
        bigglm.load(tmp_path / "model").refit()
    assert bigglm.load(tmp_path / "model").refit(storage_options=options).passes == 0


def test_invalid_refits_raise(data_directory):
    with pytest.raises(bigglm.UsageError, match="fitted to a frame"):
        bigglm.fit("power ~ age", make_policies(100)).refit()
    previous = bigglm.fit("power ~ age", data_directory)
    write_file(data_directory, age="old")
    with pytest.raises(bigglm.DataError, match=r"'age' is text in .*new.parquet"):
        previous.refit()
    for path in data_directory.glob("part-*"):
        path.unlink()
    with pytest.raises(bigglm.DataError, match="'age' was of type integer"):
        previous.refit()
    with pytest.raises(bigglm.UsageError, match="cannot run from"):
        bigglm.Window("day", "2026-02-01", "2026-01-01")
