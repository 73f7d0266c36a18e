import pytest

from moe_ft.workflows import train as run
from tests.conftest import train_flags


@pytest.fixture
def refused_early(base, data, tmp_path, refused, monkeypatch):
    """Run `train` with flags that it must refuse before it loads weights or writes, and return its message."""
    monkeypatch.setattr(run, "load_model", lambda *_, **__: pytest.fail("the weights were loaded"))

    def attempt(*flags):
        message = refused(train_flags(base, data, tmp_path / "run", *flags))
        assert not (tmp_path / "run").exists()
        return message

    return attempt
