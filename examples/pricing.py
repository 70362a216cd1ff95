"""Price a motor portfolio in two ways, and compare them on held-out policies.

python examples/make_data.py demo-data
python examples/pricing.py demo-data pricing
"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import bigglm

data_directory, output_directory = sys.argv[1], Path(sys.argv[2])
policies = f"{data_directory}/policies"
TRAIN, TEST = "fold(policy_id, 5) > 0", "fold(policy_id, 5) == 0"
RISK_TERMS = "region + fuel + bs(age, df=5) + log(power)"
PURE_PREMIUM_OPTIONS = {"family": "tweedie(1.4)", "weights": "exposure", "where": TRAIN}

frequency = bigglm.fit(
    f"claims ~ {RISK_TERMS} + offset(log(exposure))", policies, family="poisson", where=TRAIN
)
severity = bigglm.fit(
    "I(amount / claims) ~ log(power)",
    policies,
    family="gamma",
    link="log",
    weights="claims",
    where=f"{TRAIN} & claims > 0",
)
tweedie = bigglm.fit(f"I(amount / exposure) ~ {RISK_TERMS}", policies, **PURE_PREMIUM_OPTIONS)

# Calibrating the product on the training rows makes it a model of the same response and family,
# so that the two deviances can be compared. A slope near one means it was already calibrated.
frame = pd.read_parquet(policies)
frame["premium"] = frequency.predict(frame, offset=False) * severity.predict(frame)
product = bigglm.fit("I(amount / exposure) ~ log(premium)", frame, **PURE_PREMIUM_OPTIONS)
print(f"Slope of the calibration: {product.coef['log(premium)']:.3f}\n")

held_out = bigglm.dataset(frame, where=TEST)
diagnostics_by_model = {
    "frequency × severity": product.diagnose(held_out),
    "Tweedie": tweedie.diagnose(held_out),
}
scores = {
    name: {
        "mean deviance": diagnostics.statistics["mean_deviance"],
        "Gini": diagnostics.statistics["gini"],
        "top / bottom tenth": diagnostics.lift["lift"][10] / diagnostics.lift["lift"][1],
        "actual / expected": diagnostics.statistics["actual"] / diagnostics.statistics["expected"],
    }
    for name, diagnostics in diagnostics_by_model.items()
}
print(pd.DataFrame(scores).round(4))

quotes = f"{data_directory}/quotes"
premium = frequency.predict(quotes, offset=False) * severity.predict(quotes)
print(f"\nThe mean pure premium of {len(premium):,} quotes is {premium.mean():.2f} a year.")

held_out = bigglm.dataset(policies, where=TEST)
frequency.report(held_out, output_directory / "frequency.html", title="Claim frequency")
tweedie.report(held_out, output_directory / "tweedie.html", title="Pure premium")
frequency.diagnose(held_out).plot("effects").savefig(
    output_directory / "pricing-effects.png", dpi=80
)

figure = Figure((11, 3.6), layout="constrained")
for ax, (name, diagnostics) in zip(
    figure.subplots(1, 2, sharey=True), diagnostics_by_model.items(), strict=True
):
    ax.bar(diagnostics.lift.index, diagnostics.lift["actual_rate"], color="#eaa881", label="Actual")
    ax.plot(diagnostics.lift["expected_rate"], "o-", color="#1f62a8", label="Predicted")
    ax.set(
        title=f"{name}: Gini {diagnostics.statistics['gini']:.3f}", xticks=diagnostics.lift.index
    )
    ax.set(xlabel="Tenth of exposure, by predicted premium", ylabel="Cost per year")
    ax.label_outer()
    ax.legend(frameon=False)
figure.savefig(output_directory / "pricing-lift.png", dpi=80)
print(f"The reports and plots are in {output_directory}.")
