"""Seeded synthetic data, Parquet writers, and assertions that compare fits."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

FORMULA = "claims ~ region + fuel + bs(age, df=5) + log(power) + offset(log(exposure))"
REGIONS = {"centre": 0.0, "east": 0.15, "north": -0.2, "south": 0.3, "west": -0.1}


def make_policies(row_count, seed=0):
    """Return motor policies with Poisson claim counts."""
    rng = np.random.default_rng(seed)
    region = rng.choice(len(REGIONS), size=row_count, p=[0.35, 0.25, 0.2, 0.15, 0.05])
    diesel = rng.random(row_count) < 0.45
    age = rng.integers(18, 86, size=row_count)
    power = rng.lognormal(4.4, 0.3, size=row_count)
    exposure = rng.uniform(0.05, 1.0, size=row_count)
    eta = -3.0 + 0.4 * np.log(power) + 0.0006 * (age - 52) ** 2 + 0.12 * diesel
    eta += np.array(list(REGIONS.values()))[region]
    return pd.DataFrame(
        {
            "claims": rng.poisson(exposure * np.exp(eta)),
            "exposure": exposure,
            "age": age,
            "power": power,
            "region": np.array(list(REGIONS))[region],
            "fuel": np.where(diesel, "diesel", "gasoline"),
        }
    )


def write_parts(directory, frame, files=1, row_group_size=None):
    """Split the rows, in order, over `part-000.parquet` and so on; return the directory."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pandas(frame, preserve_index=False)
    boundaries = [len(frame) * index // files for index in range(files + 1)]
    for index in range(files):
        rows = table.slice(boundaries[index], boundaries[index + 1] - boundaries[index])
        pq.write_table(rows, directory / f"part-{index:03d}.parquet", row_group_size=row_group_size)
    return directory


def assert_same_bits(model, expected):
    assert list(model.coef.index) == list(expected.coef.index)
    np.testing.assert_array_equal(model.coef, expected.coef)
    np.testing.assert_array_equal(model.std_error, expected.std_error)
    for name in ("nobs", "deviance", "null_deviance"):
        assert getattr(model, name) == getattr(expected, name), name


def assert_same_fit(model, expected):
    """Assert the documented tolerances between fits of the same rows in different layouts."""
    assert list(model.coef.index) == list(expected.coef.index)
    assert model.nobs == expected.nobs
    np.testing.assert_array_less(abs(model.coef - expected.coef) / expected.std_error, 2e-6)
    np.testing.assert_allclose(model.std_error, expected.std_error, rtol=2e-5)
    np.testing.assert_allclose(model.deviance, expected.deviance, rtol=2e-9)


def make_responses(row_count, seed=0, levels=4):
    """Return terms x, z and g, weights w and f, an offset o, and a response for each family."""
    rng = np.random.default_rng(seed)
    x, z, level = (
        rng.normal(size=row_count),
        rng.normal(5, 2, row_count),
        rng.integers(levels, size=row_count),
    )
    eta = 0.5 * x - 0.1 * (z - 5) + 0.3 * np.sin(level)
    mu, utilities = np.exp(eta), np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(row_count, 3))
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": np.char.add("g", np.char.zfill(level.astype(str), 3)),
            "w": rng.uniform(0.3, 3, row_count),
            "f": rng.integers(1, 4, row_count),
            "o": rng.normal(0, 0.3, row_count),
            "y": eta + rng.normal(size=row_count),
            "hit": (eta + rng.logistic(size=row_count) > 0) * 1,
            "count": rng.poisson(mu * rng.gamma(2, 0.5, row_count)),
            "loss": rng.gamma(rng.poisson(np.sqrt(mu)), np.sqrt(mu)),
            "kind": utilities.argmax(axis=1),
            "grade": np.digitize(eta + rng.logistic(size=row_count), [-1, 0, 1.5]),
        }
    )


def build_design_matrix(frame):
    """Return the design matrix of `x + z + g`."""
    levels = pd.get_dummies(frame.g, drop_first=True)
    return np.column_stack([np.ones(len(frame)), frame.x, frame.z, levels]).astype(float)
