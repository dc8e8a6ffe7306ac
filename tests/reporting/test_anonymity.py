import pytest

from bench.reporting.paper.anonymity import find_identifying_text


@pytest.mark.parametrize(
    ("line", "is_found"),
    [
        ('sys.path.append("/home/ada/code")', True),
        (r"data.name = 'C:\Users\ada\x.npz'", True),
        ("# see ~/notes/x", True),
        ("# ada@example.org", True),
        ("# Author: A. L.", True),
        ("#!/usr/bin/env python", False),
        ("x = a /b/ c + 8/255 + weights@inputs.mean(0)", False),
        ("# https://arxiv.org/abs/2202.01181, as its authors do", False),
        ('row = "n-fgsm@train.lr=0.1"', False),
        ('model.name = "../nets/vit.py:make"', False),
    ],
)
def test_text_that_identifies_an_author_is_found(line, is_found):
    assert any(find_identifying_text({"file.py": line}, [], [])) == is_found
    assert not any(find_identifying_text({"file.py": line}, [], [line]))
