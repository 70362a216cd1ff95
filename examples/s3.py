"""Fit from object storage, and write the model and the scores back to it.

    python examples/s3.py s3://BUCKET/demo-data

The URL holds a copy of what make_data.py writes. This needs the [s3] extra. Credentials, and
AWS_ENDPOINT_URL for a store other than AWS, come from the environment as for any AWS tool.
"""

import sys

import bigglm

url = sys.argv[1].rstrip("/")
model = bigglm.fit(
    "claims ~ region + fuel + bs(age, df=5) + log(power) + offset(log(exposure))",
    f"{url}/policies/",
    family="poisson",
    control=bigglm.Control(memory="2GB", progress=True),
)
model.save(f"{url}/frequency.bigglm")

saved = bigglm.load(f"{url}/frequency.bigglm")
saved.predict(f"{url}/quotes/", output=f"{url}/scores/", keep=["policy_id"], overwrite=True)
print(saved.summary())
