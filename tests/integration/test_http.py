"""HTTP sources: errors report their cause, and URL credentials are never recorded."""

import http.server
import pickle
import threading
import traceback
import zipfile

import numpy as np
import pytest
from servers import HOST, find_free_ports
from synthetic import make_policies

import bigglm
from bigglm.io.redaction import redact_message, redact_url

POLICIES = make_policies(200)
SECRET = "s3cr3t"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serve `/STATUS/NAME` with that status, ignoring the Range header."""

    def do_HEAD(self):
        body = (
            POLICIES.to_parquet()
            if ".parquet" in self.path
            else POLICIES.to_csv(index=False).encode()
        )
        self.send_response(int(self.path.split("/")[1]))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def authority():
    with http.server.ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{HOST}:{server.server_port}"
        server.shutdown()


def fit_url(url):
    return bigglm.fit("claims ~ age", url, family="poisson", client=False)


@pytest.mark.parametrize(
    "template",
    [
        "http://user:p@{secret}@{authority}/200/rows.parquet",
        "http://{authority}/200/rows.csv?{secret}",
        "http://{authority}/200/rows.parquet?sig={secret}/a&mail=a@{secret}",
    ],
)
def test_model_has_no_url_credentials(authority, tmp_path, template):
    model = fit_url(template.format(secret=SECRET, authority=authority))
    assert model.nobs == len(POLICIES)
    path = tmp_path / "model.bigglm"
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        members = [archive.read(name) for name in archive.namelist()]
    assert SECRET not in str([members, pickle.dumps(model), str(model.summary())])


@pytest.mark.parametrize(
    ("status", "error_type", "pattern"),
    [
        (503, bigglm.StorageError, "503"),
        (429, bigglm.StorageError, "429"),
        (403, bigglm.UsageError, "403.*credentials"),
        (401, bigglm.UsageError, "401.*credentials"),
        (404, bigglm.UsageError, "No data files found"),
    ],
)
def test_http_status_is_reported(authority, status, error_type, pattern):
    url = f"http://user:p@{SECRET}@{authority}/{status}/rows.csv?{SECRET}"
    with pytest.raises(error_type, match=pattern) as raised:
        fit_url(url)
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert ("No data files" in str(raised.value)) == (status == 404)


def test_refused_connection_is_a_storage_error():
    with pytest.raises(bigglm.StorageError, match="connect"):
        fit_url(f"http://{HOST}:{find_free_ports(1)[0]}/rows.csv")


@pytest.mark.parametrize(
    "address",
    [
        "/data/a@b/part-?.parquet",
        "s3://bucket/mail=a@b/month=0?/day=1/part-?.parquet",
        "abfs://container@account/a.parquet",
        "https://host/@scope/a.csv",
    ],
)
def test_address_without_credentials_is_unchanged(address):
    assert redact_url(address) == address


def test_password_or_token_with_any_punctuation_is_removed():
    rng = np.random.default_rng(0)
    templates = ["http://u:{}@h/a", "FTP://u:{}@h/a", "https://h/a?{}", "https://u:p@h:1/a?k={}"]
    templates += ["https://h/a#{}", "abfs://c@h/a.csv?{}", "zip://a.csv::https://h/a.zip?{}"]
    for _ in range(300):
        separators = rng.choice(list("@:/?#&= %'\","), 3)
        secret = "".join(f"{SECRET}{separator}" for separator in separators) + SECRET
        for template in templates:
            address = template.format(secret)
            assert SECRET not in redact_url(address), address
            assert SECRET not in redact_message(f"Cannot open {address} ({secret})", address, {})
