"""The plots, the HTML report and the command that writes it."""

import base64
import io
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from synthetic import make_policies, write_parts

import bigglm
from bigglm.io.partitions import PartitionGroup

pytestmark = pytest.mark.filterwarnings("error", "ignore::bigglm.BigGLMWarning")

DATA = make_policies(3000, seed=5).assign(id=range(3000))
NAMES = ["<script>alert(1)</script>", r"$\nope{$", "東京", "_a\"'&", "long " * 200, "a\x00\nb"]


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.text, self.tags = path.read_text("utf-8"), "", []
        self.feed(self.source)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += f" {data}"

    @property
    def images(self):
        sources = (attrs["src"].partition("base64,")[2] for tag, attrs in self.tags if tag == "img")
        return [ElementTree.fromstring(base64.b64decode(source)) for source in sources]


@pytest.fixture
def render_page(tmp_path):
    def write_and_parse(model, data, **options):
        model.report(data, tmp_path / "report.html", **options)
        return ReportParser(tmp_path / "report.html")

    return write_and_parse


@pytest.fixture(scope="module")
def small_model():
    return bigglm.fit("claims ~ fuel", DATA, family="poisson", where="id < 2000")


def test_report_is_self_contained_and_escapes_names(render_page):
    data = DATA.assign(**{"<i>$g$": np.array(NAMES, object)[DATA.id % 6], "<u>$x$": DATA.age})
    model = bigglm.fit("claims ~ `<i>$g$` * `<u>$x$`", data, family="poisson")
    page = render_page(model, data, title="<em>Motor</em>")
    assert not {"script", "u", "em", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert all(name in page.text for name in [*NAMES[:4], "<i>$g$", "<em>Motor</em>"])
    ids = {f"#{attrs['id']}" for _, attrs in page.tags if "id" in attrs}
    assert {attrs["href"] for _, attrs in page.tags if "href" in attrs} <= ids
    assert all(attrs["src"].startswith("data:") for _, attrs in page.tags if "src" in attrs)
    image_text = {text.strip() for image in page.images for text in image.itertext()}
    assert {*NAMES[:4], "`<u>$x$`", r"a\x00\nb"} <= image_text
    assert "the rows that were fitted" in page.text


def test_report_of_a_large_factor_is_small_and_takes_two_passes(render_page, monkeypatch):
    data = make_policies(30_000).assign(zone=lambda frame: (frame.index % 3000).map("z{}".format))
    model = bigglm.fit("claims ~ zone + age + offset(log(exposure))", data, family="poisson")
    row_counts, iterate_batches = [], PartitionGroup.iterate_batches
    monkeypatch.setattr(
        PartitionGroup,
        "iterate_batches",
        lambda unit: row_counts.append(unit.row_count) or iterate_batches(unit),
    )
    page = render_page(model, data)
    assert sum(row_counts) <= 2 * len(data) and len(page.source) < 400_000
    for expected_text in (
        "30 levels with the largest exposure, of 3,000",
        "Separation",
        "or bands of: age",
    ):
        assert expected_text in page.text


@pytest.mark.parametrize(
    ("formula", "family", "row_count", "expected_text"),
    [
        ("claims ~ 1", "tweedie(1.5)", 3000, "there is no lift"),
        ("I(claims > 0) ~ fuel:region", "binomial", 3000, "AUC"),
        ("I(age - 50) ~ 0 + day + I(0 * id)", "gaussian", 3000, "Aliased"),
        ("age ~ I(bs(id + power, df=4)) + `(fitted)`", "gamma", 3000, "id + power"),
        ("I(id > 1500) ~ id + I((id %% 3 == 0) * exp(id / 300))", "binomial", 3000, "Separation"),
        ("I(2 * id) ~ id", "gaussian", 2, "Coefficients"),
        ("claims ~ C(region, contrast='sum', min_count=400)", "quasipoisson", 3000, "(other)"),
    ],
)
def test_unusual_models(render_page, formula, family, row_count, expected_text):
    data = DATA.assign(day=pd.to_datetime(DATA.id, unit="D"), **{"(fitted)": DATA.id % 7})[
        :row_count
    ]
    page = render_page(bigglm.fit(formula, data, family=family), data)
    assert expected_text in page.text and page.images
    assert not re.search(r"\b(nan|inf|None)\b", page.text)


def test_predictions_outside_the_family_are_reported(render_page):
    model = bigglm.fit(
        "power ~ age", DATA.assign(power=DATA.age + DATA.power), family="inverse_gaussian"
    )
    assert "deviance is infinite" in render_page(model, DATA.assign(age=10 * DATA.age)).text


def test_predictions_that_overflow_are_reported(render_page):
    model = bigglm.fit("claims ~ power", DATA, family="poisson")
    for power in (DATA.id**2 / 10, 1e9):
        page = render_page(model, DATA.assign(power=power))
        assert "∞" in page.text and "Warnings" in page.text


def test_only_a_report_is_replaced(small_model, tmp_path):
    directory = write_parts(tmp_path / "data", DATA)
    small_model.save(tmp_path / "model")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for target in (*before, directory, directory / "report.html"):
        with pytest.raises(
            bigglm.UsageError, match=r"not be replaced|outside the data|another format"
        ):
            small_model.report(directory, target)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for title in ("First", "Second"):
        small_model.report(directory, tmp_path / "report.html", title=title)
    page = ReportParser(tmp_path / "report.html")
    assert "Second" in page.text and "own filter was not applied" in page.text


def test_command_filters_rows_and_writes_to_a_url(small_model, tmp_path, s3):
    small_model.save(tmp_path / "model")
    url = s3.upload(write_parts(tmp_path / "data", DATA))
    command = ["report", tmp_path / "model", url, "--where", "id >= 2000", "-o", f"{s3.url}/r.html"]
    process = subprocess.run(
        [sys.executable, "-m", "bigglm", *command], capture_output=True, text=True
    )
    assert process.returncode == 0 and not process.stdout, process.stderr
    s3.fs.get(f"{s3.url}/r.html", str(tmp_path / "r.html"))
    assert "Evaluated on 1,000 rows where id >= 2000" in ReportParser(tmp_path / "r.html").text


def test_each_table_has_a_plot_that_repeats_its_caveat():
    diagnostics = bigglm.fit("I(claims > 0) ~ fuel + power", DATA, family="binomial").diagnose(DATA)
    assert len(diagnostics.tables) == 10
    for name in diagnostics.tables:
        figure, caveat = diagnostics.plot(name), getattr(diagnostics, name).attrs["approximate"]
        figure.savefig(io.BytesIO(), format="png", dpi=30)
        assert caveat in " ".join(figure.get_supxlabel().split())
    (ax,) = diagnostics.plot("effects", "power").axes
    np.testing.assert_allclose(ax.lines[0].get_ydata(), diagnostics.effects.relativity["power"])
    with pytest.raises(bigglm.UsageError, match="Did you mean 'power'"):
        diagnostics.plot("effects", "pwer")


def test_tables_need_no_matplotlib(tmp_path):
    code = """
import sys
sys.modules["matplotlib"] = None
import bigglm, pandas, pytest
data = pandas.DataFrame({"y": [1, 0, 4], "x": [1, 2, 3]})
model = bigglm.fit("y ~ x", data)
diagnostics = model.diagnose(data)
for call in (lambda: diagnostics.plot("lift"), lambda: model.report("nowhere", "report.html")):
    with pytest.raises(bigglm.UsageError, match="plot. extra"):
        call()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
