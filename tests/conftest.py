"""Shared fixtures. All servers and subprocesses use only the loopback interface."""

import shutil
import signal
import uuid
from dataclasses import dataclass

import pytest
import servers

pytest.register_assert_rewrite("faults", "synthetic")

TEST_TIMEOUT_SECONDS = 120


@pytest.fixture(scope="session", autouse=True)
def s3_port():
    """The S3 port, chosen first so that workers and subprocesses inherit the endpoint."""
    (port,) = servers.find_free_ports(1)
    servers.use_fake_aws(f"http://{servers.HOST}:{port}")
    return port


@dataclass
class S3:
    """A prefix for one test on the S3 server that the AWS environment variables refer to."""

    fs: object
    endpoint: str
    prefix: str

    @property
    def url(self):
        return f"s3://{self.prefix}"

    @property
    def storage_options(self):
        return servers.build_s3_options(self.endpoint)

    def upload(self, directory, name="policies"):
        """Copy a local directory under the prefix, and return its URL."""
        files = [path for path in directory.rglob("*") if path.is_file()]
        target = f"{self.url}/{name}/"
        self.fs.pipe(
            {target + file.relative_to(directory).as_posix(): file.read_bytes() for file in files}
        )
        return target


@pytest.fixture(scope="session")
def s3_filesystem(tmp_path_factory, s3_port):
    with servers.run_s3_server(tmp_path_factory.mktemp("s3"), s3_port) as fs:
        yield fs


@pytest.fixture
def s3(s3_filesystem, s3_port):
    prefix = f"{servers.BUCKET}/{uuid.uuid4().hex[:12]}"
    return S3(s3_filesystem, f"http://{servers.HOST}:{s3_port}", prefix)


@pytest.fixture
def proxy(s3):
    with servers.Proxy(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory, s3_port):
    with servers.Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def cluster(shared_cluster):
    """A `distributed.Client` of two one-thread worker processes; pass it as `client=`."""
    return shared_cluster.client


@pytest.fixture(params=["threads", "cluster"])
def client(request):
    """Each value of `client=` in turn."""
    return request.getfixturevalue("cluster") if request.param == "cluster" else False


@pytest.fixture
def own_cluster(tmp_path_factory):
    """A private `servers.Cluster`, whose processes the test may kill."""
    with servers.Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def portfolio():
    from synthetic import make_policies

    return make_policies(560_000, seed=1)


@pytest.fixture(scope="session")
def parts(tmp_path_factory, portfolio):
    """The portfolio as eight files of one work unit each. Use `copy` to modify them."""
    from synthetic import write_parts

    return write_parts(tmp_path_factory.mktemp("parts"), portfolio, 8, 35_000)


@pytest.fixture
def copy(parts, tmp_path):
    """A copy of `parts` that the test may change."""
    return shutil.copytree(parts, tmp_path / "lake" / "policies")


@pytest.fixture(scope="session")
def local_fit(parts):
    """The reference fit of `parts`, on threads and without faults."""
    from synthetic import FORMULA

    import bigglm

    return bigglm.fit(FORMULA, str(parts), family="poisson", client=False)


@pytest.fixture
def hang_guard():
    """Fail a test that exceeds `TEST_TIMEOUT_SECONDS`."""
    previous_handler = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hung"))
    signal.alarm(TEST_TIMEOUT_SECONDS)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous_handler)
