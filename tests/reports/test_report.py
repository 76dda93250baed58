import csv
import io
import re
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import starreach as sr
from starreach.reports.figures import rendered
from tests.studies.models import Faulty, mean_classifier, pairs

CLASSES = ["<script>a_b & 5%$^", "=SUM(A1)|x"]
NAMES = ["<img src=x>.wav", "-2+3", "'quoted", "@home\\$x^$"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    x = [[4.0, 0.0], [0.0, 3.0], [9.0, 0.0], [1.0, 0.0]]
    data = sr.Dataset(x, [0, 1, 0, 0], class_names=CLASSES, names=NAMES)
    out = tmp_path_factory.mktemp("out")
    sweep = [sr.Linf(0.1), sr.Linf(1), sr.Linf(2)]
    sr.verify(
        Faulty(sr.UnsupportedError("open"), trigger=6), data, sweep, out=out, title="<b>t</b>"
    )
    return sr.load_report(out)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = Page(report.to_html())
    assert not page.tags & {"script", "link", "b"}
    files = [source for source in page.sources if not source.startswith("#")]
    assert len(files) == 3  # Two counterexamples, and PR against ε.
    assert all(source.startswith("data:image/png;base64,") for source in files)
    assert {*CLASSES, *NAMES, "<b>t</b>"} <= set(page.texts)
    assert "script" not in Page(report._repr_html_()).tags


def test_csv_runs_no_formula_and_names_come_back(report):
    rows = list(csv.DictReader(io.StringIO(report.to_csv())))
    assert not [r for r in rows if {r["name"][0], r["class_name"][0]} & set("=+-@")]
    frame = report.to_frame()
    assert list(frame.name.unique()) == NAMES
    assert list(frame.class_name.unique()) == CLASSES
    assert list(frame.margin_lower) == [float(row["margin_lower"]) for row in rows]


def test_latex_and_markdown_escape_names(report):
    table = report.table(by_class=True)
    assert r"\textless{}script\textgreater{}a\_b \& 5\%\$\textasciicircum{}" in table.to_latex()
    assert not re.search(r"(?<!\\)[%_]", table.to_latex())
    assert r"=SUM(A1)\|x" in table.to_markdown()
    bars = {len(re.findall(r"(?<!\\)\|", line)) for line in table.to_markdown().splitlines()}
    assert bars == {len(table.header) + 1}


def test_the_pr_plot_draws_the_bracket(report):
    summary = report.summary()
    assert (list(summary.pr), list(summary.pr_upper)) == ([100, 75, 25], [100, 75, 50])
    (ax,) = report.plot_pr().axes
    assert ax.lines[0].get_xydata().tolist() == [[0.1, 100], [1, 75], [2, 25]]
    assert ax.lines[0].get_drawstyle() == "default"  # Steps would drop where nothing was run.
    assert ax.collections[0].get_segments()[2].tolist() == [[2, 25], [2, 50]]
    (ax,) = report.plot_runtime().axes
    assert list(ax.lines[0].get_ydata()) == pytest.approx(list(summary.seconds), nan_ok=True)


def test_a_counterexample_is_drawn_along_time_in_any_layout(tmp_path):
    model = mean_classifier(tmp_path / "m.onnx", shape=(1, 2, "time"))
    report = sr.verify(model, sr.Dataset([[[1, 1], [2, 1], [3, 1]]], [0]), sr.SFAI(1))
    original, found = report.plot_counterexample().axes[0].lines
    assert list(original.get_ydata()) == [1, 2, 3]
    assert list(found.get_ydata()) == list(report.counterexample(report.rows[0])[0, 0])


def test_output_ranges_are_those_of_the_logits(tmp_path):
    model = mean_classifier(tmp_path / "m.onnx", head="Softmax")
    data = sr.Dataset([[[5, 1]] * 3], [0], class_names=CLASSES)
    figure = sr.plot_output_ranges(model, data, sr.Linf(0.5))
    rival, own = (lines.get_segments()[0][:, 1] for lines in figure.axes[0].collections)
    np.testing.assert_allclose([own, rival], [[4.5, 5.5], [0.5, 1.5]])
    assert rendered(figure).startswith(b"\x89PNG")


def test_the_reach_set_holds_its_samples():
    (ax,) = sr.plot_reach_set(sr.Dense([[1.0, 1.0], [1.0, -2.0]]), pairs(1), sr.Linf(1)).axes
    from matplotlib.path import Path

    corners = ax.patches[0].get_xy()
    np.testing.assert_allclose([corners.min(0), corners.max(0)], [[0, -1], [4, 5]], atol=1e-6)
    assert Path(corners).contains_points(2 + 0.999 * (ax.lines[0].get_xydata() - 2)).all()
    assert {tuple(point) for point in ax.lines[1].get_xydata()} >= {(0, 3), (2, 5), (4, 1), (2, -1)}


@pytest.mark.parametrize("shape", [(1, 3, 2), (3, 2)])
def test_the_tube_runs_over_steps_or_else_over_samples(shape):
    data = sr.Dataset(np.arange(6.0).reshape(shape))
    (ax,) = sr.plot_reach_tube(
        sr.Dense([[0.0, 1.0], [1.0, 1.0]]), data, sr.Linf(0.5), output=1
    ).axes
    corners = {tuple(point) for point in ax.collections[0].get_paths()[0].vertices.round(6)}
    assert corners == {(0, 0), (0, 2), (1, 4), (1, 6), (2, 8), (2, 10)}


def test_a_line_that_another_eps_settled_shows_no_time():
    first_wins, data = sr.Dense([[1.0, -1.0], [0.0, 0.0]]), sr.Dataset([[3.0, 1.0]], [0])
    report = sr.verify(first_wins, data, [sr.Linf(eps) for eps in (0.1, 0.2, 0.3)])
    assert [line[-1] == "implied" for line in report.table().rows] == [True, True, False]


def test_a_digest_is_shown_only_where_it_tells_lines_apart():
    first_wins, data = sr.Dense([[1.0, -1.0], [0.0, 0.0]]), sr.Dataset([[3.0, 1.0]], [0])
    asked = [sr.Directions(0.1, [[1, 0]]), sr.Directions(0.1, [[0, 1]])]
    alone, together = (sr.verify(first_wins, data, each).table() for each in (asked[0], asked))
    assert alone.rows[0][0] == "directions"
    assert {line[0] for line in together.rows} == {f"directions {p.options}" for p in asked}


def test_the_page_says_what_was_asked(report):
    page = report.to_html()
    assert "The goal is that the class stays the same" in page
    assert (
        page.lower().index("each value moves by up to")
        < page.index("Not covered")
        < page.index("<table")
    )


def test_a_plot_of_loud_audio_saturates_as_verify_does():
    clip = sr.Dataset([np.array([0.8, 0.1])], [0], sample_rate=8000)
    for full_scale, top in (None, 1.0), (np.inf, 0.8 * 10**0.3):
        figure = sr.plot_output_ranges(sr.Dense(np.eye(2)), clip, sr.Gain(6), full_scale=full_scale)
        own = figure.axes[0].collections[1].get_segments()[0][:, 1]
        assert top <= own[1] + 1e-9 < top + 0.4


def test_one_refuted_step_of_an_hour_has_a_column_of_the_plot(report):
    row = replace(report.rows[0], steps="v" * 12_345 + "f" + "v" * 100_000)
    (image,) = sr.Report([row], report.manifest).plot_steps().axes[0].images
    columns = [tuple(colour) for colour in image.get_array()[0]]
    assert sorted(Counter(columns).values()) == [1, 199]
