"""Loopback servers for tests: S3, a fault-injecting proxy for it, and a Dask cluster."""

import http.client
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

HOST = "127.0.0.1"
BUCKET = "lake"
KEY, SECRET = "testing-key", "testing-secret-7f3a9c1e"
THROTTLE_BODY = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


def use_fake_aws(endpoint):
    """Direct this process and its children to `endpoint`, with fake AWS credentials."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=endpoint,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy=",".join(filter(None, [HOST, os.environ.get("no_proxy")])),
    )


def find_free_ports(count):
    """SeaweedFS also opens each port + 10000; both stay below the ephemeral range."""
    ports = []
    for port in random.SystemRandom().sample(range(12_000, 22_000), 200):
        with suppress(OSError), socket.socket() as main_socket, socket.socket() as grpc_socket:
            main_socket.bind((HOST, port))
            grpc_socket.bind((HOST, port + 10_000))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("no free loopback ports")


def wait_until(condition, description, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out waiting until {description}")
        time.sleep(0.05)


@contextmanager
def run_process(command, log, **options):
    with open(log, "ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_port(port, process, log):
    def is_listening():
        if process.poll() is not None:
            raise RuntimeError(f"{process.args} ended:\n{log.read_text()[-2000:]}")
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    wait_until(is_listening, f"port {port} opens (see {log})")


def has_seaweedfs():
    return shutil.which("weed") is not None


def _build_seaweedfs_commands(port):
    master, volume, filer = [free_port for free_port in find_free_ports(4) if free_port != port][:3]
    address_flags, master_flag = f"-ip={HOST} -ip.bind={HOST}", f"-master={HOST}:{master}"
    commands = {
        master: f"master {address_flags} -port={master} -mdir=. -peers=none -telemetry=false"
        " -volumeSizeLimitMB=1024",
        volume: f"volume {address_flags} -port={volume} {master_flag} -dir=. -max=32"
        " -preStopSeconds=0",
        port: f"filer {address_flags} -port={filer} {master_flag} -defaultStoreDir=."
        " -localSocket=filer.sock"
        f" -s3 -s3.ip.bind={HOST} -s3.port={port} -s3.port.iceberg=0 -s3.localSocket=s3.sock",
    }
    return {listen_port: ["weed", *command.split()] for listen_port, command in commands.items()}


def build_s3_options(endpoint):
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}


@contextmanager
def run_s3_server(directory, port):
    """Run SeaweedFS if it is installed, or else moto. Yield a filesystem that has `BUCKET`."""
    import s3fs

    moto = {port: [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]}
    with ExitStack() as stack:
        for listen_port, command in (
            _build_seaweedfs_commands(port) if has_seaweedfs() else moto
        ).items():
            working_directory = directory / str(listen_port)
            working_directory.mkdir(parents=True)
            process = stack.enter_context(
                run_process(command, working_directory / "log", cwd=working_directory)
            )
            wait_for_port(listen_port, process, working_directory / "log")
        # Uncached, so that it reflects other clients' writes and shares no state with the code
        # under test.
        options = build_s3_options(f"http://{HOST}:{port}")
        fs = s3fs.S3FileSystem(**options, skip_instance_cache=True, use_listings_cache=False)
        fs.mkdir(BUCKET)
        # A new SeaweedFS stalls its second write for about 13 s, so do that outside the tests.
        for _ in range(2):
            fs.pipe_file(f"{BUCKET}/ready", bytes(4096))
        yield fs


@dataclass
class Request:
    method: str
    path: str
    query: str
    fault: str | None = None
    span: range = range(0)  # the byte range of the object that was served


class Proxy(ThreadingHTTPServer):
    """Forwards to an S3 server, logging in `requests` and adding `delay` seconds to each.

    `fault(request)` may return "throttle" (503 SlowDown), "drop" (disconnect without a reply) or
    "truncate" (disconnect halfway through the body).
    """

    request_queue_size = 256

    def __init__(self, upstream, delay=0.0):
        super().__init__((HOST, 0), _Forwarder)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://{HOST}:{self.server_port}"
        self.storage_options = build_s3_options(self.endpoint)
        self.delay = delay
        self.fault = lambda request: None
        self.requests = []
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients may also disconnect
            super().handle_error(request, client_address)

    def get_served_ranges(self, name):
        """Return the byte ranges served of the object whose key ends with `name`."""
        return [
            request.span
            for request in self.requests
            if request.span and request.path.endswith(name)
        ]


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        url, proxy = urlsplit(self.path), self.server
        request = Request(self.command, unquote(url.path), url.query)
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            request.fault = proxy.fault(request)
            proxy.requests.append(request)
        time.sleep(proxy.delay)
        self.close_connection = request.fault in ("drop", "truncate")
        if request.fault == "throttle":
            self.send_reply(503, {"content-length": len(THROTTLE_BODY)}, THROTTLE_BODY)
        elif request.fault != "drop":
            status, headers, body = self.request_upstream(request_body)
            headers.setdefault("content-length", len(body))
            if request.fault == "truncate":
                body = body[: len(body) // 2]
            if request.method == "GET" and not request.query and status in (200, 206):
                start = int(headers.get("content-range", "bytes 0-")[6:].split("-")[0])
                request.span = range(start, start + len(body))
            self.send_reply(status, headers, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def request_upstream(self, request_body):
        # Host is passed on unchanged, because the signature covers it.
        connection = http.client.HTTPConnection(self.server.upstream, timeout=60)
        try:
            connection.request(self.command, self.path, request_body or None, dict(self.headers))
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            for hop_by_hop in ("connection", "transfer-encoding"):
                headers.pop(hop_by_hop, None)
            return response.status, headers, response.read()
        finally:
            connection.close()

    def send_reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class Cluster(ExitStack):
    """A scheduler and one-thread workers, each a process that a test may kill."""

    def __init__(self, directory, workers=2):
        from distributed import Client

        super().__init__()
        (port,) = find_free_ports(1)
        self.address = f"tcp://{HOST}:{port}"
        self.log = directory / "cluster.log"
        self.workers = []
        try:
            self.scheduler = self._start_process("scheduler", "--port", str(port))
            wait_for_port(port, self.scheduler, self.log)
            # As the default client, it would move every other test from threads to the cluster.
            self.client = Client(self.address, set_as_default=False)
            self.callback(self._close_client)
            self.add_workers(workers)
        except BaseException:
            self.close()
            raise

    def add_workers(self, count):
        options = ["--nthreads", "1", "--no-nanny", "--local-directory", str(self.log.parent)]
        self.workers += [
            self._start_process("worker", self.address, *options) for _ in range(count)
        ]
        self.client.wait_for_workers(len(self.workers), timeout=60)

    def _start_process(self, role, *arguments):
        command = [sys.executable, "-m", "dask", role, *arguments, "--host", HOST]
        command += ["--no-dashboard", "--dashboard-address", f"{HOST}:0"]
        # Workers must be able to unpickle what the test modules define.
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        return self.enter_context(run_process(command, self.log, env=env))

    def _close_client(self):
        with suppress(TimeoutError):  # its scheduler may have been killed
            self.client.close(timeout=2)
