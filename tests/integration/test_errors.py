"""Each invalid input raises one `BigGLMError` that names the cause, location and remedy."""

import pickle
import time

import numpy as np
import pandas as pd
import pytest
from synthetic import make_policies, write_parts

import bigglm
from bigglm import DataError, FormulaError, UsageError
from bigglm.core.control import format_size

DATA = make_policies(300)


@pytest.fixture(scope="module")
def model():
    return bigglm.fit("claims ~ region + age", DATA, family="poisson")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("claims", "has no '~'"),
        ("claims ~ age +", "ends too soon"),
        ("claims ~ age power", r"claims ~ age power\n {15}\^"),
        ("claims ~ \udcff", "UTF-8"),
        (DATA, "before the data"),
        ("claims ~ claims", "both sides"),
        ("claims ~ 2 * age", r"inside I\(\)"),
        ("claims ~ age^0.5", r"I\(x\^0.5\)"),
        ("claims ~ (age | claims)", "must be an intercept"),
        ("claims ~ age:offset(power)", "Add offsets with"),
        ("claims ~ . - agee", "Did you mean 'age'"),
        ("claims ~ lg(age)", "Did you mean 'log'"),
        ("claims ~ __import__('os')", "Unknown function"),
        ("claims ~ bs(age, dof=5)", "options are: df, knots"),
        ("claims ~ bs(age, df=5, df=6)", "given twice"),
        ("claims ~ bs(age, df=power)", "power must be a constant"),
        ("claims ~ bs(age, knots=5)", "knots between 18 and 85"),
        ("claims ~ scale(region)", r"scale\(region\) needs numbers"),
        ("claims ~ scale(age, scale=Inf)", "finite number"),
        ("claims ~ poly(age * 1e200, 2)", "overflow"),
        ("claims ~ poly(age, TRUE)", "whole number"),
        ("claims ~ cut(age, c(3, 3))", "two or more different breaks"),
        ("claims ~ cut(age, c(0, 0/0, 99))", "0/0 must be a constant"),
        ("claims ~ cut(age, c(0, 99), right='no')", "TRUE or FALSE"),
        ("claims ~ C(region, ref='nort')", "Did you mean 'north'"),
        ("claims ~ I(C(region, ref='north'))", "no effect"),
        ("claims ~ I(region == 1)", "compares text with a number"),
        ("claims ~ year(age)", "needs a date"),
        ("claims ~ I(1 / 0)", "no finite value"),
        ("cbind(claims, age) ~ 1", "family='binomial'"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_invalid_formula_is_rejected(formula, message):
    with pytest.raises(FormulaError, match=message):
        bigglm.fit(formula, DATA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "poison"}, "Did you mean 'poisson'"),
        ({"family": "tweedie(0.5)"}, "from 1 to 4"),
        ({"family": bigglm.Poisson}, r"Poisson\(...\)"),
        ({"link": "logt"}, "Did you mean 'log"),
        ({"family": "poisson", "link": "logit"}, "does not suit"),
        ({"missing": "omit"}, "drop, error"),
        ({"weights": "exposur"}, "Did you mean 'exposure'"),
        ({"weights": DATA.exposure}, "give its name"),
        ({"weights": "region"}, "The weight region needs numbers"),
        ({"weights": "scale(age)"}, "cannot choose or weigh"),
        ({"offset": "fuel"}, "The offset fuel needs numbers"),
        ({"where": "age = 30"}, "written with =="),
        ({"where": "20 < age < 30"}, "written with =="),
        ({"control": {"threads": 2}}, "bigglm.Control"),
        ({"client": 3}, "distributed.Client"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        bigglm.fit("claims ~ scale(age)", DATA, **options)


@pytest.mark.parametrize(
    "setting",
    [{"memory": "lots"}, {"memory": 0}, {"threads": 0}, {"tolerance": 0}, {"progress": "no"}],
)
def test_invalid_control_is_rejected(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        bigglm.Control(**setting)


def test_memory_sizes_are_parsed_and_formatted():
    sizes = [bigglm.Control(memory=size).memory_bytes for size in ("4GB", "1.5 MiB", 1000)]
    assert sizes == [4 * 10**9, 3 * 2**19, 1000]
    assert [format_size(size) for size in (999_900, 2.5e9, 3e15)] == ["1 MB", "2.5 GB", "3,000 TB"]


def test_invalid_path_or_column_is_rejected(tmp_path):
    for path in (tmp_path / "absent", tmp_path / "*.parquet", tmp_path):
        with pytest.raises(UsageError, match=tmp_path.name):
            bigglm.fit("claims ~ age", path)
    with pytest.raises(UsageError, match=r"'Age'.*Did you mean 'age'"):
        bigglm.fit("claims ~ Age", write_parts(tmp_path, DATA))
    with pytest.raises(UsageError, match=r"absent.*Check the path"):
        bigglm.load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("value", "formula", "options", "message"),
    [
        (-1, "v ~ age", {"family": "poisson"}, "v >= 0"),
        (0, "v ~ age", {"family": "gamma"}, "v > 0"),
        (2, "v ~ age", {"family": "binomial"}, "cbind"),
        (-1, "cbind(claims, v) ~ age", {"family": "binomial"}, "count must not be negative"),
        (np.inf, "v ~ age", {}, "v is infinite"),
        (np.inf, "claims ~ bs(v + age)", {}, "v = inf"),
        (0, "claims ~ offset(log(v))", {}, "v = 0"),
        (5, "claims ~ cut(v, c(0, 2))", {}, "outside the breaks"),
        (5, "claims ~ C(v, levels=c(1, 2))", {}, "not among the given levels"),
        (-1, "claims ~ age", {"weights": "v"}, "weight must not be negative"),
        (np.inf, "claims ~ scale(age)", {"freq_weights": "v"}, "v is infinite"),
        (np.nan, "claims ~ v", {"missing": "error"}, "'v' has missing values"),
    ],
)
def test_invalid_value_error_names_its_file(value, formula, options, message, tmp_path):
    data = DATA.assign(v=np.where(DATA.index == 150, value, 1.0))
    with pytest.raises(DataError, match=message) as caught:
        bigglm.fit(formula, write_parts(tmp_path, data, 3), **options)
    assert "part-001.parquet" in str(caught.value)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("fuel ~ age", {}, "family='binomial'"),
        ("region ~ age", {"family": "binomial"}, "two levels, but region has 5"),
        ("claims ~ age", {"where": "age > 200"}, "No rows are left"),
    ],
)
def test_incompatible_data_is_rejected(formula, options, message):
    with pytest.raises(DataError, match=message):
        bigglm.fit(formula, DATA, **options)


@pytest.mark.parametrize(
    ("call", "error_class", "message"),
    [
        (lambda model: model.table(95), UsageError, "between 0 and 1"),
        (lambda model: model.table("95%"), UsageError, "between 0 and 1"),
        (
            lambda model: model.cov_of(["region[nort]"]),
            UsageError,
            r"Did you mean 'region\[north\]'",
        ),
        (lambda model: model.cov_of(0), UsageError, "list of names"),
        (lambda model: model.cov_of(["age"] * 10_001), UsageError, "limit is 10,000"),
        (lambda model: model.predict(DATA, type="mean"), UsageError, "response, link"),
        (
            lambda model: model.predict(DATA, offset="log(exposure)"),
            UsageError,
            "offset must be True",
        ),
        (lambda model: model.predict(DATA, keep="age"), UsageError, "needs output="),
        (lambda model: model.predict(DATA[["age"]]), UsageError, "no column 'region'"),
        (lambda model: model.predict(DATA.assign(age="old")), DataError, "age holds text"),
        (lambda model: model.predict(DATA.assign(region=1)), DataError, "region holds numbers"),
        (
            lambda model: model.predict(DATA.assign(age=pd.Timestamp(0))),
            DataError,
            "age holds dates",
        ),
        (lambda model: model.predict(DATA.assign(age=np.inf)), DataError, "age is infinite"),
        (lambda model: model.evaluate(DATA[:0]), DataError, "No rows"),
    ],
)
def test_invalid_method_call_is_rejected(model, call, error_class, message):
    with pytest.raises(error_class, match=message):
        call(model)


def test_evaluate_rejects_numbers_for_a_text_response():
    with pytest.raises(DataError, match="fuel holds numbers"):
        bigglm.fit("fuel ~ age", DATA, family="binomial").evaluate(DATA.assign(fuel=1))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("C(id)", r"C\(id\) has 60,000 levels.*limit.*ID, remove it"),
        ("C(a) * C(b)", r"C\(a\):C\(b\); the limit is 4,000,000.*min_count"),
        ("C(a):C(b):C(id %% 9000)", r"limit is 4,000,000.*min_count"),
        ("C(a) + C(b)", r"C\(b\).*limit for all the other terms together is 10,000.*min_count"),
        ("C(a, contrast='sum')", r"limit.*10,000.*min_count"),
        ("C(a):id", r"limit.*10,000.*min_count"),
    ],
)
def test_oversized_model_is_rejected_quickly(model, terms, message):
    ids = np.arange(60_000)
    data = pd.DataFrame({"y": ids % 7, "id": ids, "a": ids % 15_000, "b": ids % 12_001})
    started = time.process_time()
    with pytest.raises(DataError, match=message):
        bigglm.fit(f"y ~ {terms}", data, client=False)
    assert time.process_time() - started < 5


def test_pickled_convergence_error_has_the_last_iterate():
    with pytest.raises(bigglm.ConvergenceError, match="max_iterations") as caught:
        bigglm.fit("claims ~ age", DATA, family="poisson", control=bigglm.Control(max_iterations=1))
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == str(caught.value)
    assert list(error.coef.index) == ["Intercept", "age"]
