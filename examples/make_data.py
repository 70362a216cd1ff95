"""Write a synthetic motor portfolio as Parquet, to DIRECTORY/policies/year=*/ and quotes/."""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

REGIONS = {"centre": 0.0, "east": 0.12, "north": -0.18, "south": 0.25, "west": -0.07}
YEARS = range(2021, 2026)


def make_policies(row_count: int, first_id: int, rng: np.random.Generator) -> pa.Table:
    region = rng.choice(len(REGIONS), row_count, p=[0.3, 0.25, 0.2, 0.15, 0.1])
    is_diesel = rng.random(row_count) < 0.4
    age = (18 + 70 * rng.beta(2, 2.6, row_count)).astype(np.int16)
    power = rng.lognormal(4.4, 0.3, row_count).round()
    exposure = np.minimum(rng.uniform(0.05, 1.6, row_count), 1).round(3)
    log_rate = -4 + 0.35 * np.log(power) + 0.1 * is_diesel + 1.1 * np.exp((18 - age) / 7)
    claims = rng.poisson(exposure * np.exp(log_rate + np.array([*REGIONS.values()])[region]))
    return pa.table(
        {
            "policy_id": np.arange(first_id, first_id + row_count),
            "region": pa.array(list(REGIONS)).take(region),
            "fuel": pa.array(["petrol", "diesel"]).take(is_diesel.astype(np.int8)),
            "age": age,
            "power": power,
            "exposure": exposure,
            "claims": claims.astype(np.int16),
            "amount": rng.gamma(1.5 * claims, 130 * np.sqrt(power)).round(2),
        }
    )


def write_table(table: pa.Table, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, directory / "part-0.parquet", row_group_size=125_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rows", type=int, default=2_000_000)
    args = parser.parse_args()
    rng, rows_per_year = np.random.default_rng(0), args.rows // len(YEARS)
    for index, year in enumerate(YEARS):
        write_table(
            make_policies(rows_per_year, index * rows_per_year, rng),
            args.directory / "policies" / f"year={year}",
        )
    quotes = make_policies(10_000, args.rows, rng).drop_columns(["claims", "amount"])
    write_table(quotes, args.directory / "quotes")
    policy_count = rows_per_year * len(YEARS)
    print(f"Wrote {policy_count:,} policies and {len(quotes):,} quotes to {args.directory}")


if __name__ == "__main__":
    main()
