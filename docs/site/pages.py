"""MkDocs hooks: the README as the home page, and a reference page for each group of names."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
#: The pages that lie at the top of the repository.
FROM_ROOT = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}
#: Each page's title, and the modules whose public names it takes. The first match counts.
PAGES = {
    "data": ("Data", ("datasets",)),
    "models": ("Models and layers", ("importers", "layers", "model", "training", "ir", "relax")),
    "stars": ("Stars", ("sets",)),
    "results": ("Reports and plots", ("reports",)),
    "perturbations": ("Perturbations", ("perturbations",)),
    "verifying": ("Verifying", ("",)),
}
_EXPORTS = "claim counterexample in_words notes table to_frame to_csv to_markdown to_latex to_html"
_PLOTS = "plot_pr plot_counterexample plot_spectrograms"
_SET = (
    "c V C d concatenate affine_map minkowski_sum intersect convex_hull within reshape transpose "
    "project relu leaky_relu clip sigmoid tanh maximum split_relu split_clip bounds "
    "quick_bounds is_empty contains sample vertices volume polygon plot to_cvxpy save load"
)
#: The members that are public. A class's others serve the package itself.
MEMBERS = {
    "case_studies": "model_path vowels noise synthetic_digits",
    "speech": "fsdd speech_commands",
    "Dataset": "subset",
    "Model": "__call__ evaluate reach layers build",
    "Tensor": "linear apply relu sigmoid tanh maximum sum mean max prod softmax reshape transpose",
    "LSTM": "reach",
    "MFCC": "before from_toml",
    "Stream": "starts",
    "Perturbation": "then box star at scaled disturb combinations",
    "Sample": "along_time",
    "Signal": "of plus take filter noisy labelled",
    "Property": "between",
    "Report": f"cells summary {_EXPORTS} {_PLOTS} plot_runtime plot_steps",
    "Radii": f"{_EXPORTS} {_PLOTS}",
    "Probabilities": _EXPORTS,
    "Star": f"from_bounds {_SET}",
    "StarUnion": _SET,
}
_LINK = re.compile(r"(!?)\[([^\]]*)\]\((?!\w+:|#)([^)]+)\)")


def _reference() -> dict[str, str]:
    texts = {page: f"# {title}\n" for page, (title, _) in PAGES.items()}
    stub = (ROOT / "src/starreach/__init__.pyi").read_text("utf-8")
    names = re.findall(r"^from \.(\S+) import (\w+)", stub, re.M)
    # Functions first, as they are where a reader starts.
    for module, name in sorted(names, key=lambda each: (each[1] != "verify", each[1][0].isupper())):
        page = next(page for page, (_, starts) in PAGES.items() if module.startswith(starts))
        members = ", ".join(MEMBERS.get(name, "").split())
        options = f"{{members: [{members}], inherited_members: [{members}]}}"
        texts[page] += f"\n::: starreach.{module}.{name}\n    options: {options}\n"
    return texts


def on_files(files, config):
    for page, name in FROM_ROOT.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text("utf-8")))
    for page, text in _reference().items():
        files.append(File.generated(config, f"reference/{page}.md", content=text))
    return files


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository. One to a file that the site lacks becomes its path."""
    here = (ROOT / "docs" / page.file.src_uri).parent
    origin = ROOT if page.file.src_uri in FROM_ROOT else here

    def moved(match):
        mark, text, link = match.groups()
        path, hash_, anchor = link.partition("#")
        target = (origin / path).resolve()
        for shown, name in FROM_ROOT.items():
            target = ROOT / "docs" / shown if target == ROOT / name else target
        if target.is_relative_to(ROOT / "docs"):
            return (
                f"{mark}[{text}]({Path(os.path.relpath(target, here)).as_posix()}{hash_}{anchor})"
            )
        return f"{text} (`{target.relative_to(ROOT).as_posix()}`)" if target.exists() else match[0]

    # Odd parts are code, where a[i](x) is no link.
    parts = re.split(r"(^```.*?^```)", markdown, flags=re.M | re.S)
    return "".join(part if k % 2 else _LINK.sub(moved, part) for k, part in enumerate(parts))
