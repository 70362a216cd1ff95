"""What job runs publish: sequentially, after a kill, and concurrently."""

import csv
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from documentation import extract_code_blocks, run_python
from nightly import Lake, get_date, get_failed_gates, make_daily_rows
from paths import ROOT
from servers import KEY, SECRET
from synthetic import FORMULA, assert_same_bits, assert_same_fit

import bigglm
from bigglm import cli
from bigglm.jobs.config import GatesTable, HoldoutTable, read_job
from bigglm.jobs.runner import run_job
from bigglm.persistence.version_store import VersionStore


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path / "lake")


def fail_on_read(stage, done, total):
    pytest.fail(f"rows were read for the {stage}")


def create_progress_hook(action, times=1):
    """Return a progress callback that calls `action` when a pass completes."""
    remaining = [times]

    def on_progress(stage, done, total):
        if remaining[0] and done == total:
            remaining[0] -= 1
            action()

    return on_progress


def test_version_contains_model_coefficients_and_record(lake):
    first = lake.run_job(3)
    assert_same_bits(
        lake.load_live_model(), bigglm.fit(FORMULA, lake.data, family="poisson", client=False)
    )
    before = lake.read_files()
    lake.add_day(
        4, make_daily_rows(4).assign(power=lambda frame: frame.power.mask(frame.index < 7))
    )
    second = lake.run_job(4)
    assert before.items() <= lake.read_files().items()
    record, model = lake.read_record(second.version), lake.load_live_model()
    assert (record["method"], record["previous"]) == ("refit", first.version)
    assert record["rows"] == {"fitted": 11_993, "dropped": 7, "dropped_by_column": {"power": 7}}
    assert [file["path"] for file in record["inputs"]] == sorted(map(str, lake.data.iterdir()))
    assert record["changes"]["new_files"] == [f"{lake.data}/day-4.parquet"]
    assert record["libraries"]["numpy"] == np.__version__
    assert set(record["seconds"]) == {"fit", "gates"}
    version = lake.output / "versions" / second.version
    table = csv.DictReader((version / "coefficients.csv").read_text().splitlines())
    assert {row["term"]: float(row["estimate"]) for row in table} == model.coef.to_dict()
    assert bigglm.load(lake.output / "versions" / first.version).nobs == 9000
    assert lake.get_statuses() == ["retired", "live"]


def test_unchanged_run_reads_and_writes_nothing(lake):
    first, before = lake.run_job(3), lake.read_files()
    for day in (3, 4):
        assert lake.run_job(day, "unchanged", progress=fail_on_read).live == first.version
    assert lake.read_files() == before


def test_gated_version_is_reused_until_the_job_changes(lake):
    lake.update_job(gates={"min_rows": 10_000})
    first = lake.run_job(3, "gated")
    assert lake.run_job(3, "gated", progress=fail_on_read) == first
    with pytest.raises(bigglm.UsageError, match="has gone live"):
        lake.load_live_model()
    lake.update_job(gates={"min_rows": 9000})
    lake.run_job(3)
    assert lake.get_statuses() == ["gated", "live"]


def test_dry_run_evaluates_gates_and_writes_nothing(lake):
    assert lake.run_job(3, dry_run=True).version is None
    assert not lake.output.exists()
    lake.run_job(3)
    lake.add_day(4, make_daily_rows(4).assign(age=np.nan))
    before = lake.read_files()

    def assert_files_unchanged(*progress):
        assert lake.read_files() == before

    assert get_failed_gates(lake.run_job(4, "gated", dry_run=True, progress=assert_files_unchanged))
    assert_files_unchanged()


def test_changed_model_or_relearn_starts_a_new_fit(lake):
    lake.update_job(gates={"max_drift": 0.0})
    lake.run_job(3)
    lake.add_day(4, make_daily_rows(4).assign(age=lambda frame: frame.age // 2 + 10))
    for formula, relearn in ((FORMULA, True), ("claims ~ ns(age, df=3)", False)):
        lake.update_job(model={"formula": formula})
        assert lake.read_record(lake.run_job(4, relearn=relearn).version)["method"] == "fit"
        assert_same_bits(lake.load_live_model(), bigglm.fit(formula, lake.data, family="poisson"))
    lake.update_job(model={"missing": "drop"})
    lake.run_job(4, "unchanged")


def test_window_advances_and_backfill_is_not_published(lake):
    formula = "claims ~ region + log(power)"
    lake.update_job(
        model={"formula": formula}, data={"window": {"column": "written", "days": 2, "lag": 1}}
    )

    def assert_window_fit(version, first, last):
        model = bigglm.load(lake.output / "versions" / version)
        rows = pd.concat(map(make_daily_rows, range(max(first, 1), last + 1)))
        assert_same_fit(model, bigglm.fit(formula, rows, family="poisson"))
        dates = {"column": "written", "first": str(get_date(first)), "last": str(get_date(last))}
        assert lake.read_record(version)["window"] == dates
        assert str(model.window.last) == dates["last"]

    assert_window_fit(lake.run_job(3).version, 1, 2)
    assert_window_fit((newest := lake.run_job(4)).version, 2, 3)
    assert_window_fit((backfill := lake.run_job(2, "superseded")).version, 0, 1)
    assert backfill.live == newest.version
    assert lake.get_statuses() == ["unpublished", "retired", "live"]


def test_kill_at_any_write_leaves_a_valid_model_and_next_run_completes(lake, monkeypatch):
    lake.run_job(3)
    lake.add_day(4)
    states = {}

    def wrap_with_snapshot(call):
        def snapshot_and_call(*arguments, **options):
            files = {
                path: content
                for path, content in lake.read_files().items()
                if lake.output in path.parents
            }
            states[frozenset(files)] = files
            return call(*arguments, **options)

        return snapshot_and_call

    # A kill leaves the directory in its current state, including temporary files.
    with monkeypatch.context() as patch:
        for call in ("fsync", "link", "replace", "unlink"):
            patch.setattr(os, call, wrap_with_snapshot(getattr(os, call)))
        lake.run_job(4)
    expected, observed_states = lake.load_live_model(), set()
    for files in states.values():
        shutil.rmtree(lake.output)
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        observed_states.add((lake.load_live_model().nobs, *lake.get_statuses()))
        lake.run_job(4, "unchanged" if lake.load_live_model().nobs == 12_000 else "published")
        assert_same_fit(lake.load_live_model(), expected)
        assert lake.get_statuses() == ["retired", "live"]
    assert observed_states == {
        (9000, "live"),
        (9000, "live", "unpublished"),
        (12_000, "retired", "live"),
    }


@pytest.mark.parametrize(("other", "status"), [(4, "unchanged"), (5, "superseded")])
def test_a_slow_run_does_not_publish_older_data_over_newer(lake, other, status):
    lake.run_job(3)
    lake.add_day(4)
    lake.run_job(
        4, status, progress=create_progress_hook(lambda: (lake.add_day(5), lake.run_job(other)))
    )
    assert lake.load_live_model().nobs == 15_000
    assert lake.get_statuses() == ["retired", "unpublished", "live"]


def test_a_file_that_arrives_during_a_run_waits_for_the_next(lake):
    lake.update_job(gates={"holdout": {"where": "id %% 2 == 0", "max_ae_error": 1}})
    outcome = lake.run_job(4, progress=create_progress_hook(lambda: lake.add_day(4)))
    assert "on 4,500 rows" in outcome.gates[-1].message
    lake.run_job(4)
    assert lake.load_live_model().nobs == 6000


def test_file_replaced_during_a_run_raises_a_retryable_error(lake):
    with pytest.raises(bigglm.StorageError, match="replaced"):
        lake.run_job(
            3, progress=create_progress_hook(lambda: lake.add_day(2, make_daily_rows(2, 2000)))
        )
    lake.run_job(3)
    assert (lake.load_live_model().nobs, lake.get_statuses()) == (8000, ["live"])


def test_concurrent_runs_publish_monotonically_more_data(lake):
    def add_and_run(day):
        make_daily_rows(day).to_parquet(lake.root / f"{day}.parquet")
        os.rename(lake.root / f"{day}.parquet", lake.data / f"{day}.parquet")
        return run_job(read_job(lake.job), get_date(9)).status

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(add_and_run, range(4, 9))) <= {"published", "unchanged"}
    history = [
        lake.read_record(lake.store.get_live_version(sequence))
        for sequence in lake.store.list_update_numbers()
    ]
    for old, new in itertools.pairwise(history):
        assert new["previous"] == old["version"]
        assert new["rows"]["fitted"] > old["rows"]["fitted"]
    assert lake.load_live_model().nobs == 24_000


def run_before_pointer_update(monkeypatch, action):
    advance = VersionStore.advance_pointer

    def advance_after_action(*arguments):
        monkeypatch.setattr(VersionStore, "advance_pointer", advance)
        action()
        return advance(*arguments)

    monkeypatch.setattr(VersionStore, "advance_pointer", advance_after_action)


@pytest.mark.parametrize(("limit", "status"), [(0.5, "published"), (0.01, "gated")])
def test_gates_compare_with_the_model_being_replaced(lake, monkeypatch, limit, status):
    lake.update_job(gates={"max_dropped_increase": limit})
    lake.add_day(3, make_daily_rows(3).assign(age=np.nan))
    lake.run_job(3)
    lake.add_day(4)
    others = []

    def run_concurrent_job():
        """Drops no rows, so the slow run's dropped fraction is an increase over it."""
        lake.update_job(model={"where": "!is.na(age)"})
        others.append(lake.run_job(4))

    run_before_pointer_update(monkeypatch, run_concurrent_job)
    outcome = lake.run_job(4, status)
    assert lake.read_record(outcome.version)["previous"] == others[0].version
    assert get_failed_gates(outcome) == ["max_dropped_increase"] * (status == "gated")


def test_rollback_persists_through_a_concurrent_run_and_a_rerun(lake, monkeypatch):
    good = lake.run_job(3)
    lake.add_day(4)
    lake.run_job(4)
    lake.promote_version(good.version)
    assert "rolled back" in lake.run_job(5, "unchanged", progress=fail_on_read).reason
    lake.add_day(5)
    lake.run_job(5)
    lake.add_day(6)
    run_before_pointer_update(monkeypatch, lambda: lake.promote_version(good.version))
    assert lake.run_job(6, "superseded").live == good.version
    assert lake.load_live_model().nobs == 9000
    assert lake.read_record(lake.run_job(6).version)["previous"] == good.version


def test_promoting_a_gated_version_is_not_a_rollback(lake):
    lake.run_job(3)
    lake.add_day(4, make_daily_rows(4).assign(age=np.nan))
    lake.promote_version(lake.run_job(4, "gated").version)
    lake.run_job(4, "unchanged")
    (lake.data / "day-4.parquet").unlink()
    lake.run_job(5)
    assert lake.load_live_model().n_dropped == 0


def test_promote_takes_precedence_and_old_versions_may_be_deleted(lake, monkeypatch):
    good = lake.run_job(3)
    lake.add_day(4)
    run_before_pointer_update(monkeypatch, lambda: lake.run_job(4))
    lake.promote_version(good.version)
    assert lake.get_statuses() == ["live", "retired"]
    shutil.rmtree(*(lake.output / "versions").glob(f"{get_date(4)}*"))
    lake.add_day(5)
    lake.run_job(5)
    assert lake.get_statuses() == ["retired", "live"]


def test_promote_repairs_a_corrupt_pointer_and_rejects_a_corrupt_model(lake):
    first = lake.run_job(3)
    lake.add_day(4)
    second = lake.run_job(4)
    (lake.output / "latest" / "00000002.json").write_text("{")
    with pytest.raises(bigglm.DataError, match="bigglm promote"):
        lake.run_job(5)
    model = lake.output / "versions" / second.version / "model.bigglm"
    model.write_bytes(model.read_bytes()[:-200])
    with pytest.raises(bigglm.DataError, match=r"corrupt|damaged"):
        lake.promote_version(second.version)
    lake.promote_version(first.version)
    lake.run_job(5)
    assert lake.get_statuses()[-1] == "live"


@pytest.mark.parametrize("output", ["policies/models", "policies", "."])
def test_the_output_may_not_overlap_the_input(lake, output):
    lake.update_job(output={"path": output})
    before = lake.read_files()
    with pytest.raises(bigglm.UsageError, match="overlaps"):
        lake.run_job(3)
    assert lake.read_files() == before


def test_no_secret_is_written(lake, s3):
    options = {"storage_options": s3.storage_options}
    lake.update_job(data={"path": s3.upload(lake.data), **options})
    lake.update_job(output={"path": f"{s3.url}/models", **options}, gates={"max_age_days": 1})
    assert run_job(read_job(lake.job)).status == "published"
    written = b"".join(map(s3.fs.cat_file, s3.fs.find(f"{s3.url}/models")))
    assert b"day-3.parquet" in written
    assert SECRET.encode() not in written and KEY.encode() not in written


def test_run_versions_and_promote_commands(lake, capsys, monkeypatch):
    def run_command(*arguments, code=0):
        returned, printed = cli.run(list(map(str, arguments))), capsys.readouterr()
        assert returned == code, printed.err
        return printed

    monkeypatch.chdir(lake.data)
    assert "no versions" in run_command("versions", lake.output, code=2).err
    first = json.loads(
        run_command("run", lake.job, "--as-of", get_date(3), "--json", "--threads", 1).out
    )
    assert (first["status"], first["live"]) == ("published", first["version"])
    lake.add_day(4, make_daily_rows(4).assign(age=np.nan))
    assert (
        "would be gated"
        in run_command("run", lake.job, "--as-of", get_date(4), "--dry-run", code=5).out
    )
    out, err = run_command("run", lake.job, "--as-of", get_date(4), "-q", code=5)
    assert out.endswith(f"Live: {first['version']}\n")
    assert "25.00% of the rows were dropped for a missing age" in err and "promote" in err
    rows = [line.split()[1:] for line in run_command("versions", lake.output).out.splitlines()[1:]]
    assert [row[:4] + row[5:] for row in rows] == [
        ["live", "fit", "9,000", "0.00%"],
        ["gated", "refit", "9,000", "25.00%", "max_dropped_increase"],
    ]
    assert "Several" in run_command("promote", lake.output, "2025", code=2).err
    assert "Did you mean" in run_command("promote", lake.output, first["version"] + "x", code=2).err
    run_command("promote", lake.output, get_date(4))
    listing = json.loads(run_command("versions", lake.output, "--json").out)
    assert [
        (version["status"], version["went_live"][0]["by"]) for version in listing["versions"]
    ] == [
        ("retired", "run"),
        ("live", "promote"),
    ]
    assert listing["live"] == listing["versions"][1]["version"]
    assert json.loads(run_command("summary", lake.output, "--json").out)["n_dropped"] == 3000
    assert "future" in run_command("run", lake.job, "--as-of", "2999-01-01", code=2).err
    run_command("run", lake.job, "--as-of", "yesterday", code=2)
    run_command("run", "absent.toml", code=2)
    lake.add_day(5, make_daily_rows(5).assign(claims=-1))
    assert "day-5" in run_command("run", lake.job, code=3).err
    lake.add_day(5)
    lake.update_job(control={"max_iterations": 1}, model={"link": "sqrt"})
    run_command("run", lake.job, code=4)
    assert len(lake.get_statuses()) == 2


def test_documented_job_runs_and_all_gates_are_documented(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs" / "how-to" / "nightly.md"
    monkeypatch.chdir(tmp_path)
    run_python(ROOT / "examples" / "make_data.py", "demo-data", "--rows", "60000", cwd=tmp_path)
    (tmp_path / "job.toml").write_text(*extract_code_blocks(page, "toml"))
    for line in "".join(extract_code_blocks(page, "console")).splitlines():
        assert cli.run(line.split()[2:]) == 0, capsys.readouterr().err
    assert len(pd.read_parquet("nightly-scores")) == 10_000
    reference_text = (ROOT / "docs" / "reference" / "job-file.md").read_text()
    for key in (*GatesTable.model_fields.keys() - {"holdout"}, *HoldoutTable.model_fields):
        assert f"{key}`" in reference_text
