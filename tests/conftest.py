import os

# The matrices here are small and pytest-xdist already uses every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest
from hypothesis import settings

from benchmarks.folders import EVIDENCE, PUBLIC, absence

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def evidence():
    """The folder of the project's own networks, samples and recorded results."""
    return EVIDENCE


@pytest.fixture(scope="session")
def public():
    """Gives the path of a third party's file or folder, and skips the test if it is absent."""

    def path(name):
        if not (PUBLIC / name).exists():
            pytest.skip(absence(name))
        return PUBLIC / name

    return path
