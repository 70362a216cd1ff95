"""A data lake with a job file, for the tests of `bigglm run`."""

import datetime
import json
from pathlib import Path

import numpy as np
from synthetic import FORMULA, make_policies

import bigglm
from bigglm.jobs.config import read_job
from bigglm.jobs.runner import run_job
from bigglm.jobs.versions import list_versions, promote_version
from bigglm.persistence.version_store import VersionStore


def get_date(day):
    return datetime.date(2025, 3, 1) + datetime.timedelta(day - 1)


def make_daily_rows(day, row_count=3000):
    """Return the policies written on one day."""
    ids = day * 10**7 + np.arange(row_count)
    return make_policies(row_count, seed=day).assign(id=ids, written=get_date(day))


def format_toml(value):
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{json.dumps(key)} = {format_toml(item)}" for key, item in value.items())
            + "}"
        )
    return json.dumps(value).replace("Infinity", "inf")


class Lake:
    """Three days of policies in `root`/policies, and a job file in `root`."""

    def __init__(self, root):
        self.root, self.job = Path(root), str(Path(root) / "job.toml")
        self.data, self.output = self.root / "policies", self.root / "models"
        self.data.mkdir(parents=True)
        self.tables = {
            "data": {"path": "policies"},
            "model": {"formula": FORMULA, "family": "poisson"},
            "output": {"path": "models"},
            "gates": {},
        }
        self.update_job()
        for day in (1, 2, 3):
            self.add_day(day)

    def add_day(self, day, frame=None):
        frame = make_daily_rows(day) if frame is None else frame
        frame.to_parquet(self.data / f"day-{day}.parquet", index=False)

    def update_job(self, **tables):
        for name, keys in tables.items():
            self.tables.setdefault(name, {}).update(keys)
        Path(self.job).write_text(
            "".join(f"{key} = {format_toml(item)}\n" for key, item in self.tables.items())
        )

    def run_job(self, day, expected_status="published", **options):
        outcome = run_job(read_job(self.job), get_date(day), **options)
        assert outcome.status == expected_status, outcome
        return outcome

    @property
    def store(self):
        return VersionStore(read_job(self.job).output_location)

    def load_live_model(self):
        return bigglm.load(self.store.root.address)

    def read_record(self, version):
        return json.loads((self.output / "versions" / version / "record.json").read_text())

    def get_statuses(self):
        return [version.status for version in list_versions(self.store)]

    def promote_version(self, version):
        return promote_version(self.store, version)

    def read_files(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}


def get_gate_result(outcome, name):
    (gate,) = (gate for gate in outcome.gates if gate.gate == name)
    return gate


def get_failed_gates(outcome):
    return [gate.gate for gate in outcome.gates if gate.result == "failed"]
