"""Validation of the job file, and its error messages."""

import inspect

import pytest
from nightly import get_date

import bigglm
from bigglm.jobs.config import DataTable, ModelTable, read_job

JOB = '[data]\npath = "in"\n[output]\npath = "out"\n[model]\nformula = "y ~ x"\n'


def write_and_read_job(tmp_path, text):
    (tmp_path / "job.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_job(str(tmp_path / "job.toml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + 'famly = "poisson"', "Unknown key model.famly. Did you mean 'family'?"),
        (JOB + "[gate]", "Unknown key gate. Did you mean 'gates'?"),
        (JOB + "min_rows = 5", "Did you mean gates.min_rows?"),
        (JOB + '[data.window]\ncolumn = "d"\nday = 5', "data.window.day. Did you mean 'days'?"),
        (JOB + '[data.window]\ncolumn = "d"\ndays = 0', "data.window.days: .* greater than or"),
        (JOB.replace("formula", "# formula"), "model.formula is missing"),
        (JOB.replace('"in"', "[]"), "data.path: .* at least 1"),
        ("gates = 5\n" + JOB, "gates must be a table"),
        (JOB + '[gates]\nmin_rows = "5"', "gates.min_rows: .* integer"),
        (JOB + "[gates]\nmax_drift = nan", "gates.max_drift: .* finite"),
        (JOB + "[gates]\nmax_dropped = 5", "gates.max_dropped: .* less than or equal to 1"),
        (JOB + '[gates]\ndate_column = "d"', "only max_age_days"),
        (JOB + '[gates.holdout]\nwhere = "x > 1"', "Set max_deviance_increase"),
        (JOB + '[gates.holdout]\nwhere = "x) | (y"\nmax_ae_error = 1', "gates.holdout.where: "),
        (JOB + '[control]\nmemory = "lots"', "control: memory must be a size"),
        (JOB + "family = poisson", r"not valid TOML: .*line 7"),
        (b"PAR1\xff\xfe", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 2_000_000, "over 1 MB"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else None,
)
def test_invalid_job_file_error_names_the_key(tmp_path, text, message):
    with pytest.raises(bigglm.UsageError, match=message) as raised:
        write_and_read_job(tmp_path, text)
    assert "job.toml" in str(raised.value)


def test_error_messages_omit_values(tmp_path):
    for keys in ('storage_options = "hunter2"', 'storage_option = { secret = "hunter2" }'):
        with pytest.raises(bigglm.UsageError, match="storage_option") as raised:
            write_and_read_job(tmp_path, JOB.replace("[output]", f"{keys}\n[output]"))
        assert "hunter2" not in str(raised.value)


def test_paths_are_relative_to_the_file(tmp_path):
    job = write_and_read_job(
        tmp_path, JOB.replace('"in"', '["../in/*.csv", "/data", "s3://lake/in"]')
    )
    locations = [str(location) for location in job.data.build_dataset(get_date(1)).locations]
    assert locations == [f"{tmp_path.parent}/in/*.csv", "/data", "s3://lake/in"]
    assert str(job.output_location) == f"{tmp_path}/out"


def test_tables_accept_every_api_argument():
    def get_argument_names(function):
        return set(inspect.signature(function).parameters) - {"data", "client", "control"}

    assert set(ModelTable.model_fields) == get_argument_names(bigglm.fit)
    assert set(DataTable.model_fields) == get_argument_names(bigglm.dataset) | {"path"}
