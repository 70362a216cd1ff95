"""Threads and a Dask cluster run the same reductions, with bit-identical results."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from servers import wait_until
from synthetic import FORMULA, assert_same_bits, assert_same_fit, make_policies, write_parts

import bigglm

pytestmark = pytest.mark.usefixtures("hang_guard")


def fit_model(data, client, **control):
    control = bigglm.Control(**control)
    return bigglm.fit(FORMULA, data, family="poisson", client=client, control=control)


def count_executed_tasks(cluster):
    return cluster.run(lambda dask_worker: dask_worker.state.executed_count)


@pytest.mark.parametrize(("threads", "memory"), [(1, "1GB"), (3, "1GB"), (2, "16MB"), (2, "1MB")])
def test_results_are_identical_for_any_thread_count_and_budget(parts, local_fit, threads, memory):
    assert_same_bits(fit_model(str(parts), False, threads=threads, memory=memory), local_fit)


@pytest.mark.parametrize("memory", ["1GB", "1MB"])
def test_cluster_gives_identical_results_and_uses_every_worker(cluster, parts, local_fit, memory):
    initial_counts = count_executed_tasks(cluster)
    assert_same_bits(fit_model(str(parts), cluster, memory=memory), local_fit)
    assert all(
        count > initial_counts[worker] for worker, count in count_executed_tasks(cluster).items()
    )


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("power ~ region * fuel + poly(age, 3)", {"weights": "exposure"}),
        ("power ~ region:age + ns(exposure, df=4)", {"family": "gamma", "link": "log"}),
        ("I(claims > 0) ~ factor(age) + scale(power)", {"family": "binomial", "where": "age < 70"}),
    ],
)
def test_other_models_match_on_a_cluster(cluster, parts, formula, options):
    remote = bigglm.fit(formula, str(parts), client=cluster, **options)
    assert_same_bits(remote, bigglm.fit(formula, str(parts), client=False, **options))


def test_scheduler_address_is_accepted_as_client(cluster, parts, local_fit):
    initial_counts = count_executed_tasks(cluster)
    assert_same_bits(fit_model(str(parts), cluster.scheduler.address), local_fit)
    assert count_executed_tasks(cluster) != initial_counts


def test_current_client_is_used_unless_client_is_false(cluster, parts):
    single_file = str(parts / "part-000.parquet")
    with cluster.as_current():
        initial_counts = count_executed_tasks(cluster)
        threaded_model = fit_model(single_file, False)
        assert count_executed_tasks(cluster) == initial_counts
        assert_same_bits(fit_model(single_file, None), threaded_model)
        assert count_executed_tasks(cluster) != initial_counts


def test_finished_fit_frees_worker_memory(cluster, parts, local_fit):
    assert_same_bits(fit_model(str(parts), cluster), local_fit)
    wait_until(lambda: not any(cluster.has_what().values()), "the workers hold nothing", 20)


def test_pandas_frame_fit_is_identical_on_a_cluster(cluster, portfolio):
    assert_same_bits(fit_model(portfolio, cluster), fit_model(portfolio, False))


def test_dask_frame_fit_is_identical_on_a_cluster(cluster, parts, local_fit):
    frame = dd.read_parquet(parts)
    model = fit_model(frame, cluster)
    assert_same_fit(model, local_fit)
    assert_same_bits(model, fit_model(frame, False))


def test_persisted_dask_frame_survives_the_fit(cluster, parts, local_fit):
    frame = cluster.persist(dd.read_parquet(parts))
    try:
        assert_same_fit(fit_model(frame, cluster), local_fit)
        assert cluster.compute(frame["claims"].count()).result() == local_fit.nobs
    finally:
        cluster.cancel(frame)


def test_worker_error_propagates_unchanged(cluster, portfolio, tmp_path):
    portfolio.head(1000).to_parquet(tmp_path / "good.parquet")
    portfolio.head(1000).assign(claims=-1).to_parquet(tmp_path / "negative.parquet")
    with pytest.raises(bigglm.DataError, match=r"negative\.parquet") as caught:
        fit_model(str(tmp_path), cluster)
    assert "claims" in str(caught.value)


def test_predictions_from_a_cluster_keep_their_order(cluster, parts, local_fit):
    expected = local_fit.predict(str(parts), client=False)
    np.testing.assert_array_equal(local_fit.predict(str(parts), client=cluster), expected)


def test_workers_write_predictions(cluster, parts, portfolio, local_fit, tmp_path):
    output = tmp_path / "scores"
    local_fit.predict(str(parts), output=str(output), keep=["power"], client=cluster)
    scores = pd.read_parquet(output)
    np.testing.assert_array_equal(scores["power"], portfolio["power"])
    np.testing.assert_allclose(scores["prediction"], local_fit.predict(portfolio), rtol=1e-12)
    assert (output / "_SUCCESS").exists()
    assert list(tmp_path.iterdir()) == [output]


def test_predictions_for_a_dask_frame_are_lazy(cluster, parts, portfolio, local_fit):
    lazy_predictions = local_fit.predict(dd.read_parquet(parts), client=cluster)
    assert isinstance(lazy_predictions, dd.Series)
    computed = cluster.compute(lazy_predictions).result()
    np.testing.assert_allclose(computed, local_fit.predict(portfolio), rtol=1e-12)


def test_evaluation_is_identical_on_a_cluster(cluster, parts, local_fit):
    scores = local_fit.evaluate(str(parts), client=cluster)
    assert scores.equals(local_fit.evaluate(str(parts), client=False))
    assert scores["deviance"] == pytest.approx(local_fit.deviance, rel=1e-9)


def test_one_pass_linear_fit_is_identical_on_a_cluster(cluster, tmp_path):
    directory = write_parts(tmp_path, make_policies(1_400_000, seed=7), 20)
    local, remote = (
        bigglm.fit("power ~ region * age + fuel", directory, weights="exposure", client=client)
        for client in (False, cluster)
    )
    assert local.passes == remote.passes == 1
    assert_same_bits(remote, local)
