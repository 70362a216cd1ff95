"""Task retries, forked processes and large shuffles do not change any rows."""

import subprocess
import sys

import numpy as np
import pytest

from bigglm.design import key_partitioning
from bigglm.execution import tasks
from bigglm.execution.cache import cache_in_memory_unit
from bigglm.execution.memory import MemoryBudget
from bigglm.version import __version__


def test_retried_task_reads_the_same_rows(cluster, tmp_path):
    # Local classes are pickled by value, so the workers need not import this module.
    class RangeUnit:
        row_count, is_expensive_to_reread = 100, True

        def iterate_batches(self):
            yield np.arange(100)

    class SumFailingOnce:
        stages = ()

        def map_unit(self, items, context):
            if not (tmp_path / "attempted").exists():
                (tmp_path / "attempted").touch()
                raise OSError("transient")
            return sum(item.sum() for item in items)

        def merge(self, left, right):
            return left + right

    group = cluster.submit(
        lambda: tasks.CacheGroup([cache_in_memory_unit(RangeUnit(), 0, 1, MemoryBudget(10**9, 1))])
    )
    reduction = tasks.OpaqueArgument(SumFailingOnce())
    future = cluster.submit(
        tasks.run_task, __version__, tasks.reduce_group, group, reduction, retries=1
    )
    assert future.result() == 4950


FORK_SCRIPT = """
import os
from bigglm.execution.memory import SpillFile

inherited = SpillFile.write("before fork")
parent_wrote, child_wrote = os.pipe(), os.pipe()
if not (process_id := os.fork()):
    spilled = SpillFile.write("child")
    os.write(child_wrote[1], b".")
    os.read(parent_wrote[0], 1)
else:
    os.read(child_wrote[0], 1)
    spilled = SpillFile.write("parent")
    os.write(parent_wrote[1], b".")
for _ in range(5_000):
    assert spilled.file.read(spilled) == ("parent" if process_id else "child")
    assert inherited.file.read(inherited) == "before fork"
if process_id:
    assert os.waitpid(process_id, 0)[1] == 0
"""


def test_forked_processes_do_not_share_spill_offsets():
    command = [sys.executable, "-c", FORK_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("bucket_count", [2**16, 2**17])
def test_bucket_indices_do_not_wrap(bucket_count, monkeypatch):
    records = np.empty(bucket_count, [("key", np.uint64)])
    records["key"] = np.random.default_rng(0).permutation(bucket_count) << 40
    monkeypatch.setattr(key_partitioning, "pack_block", lambda block, grouping: block)
    ((ordered, starts),) = key_partitioning.KeyPartitioning((), bucket_count).split_items(
        iter([records])
    )
    np.testing.assert_array_equal(ordered["key"] >> 40, np.arange(bucket_count))
    np.testing.assert_array_equal(starts, np.arange(bucket_count + 1))
