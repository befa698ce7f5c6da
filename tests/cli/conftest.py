import sys
from pathlib import Path

import pytest

from tests.cli.helpers import CONFIG, RECIPE


@pytest.fixture(autouse=True)
def project(_own_folder_and_device, monkeypatch):
    Path("project").mkdir()
    Path("project/my_recipe.py").write_text(RECIPE)
    Path("project/config.yaml").write_text(CONFIG)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    yield
    sys.modules.pop("my_recipe", None)
