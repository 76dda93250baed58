"""Where tests and benchmarks find their files (evidence/README.md)."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: Networks, samples and recorded results that were made for this project.
EVIDENCE = ROOT / "evidence"

_SHARED = Path(os.environ.get("STARREACH_SHARED", ROOT.parent / "shared"), "public")
#: Third parties' files. Several clones may share one copy.
PUBLIC = _SHARED if "STARREACH_SHARED" in os.environ or _SHARED.is_dir() else EVIDENCE / "public"


def absence(name: str) -> str:
    return f"needs a third party's {name}: see `python benchmarks/download.py --help`"
