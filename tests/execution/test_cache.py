"""Rows are read once and then cached within the memory budget, on threads and a cluster."""

import gc
import pickle
import time
from collections import Counter

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from servers import wait_until
from synthetic import FORMULA, assert_same_bits, assert_same_fit

import bigglm
from bigglm.execution.cache import cache_in_memory_unit
from bigglm.execution.memory import MEMORY_TRACKER, MemoryBudget
from bigglm.execution.scan import open_scan
from bigglm.io.partitions import ScanRequest

pytestmark = pytest.mark.usefixtures("hang_guard")

OTHER_FORMULA = "power ~ region + age"


def get_reserved_bytes():
    return MEMORY_TRACKER.reserved_bytes


class WorkerUnitCounter:
    """Counts each worker's units. A slow worker provokes Dask's work stealing."""

    stages = ()

    def __init__(self, slow_worker):
        self.slow_worker = slow_worker

    def map_unit(self, items, context):
        from distributed import get_worker

        assert sum(batch.row_count for batch in items) == context.row_count
        time.sleep(0.3 * (get_worker().address == self.slow_worker))
        return Counter([get_worker().address])

    def merge(self, left, right):
        return left + right


@pytest.mark.parametrize("memory", ["1GB", "1MB"])
def test_workers_retain_their_cache_when_one_is_slow(s3, proxy, cluster, parts, memory):
    data = bigglm.dataset(s3.upload(parts), storage_options=proxy.storage_options)
    control = bigglm.Control(memory=memory)
    with open_scan(data, ["power"], reread_count=3, client=cluster, control=control) as scan:
        first_counts, request_count = (
            scan.reduce(WorkerUnitCounter(None), "first"),
            len(proxy.requests),
        )
        second_counts = scan.reduce(WorkerUnitCounter(first_counts.most_common()[0][0]), "second")
        assert len(proxy.requests) == request_count
    assert second_counts == first_counts
    assert set(first_counts) == set(cluster.nthreads())


@pytest.mark.parametrize("memory", ["1GB", "1MB"])
def test_persisted_data_is_not_read_again(s3, proxy, client, parts, local_fit, memory):
    data = bigglm.dataset(s3.upload(parts), storage_options=proxy.storage_options)
    persisted = data.persist(client=client, control=bigglm.Control(memory=memory))
    proxy.requests.clear()
    assert_same_bits(bigglm.fit(FORMULA, persisted, family="poisson"), local_fit)
    with pytest.raises(bigglm.DataError):  # a failed fit must not free the cache
        bigglm.fit("I(-age) ~ power", persisted, family="poisson")
    assert_same_bits(
        bigglm.fit(OTHER_FORMULA, persisted), bigglm.fit(OTHER_FORMULA, str(parts), client=False)
    )
    np.testing.assert_array_equal(local_fit.predict(persisted), local_fit.predict(str(parts)))
    assert proxy.requests == []


def test_dropping_persisted_data_frees_it_even_after_an_error(client, parts):
    def get_total_bytes():
        return sum(client.run(get_reserved_bytes).values()) if client else get_reserved_bytes()

    gc.collect()
    initial_bytes = 0 if client else get_total_bytes()
    persisted = bigglm.dataset(str(parts)).persist(["power", "region", "age"], client=client)
    bigglm.fit(OTHER_FORMULA, persisted)
    with pytest.raises(bigglm.DataError):  # a worker's log retains failed tasks
        bigglm.fit("I(-age) ~ power", persisted, family="poisson")
    assert get_total_bytes() > initial_bytes
    del persisted
    gc.collect()  # the error and its traceback refer to each other
    wait_until(lambda: get_total_bytes() == initial_bytes, "the rows are freed", 20)


@pytest.mark.parametrize("memory", ["1GB", "1MB"])
def test_dask_frame_is_computed_once(client, parts, local_fit, tmp_path, memory):
    log = tmp_path / "reads"

    def read_partition(path):
        with open(log, "a") as file:
            print(path, file=file)
        return pd.read_parquet(path)

    paths = sorted(parts.iterdir())
    frame = dd.from_map(read_partition, paths, meta=pd.read_parquet(paths[0]).head(0))
    control = bigglm.Control(memory=memory)
    model = bigglm.fit(FORMULA, frame, family="poisson", client=client, control=control)
    assert_same_fit(model, local_fit)
    assert sorted(log.read_text().splitlines()) == list(map(str, paths))
    persisted = bigglm.dataset(frame).persist(client=client, control=control)
    log.unlink()
    assert_same_bits(bigglm.fit(FORMULA, persisted, family="poisson"), model)
    assert not log.exists()


@pytest.mark.parametrize("budget_bytes", [0, 10**9])
def test_partition_of_a_dask_frame_survives_eviction(portfolio, budget_bytes):
    plan = bigglm.dataset(dd.from_pandas(portfolio.head(1000), 1)).source.plan_scan(
        ScanRequest(["power"]), None
    )
    entry = cache_in_memory_unit(
        plan.units[0].compute(scheduler="sync"), 0, 1.0, MemoryBudget(budget_bytes, 3)
    )
    (batch,) = pickle.loads(pickle.dumps(entry)).iterate_items()
    np.testing.assert_array_equal(batch.columns["power"].values, portfolio["power"].head(1000))
