"""Write natural_splines.model (format 2) and its results. Run with commit f29ef5a installed."""

import json
from pathlib import Path

import pandas as pd

import bigglm

DIRECTORY = Path(__file__).parent
# Rounding error gave the first spline a basis other than R's. k^2 was accepted, as k.
FORMULA = "y ~ ns(x * 11 / 7, df=3) + ns(z, df=4) + k + k^2"

data = pd.read_csv(DIRECTORY.parents[1] / "reference" / "r" / "idioms.csv")
model = bigglm.fit(FORMULA, data, client=False)
model.save(DIRECTORY / "natural_splines.model")
results = {
    "coef": model.coef.tolist(),
    "std_error": model.std_error.tolist(),
    "predictions": model.predict(data, client=False).tolist(),
}
(DIRECTORY / "natural_splines.json").write_text(json.dumps(results) + "\n")
