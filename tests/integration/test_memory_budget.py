"""Caching of local rows stops once page faults cost more than rereading the rows."""

import os

import pytest

from bigglm.execution.memory import MEMORY_TRACKER, MemoryBudget


@pytest.mark.parametrize(("system_seconds", "expected"), [(2.0, True), (4.0, False)])
def test_optional_reservation_fails_when_system_time_dominates(
    monkeypatch, system_seconds, expected
):
    monkeypatch.setattr(os, "times", lambda: os.times_result((0, 0, 0, 0, 0)))
    budget = MemoryBudget(MEMORY_TRACKER.reserved_bytes + 1000, reread_count=3)
    monkeypatch.setattr(os, "times", lambda: os.times_result((1.0, system_seconds, 0, 0, 0)))

    assert budget.reserve_bytes(0, is_optional=True) == expected
    assert budget.reserve_bytes(0, is_optional=False)
    assert not budget.reserve_bytes(10**15, is_optional=False)
