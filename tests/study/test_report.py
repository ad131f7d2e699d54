"""The report in a real browser, where its marks are measured against its axes."""

import contextlib
import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import fedweave as fw
from fedweave.clients import LocalClients
from fedweave.stats.regression.fit import RegressionFit
from fedweave.study import file, folder, runner
from tests import needs
from tests.experiment.test_report_in_a_browser import CHROMIUM, FLAGS
from tests.study.studies import AGES, NAMES, results_in, study_of

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason=needs.CHROMIUM)

SHOWN = {name.replace("\x1b", "\\x1b") for name in NAMES}
TIMES = {"duration": "days", "event": "died"}
WIDTHS = [("screen", 1200), ("screen", 360), ("print", 680)]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def opened(browser, tmp_path):
    """Without the page's own policy, which would hide a fault in the escaping."""
    with contextlib.closing(browser.new_page(bypass_csp=True)) as tab:
        events = []
        tab.on("request", lambda request: events.append(request.url))
        tab.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))

        def open_report(findings):
            folder.write(findings, tmp_path)
            tab.goto((tmp_path / "report.html").as_uri())
            assert events == [tab.url]
            assert tab.locator("script, img, [onerror]").count() == 0
            assert "nan" not in tab.locator("figure").evaluate_all(
                "all => all.map(each => each.innerHTML).join()"
            )
            return tab

        yield open_report


def at_each_width(tab):
    for media, width in WIDTHS:
        tab.emulate_media(media=media)
        tab.set_viewport_size({"width": width, "height": 800})
        if media == "screen":  # where a wide table scrolls by itself
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
        yield width


def edges(locator):
    """The left and the right of each element."""
    script = "all => all.map(e => e.getBoundingClientRect()).map(r => [r.left, r.right])"
    return np.array(locator.evaluate_all(script))


def scale_of(figure, transform=float):
    """From a position on the page to a value, by the labels of the figure's axis."""
    ticks = figure.locator(".ticks span")
    values = [transform(float(text.replace(",", ""))) for text in ticks.all_inner_texts()]
    boxes = edges(ticks)
    assert (boxes[1:, 0] > boxes[:-1, 1]).all()
    line = np.polynomial.Polynomial.fit(boxes.mean(1), values, 1)
    assert line(boxes.mean(1)) == pytest.approx(values, abs=0.01 * np.ptp(values))
    return line


def findings_of(*analyses, rows=None, owners=None, **top):
    study = file.read(study_of(*analyses, **top))
    if rows is None:
        return runner.conducted(study, *runner.local_data(study))
    return runner.conducted(study, LocalClients(fw.data.ClientData.from_arrays(rows, owners)))


def with_fit(estimates, errors, sites=None, ratio="odds ratio"):
    """A study of one regression, with these numbers."""
    params = pd.Series(estimates, [f"x{k}" for k in range(len(estimates))], float)
    fields = {"title": "A fit", "nobs": 9, "nmissing": 0, "warnings": (), "llf": 0.0}
    covariance = np.diag(np.square(errors))
    fit = RegressionFit(**fields, params=params, ratio=ratio, sites=sites, _covariance=covariance)
    study = findings_of(AGES)
    why = "secure sums hide them" if sites is None else None
    finding = dataclasses.replace(study.analyses[0], name="glm", result=fit, why_no_sites=why)
    return dataclasses.replace(study, analyses=[finding])


def test_names_stay_text_nothing_runs_or_is_fetched_and_the_page_fits(opened):
    """The names are those of sites, labels, columns, titles and an unknown column."""
    rng, ward, time = np.random.default_rng(0), NAMES[0], NAMES[1]
    rows = {
        ward: np.array(NAMES * 35),
        time: rng.integers(1, 9, 245),
        "died": rng.random(245) < 0.7,
    }
    times = {"duration": time, "event": "died"}
    tab = opened(
        findings_of(
            {"name": "describe", "columns": [ward, time], "by": "site", "title": NAMES[1]},
            {"name": "crosstab", "rows": ward, "columns": "site", "where": f"`{time}` > 0"},
            {"name": "glm", "formula": f"`{time}` ~ `{ward}`"},
            {"name": "kaplan_meier", "by": ward} | times,
            AGES | {"column": f"`{NAMES[1]}?`"},
            rows=rows,
            owners=np.repeat(NAMES, 35),
            title=NAMES[0],
        )
    )
    assert tab.locator("h1").inner_text() == NAMES[0]
    assert tab.locator("h2").first.inner_text() == f"1. {NAMES[1]}"
    for place in "#analysis-1 thead", "#analysis-2 tbody", ".forest tbody", ".at-risk":
        assert {*tab.locator(f"{place} bdi").all_inner_texts()} >= SHOWN, place
    assert NAMES[1] in tab.locator("#analysis-5 .failure").inner_text()
    for _ in at_each_width(tab):
        assert np.diff(edges(tab.locator(".forest td > svg, .plot"))).min() > 250


def test_table_one_has_each_line_under_its_variable(opened):
    findings = findings_of({"name": "describe", "columns": ["age", "arm", "days"], "by": "died"})
    lines = [row.split("\t") for row in opened(findings).locator("tbody tr").all_inner_texts()]
    names = [line[0].strip() for line in lines]
    summaries = ["mean (SD)", "median [Q1, Q3]"]
    arms = ["arm", "drug, n (%)", "placebo, n (%)"]
    assert names == ["n", "age", *summaries, "missing", *arms, "days", *summaries]
    cells = [[cell.strip() for cell in line[1:]] for line in lines if line[1].strip()]
    assert cells == findings.analyses[0].result.table.values.tolist()


def test_a_forest_plot_puts_each_ratio_and_each_site_where_its_log_axis_says(opened):
    findings = findings_of({"name": "cox", "formula": "arm + age"} | TIMES)
    tab, fit = opened(findings), findings.analyses[0].result
    terms, by_site = (tab.locator(".forest").nth(k) for k in range(2))
    own = fit.sites[fit.sites.term == "arm[T.placebo]"].sort_values("site")
    assert by_site.locator("tbody th").all_inner_texts() == [*own.site, "All sites, pooled"]
    assert f"I² = {fit.heterogeneity.i_squared.iloc[0]:.0%}" in by_site.inner_text()
    for _ in at_each_width(tab):
        log = scale_of(terms, math.log)
        assert log(edges(terms.locator("rect")).mean(1)) == pytest.approx(fit.params, abs=0.02)
        ends = log(edges(terms.locator(".interval")))
        assert ends == pytest.approx(fit.conf_int().values, abs=0.02)
        assert log(edges(terms.locator(".no-effect"))) == pytest.approx(0, abs=0.02)
        log = scale_of(by_site, math.log)
        assert log(edges(by_site.locator("rect")).mean(1)) == pytest.approx(own.estimate, abs=0.03)
        diamond = log(edges(by_site.locator("polygon")))
        assert diamond == pytest.approx(fit.conf_int().values[:1], abs=0.06)


@pytest.mark.parametrize("ratio", ["odds ratio", None])
@pytest.mark.parametrize("size", [1e-9, 0.1, 100])
def test_estimates_of_any_size_get_an_axis_and_a_wide_interval_gets_arrows(opened, ratio, size):
    estimates = size * np.array([1, -0.5, 0.2, 0, np.nan])
    tab = opened(with_fit(estimates, size * np.array([0.1, 0.1, 0.1, 3, 1]), ratio=ratio))
    assert tab.locator(".forest .arrow").count() == 2
    assert "no finite estimate" in tab.locator(".forest tbody tr").last.inner_text()
    assert "not shown, since secure sums hide them" in tab.locator("section").inner_text()
    for _ in at_each_width(tab):
        scale = scale_of(tab.locator(".forest"), math.log if ratio else float)
        found = scale(edges(tab.locator("rect")).mean(1))
        assert found == pytest.approx(estimates[:4], abs=0.05 * size)


def test_a_ratio_too_near_one_for_a_float_is_drawn_at_one(opened):
    tab = opened(with_fit([1e-20], [1e-21]))
    assert edges(tab.locator("rect")).mean() == pytest.approx(
        edges(tab.locator(".no-effect")).mean(), abs=1
    )


def test_an_infinite_interval_is_not_drawn_and_is_null_in_the_json(opened, tmp_path):
    tab = opened(with_fit([19], [17000]))
    assert tab.locator("rect").count() == 0
    assert "no finite estimate" in tab.locator(".forest").inner_text()
    assert results_in(tmp_path)["analyses"][0]["tables"]["main"]["data"][0][-1] is None


def test_many_sites_and_terms_are_drawn_within_bounds(opened):
    rng = np.random.default_rng(0)
    rows = [
        (f"x{k}", f"s{j}", rng.normal(), 1 if j else np.nan) for k in range(22) for j in range(60)
    ]
    sites = pd.DataFrame(rows, columns=["term", "site", "estimate", "std_err"])
    tab = opened(with_fit(rng.normal(size=22), np.ones(22), sites))
    assert (tab.locator(".crowd").count(), tab.locator(".crowd circle").count()) == (20, 20 * 59)
    assert "No finite estimate at 1 site: s0." in tab.locator(".forest").last.inner_text()
    assert "Only the first 20 terms" in tab.locator("section").inner_text()
    for _ in at_each_width(tab):
        assert tab.locator(".crowd td > svg").first.bounding_box()["height"] > 100


def test_survival_curves_are_steps_in_their_bands_above_their_numbers_at_risk(opened):
    findings = findings_of(
        {"name": "kaplan_meier", "by": "arm", "at": [*range(0, 361, 10)]} | TIMES
    )
    tab, curves = opened(findings), findings.analyses[0].result
    figure, times = tab.locator(".survival"), np.arange(15, 330, 30)
    inside = """(path, [x, y, filled]) => {
        const point = new DOMPoint(x, y).matrixTransform(path.getScreenCTM().inverse());
        if (filled) return path.isPointInFill(point);
        const corners = path.getAttribute('d').slice(1).split('L').map(p => p.split(' '));
        const after = corners.findIndex(([at]) => at > point.x);
        return [after - 1, after].every(k => Math.abs(corners[k][1] - point.y) < 5);
    }"""
    for _ in at_each_width(tab):
        ticks, box = figure.locator(".ticks span"), figure.locator(".plot").bounding_box()
        assert scale_of(figure)(box["x"] + np.array([0, box["width"]])) == pytest.approx(
            [0, 360], abs=2
        )
        for k, (label, curve) in enumerate(curves.groups.items()):
            counts = figure.locator(".counts").nth(k).locator("span")
            assert edges(counts).mean(1) == pytest.approx(edges(ticks).mean(1), abs=1)
            expected = curves.at_risk.loc[label, [*map(float, ticks.all_inner_texts())]]
            assert counts.all_inner_texts() == [*map(str, expected)]
            for time in times[1::4]:
                low, high = curve.conf_int(time)
                for kind, height, holds in [
                    ("curve", curve.survival(time), True),
                    *(("band", y, low < y < high) for y in (low - 0.02, low + 0.02, high + 0.02)),
                ]:
                    x = box["x"] + box["width"] * time / 360
                    y = box["y"] + box["height"] * (1 - height)
                    path = figure.locator(f".plot .{kind}").nth(k)
                    assert path.evaluate(inside, [float(x), float(y), kind == "band"]) == holds


def test_curves_with_no_events_or_that_reach_zero_are_drawn(opened):
    curves = {"name": "kaplan_meier", "by": "arm"} | TIMES
    tab = opened(findings_of(curves | {"event": "died > 1"}, curves | {"where": "died == 1"}))
    assert tab.locator(".plot .curve").count() == 4
    assert "has no events" in tab.locator("#analysis-1 .warning").first.inner_text()
