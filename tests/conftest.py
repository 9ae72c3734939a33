from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def data():
    """The folder of outside data, which is not part of the repository."""
    if not DATA.is_dir():
        pytest.skip(f"no outside data at {DATA}")
    return DATA
