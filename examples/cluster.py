"""Compare formulas on a Dask cluster, reading the files only once.

    python examples/cluster.py demo-data [tcp://HOST:8786]

Without an address it starts two workers on this machine. Every worker must be able to read
the data at the same path or URL, and have the same version of bigglm.
"""

import sys

from distributed import Client

import bigglm


def main(directory: str, address: str | None = None) -> None:
    local_options = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(address) if address else Client(threads_per_worker=1, **local_options):
        policies = bigglm.dataset(f"{directory}/policies").persist()
        for age_term in ("age", "poly(age, 3)", "bs(age, df=5)"):
            formula = f"claims ~ region + fuel + {age_term} + log(power) + offset(log(exposure))"
            model = bigglm.fit(formula, policies, family="poisson")
            print(f"{age_term:14} AIC {model.aic:,.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
