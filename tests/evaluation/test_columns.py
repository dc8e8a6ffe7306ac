"""The catalogue of columns, and the tables of their code."""

import pytest
import torch

from bench import api
from bench.core.errors import BadInput
from bench.evaluation.attacks.dispatch import ATTACKS
from bench.evaluation.measure import DIAGNOSTIC_FUNCTIONS
from bench.records.columns import COLUMNS, DIAGNOSTICS, Column, check_diagnostic, is_attack


def test_every_column_has_its_code():
    assert set(ATTACKS) == set(filter(is_attack, COLUMNS))
    assert set(DIAGNOSTIC_FUNCTIONS) == set(DIAGNOSTICS)


def test_a_new_attack_takes_only_those_two_entries(trained, monkeypatch):
    monkeypatch.setitem(COLUMNS, "blank", Column("Blank"))
    monkeypatch.setitem(ATTACKS, "blank", lambda _, images, *__: torch.full_like(images, 0.5))
    scores = api.evaluate(api.load_model(trained["no-at"].path), dataset="digits", eps=0.5, attacks=["blank"], size=50)
    assert scores["blank"] < 25 < scores["sa"]


@pytest.mark.parametrize(
    ("name", "norm", "message"), [("eigenvalu", "linf", "eigenvalue"), ("sparsity", "l2", "L-infinity only")]
)
def test_an_unknown_or_undefined_diagnostic_is_refused(name, norm, message):
    with pytest.raises(BadInput, match=message):
        check_diagnostic(name, norm)
