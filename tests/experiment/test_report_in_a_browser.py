import csv
import shutil

import numpy as np
import optax
import pytest
from playwright.sync_api import sync_playwright

import fedweave as fw
from fedweave.experiment.report import write_report, writer
from fedweave.tabular.features import Category, Classes, Features
from fedweave.tabular.metadata import metadata_of
from tests import needs
from tests.experiment.runs import GOLDEN, loss, rows

CHROMIUM = shutil.which("chromium")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
NAMES = [
    "<script>",
    "<img src=x onerror=alert(1)>",
    "o'neil\"; --",
    "=1+1",
    "$x^$",
    "&amp; 医院 مستشفى",
    "W" * 80,
]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason=needs.CHROMIUM)


def test_names_stay_text_nothing_runs_or_is_fetched_and_the_page_fits(tmp_path, monkeypatch):
    """The names are those of clients, metrics, labels, a column, settings and the folder."""
    monkeypatch.setattr(writer, "_LEAST_SECONDS", 600)
    columns = {"x": rows().column("x")[:14], "y": np.arange(14) // 2}
    features = Features((Category("x", ("a", "b")),), Classes("<script>$", tuple(NAMES)))
    data = fw.data.ClientData.from_arrays(columns, NAMES * 2)
    params = {"w": np.zeros(2, np.float32), "b": np.float32(0)}
    model = fw.learning.Model(params, loss, data.batch_type, dict.fromkeys(NAMES, loss))
    folder, config = tmp_path / "".join(NAMES[:-1]), dict(zip(NAMES, NAMES, strict=True))
    options = {"test": data, "out": folder, "config": config, "baselines": True, "progress": False}
    options["metadata"] = metadata_of(fw.data.Schema(), features, ())
    fw.experiment.train(fw.learning.fed_avg(model, optax.sgd(0.1)), data, 2, **options)
    write_report([folder, GOLDEN / "dp"], tmp_path / "both.html")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        # Without the page's own policy, which would hide a fault in the escaping.
        tab, requests, dialogs = browser.new_page(bypass_csp=True), [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        for path in (folder / "report.html", tmp_path / "both.html"):
            requests.clear()
            tab.goto(path.as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [tab.url]
            assert not dialogs
            assert tab.locator("script, [onerror]").count() == 0
            assert folder.name in tab.locator("h1").all_inner_texts()
            for title in ("Results", "alone and pooled", "spread", "skew", "Configuration"):
                names = tab.locator(f"section:has(h2:has-text('{title}')) bdi").all_inner_texts()
                assert set(NAMES) <= set(names), title
            assert set(NAMES) <= set(tab.locator(".legend bdi").all_inner_texts())
            assert "Share of each label of <script>$" in tab.locator("th").all_inner_texts()
            assert {"$x^$", "<script>"} <= set(tab.locator("figcaption").all_inner_texts())
            for media, width in [("screen", 1200), ("screen", 360), ("print", 680)]:
                tab.emulate_media(media=media)
                tab.set_viewport_size({"width": width, "height": 800})
                assert tab.evaluate("document.documentElement.scrollWidth") <= width
                sizes = tab.evaluate("[...document.images].map(i => [i.naturalWidth, i.width])")
                assert len(sizes) >= 8
                assert np.min(sizes) > 250
        browser.close()


def test_calibration_is_drawn_in_a_report_and_for_each_site_of_a_validation(tmp_path):
    sites, (target, yes), doses = NAMES[1::5], NAMES[:2], np.linspace(-2, 2, 60)
    lines = [(sites[k % 2], x, yes if x + k % 3 > 1 else "0 no") for k, x in enumerate(doses)]
    with open(tmp_path / "t.csv", "w", newline="") as file:
        csv.writer(file).writerows([("site", "dose", target), *lines])
    data = {"path": tmp_path / "t.csv", "client": "site", "target": target}
    fw.experiment.validate({"rounds": 2, "data": data}, out=tmp_path / "v", progress=False)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        tab = browser.new_page(bypass_csp=True)
        for page, plots in [("folds/1/report.html", 1), ("validation.html", 2)]:
            tab.goto((tmp_path / "v" / page).as_uri())
            assert tab.locator("script, [onerror]").count() == 0
            section = tab.locator("section:has(h2:text-is('Calibration'))")
            captions = section.locator("figcaption").all_inner_texts()
            assert [text.endswith(f"of {target} = {yes}") for text in captions] == [True] * plots
            for width in 1200, 360:
                tab.set_viewport_size({"width": width, "height": 800})
                assert tab.evaluate("document.documentElement.scrollWidth") <= width
                sizes = "images => images.map(i => [i.naturalWidth, i.width])"
                assert np.min(section.locator("img").evaluate_all(sizes)) > 250
        assert set(sites) <= set(tab.locator("th").all_inner_texts())
        browser.close()
