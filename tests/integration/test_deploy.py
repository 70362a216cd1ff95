"""The commands in deploy/, run as written except for hosts and ports. deploy/check lints them."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sysconfig

import pytest
import yaml
from paths import ROOT
from servers import HOST, find_free_ports, run_process, wait_for_port

import bigglm

pytestmark = pytest.mark.usefixtures("hang_guard")

DEPLOY = ROOT / "deploy"
OUTPUT = "s3://lake/models/frequency"


def read_manifest(name):
    return yaml.safe_load((DEPLOY / name).read_text())


SERVICES = read_manifest("compose.yaml")["services"]
CLUSTER, CRONJOB, ACCESS = (
    read_manifest(f"kubernetes/{name}.yaml") for name in ("cluster", "cronjob", "access")
)
JOB = CRONJOB["spec"]["jobTemplate"]["spec"]
PODS = {
    "scheduler": CLUSTER["spec"]["scheduler"]["spec"],
    "worker": CLUSTER["spec"]["worker"]["spec"],
    "job": JOB["template"]["spec"],
}
UNIT = dict(
    re.findall(r"^(\w+)=(.*)$", (DEPLOY / "systemd/bigglm-nightly.service").read_text(), re.M)
)
# As the Dask operator sets them for a cluster of this name.
SCHEDULER = f"{CLUSTER['metadata']['name']}-scheduler"
OPERATOR = {"DASK_SCHEDULER_ADDRESS": f"tcp://{SCHEDULER}:8786", "DASK_WORKER_NAME": "worker-1"}


def get_compose_command(role):
    return shlex.split(SERVICES[role]["command"])


def get_kubernetes_command(role):
    (container,) = PODS[role]["containers"]
    arguments = container["command"] + container.get("args", [])
    return [
        re.sub(r"\$\((\w+)\)", lambda match: OPERATOR[match[1]], argument) for argument in arguments
    ]


def build_environment():
    """Return the environment with this installation's scripts first on PATH, as in the image."""
    return os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}


def run_command(command, directory):
    process = subprocess.run(
        command, cwd=directory, env=build_environment(), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@contextlib.contextmanager
def run_service(command, log):
    with run_process(
        command, log, env=build_environment(), cwd=log.parent, process_group=0
    ) as process:
        try:
            yield process
        finally:
            # A worker runs as a child of its nanny.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def seeded_bucket(s3_filesystem):
    run_command(get_compose_command("seed"), ROOT)


@pytest.fixture
def assert_published(seeded_bucket, s3_filesystem):
    """Yield a function that checks the published model, then delete the output."""

    def assert_published_model():
        (path,) = s3_filesystem.glob(f"{OUTPUT}/versions/*/record.json")
        model, record = bigglm.load(OUTPUT), json.loads(s3_filesystem.cat_file(path))
        assert len(record["inputs"]) == 5
        # The true coefficient of the generated data, and 90% of its rows.
        assert abs(model.coef["region[south]"] - 0.25) < 4 * model.std_error["region[south]"]
        assert model.nobs == pytest.approx(180_000, rel=0.01)

    yield assert_published_model
    for path in s3_filesystem.find(OUTPUT):
        s3_filesystem.rm_file(path)


@pytest.mark.parametrize(
    ("get_command", "host"),
    [(get_compose_command, "scheduler"), (get_kubernetes_command, SCHEDULER)],
)
def test_cluster_job_publishes_a_model(get_command, host, assert_published, tmp_path):
    from distributed import Client

    (port,), log = find_free_ports(1), tmp_path / "log"

    def rewrite_for_loopback(command):
        text = shlex.join(command).replace("0.0.0.0", HOST).replace(f"//{host}:", f"//{HOST}:")
        assert set(re.findall(r"//([^:]*):", text)) <= {HOST}
        return shlex.split(text.replace("8786", str(port)))

    with run_service(rewrite_for_loopback(get_command("scheduler")), log) as scheduler:
        wait_for_port(port, scheduler, log)
        run_command(
            rewrite_for_loopback(SERVICES["scheduler"]["healthcheck"]["test"][1:]), tmp_path
        )
        with run_service(rewrite_for_loopback(get_command("worker")), log):
            run_command(rewrite_for_loopback(get_command("job")), DEPLOY)
            with Client(f"tcp://{HOST}:{port}", set_as_default=False) as client:
                (tasks,) = client.run(lambda dask_worker: dask_worker.state.executed_count).values()
    assert tasks > 0
    assert_published()


def test_systemd_service_publishes_a_model(assert_published):
    run_command(shlex.split(UNIT["ExecStart"]), DEPLOY)
    assert_published()


def test_permanent_errors_are_not_retried():
    permanent_errors = (
        bigglm.UsageError,
        bigglm.DataError,
        bigglm.ConvergenceError,
        bigglm.GateError,
    )
    codes = [error.exit_code for error in permanent_errors]
    assert JOB["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"] == codes
    assert list(map(int, UNIT["RestartPreventExitStatus"].split())) == codes


def test_cluster_accepts_connections_only_from_the_job():
    assert not any("ports" in service for service in SERVICES.values())
    assert CLUSTER["spec"]["scheduler"]["service"]["type"] == "ClusterIP"
    cluster_labels = {"dask.org/cluster-name": CLUSTER["metadata"]["name"]}
    assert ACCESS["spec"]["podSelector"]["matchLabels"] == cluster_labels
    (rule,) = ACCESS["spec"]["ingress"]
    allowed = [peer["podSelector"]["matchLabels"] for peer in rule["from"]]
    assert allowed == [cluster_labels, JOB["template"]["metadata"]["labels"]]


def test_every_pod_is_limited_and_runs_as_the_images_user():
    (user,) = re.findall(r"^USER (\d+)", (DEPLOY / "Dockerfile").read_text(), re.M)
    for role, pod in PODS.items():
        (container,) = pod["containers"]
        assert pod["securityContext"]["runAsUser"] == int(user) > 0
        assert set(container["resources"]["limits"]) == {"cpu", "memory"}
        assert "env" not in container and ("envFrom" in container) == (role != "scheduler")


def test_build_context_contains_the_copied_files():
    copied = re.findall(r"^COPY (?!--)(.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.M)
    allowed = re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.M)
    assert sorted(" ".join(copied).split()) == sorted(allowed)
    assert all((ROOT / name).exists() for name in allowed)
