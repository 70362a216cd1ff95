"""Ctrl-C and errors leak no tasks, memory or spill files."""

import gc
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from faults import ProgressTrigger, fit_with_hook
from servers import run_process, wait_until
from synthetic import FORMULA, assert_same_bits

import bigglm
from bigglm.execution.memory import MEMORY_TRACKER
from bigglm.execution.scan import open_scan

pytestmark = pytest.mark.usefixtures("hang_guard")


@pytest.fixture
def sigint_handler():
    """Restore the SIGINT handler: a background suite, and its children, would ignore SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def list_spill_files(pids):
    """Return the unlinked files that the processes have open."""
    links = set()
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                links.add((pid, descriptor.name, os.readlink(descriptor)))
    return {link for link in links if link[2].endswith("(deleted)")}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("sigint_handler")
def test_interrupt_frees_tasks_and_spill_files(s3, parts, local_fit, client):
    pids = list(client.run(os.getpid).values()) if client else [os.getpid()]
    url, initial_state, spilled = s3.upload(parts), list_spill_files(pids), set()

    def send_interrupt():
        spilled.update(list_spill_files(pids) - initial_state)
        os.kill(os.getpid(), signal.SIGINT)

    # Retain the traceback, as a notebook does, so that garbage collection cannot free them.
    with pytest.raises(KeyboardInterrupt) as caught:
        fit_with_hook(url, ProgressTrigger("pass 2", send_interrupt, done=1), client, memory="1MB")
    assert spilled
    wait_until(lambda: not spilled & list_spill_files(pids), "the spill files are closed", 20)
    if client:
        wait_until(lambda: not client.who_has(), "the scheduler forgets every task", 20)
    del caught
    assert_same_bits(fit_with_hook(str(parts), client=client), local_fit)


@pytest.mark.usefixtures("sigint_handler")
def test_interrupted_command_stops_cleanly(s3, proxy, parts, local_fit, tmp_path):
    model_path, log = tmp_path / "model.bigglm", tmp_path / "log"
    local_fit.save(str(model_path))
    original_content = model_path.read_bytes()
    command = [
        sys.executable,
        "-m",
        "bigglm",
        "fit",
        FORMULA,
        s3.upload(parts),
        "-o",
        str(model_path),
    ]
    proxy.delay = 0.3  # so that the fit is still reading when the signal arrives
    with run_process(
        command, log, env=os.environ | {"AWS_ENDPOINT_URL": proxy.endpoint}
    ) as process:
        wait_until(
            lambda: proxy.get_served_ranges(".parquet") or process.poll() is not None, "it reads"
        )
        process.send_signal(signal.SIGINT)
        assert process.wait() in (130, -signal.SIGINT), log.read_text()
    assert "Traceback" not in log.read_text()
    assert model_path.read_bytes() == original_content


class FailingReduction:
    stages = ()

    def __init__(self, error):
        self.error = error

    def map_unit(self, items, context):
        for _ in items:
            if context.index == 5:
                raise self.error("injected failure")

    def merge(self, left, right):
        return None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("error", [KeyboardInterrupt, bigglm.DataError])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("memory", ["1MB", "1GB"])
def test_retained_traceback_does_not_retain_rows(s3, parts, error, threads, memory):
    data, pids = bigglm.dataset(s3.upload(parts)), [os.getpid()]
    control = bigglm.Control(memory=memory, threads=threads)
    gc.collect()
    initial_state = list_spill_files(pids), MEMORY_TRACKER.reserved_bytes
    with (
        pytest.raises(error) as caught,
        open_scan(data, ["age"], reread_count=3, client=False, control=control) as scan,
    ):
        scan.reduce(FailingReduction(error), "failing")
    assert (list_spill_files(pids), MEMORY_TRACKER.reserved_bytes) == initial_state
    del caught
