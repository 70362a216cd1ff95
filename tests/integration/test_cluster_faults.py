"""Cluster changes during a fit give bit-identical results or a clear error."""

import os

import pytest
from faults import ProgressTrigger, fit_with_hook
from servers import SECRET
from synthetic import assert_same_bits

import bigglm
from bigglm.execution import cluster as cluster_module
from bigglm.execution.scan import open_scan

pytestmark = pytest.mark.usefixtures("hang_guard")


def test_fit_survives_worker_killed_during_pass(own_cluster, parts, local_fit):
    trigger = ProgressTrigger("pass 1", own_cluster.workers[0].kill, done=1)
    assert_same_bits(fit_with_hook(str(parts), trigger, own_cluster.client), local_fit)
    assert len(own_cluster.client.nthreads()) == 1


def test_fit_accepts_worker_added_during_pass(own_cluster, parts, local_fit):
    trigger = ProgressTrigger("pass 1", lambda: own_cluster.add_workers(1), done=1)
    assert_same_bits(fit_with_hook(str(parts), trigger, own_cluster.client), local_fit)
    assert len(own_cluster.client.nthreads()) == 3


def test_lost_scheduler_raises_cluster_error(own_cluster, parts):
    with pytest.raises(bigglm.ClusterError, match="scheduler"):
        fit_with_hook(
            str(parts),
            ProgressTrigger("pass 1", own_cluster.scheduler.kill, done=1),
            own_cluster.client,
        )


def test_worker_with_another_version_is_rejected(cluster, parts):
    def set_version(version):
        import bigglm

        bigglm.__version__ = version

    first_worker = list(cluster.nthreads())[:1]
    cluster.run(set_version, "0.0.0+other", workers=first_worker)
    try:
        with pytest.raises(bigglm.ClusterError, match=r"0\.0\.0\+other") as caught:
            fit_with_hook(str(parts), client=cluster)
    finally:
        cluster.run(set_version, bigglm.__version__, workers=first_worker)
    assert bigglm.__version__ in str(caught.value)


class CrashingRowCounter:
    """Counts rows. The last unit kills its worker, once per file in `crash_directory`."""

    stages = ()

    def __init__(self, crash_directory):
        self.crash_directory = crash_directory

    def map_unit(self, items, context):
        if context.index == 7:
            for marker in self.crash_directory.iterdir():
                marker.unlink()
                os._exit(1)
        return sum(batch.row_count for batch in items)

    def merge(self, left, right):
        return left + right


def count_rows(data, client, crash_directory):
    with open_scan(data, ["age"], reread_count=3, client=client, control=bigglm.Control()) as scan:
        return scan.reduce(CrashingRowCounter(crash_directory), "count")


def test_persisted_data_survives_worker_crash(own_cluster, parts, local_fit, tmp_path):
    persisted = bigglm.dataset(str(parts)).persist(client=own_cluster.client)
    (tmp_path / "crash").touch()
    assert count_rows(persisted, None, tmp_path) == local_fit.nobs
    assert len(own_cluster.client.nthreads()) == 1
    assert_same_bits(fit_with_hook(persisted), local_fit)


def test_repeated_worker_crashes_raise_cluster_error(own_cluster, parts, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "_MAX_WORKER_LOSSES", 1)
    (tmp_path / "first").touch()
    (tmp_path / "second").touch()
    with pytest.raises(bigglm.ClusterError, match="kept dying"):
        count_rows(bigglm.dataset(str(parts)), own_cluster.client, tmp_path)
    monkeypatch.setattr(cluster_module, "_NO_WORKER_TIMEOUT_SECONDS", 0)
    with pytest.raises(bigglm.ClusterError, match="no workers"):
        fit_with_hook(str(parts), client=own_cluster.client)


def test_wrong_address_is_reported_without_its_password():
    with pytest.raises(bigglm.UsageError, match="not a scheduler address") as caught:
        fit_with_hook("unread.parquet", client=f"nonsense://user:{SECRET}@127.0.0.1:1")
    assert SECRET not in str(caught.value)
