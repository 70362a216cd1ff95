"""Fitting from, and writing to, a real S3 server."""

import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from synthetic import FORMULA, assert_same_bits, write_parts

import bigglm

pytestmark = pytest.mark.usefixtures("hang_guard")


def test_fit_from_s3_equals_the_local_fit(s3, client, parts, local_fit):
    data = bigglm.dataset(s3.upload(parts), storage_options=s3.storage_options)
    assert_same_bits(bigglm.fit(FORMULA, data, family="poisson", client=client), local_fit)


def test_command_line_fits_from_s3_on_a_cluster(s3, cluster, parts, local_fit):
    model_url = f"{s3.url}/frequency.bigglm"
    command = [sys.executable, "-m", "bigglm", "fit", FORMULA, s3.upload(parts)]
    command += ["--family", "poisson", "--scheduler", cluster.scheduler.address, "-o", model_url]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert "region[north]" in process.stdout
    assert_same_bits(bigglm.load(model_url), local_fit)


def test_glob_selects_objects(s3, parts):
    remote = bigglm.fit(FORMULA, s3.upload(parts) + "part-00[01].parquet", family="poisson")
    local = bigglm.fit(FORMULA, str(parts / "part-00[01].parquet"), family="poisson")
    assert remote.nobs == 140_000
    assert_same_bits(remote, local)


def test_missing_prefix_is_named(s3):
    with pytest.raises(bigglm.BigGLMError, match="nothing-here"):
        bigglm.fit(FORMULA, f"{s3.url}/nothing-here/", family="poisson")


def find_required_bytes(path, unused_column):
    """Return a mask of the file's bytes that belong to any column except `unused_column`."""
    metadata, is_required = pq.read_metadata(path), np.zeros(path.stat().st_size, dtype=bool)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            is_required[start : start + chunk.total_compressed_size] = (
                chunk.path_in_schema != unused_column
            )
    return is_required


@pytest.mark.parametrize("memory", ["1GB", "1MB"])
def test_each_required_byte_is_fetched_once(s3, proxy, client, portfolio, tmp_path, memory):
    # The unused column is last, so an oversized footer read overlaps no required bytes.
    frame = portfolio.head(280_000).assign(unused=np.random.default_rng(0).random(280_000))
    directory = write_parts(tmp_path, frame, 4, 35_000)
    data = bigglm.dataset(s3.upload(directory), storage_options=proxy.storage_options)
    control = bigglm.Control(memory=memory)
    model = bigglm.fit(FORMULA, data, family="poisson", client=client, control=control)
    assert model.passes > 2
    for path in directory.iterdir():
        is_required = find_required_bytes(path, "unused")
        fetch_counts = np.zeros(is_required.size, dtype=int)
        for span in proxy.get_served_ranges(path.name):
            fetch_counts[span.start : span.stop] += 1
        assert np.unique(fetch_counts[is_required]).tolist() == [1], path.name
        assert (fetch_counts[~is_required] > 0).mean() < 0.5, "the unused column was fetched"


def test_pruned_hive_directory_is_not_read(s3, proxy, portfolio, tmp_path):
    write_parts(tmp_path / "year=2023", portfolio.head(5000))
    write_parts(tmp_path / "year=2024", portfolio.tail(6000))
    data = bigglm.dataset(s3.upload(tmp_path), storage_options=proxy.storage_options)
    assert bigglm.fit(FORMULA, data, family="poisson", where="year >= 2024").nobs == 6000
    assert proxy.get_served_ranges("year=2024/part-000.parquet")
    assert not proxy.get_served_ranges("year=2023/part-000.parquet")


def test_predictions_are_written_from_s3_to_s3(s3, client, parts, portfolio, local_fit):
    local_fit.predict(s3.upload(parts), output=f"{s3.url}/scores/", client=client)
    scores = pq.read_table(f"{s3.prefix}/scores", filesystem=s3.fs)
    np.testing.assert_allclose(scores["prediction"], local_fit.predict(portfolio), rtol=1e-12)
    assert s3.fs.exists(f"{s3.prefix}/scores/_SUCCESS")
    directories = {key.split("/")[2] for key in s3.fs.find(s3.prefix)}
    assert directories == {"policies", "scores"}, "staged objects were left behind"
