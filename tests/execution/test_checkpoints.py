"""An interrupted fit resumes from its last completed pass, and ignores other checkpoints."""

import os
import signal
import subprocess
import sys

import pytest
from synthetic import FORMULA, assert_same_bits, make_policies, write_parts

import bigglm

KILLED_FIT_SCRIPT = """
import os, sys, bigglm

def kill_process(stage, done, total):
    if stage == "pass 2" and done:
        os.kill(os.getpid(), 9)

control = bigglm.Control(checkpoint=sys.argv[3], progress=kill_process)
bigglm.fit(sys.argv[1], sys.argv[2], family="poisson", control=control)
"""


def fit_and_record_stages(data, directory, interrupt_stage=None, formula=FORMULA, **options):
    """Return the model, and the names of the stages that read rows."""
    stages = {}

    def record_stage(stage, done, total):
        if stage == interrupt_stage:
            raise KeyboardInterrupt
        stages[stage] = None

    control = bigglm.Control(checkpoint=directory, progress=record_stage)
    options = {"family": "poisson", "client": False, **options}
    return bigglm.fit(formula, data, control=control, **options), list(stages)


def run_interrupted_fit(data, directory, interrupt_stage="pass 2"):
    with pytest.raises(KeyboardInterrupt):
        fit_and_record_stages(data, directory, interrupt_stage)


def test_fit_resumes_after_sigkill(parts, local_fit, tmp_path, client):
    process = subprocess.run([sys.executable, "-c", KILLED_FIT_SCRIPT, FORMULA, parts, tmp_path])
    assert process.returncode == -signal.SIGKILL
    model, stages = fit_and_record_stages(parts, tmp_path, client=client)
    assert stages[0] == "pass 2"
    assert_same_bits(model, local_fit)
    assert not list(tmp_path.iterdir())


def test_fit_resumes_from_s3(parts, local_fit, s3):
    run_interrupted_fit(parts, f"{s3.url}/checkpoints")
    model, stages = fit_and_record_stages(parts, f"{s3.url}/checkpoints")
    assert stages[0] == "pass 2"
    assert_same_bits(model, local_fit)
    assert not s3.fs.glob(f"{s3.prefix}/**/*.pass")


@pytest.mark.parametrize(
    "other",
    [{"family": "quasipoisson"}, {"where": "age > 20"}, {"formula": FORMULA + " + exposure"}],
)
def test_checkpoint_of_another_model_is_ignored(parts, tmp_path, other):
    run_interrupted_fit(parts, tmp_path)
    assert fit_and_record_stages(parts, tmp_path, **other)[1][:2] == ["learn", "profile"]


def test_checkpoint_of_other_files_is_ignored(tmp_path):
    run_interrupted_fit(write_parts(tmp_path / "data", make_policies(5000, 1)), tmp_path / "saved")
    data = write_parts(tmp_path / "data", make_policies(5000, 2))
    model, _ = fit_and_record_stages(data, tmp_path / "saved")
    assert_same_bits(model, bigglm.fit(FORMULA, data, family="poisson", client=False))


def test_frame_is_identified_by_its_values(tmp_path):
    frame = make_policies(5000)
    run_interrupted_fit(frame, tmp_path)
    other = frame.assign(claims=frame.claims.to_numpy()[::-1])
    assert "profile" in fit_and_record_stages(other, tmp_path)[1]
    assert fit_and_record_stages(frame.copy(), tmp_path)[1][:2] == ["identify", "pass 2"]


def test_corrupt_checkpoint_is_recomputed(parts, local_fit, tmp_path):
    run_interrupted_fit(parts, tmp_path)
    largest_path = max(tmp_path.iterdir(), key=os.path.getsize)
    content = bytearray(largest_path.read_bytes())
    content[len(content) // 2] ^= 1
    largest_path.write_bytes(content)
    model, stages = fit_and_record_stages(parts, tmp_path)
    assert stages[0] == "profile"
    assert_same_bits(model, local_fit)


def test_only_abandoned_checkpoints_are_deleted(tmp_path):
    run_interrupted_fit(make_policies(3000, 1), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    old_paths = set(tmp_path.iterdir())
    run_interrupted_fit(make_policies(3000, 2), tmp_path)
    recent_paths = set(tmp_path.iterdir()) - old_paths
    fit_and_record_stages(make_policies(3000, 3), tmp_path)
    assert set(tmp_path.iterdir()) == recent_paths | {tmp_path / "notes.txt"}
