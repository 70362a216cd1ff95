"""Fill the compose file's S3 server with demonstration data, unless it has data already."""

import subprocess
import sys
import tempfile

import s3fs

BUCKET, POLICIES = "lake", "lake/policies"

s3 = s3fs.S3FileSystem()
if not s3.exists(BUCKET):
    s3.mkdir(BUCKET)
if not s3.exists(POLICIES):
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "examples/make_data.py", directory, "--rows", "200000"]
        subprocess.run(command, check=True)
        s3.put(f"{directory}/policies", POLICIES, recursive=True)
