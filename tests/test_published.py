"""The scripts behind `make reproduce`: their models, and the rule that judges their figures.

CI runs the scripts themselves with `--short`.
"""

import ast
import importlib
import math
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import lsvi_jax as lj

FOLDER = Path(__file__).parents[1] / "benchmarks" / "published"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.mark.parametrize(("ours", "theirs"), [(8, 1), (100, 20), (400, 48)])
@pytest.mark.parametrize("error_is_known", [False, True])
def test_equal_means_agree_and_a_gap_of_eight_errors_does_not(script, ours, theirs, error_is_known):
    rows, rng = script("rows"), np.random.default_rng(0)
    noise = {"error": theirs**-0.5} if error_is_known else {"runs": theirs}

    def share_that_fails(gap):
        figures = [rows.Published(x, **noise) for x in rng.normal(gap, theirs**-0.5, 500)]
        verdicts = [rows.mean_of("", rng.normal(size=ours), x).verdict for x in figures]
        return verdicts.count("FAILS") / len(verdicts)

    assert share_that_fails(0) <= 0.01
    assert share_that_fails(8 * math.sqrt(1 / ours + 1 / theirs)) >= 0.95


@pytest.mark.parametrize(
    ("ours", "published", "expected", "verdict"),
    [
        (104, 100, None, "agrees"),
        (106, 100, None, "FAILS"),
        (94, 100, None, "FAILS"),
        (94, 100, (90, 100), "disagrees"),
        (89, 100, (90, 100), "FAILS"),
        (94, None, (90, 100), "as expected"),
        (101, None, (90, 100), "FAILS"),
        (94, None, None, "-"),
        (math.nan, None, None, "FAILS"),
        (math.nan, 100, None, "FAILS"),
    ],
)
def test_verdicts_on_a_reading_from_a_plot(script, ours, published, expected, verdict):
    rows = script("rows")
    reading = published and rows.Published(published, precision=5)
    assert rows.mean_of("", [ours] * 4, reading, expected).verdict == verdict


def test_the_command_names_a_disagreement_and_fails_on_a_new_one(
    script, monkeypatch, tmp_path, capsys
):
    reproduce, Row = script("reproduce"), script("rows").Row
    found = [Row("known", 9, 1, published=10, margin=0.5, expected=(8, 10))]
    made_up = types.SimpleNamespace(__doc__="Made up.", run=lambda short, ax: found)
    monkeypatch.setitem(sys.modules, "made_up", made_up)
    monkeypatch.setattr(reproduce, "SCRIPTS", ["made_up"])
    reproduce.main(["--short", "--out", str(tmp_path)])
    assert "made_up: known is 9" in capsys.readouterr().out
    found.append(Row("new", 11, 1, published=10, margin=0.5))
    with pytest.raises(SystemExit, match=r"Failed:\n  made_up: new is 11$"):
        reproduce.main(["--short", "--out", str(tmp_path)])
    assert "FAILS" in (tmp_path / "made_up.csv").read_text()


def test_every_script_is_listed_and_uses_only_public_names(script):
    paths = {path.stem: path for path in FOLDER.glob("*.py")}
    assert set(paths) == {*script("reproduce").SCRIPTS, "reproduce", "rows"}
    for node in (x for path in paths.values() for x in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("lsvi_jax")
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "lj":
            assert node.attr in lj.__all__


def test_the_chain_pays_once_and_its_basis_spans_q(script):
    chain = next(script("rlsvi_chain").chains(25, 1))
    q, basis = chain.optimal_q.ravel(), chain.features.reshape(-1, 10)
    assert q.max() == pytest.approx(1)
    assert lj.optimal_value(chain) == pytest.approx((1 - 1 / 25) ** 24)
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, q)[0], q, atol=1e-6)


def test_the_mixture_has_the_published_values_and_is_linear_in_theta(script):
    mixture = script("linear_mixture")
    line, values = mixture.line(), np.random.default_rng(0).normal(size=22)
    assert lj.optimal_value(line) == pytest.approx(10.5738, abs=1e-4)
    assert lj.policy_value(line, np.full((22, 16), 1 / 16)) == pytest.approx(7.1697, abs=1e-4)
    predicted = mixture.REWARDS + mixture.mixed(values) @ mixture.THETA
    np.testing.assert_allclose(predicted, line.backup(0, values), atol=1e-6)


def test_the_streams_have_the_published_constrained_optima(script):
    streams = script("constrained_stream")
    optima = [stream.optimum for stream in map(streams.stream, streams.MU, streams.RHO)]
    published = [2.3213, 2.0203, 1.6681, 1.4370, 1.6662, 1.8800, 1.8869, 2.4218, 1.8416, 2.1602]
    np.testing.assert_allclose(optima, published, atol=5e-4)  # μ and ρ have four digits


def test_the_double_chain_has_the_published_value(script):
    assert lj.optimal_value(script("rf_ucrl").double_chain()) == pytest.approx(2.6495, abs=1e-4)


def test_the_unweighted_design_recovers_theta_from_fewer_pairs(script):
    mdvi = script("discounted_mdvi")
    phi = mdvi.hard_instance(0).features.reshape(60, 4)
    fit = mdvi.design(phi, np.ones(60))
    np.testing.assert_allclose(fit @ phi, np.eye(4), atol=1e-9)
    assert 33 <= fit.any(axis=0).sum() <= 45
