"""Robust and clustered covariance against the textbook formulas on dense matrices."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from synthetic import assert_same_bits, write_parts

import bigglm
from bigglm.design import group_sums
from bigglm.execution.memory import MEMORY_TRACKER
from bigglm.fitting.extensions import robust_covariance


def make_rows(row_count=3000, level_count=5, cluster_count=60, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(20, size=row_count), "w": rng.uniform(1, 3, row_count)})
    frame["g"], frame["firm"] = (
        np.arange(row_count) % level_count,
        rng.integers(0, cluster_count, row_count),
    )
    frame["name"] = "firm " + frame.firm.astype(str)
    frame["year"], frame["f"] = rng.integers(0, 9, row_count), rng.integers(1, 4, row_count)
    mean = np.exp(0.3 * (frame.x - 20) + np.sin(frame.g) / 3 + np.sin(frame.firm) / 2)
    return frame.assign(y=rng.gamma(3, mean / 3))


def fit_model(data, formula="y ~ x + factor(g)", **options):
    options = {"family": "gamma", "link": "log", "weights": "w", "client": False, **options}
    return bigglm.fit(formula, data, **options)


def compute_dense_sandwich(frame, model, cov="HC1", cluster=()):
    """Return the sandwich covariance for gamma with a log link (IRLS weights = prior weights)."""
    x = np.column_stack([np.ones(len(frame)), frame.x, pd.get_dummies(frame.g).iloc[:, 1:]])
    x, w = x.astype(float), frame.w.to_numpy()
    (n, p), bread = x.shape, np.linalg.inv(x.T @ (x * w[:, None]))
    scores = x * (w * (frame.y / np.exp(x @ model.coef) - 1)).to_numpy()[:, None]
    if not cluster:
        power = {"HC2": 0.5, "HC3": 1}.get(cov, 0)
        scores /= (1 - w * ((x @ bread) * x).sum(axis=1))[:, None] ** power
        return bread @ scores.T @ scores @ bread * (n / (n - p) if cov == "HC1" else 1)
    meat = 0
    signed_groupings = [(1, [name]) for name in cluster] + [(-1, list(cluster))] * (
        len(cluster) - 1
    )
    for sign, names in signed_groupings:
        sums = pd.DataFrame(scores).groupby([frame[name] for name in names]).sum().to_numpy()
        meat += sign * sums.T @ sums * len(sums) / (len(sums) - 1)
    return bread @ meat @ bread * ((n - 1) / (n - p) if cov == "HC1" else 1)


def assert_covariance(model, expected):
    std_errors = np.sqrt(np.abs(np.diag(expected)))
    scale = np.outer(std_errors, std_errors)
    assert_allclose(model.cov / scale, expected / scale, rtol=0, atol=1e-6)


@pytest.fixture(params=["unshuffled", "shuffled"])
def aggregation_mode(request, monkeypatch):
    if request.param == "shuffled":
        monkeypatch.setattr(robust_covariance, "_MAX_UNSHUFFLED_VALUE_COUNT", 0)


@pytest.mark.parametrize("level_count", [5, 230])
@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3"])
def test_heteroskedasticity_consistent_covariance(cov, level_count):
    frame = make_rows(level_count=level_count)
    model = fit_model(frame, cov=cov)
    assert_covariance(model, compute_dense_sandwich(frame, model, cov))
    assert cov in str(model.summary())


@pytest.mark.parametrize("level_count", [5, 230])
@pytest.mark.parametrize("cluster", [["firm"], ["name"], ["name", "year"], ["g"]])
def test_clustered_covariance(cluster, level_count, aggregation_mode, tmp_path):
    frame = make_rows(level_count=level_count)
    model = fit_model(write_parts(tmp_path / "data", frame, 3), cluster=cluster)
    expected = compute_dense_sandwich(frame, model, cluster=cluster)
    assert_covariance(model, expected)
    model.save(tmp_path / "model")
    loaded = bigglm.load(tmp_path / "model")
    assert_covariance(loaded, expected)
    # Leverage uses the model-based covariance, so it needs no cluster column.
    subset = frame.head(5).drop(columns=["name", "firm", "year"])
    assert_allclose(loaded.influence(subset), fit_model(frame).influence(subset), rtol=1e-6)


@pytest.mark.parametrize("options", [{"cov": "HC1"}, {"cov": "HC3"}, {"cluster": "firm"}])
def test_frequency_weights_equal_repeated_rows(options, aggregation_mode):
    frame = make_rows()
    repeated = frame.loc[frame.index.repeat(frame.f)]
    assert_covariance(
        fit_model(frame, freq_weights="f", **options), fit_model(repeated, **options).cov.values
    )


@pytest.mark.parametrize("options", [{"cov": "HC3"}, {"cluster": "firm"}])
def test_aliased_and_nearly_dependent_columns(options):
    frame = make_rows(level_count=230).assign(district=lambda frame: frame.g // 50)
    well_conditioned = fit_model(frame, "y ~ factor(g) + poly(x, 4)", **options)
    ill_conditioned = fit_model(
        frame, "y ~ factor(district) + factor(g) + poly(x + 50, 4, raw=TRUE)", **options
    )
    assert len(ill_conditioned.aliased) == 4
    assert ill_conditioned.table().statistic.iloc[-1] == pytest.approx(
        well_conditioned.table().statistic.iloc[-1], 1e-5
    )
    assert_allclose(
        *(
            model.predict(frame[:99], interval="confidence")
            for model in (ill_conditioned, well_conditioned)
        ),
        1e-5,
    )


def test_many_clusters_with_one_very_large(tmp_path, cluster):
    frame = make_rows(700_000, cluster_count=10**9)
    frame.loc[::3, "firm"] = -1
    data, initial_reserved_bytes = write_parts(tmp_path, frame, 6), MEMORY_TRACKER.reserved_bytes
    options = {"cluster": ["firm", "year"]}
    model = fit_model(data, **options)
    assert_covariance(model, compute_dense_sandwich(frame, model, **options))
    assert model.passes > fit_model(data).passes + 2
    assert_same_bits(
        fit_model(data, control=bigglm.Control(memory="1MB", threads=1), **options), model
    )
    assert_same_bits(fit_model(data, client=cluster, **options), model)
    assert MEMORY_TRACKER.reserved_bytes <= initial_reserved_bytes


def test_worker_failure_during_shuffle(tmp_path, own_cluster, hang_guard):
    data, killed = write_parts(tmp_path, make_rows(700_000, cluster_count=10**9), 6), []

    def kill_worker(stage, completed, total):
        if stage == "shuffle" and completed > total / 2 and not killed:
            killed.append(own_cluster.workers[0].kill())

    model = fit_model(
        data,
        cluster="firm",
        client=own_cluster.client,
        control=bigglm.Control(progress=kill_worker),
    )
    assert killed
    assert_same_bits(model, fit_model(data, cluster="firm"))


def test_only_level_variances_are_stored_above_size_limit(monkeypatch):
    monkeypatch.setattr(group_sums, "MAX_LINKS", 10)
    frame = make_rows(level_count=230)
    model = fit_model(frame, cluster="firm")
    expected = compute_dense_sandwich(frame, model, cluster=["firm"])
    assert_allclose(model.std_error, np.sqrt(np.diag(expected)), rtol=1e-6)
    assert_allclose(model.cov.iloc[:2], expected[:2], rtol=1e-4, atol=1e-9)
    assert np.isnan(model.cov.iloc[2, 3])
    with pytest.raises(bigglm.UsageError, match="only their variances"):
        model.contrast("factor(g)[1] - factor(g)[2]")


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_numerically_zero_variance_gives_no_test(family):
    with pytest.warns(bigglm.InferenceWarning, match="too few clusters"):
        model = fit_model(make_rows(), "y ~ factor(g)", cluster="g", family=family, link=None)
    assert model.table().drop(columns="estimate").isna().all(axis=None)
    with pytest.warns(bigglm.InferenceWarning, match="too few clusters"):
        assert np.isnan(model.wald_test("factor(g)")["p_value"])


def test_row_with_missing_cluster_is_dropped():
    frame = make_rows().astype({"firm": float})
    frame.loc[:9, "firm"] = np.nan
    model = fit_model(frame, cluster="firm")
    assert model.n_dropped == 10
    assert_covariance(model, fit_model(frame[10:], cluster="name").cov.values)


def test_cluster_loadings_use_twelve_bytes_per_entry(aggregation_mode):
    loadings = fit_model(
        make_rows(level_count=230), cluster="firm"
    ).result.coefficients.covariance.cluster_loadings
    assert loadings.data.nbytes + loadings.indices.nbytes == 12 * loadings.nnz


def test_refit_keeps_the_covariance(tmp_path):
    previous = fit_model(
        write_parts(tmp_path, make_rows()), family="gaussian", link=None, cluster="firm"
    )
    make_rows(200, seed=1).to_parquet(tmp_path / "new.parquet")
    cold = fit_model(tmp_path, family="gaussian", link=None, cluster="firm")
    assert_covariance(previous.refit(), cold.cov.values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "HC4"}, "Did you mean"),
        ({"cluster": ["firm", "year", "g"]}, "one column or two"),
        ({"cluster": "firm", "cov": "HC3"}, "cannot have both"),
        ({"cluster": "I(0 * firm)"}, "at least two"),
        ({"cluster": "firm + year"}, "two-way"),
        ({"cluster": "firm^year"}, "per pair"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(bigglm.BigGLMError, match=message):
        fit_model(make_rows(), **options)


def test_uuid_cluster_identifiers(tmp_path):
    frame = make_rows()
    ids = [uuid.UUID(int=(firm + 1) * 0xF1F2F3F4F5F6F7F8F9) for firm in frame.firm.tolist()]
    storage = pa.array([None, *(identifier.bytes for identifier in ids[1:])], pa.binary(16))
    table = pa.table(frame).append_column("id", pa.ExtensionArray.from_storage(pa.uuid(), storage))
    pq.write_table(table, tmp_path / "rows.parquet")
    assert_covariance(
        fit_model(tmp_path, cluster="id"), fit_model(frame[1:], cluster="firm").cov.values
    )
    assert f"id[{max(ids)}]" in fit_model(tmp_path, "y ~ id").coef
