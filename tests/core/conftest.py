import pytest

from tests.core.support import write


@pytest.fixture
def pair(tmp_path):
    """a.json and b.json differ at /x; same.json matches a.json."""
    write(
        tmp_path,
        {"a.json": {"x": 1, "y": "k"}, "b.json": {"x": 2, "y": "k"}, "same.json": '{"y":"k","x":1.0}'},
    )
    return tmp_path
