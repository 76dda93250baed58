"""Plans, from their files to the outcomes, the page and the JUnit file."""

import base64
import hashlib
import io
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile

import starreach as sr
from starreach import cli
from starreach.claims.options import DECLARED
from starreach.cli import verify
from starreach.cli.plan import plan_keys, read_plan
from starreach.engines import decide
from starreach.studies import run
from starreach.studies.context import Context
from tests.reports.test_report import Page
from tests.studies.models import mean_classifier, save_onnx

#: Under linf, the radii are 1, 1 and 0.05, and the last sample is misclassified.
X = np.array([[[3, 1]] * 3, [[1, 3]] * 3, [[1.1, 1]] * 3, [[1, 2]] * 3], np.float32)
TOP = 'version = 1\nmodel = "m.onnx"\ndata = "d.npz"\n'
PLAN = Path("plans/plan.toml")


def requirement(name, *lines):
    return "\n".join(["[[requirement]]", f"name = {json.dumps(name)}", *lines, ""])


QUIET = requirement("Quiet", 'perturb = "linf:0.01"', "pr = 100")
LOUD = requirement("Loud", 'perturb = "linf:0.5"', "accuracy = 75")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PLAN.parent.mkdir()
    mean_classifier("plans/m.onnx", head="Softmax")
    np.savez("plans/d.npz", x=X, y=[0, 1, 0, 0])
    monkeypatch.setattr(run, "run_on", lambda _, context, tasks: run.run_here(context, tasks))


@pytest.fixture
def queries(monkeypatch):
    """The samples that were put to the engines."""
    asked, ask = [], Context.ask

    def counted(self, case, *arguments, **keywords):
        asked.append(case.sample)
        return ask(self, case, *arguments, **keywords)

    monkeypatch.setattr(Context, "ask", counted)
    return asked


def signoff(*parts, out="out"):
    PLAN.write_text("".join(parts), "utf-8")
    return sr.signoff(PLAN, out=out)


def command(*parts):
    PLAN.write_text("".join(parts), "utf-8")
    return cli.main(["signoff", str(PLAN), "--out", "out"])


def outcomes(result):
    return {each.name: each.outcome for each in result.requirements}


def leave_open(monkeypatch):
    """Make every query end as unknown."""

    def refuse(*_):
        raise sr.UnsupportedError("no bound")

    monkeypatch.setattr(decide, "decide", refuse)


def test_the_outcomes_the_status_and_the_files(capsys):
    assert command(TOP, QUIET) == 0
    assert command(TOP, QUIET, LOUD) == 3
    error = capsys.readouterr().err
    assert "failed: Loud: the certified accuracy of linf at 0.5 is 50.00%" in error
    assert "2 of 4 proved, 1 refuted, 1 wrong without noise" in error
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["2", "1", "0"]
    assert [(c.get("name"), c.find("failure") is None) for c in suite] == [
        ("Quiet", True),
        ("Loud", False),
    ]
    folders = sorted(path.parent for path in Path("out").glob("*/results.csv"))
    assert [sr.load_report(each).cells[0].verified for each in folders] == [2, 3]


def test_open_queries_leave_undecided_only_what_they_could_meet(monkeypatch, capsys):
    leave_open(monkeypatch)
    assert command(TOP, QUIET, LOUD) == 4
    assert "3 open, 1 wrong without noise; proofs of the open" in capsys.readouterr().err
    cases = ElementTree.parse("out/junit.xml").iter("testcase")
    assert [case.find("error").get("type") for case in cases] == ["undecided"] * 2
    assert command(TOP, QUIET, LOUD.replace("75", "76")) == 3
    assert "no proof of the open queries can meet it" in capsys.readouterr().err
    monkeypatch.setattr(decide, "decide", lambda *_: 1 / 0)
    assert command(TOP, QUIET.replace("0.01", "0.02")) == 4


def test_the_gates_of_verify_tell_open_queries_from_refuted_ones(monkeypatch, capsys):
    line = "verify plans/m.onnx plans/d.npz --perturb linf:0.5 --require-pr 100 --out"
    assert cli.main([*line.split(), "a"]) == 3
    assert re.search(r"failed: .*: 2 of 4 proved, 1 refuted", capsys.readouterr().err)
    leave_open(monkeypatch)
    assert cli.main([*line.split(), "b"]) == 3
    assert re.search(r"undecided: .*: 0 of 4 proved, 3 open", capsys.readouterr().err)


def test_a_class_that_fires_without_noise_fails_the_requirement():
    np.savez("plans/d.npz", x=X[:2])
    result = signoff(TOP, requirement("Never", 'perturb = "linf:0.1"', "never = 1", "pr = 100"))
    assert result.requirements[0].report.cells[0].pr == 100
    assert (result.status, outcomes(result)) == (3, {"Never": "failed"})


def test_editing_a_plan_loses_nothing_and_repeats_nothing(queries):
    first = signoff(TOP, QUIET, LOUD)
    stored = {path: path.read_bytes() for path in Path("out").glob("*/results.csv")}
    assert len(queries) == 6
    second = signoff(TOP, LOUD.replace("75", "50"), QUIET.replace("Quiet", "Renamed"))
    assert (outcomes(second), len(queries)) == ({"Loud": "met", "Renamed": "met"}, 6)
    # The folder keeps the refuted rows of the larger eps, which no longer count.
    third = signoff(TOP, LOUD.replace("0.5", "0.02"))
    assert (outcomes(third), len(queries)) == ({"Loud": "met"}, 9)
    assert cli.main(["report", "out", "--out", "again.html"]) == 0
    assert Path("again.html").read_bytes() == Path("out/report.html").read_bytes()
    shutil.copy("plans/m.onnx", "first.onnx")
    mean_classifier("plans/m.onnx", weight=((0, 1), (1, 0)))
    assert signoff(TOP, "classes = [0, 1]\n", QUIET, LOUD).status == 3
    shutil.copy("first.onnx", "plans/m.onnx")
    queries.clear()
    last = signoff(TOP, QUIET, LOUD)
    assert [e.report.rows for e in last.requirements] == [e.report.rows for e in first.requirements]
    assert not queries
    for path, content in stored.items():
        assert set(content.splitlines()) <= set(path.read_bytes().splitlines())


def test_a_run_that_is_cut_short_leaves_no_earlier_outcome(monkeypatch, queries):
    signoff(TOP, QUIET)
    with monkeypatch.context() as patch:
        patch.setattr(Context, "finding", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert command(TOP, QUIET, LOUD) == 130
    assert [path.name for path in Path("out").glob("[!.]*.*")] == []
    queries.clear()
    assert command(TOP, QUIET, LOUD) == 3
    assert len(queries) == 3


def test_names_stay_text_and_never_share_a_folder():
    names = [
        "<script>a</script> & b",
        "../a/b",
        "..\\a\\b",
        "A b",
        "a B",
        "CON",
        "静か",
        "\uffff\x01x",
    ]
    names += ["long " * 80 + end for end in "12"]
    lines = 'perturb = "linf:0.01"', "pr = 100", "samples = [0]"
    result = signoff(TOP, 'title = "<b>t</b>"\n', *(requirement(name, *lines) for name in names))
    folders = [each.report.folder for each in result.requirements]
    assert len({folder.name.casefold() for folder in folders}) == len(names)
    assert all(
        f.parent == Path("out") and re.fullmatch(r"[a-z0-9-]{1,64}", f.name) for f in folders
    )
    cases = ElementTree.parse("out/junit.xml").iter("testcase")
    assert [case.get("name") for case in cases][:7] == names[:7]
    page = Page(Path("out/report.html").read_text("utf-8"))
    assert not page.tags & {"script", "link", "b"}
    assert {"<b>t</b>", f"1. {names[0]}", "Only 1 of the data's 4 samples were run."} <= {
        *page.texts
    }


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            "accuracy",
            "acuracy",
            'requirement "Loud": unknown key `acuracy`; did you mean `accuracy`',
        ),
        ("model =", "modle =", "did you mean `model`"),
        ("[[requirement]]", "[[requirements]]", "did you mean `requirement`"),
        ("version = 1", "", "has no version"),
        ("version = 1", "version = 2", "has version 2"),
        ("version = 1", "version = true", "has version true"),
        ("= 75", "= 101", "not a percentage"),
        ("= 75", "= true", "`accuracy = true`"),
        ("= 75", "= [75, 80]", "not a percentage"),
        ("= 75", "= 75,5", "not a TOML file"),
        ("accuracy = 75", "", "needs a percentage"),
        ('name = "Loud"', "", "requirement 2: it needs a name"),
        ('"Loud"', '"Quiet"', 'two requirements have the name "Quiet"'),
        ('perturb = "linf:0.5"', "", "needs the key `perturb`"),
        ("linf:0.5", "lnif:0.5", "invalid choice"),
        ("linf:0.5", "linf", "`perturb` linf needs `eps`"),
        ("= 75", '= 75\ntimeout = "soon"', "it takes a number"),
        ("= 75", "= 75\njobs = 1.5", "a whole number"),
        ("= 75", '= 75\nevery_step = "yes"', "true or false"),
        ("= 75", '= 75\nmethod = "fast"', 'one of "auto"'),
        ("= 75", "= 75\nclip = [1]", "2 values"),
        ("= 75", "= 75\nsamples = []", "at least one"),
        ("= 75", "= 75\ntitle = 3", "it takes text"),
        ("= 75", "= 75\nprop = 3", "a table of weight"),
        ("= 75", '= 75\nout = "x"', "chooses the folders"),
        ("= 75", '= 75\ndata = "absent.npz"', "no file or folder plans/absent.npz"),
        ("= 75", '= 75\ndata = ["d.npz", "d.npz"]', "the name of a file"),
        ("= 75", '= 75\ninput = {h = "h.npy"}', "no file or folder plans/h.npy"),
        ("= 75", '= 75\nmodel = "d.npz"', "d.npz"),
        ("= 75", "= 75\ndepth = 2", "`depth` applies only to `method` deeppoly"),
        ("= 75", '= 75\nmodel = "short.onnx"', "give `window` and `hop`"),
        ("= 75", "= 0.75", 'it is a percentage; write 75, or "0.75%"'),
        ("= 75", "= 75\nnever = 1", "`accuracy` needs labels"),
        (
            "= 75",
            '= 75\nmodel = "steps.onnx"',
            "as in `output_step = -1`, or give `every_step = true`",
        ),
    ],
)
def test_a_fault_anywhere_is_named_before_any_query(old, new, cause, capsys, queries):
    save_onnx("plans/steps.onnx", [("Relu", "x", "y", {})], (1, "time", 2))
    save_onnx("plans/short.onnx", [("Relu", "x", "y", {})], (1, 1, 2))
    assert command((TOP + QUIET + LOUD).replace(old, new)) == 2
    (line,) = capsys.readouterr().err.replace("\\", "/").splitlines()
    assert cause in line
    assert "plans/plan.toml" in line
    assert not queries
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["report.html", "junit.xml", "signoff.json", "manifest.json"])
def test_a_users_file_is_not_replaced(name, queries):
    Path("out").mkdir()
    Path("out", name).write_text("<testsuites/>")
    assert command(TOP, QUIET) == 2
    assert [path.read_text() for path in Path("out").iterdir()] == ["<testsuites/>"]
    assert not queries


def test_every_option_and_flag_is_a_key():
    parser = cli.Parser()
    verify.add_arguments(parser)
    flags = set(re.findall(r"^  --([a-z-]+)", parser.format_help(), re.MULTILINE)) - {"out"}
    keys = {flag.removeprefix("require-").replace("-", "_") for flag in flags}
    assert keys | DECLARED.keys() - {"out"} | {"model", "data"} == plan_keys().keys()


def test_values_are_read_as_their_flags_would_be():
    np.save("plans/h.npy", [1.0])
    lines = [
        *('Perturb = ["linf", "l2:1"]', 'eps = [0.1, "0.2"]', "require-pr = '90%'"),
        *('classes = ["a,b", "c"]', 'samples = "1:3"', "threshold = 0.5", "every_step = true"),
        *("inputs = {h = '.\\h.npy', sr = 8000, v = [1, 2]}", 'state = "a=b"', "timeout = false"),
    ]
    text = TOP + "timeout = 5\n" + requirement("a", *lines)
    PLAN.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    plan = read_plan(PLAN)
    given = vars(plan.requirements[0].arguments)
    assert [[link.kind for link in chain] for chain in given.pop("perturb")] == [["linf"], ["l2"]]
    assert given == {
        "model": str(Path("plans/m.onnx")),
        "data": str(Path("plans/d.npz")),
        "eps": ["0.1", "0.2"],
        "require_pr": 90,
        "classes": ["a,b", "c"],
        "samples": slice(1, 3),
        "threshold": [0.5],
        "every_step": True,
        "input": [f"h={Path('plans/h.npy')}", "sr=8000", "v=[1, 2]"],
        "state": ["a=b"],
    }
    assert plan.sha256 == hashlib.sha256(PLAN.read_bytes()).hexdigest()


def test_a_default_is_passed_over_where_it_does_not_apply():
    defaults = 'noise = "d.npz"\neps = 0.01\ndepth = 1\nfull_scale = 1\naccuracy = 100\n'
    prop = "prop = {weight = [[1, -1]], bias = [0], clause = [0]}"
    own = requirement("Property", 'perturb = "linf"', prop, "samples = [0, 2]", "pr = 100")
    result = signoff(TOP, defaults, QUIET, own)
    assert [each.floors for each in result.requirements] == [
        {"pr": 100, "accuracy": 100},
        {"pr": 100},
    ]
    assert outcomes(result) == {"Quiet": "failed", "Property": "met"}


def test_the_page_goes_from_the_outcomes_to_the_details():
    result = signoff(TOP, QUIET, LOUD)
    text = " ".join(Page(Path("out/report.html").read_text("utf-8")).texts)
    facts = [
        *(
            "has failed (1 met, 1 failed)",
            "2. Loud",
            "75% required",
            "The goal is that",
            "Not covered",
        ),
        hashlib.sha256(Path("plans/m.onnx").read_bytes()).hexdigest(),
        *(hashlib.sha256(PLAN.read_bytes()).hexdigest(), result.date[:10], sr.__version__),
        *("turns 0 into 1", "1, where the label is 0", "PR proved", "Reviewer"),
    ]
    assert re.search(".*".join(map(re.escape, facts)), text, re.DOTALL)
    assert result.to_html().count("<img") == 1  # The counterexample, and no chart of one point.


@pytest.mark.parametrize("seconds", [20, 600])
@pytest.mark.parametrize(("peak", "players"), [(0.45, 2), (0.6, 1)])
def test_a_false_wake_is_played_around_its_moment(seconds, peak, players):
    weights = {"w": np.outer(np.eye(1000)[0], [0, 1]), "b": [0.5, 0]}
    save_onnx("plans/m.onnx", [("Gemm", "x w b", "y", {})], (1, 1000), **weights)
    clip = np.linspace(0.01, 0.02, 1000 * seconds)
    clip[-5000] = peak
    soundfile.write("plans/long.wav", clip, 1000, "FLOAT")
    lines = 'data = "long.wav"', "window = 1000", "sample_rate = 1000", "never = 1", "timeout = 99"
    result = signoff(TOP, requirement("No wake", *lines, 'perturb = "gain:3"', "pr = 100"))
    page = Path("out/report.html").read_text("utf-8")
    sounds = re.findall(r"data:audio/wav;base64,(.*?)\"", page)
    clips = [soundfile.read(io.BytesIO(base64.b64decode(each)))[0] for each in sounds]
    assert len(clips) == players
    assert (clips[0].max(), clips[-1].max() > 0.5) == (pytest.approx(peak, abs=1e-3), True)
    assert all(len(clip) <= 5000 for clip in clips)
    assert f"at {seconds - 4}.00 s" in page
    assert f"False wakes an hour: {3600 // seconds}," in page
    assert result.status == 3


def test_two_sign_offs_are_compared_requirement_by_requirement(capsys):
    tight = requirement("Tight", 'perturb = "linf:0.9"', "pr = 60")
    signoff(TOP, QUIET, tight, out="before")
    signoff(TOP, tight, QUIET.replace("Quiet", "Renamed"), LOUD, out="same")
    signoff(TOP, QUIET, out="fewer")
    mean_classifier("plans/m.onnx", weight=((1.5, 0), (0, 1)))
    signoff(TOP, QUIET, tight.replace("60", "70"), out="after")

    def compare(*words):
        return cli.main(["compare", *words, "--fail-on-loss"]), capsys.readouterr().out

    status, text = compare("before", "same")
    assert status == 0
    assert "Renamed (was Quiet): met before, met after" in text
    assert "Loud: absent before, failed after" in text
    status, text = compare("before", "fewer")
    assert (status, "2 proved before but not run after" in text) == (3, True)
    status, text = compare("before", "after", "--out", "changes.html")
    assert status == 3
    assert "Tight: met before, failed after; 1 lost, 0 gained" in text
    page = Page(Path("changes.html").read_text("utf-8"))
    assert "Proofs: 1 lost, 0 gained, 1 requirement no longer met." in page.texts
    assert sum(source.startswith("data:image") for source in page.sources) == 1
    assert compare("before", str(next(Path("after").glob("tight-*"))))[0] == 2


def test_a_sign_off_that_has_lost_rows_does_not_open(capsys):
    table = signoff(TOP, LOUD).requirements[0].report.folder / "results.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:3]))
    assert cli.main(["report", "out"]) == 2
    assert "lacks rows" in capsys.readouterr().err


def test_the_plan_that_tries_an_installed_package_is_met():
    pytest.importorskip("ai_edge_litert")
    plan = Path(__file__).parents[2] / "evidence/cases/signoff/plan.toml"
    result = sr.signoff(plan, "out")
    assert (result.status, result.requirements[0].report.cells[0].verified) == (0, 4)
    assert "LiteRT" in Path("out/report.html").read_text("utf-8")
