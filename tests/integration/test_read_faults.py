"""Storage failures and changes during a fit give bit-identical results or a clear error."""

import logging
import pickle
import shutil
import traceback
import zipfile
from collections import Counter

import pytest
from faults import LAST_FILE_NAME, ProgressTrigger, fit_with_hook
from servers import SECRET, has_seaweedfs
from synthetic import assert_same_bits, make_policies, write_parts

import bigglm
from bigglm.io.storage import Location

pytestmark = pytest.mark.usefixtures("hang_guard")


# S3


@pytest.mark.parametrize("fault", ["throttle", "drop", "truncate"])
def test_flaky_s3_is_retried(s3, proxy, parts, local_fit, fault):
    request_counts = Counter()

    def inject_fault(request):
        # The first listing, and the first and third read of one file: its footer and its rows.
        if request.method == "GET" and (request.query or request.path.endswith(LAST_FILE_NAME)):
            request_counts[request.path] += 1
            return fault if request_counts[request.path] in (1, 3) else None
        return None

    proxy.fault = inject_fault
    data = bigglm.dataset(s3.upload(parts), storage_options=proxy.storage_options)
    assert_same_bits(fit_with_hook(data), local_fit)
    assert sum(request.fault == fault for request in proxy.requests) >= 3


def test_persistent_throttling_raises_storage_error(s3, proxy, parts):
    proxy.fault = lambda request: "throttle" if request.path.endswith(LAST_FILE_NAME) else None
    # Disable botocore's retries, which multiply those of s3fs, to fail sooner.
    options = {**proxy.storage_options, "config_kwargs": {"retries": {"max_attempts": 0}}}
    with pytest.raises(bigglm.StorageError, match=LAST_FILE_NAME):
        fit_with_hook(bigglm.dataset(s3.upload(parts), storage_options=options))


def test_listing_of_over_1000_keys_is_paged(s3, proxy, portfolio, tmp_path):
    # In S3's order the markers fill the first page between the two data files.
    write_parts(tmp_path, portfolio.head(8000), 2)
    (tmp_path / "part-000.parquet").rename(tmp_path / "A.parquet")
    for number in range(1005):
        (tmp_path / f"_committed_{number}").touch()
    model = fit_with_hook(
        bigglm.dataset(s3.upload(tmp_path), storage_options=proxy.storage_options)
    )
    assert model.nobs == 8000
    assert any("continuation-token" in request.query for request in proxy.requests)


@pytest.mark.skipif(not has_seaweedfs(), reason="moto accepts any credentials")
@pytest.mark.parametrize("overrides", [{"secret": "mistyped-secret-41d8"}, {"key": "unknown-key"}])
def test_wrong_credentials_raise_usage_error(s3, parts, overrides):
    url, options = s3.upload(parts), s3.storage_options | overrides
    with pytest.raises(bigglm.UsageError, match="credentials") as caught:
        fit_with_hook(bigglm.dataset(url, storage_options=options))
    assert options["secret"] not in "".join(traceback.format_exception(caught.value))


def test_secret_is_absent_from_all_outputs(s3, shared_cluster, parts, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG, logger="bigglm")
    client, url, model_path = shared_cluster.client, s3.upload(parts), tmp_path / "model.bigglm"
    data = bigglm.dataset(url, storage_options=s3.storage_options)
    model = fit_with_hook(data, client=client)
    model.save(str(model_path))
    with pytest.raises(bigglm.BigGLMError) as caught:  # a task fails, so a worker logs it
        fit_with_hook(
            data, ProgressTrigger("profile", lambda: s3.fs.rm_file(url + LAST_FILE_NAME)), client
        )
    tasks = client.run_on_scheduler(
        lambda dask_scheduler: [str(step[0]) for step in dask_scheduler.transition_log]
    )
    assert tasks
    outputs = {
        "dataset": repr(data),
        "summary": str(model.summary()),
        "pickle": pickle.dumps(model),
        "model file": model_path.read_bytes(),
        "error": traceback.format_exception(caught.value),
        "task names": tasks,
        "cluster log": shared_cluster.log.read_text(),
        "driver log": (caplog.text, capfd.readouterr()),
    }
    if zipfile.is_zipfile(model_path):
        with zipfile.ZipFile(model_path) as archive:
            outputs["model file members"] = [archive.read(name) for name in archive.namelist()]
    assert [name for name, text in outputs.items() if SECRET in str(text)] == []


@pytest.mark.parametrize(
    ("address", "options"),
    [
        (f"https://{SECRET}@127.0.0.1/a.parquet", {}),
        (f"ftp://user:{SECRET}@127.0.0.1/a.parquet", {}),
        (f"https://127.0.0.1/a.parquet?signature={SECRET}", {}),
        ("https://127.0.0.1/a.parquet", {"headers": {"Authorization": SECRET}}),
    ],
)
def test_storage_errors_are_redacted(address, options):
    location = Location.from_path(address, options)
    with (
        pytest.raises(bigglm.StorageError, match=r"a\.parquet") as caught,
        location.translate_errors("read"),
    ):
        raise OSError(f"no answer from {address} with {options}")
    assert SECRET not in str(caught.value)


# Files that change during a fit


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_file_changed_between_passes_is_detected(copy, change, client):
    actions = {
        "replaced": lambda: shutil.copyfile(copy / "part-000.parquet", copy / LAST_FILE_NAME),
        "deleted": (copy / LAST_FILE_NAME).unlink,
    }
    with pytest.raises(bigglm.BigGLMError, match=LAST_FILE_NAME):
        fit_with_hook(str(copy), ProgressTrigger("pass 2", actions[change]), client, memory="1MB")


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_object_changed_after_listing_is_detected(s3, parts, change):
    url = s3.upload(parts)
    # The size and layout are the same, so only the ETag differs.
    replacement = (
        (parts / LAST_FILE_NAME).read_bytes().replace(b"parquet-cpp-arrow", b"parquet-cpp-other")
    )
    actions = {
        "replaced": lambda: s3.fs.pipe_file(url + LAST_FILE_NAME, replacement),
        "deleted": lambda: s3.fs.rm_file(url + LAST_FILE_NAME),
    }
    with pytest.raises(bigglm.BigGLMError, match=LAST_FILE_NAME):
        fit_with_hook(url, ProgressTrigger("profile", actions[change]))


def test_file_added_during_fit_is_ignored(copy, local_fit):
    trigger = ProgressTrigger(
        "pass 1", lambda: make_policies(5000, seed=2).to_parquet(copy / "part-008.parquet")
    )
    assert_same_bits(fit_with_hook(str(copy), trigger, memory="1MB"), local_fit)
