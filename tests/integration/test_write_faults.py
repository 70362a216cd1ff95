"""Models and predictions are written atomically, and never overwrite unrelated files."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from faults import LAST_FILE_NAME
from synthetic import assert_same_bits

import bigglm
from bigglm.prediction import staging

pytestmark = pytest.mark.usefixtures("hang_guard")


def read_visible_files(directory):
    """Return the content of each file that is not hidden, by relative path."""
    files = [path for path in directory.rglob("*") if path.is_file()]
    names = {path.relative_to(directory).as_posix(): path for path in files}
    return {name: path.read_bytes() for name, path in names.items() if name[0] != "."}


# A write beyond RLIMIT_FSIZE fails as on a full disk if SIGXFSZ is ignored. Otherwise the operating
# system kills the process, without any cleanup.
FILE_SIZE_LIMIT_SCRIPT = """
import resource, signal, sys
import bigglm

source, data, target, handler, statement = sys.argv[1:]
model = bigglm.load(source)
model.predict(data)  # caches the compiled kernels before the limit applies
signal.signal(signal.SIGXFSZ, getattr(signal, handler))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
try:
    exec(statement)
except bigglm.StorageError:
    sys.exit(75)
"""


@pytest.fixture(params=["full disk", "killed"])
def run_with_write_failure(request, local_fit, parts, tmp_path_factory):
    source = tmp_path_factory.mktemp("source") / "model.bigglm"
    local_fit.save(str(source))
    handler, exit_code = (
        ("SIG_DFL", -signal.SIGXFSZ) if request.param == "killed" else ("SIG_IGN", 75)
    )

    def run_statement(statement, target):
        command = [
            sys.executable,
            "-B",
            "-c",
            FILE_SIZE_LIMIT_SCRIPT,
            source,
            parts,
            target,
            handler,
            statement,
        ]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        assert process.returncode == exit_code, process.stderr

    return run_statement


def test_failed_save_keeps_the_old_model(run_with_write_failure, portfolio, tmp_path):
    old, saved = bigglm.fit("power ~ age", portfolio.head(1000)), tmp_path / "model.bigglm"
    old.save(str(saved))
    run_with_write_failure("model.save(target)", saved)
    assert_same_bits(bigglm.load(str(saved)), old)


def test_failed_predictions_do_not_look_complete(
    run_with_write_failure, local_fit, parts, tmp_path
):
    output = tmp_path / "scores"
    run_with_write_failure("model.predict(data, output=target)", output)
    assert read_visible_files(tmp_path) == {}
    local_fit.predict(str(parts), output=str(output))  # stale files must not block a retry
    assert len(pd.read_parquet(output)) == local_fit.nobs


def test_failed_overwrite_keeps_the_old_predictions(
    run_with_write_failure, local_fit, parts, tmp_path
):
    local_fit.predict(str(parts / LAST_FILE_NAME), output=str(tmp_path / "scores"))
    expected = read_visible_files(tmp_path)
    run_with_write_failure(
        "model.predict(data, output=target, overwrite=True)", tmp_path / "scores"
    )
    assert read_visible_files(tmp_path) == expected


@pytest.mark.parametrize(
    "output",
    ["lake/policies", "lake/policies/scores", f"lake/policies/{LAST_FILE_NAME}", "lake", "link"],
)
def test_predict_never_writes_over_its_input(local_fit, copy, tmp_path, output):
    (tmp_path / "link").symlink_to(copy)
    expected = read_visible_files(copy)
    with pytest.raises(bigglm.UsageError):
        local_fit.predict(str(copy), output=str(tmp_path / output), overwrite=True)
    assert read_visible_files(copy) == expected


def test_predict_replaces_output_only_with_overwrite(local_fit, parts, tmp_path):
    output = tmp_path / "scores"
    local_fit.predict(str(parts), output=str(output))
    expected = read_visible_files(output)
    with pytest.raises(bigglm.UsageError, match="overwrite"):
        local_fit.predict(str(parts / LAST_FILE_NAME), output=str(output))
    assert read_visible_files(output) == expected
    local_fit.predict(str(parts / LAST_FILE_NAME), output=str(output), overwrite=True)
    assert len(pd.read_parquet(output)) == 70_000, "parts of the longer output were left"


@pytest.mark.parametrize("name", ["notes.txt", ".env", "old/part-0000000.parquet"])
def test_overwrite_rejects_a_directory_with_other_files(local_fit, parts, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("unrelated")
    with pytest.raises(bigglm.UsageError, match="more than earlier predictions"):
        local_fit.predict(str(parts / LAST_FILE_NAME), output=str(tmp_path), overwrite=True)
    assert (tmp_path / name).read_text() == "unrelated"


# Sends itself a signal just before it publishes, or between the two renames that replace the
# output on a filesystem without an atomic exchange.
SIGNAL_SCRIPT = """
import os, signal, sys
import bigglm
from bigglm.prediction import staging

source, data, target, number, phase = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)

def send_signal(*arguments):
    signal.raise_signal(int(number))

def audit_rename(event, arguments):
    is_publishing = event == "os.rename" and arguments[0].endswith(".staging")
    if is_publishing and not os.path.exists(target):
        send_signal()

if phase == "rename":
    staging.exchange_paths = lambda first, second: False
    sys.addaudithook(audit_rename)
else:
    staging.LocalStaging.publish = staging.RemoteStaging.publish = send_signal
bigglm.load(source).predict(data, output=target, overwrite=True)
"""


@pytest.fixture
def predict_until_signal(local_fit, parts, tmp_path):
    def predict(output, signal_number, phase):
        local_fit.save(source := str(tmp_path / "model.bigglm"))
        arguments = [source, parts / LAST_FILE_NAME, output, str(signal_number.value), phase]
        result = subprocess.run(
            [sys.executable, "-c", SIGNAL_SCRIPT, *arguments], capture_output=True, check=False
        )
        assert result.returncode == -signal_number, result.stderr

    return predict


@pytest.mark.parametrize(
    ("signal_number", "phase"),
    [(signal.SIGTERM, "staged"), (signal.SIGINT, "rename"), (signal.SIGKILL, "rename")],
)
def test_signal_leaves_old_output_and_no_staging_directory(
    predict_until_signal, local_fit, portfolio, tmp_path, signal_number, phase
):
    output = tmp_path / "results" / "scores"
    local_fit.predict(portfolio.head(10), output=output)
    expected = read_visible_files(output)
    predict_until_signal(output, signal_number, phase)
    if signal_number == signal.SIGKILL:
        assert len(list(output.parent.glob(".scores.*"))) == 2
        with pytest.raises(bigglm.UsageError):  # even a run that fails recovers
            local_fit.predict(portfolio.head(10).drop(columns="age"), output=output)
    assert list(output.parent.iterdir()) == [output]
    assert read_visible_files(output) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs renameat2")
def test_output_exists_throughout_an_overwrite(local_fit, portfolio, tmp_path, monkeypatch):
    output = tmp_path / "scores"
    local_fit.predict(portfolio.head(10), output=output)
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    if not staging.exchange_paths(str(tmp_path / "a"), str(tmp_path / "b")):
        pytest.skip("the filesystem has no atomic exchange")
    rename = os.rename

    def rename_and_check(source, target):
        rename(source, target)
        assert (output / "_SUCCESS").exists()

    monkeypatch.setattr(os, "rename", rename_and_check)
    local_fit.predict(portfolio.head(20), output=output, overwrite=True)
    assert len(pd.read_parquet(output)) == 20


def test_only_expired_staging_of_another_host_is_deleted(local_fit, portfolio, tmp_path):
    active, expired = (tmp_path / f".scores.00000000-1-{digit * 12}.staging" for digit in "01")
    active.mkdir(), expired.mkdir()
    os.utime(expired, (0, 0))
    local_fit.predict(portfolio.head(10), output=tmp_path / "scores")
    assert set(tmp_path.iterdir()) == {active, tmp_path / "scores"}


# On S3


def list_etags(s3):
    return {key: info["ETag"] for key, info in s3.fs.find(s3.prefix, detail=True).items()}


@pytest.mark.parametrize(
    "output", ["policies", "policies/scores/", f"policies/{LAST_FILE_NAME}", ""]
)
def test_predict_never_writes_over_its_input_on_s3(s3, local_fit, parts, output):
    url, expected = s3.upload(parts), list_etags(s3)
    with pytest.raises(bigglm.UsageError, match="overlaps"):
        local_fit.predict(url, output=f"{s3.url}/{output}", overwrite=True)
    assert list_etags(s3) == expected


def test_overwrite_on_s3_affects_only_the_output_directory(s3, local_fit, parts):
    # As a glob pattern, the second name would match the first.
    local_fit.predict(str(parts / LAST_FILE_NAME), output=f"{s3.url}/scores1")
    sibling_etags, output = list_etags(s3), f"{s3.url}/scores[1]"
    local_fit.predict(str(parts), output=output)
    with pytest.raises(bigglm.UsageError, match="overwrite"):
        local_fit.predict(str(parts / LAST_FILE_NAME), output=output)
    local_fit.predict(str(parts / LAST_FILE_NAME), output=output, overwrite=True)
    assert list_etags(s3) == sibling_etags | {
        key.replace("scores1", "scores[1]"): tag for key, tag in sibling_etags.items()
    }


def test_overwrite_on_s3_that_fails_halfway_does_not_look_complete(s3, proxy, local_fit, parts):
    output = f"{s3.url}/scores"
    local_fit.predict(str(parts), output=output)
    last = ("PUT", f"/{s3.prefix}/scores/part-0000007.parquet")
    proxy.fault = lambda request: "throttle" if (request.method, request.path) == last else None
    options = {**proxy.storage_options, "config_kwargs": {"retries": {"max_attempts": 0}}}
    with pytest.raises(bigglm.StorageError, match="scores"):
        local_fit.predict(str(parts), output=output, overwrite=True, storage_options=options)
    assert not s3.fs.exists(f"{output}/_SUCCESS")
    with pytest.raises(bigglm.DataError, match="INCOMPLETE"):
        bigglm.fit("prediction ~ 1", output)
    local_fit.predict(str(parts), output=output, overwrite=True)
    assert bigglm.fit("prediction ~ 1", output).nobs == local_fit.nobs


def test_next_run_deletes_staging_of_a_killed_run_on_s3(
    predict_until_signal, s3, local_fit, portfolio
):
    predict_until_signal(f"{s3.url}/scores", signal.SIGKILL, "staged")
    assert any(".staging" in key for key in list_etags(s3))
    local_fit.predict(portfolio.head(10), output=f"{s3.url}/scores")
    assert {key.split("/")[-2] for key in list_etags(s3)} == {"scores"}


def test_concurrent_overwrites_on_s3_do_not_mix(s3, local_fit, parts, portfolio, monkeypatch):
    barrier, publish = threading.Barrier(2, timeout=60), staging.RemoteStaging.publish

    def publish_together(self, check_output):
        barrier.wait()
        publish(self, check_output)

    monkeypatch.setattr(staging.RemoteStaging, "publish", publish_together)
    output = f"{s3.url}/scores"
    with ThreadPoolExecutor(2) as pool:
        inputs = [str(parts), portfolio.head(10)]
        list(pool.map(lambda data: local_fit.predict(data, output=output, overwrite=True), inputs))
    assert s3.fs.exists(f"{output}/_SUCCESS")
    assert len(pd.read_parquet(output)) in (10, len(portfolio))
    assert not any(".staging" in key for key in list_etags(s3))


def test_lock_of_another_host_blocks_until_it_expires(s3, local_fit, portfolio, monkeypatch):
    for name in ("_heartbeat", "_lock"):
        s3.fs.pipe_file(f"{s3.prefix}/.scores.staging/00000000-1-{'0' * 12}/{name}", b"")
    expected = list_etags(s3)
    monkeypatch.setattr(staging, "LOCK_TIMEOUT_SECONDS", 0)
    with pytest.raises(bigglm.StorageError, match="Another run"):
        local_fit.predict(portfolio.head(10), output=f"{s3.url}/scores")
    assert list_etags(s3) == expected
    monkeypatch.setattr(staging, "ABANDONED_SECONDS", -1)
    local_fit.predict(portfolio.head(10), output=f"{s3.url}/scores")
    assert {key.split("/")[-2] for key in list_etags(s3)} == {"scores"}
