"""The disk cache of compiled kernels never supplies stale or corrupt machine code."""

import importlib
import sys

import pytest

from bigglm.kernels import cache

CALLEE = """
from bigglm.kernels.compiler import compile_inline

@compile_inline
def get_slope():
    return {}
"""
CALLER = """
from bigglm.kernels.compiler import compile_kernel
from cache_test_callee import get_slope

@compile_kernel
def scale_value(x):
    return get_slope() * x
"""


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Import the kernel as a new process would."""
    (tmp_path / "cache_test_callee.py").write_text(CALLEE.format(2.0))
    (tmp_path / "cache_test_caller.py").write_text(CALLER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))

    def import_kernel():
        cache._hash_sources.cache_clear()
        for name in ("cache_test_callee", "cache_test_caller"):
            sys.modules.pop(name, None)
        return importlib.import_module("cache_test_caller").scale_value

    assert import_kernel()(1.0) == 2
    return import_kernel


def assert_cache_hit(kernel, expected):
    assert kernel(1.0) == expected
    assert kernel.stats.cache_hits


def test_edit_of_an_inlined_kernel_invalidates_its_callers(import_kernel, tmp_path):
    assert_cache_hit(import_kernel(), 2)
    (tmp_path / "cache_test_callee.py").write_text(CALLEE.format(3.25))
    assert import_kernel()(1.0) == 3.25
    assert_cache_hit(import_kernel(), 3.25)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"", lambda data: data[:50], lambda data: data[:99] + bytes(40) + data[139:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_corrupt_file_is_replaced(import_kernel, tmp_path, pattern, corrupt_bytes):
    paths = list(tmp_path.rglob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(corrupt_bytes(path.read_bytes()))
    kernel = import_kernel()
    assert kernel(1.0) == 2
    assert not kernel.stats.cache_hits
    assert_cache_hit(import_kernel(), 2)


def test_entry_of_another_signature_is_ignored(import_kernel, tmp_path):
    assert import_kernel()(1j) == 2j
    real_entry, complex_entry = sorted(tmp_path.rglob("*scale_value*.nbc"))
    complex_entry.write_bytes(real_entry.read_bytes())
    assert import_kernel()(1j) == 2j
