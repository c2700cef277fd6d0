import pytest

from json_regress import RegressionError
from json_regress.engine.baselines import Regress


class Baselines:
    """The fixture's checks of one test, run again and again in one folder."""

    def __init__(self, folder):
        self.folder = folder

    def check(self, value, *, update=False, repro=None, **rules):
        regress = Regress(folder=self.folder, test="test_value", update=update, repro=repro)
        try:
            return regress(value, **rules)
        except RegressionError as error:
            return error.report

    def write(self, value, **rules):
        report = self.check(value, update=True, **rules)
        assert report, report.summary()
        (path,) = self.folder.iterdir()
        return path


@pytest.fixture
def baselines(tmp_path):
    return Baselines(tmp_path / "baselines")
