import pytest

from bench import api
from bench.evaluation.attacks.autoattack import Ensemble


@pytest.fixture
def model(trained):
    return api.load_model(trained["n-fgsm"].path)


@pytest.fixture
def attacked(monkeypatch):
    """Each stage of AutoAttack that has run to its end, with its number of images."""
    stages = []
    call = Ensemble.__call__

    def noted(self, model, images, *rest):
        found = call(self, model, images, *rest)
        stages.append((*self.attacks, len(images)))
        return found

    monkeypatch.setattr(Ensemble, "__call__", noted)
    return stages
