"""Finite models in the forms that people hold them: shapes, masks, sparse tables and files."""

import contextlib
import io
import tracemalloc

import jax
import mdptoolbox.example
import mdptoolbox.mdp
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from support import DENSE, RIVER, table_of

import lsvi_jax as lj
from lsvi_jax.envs.files import from_npz
from lsvi_jax.envs.gym import make_gymnasium

P, R = table_of(RIVER)[0], RIVER.rewards[0]
PHI, PSI, THETA = DENSE.features, DENSE.transition_factors, DENSE.reward_weights
STACKED = sp.csr_array(P.reshape(12, 6))
NO_LEFT = np.arange(12).reshape(6, 2) != 0  # state 0 cannot rest


def toolbox_values(transitions, rewards, horizon):
    with contextlib.redirect_stdout(io.StringIO()):
        solver = mdptoolbox.mdp.FiniteHorizon(transitions, rewards, 1, horizon)
    solver.run()
    return solver.V[:, :-1].T


def toolbox_example(name, sparse):
    np.random.seed(0)  # noqa: NPY002 (the toolbox draws from it)
    if name == "forest":
        return mdptoolbox.example.forest(7, is_sparse=sparse)
    return mdptoolbox.example.rand(*name, is_sparse=sparse)


def dense(table):
    return np.array([row.toarray() if sp.issparse(row) else row for row in table])


def peak_memory(build):
    tracemalloc.start()
    try:
        return build(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["forest", (30, 3), (4, 4)], ids=str)
def test_pymdptoolbox_s_examples_with_rewards_in_each_of_its_shapes(name, sparse):
    transitions, own = toolbox_example(name, sparse)
    table, rng = dense(transitions), np.random.default_rng(0)
    actions, states, _ = table.shape
    for rewards in (own, *map(rng.random, (states, (states, actions), table.shape))):
        mdp = lj.from_tables(transitions, rewards, horizon=5, layout="action-first")
        # The toolbox's own sparse code needs an older scipy, and it refuses [S] when S = A.
        plain = dense(rewards)
        plain = np.tile(plain[:, None], actions) if plain.shape == (actions,) else plain
        expected = toolbox_values(table, plain, 5)
        np.testing.assert_allclose(mdp.optimal_q.max(axis=2), expected, atol=1e-12)


def test_rewards_with_two_readings():
    transitions, rewards = toolbox_example((4, 4), sparse=False)
    for horizon in (None, 4):
        with pytest.raises(ValueError, match=r"two readings, \[H,S,A\] and \[A,S,S\]"):
            lj.from_tables(transitions, rewards, horizon=horizon, layout="action-first")
    # Both remedies that the message gives.
    means = (transitions * rewards).sum(axis=2).T
    by_next = lj.from_tables(transitions, means, horizon=4, layout="action-first")
    np.testing.assert_allclose(by_next.optimal_q.max(2), toolbox_values(transitions, rewards, 4))
    by_step = lj.from_tables([transitions] * 4, rewards, layout="action-first")
    np.testing.assert_array_equal(by_step.rewards, rewards)
    for build in (lj.from_tables, jax.jit(lj.from_tables, static_argnames="horizon")):
        with pytest.raises(ValueError, match=r"two readings, \[H,S,A\] and \[S,A,S\]"):
            build(transitions, rewards, horizon=4)


def test_rewards_by_next_state_in_the_state_first_layout():
    arriving = np.broadcast_to(np.arange(6.0), P.shape)
    for transitions, rewards in (
        (P, arriving),
        ([P, P], arriving),
        ([P, P], [arriving, arriving]),
        (STACKED, arriving),
        (STACKED, sp.csr_matrix(arriving.reshape(12, 6))),
        (P, np.where(P > 0, arriving, -np.inf)),  # never paid
    ):
        mdp = lj.from_tables(transitions, rewards, horizon=2)
        np.testing.assert_allclose(mdp.optimal_q[1], P @ np.arange(6.0))


@pytest.mark.parametrize("shape", [(1, -1), (-1, 1)])
def test_vectors_as_matlab_saves_them(shape):
    start, number = np.full(5, 0.2), lambda x: np.array([[x]], float)
    clean = lj.LinearMDP(PHI, PSI[0], THETA[0], horizon=5, initial=start, reward_noise=0.1)
    given = {"horizon": number(5), "initial": start.reshape(shape), "reward_noise": number(0.1)}
    assert lj.LinearMDP(PHI, PSI[0], THETA[0].reshape(shape), **given)._identity == clean._identity
    assert lj.LinearMDP(PHI, PSI, THETA[0].reshape(shape)).horizon == 4
    np.testing.assert_array_equal(clean.backup(0, start.reshape(shape)), clean.backup(0, start))
    by_state = lj.from_tables(P, np.arange(6).reshape(shape), horizon=2)
    np.testing.assert_array_equal(by_state.rewards[0].T, [np.arange(6)] * 2)


def test_one_step_on_both_factors_is_a_horizon_of_one():
    assert lj.LinearMDP(PHI, PSI[:1], THETA[:1]).horizon == 1


SPARSE_FORMS = {
    **{kind: (STACKED.asformat(kind), {}) for kind in ("csr", "csc", "coo", "lil", "dok", "dia")},
    "matrix": (sp.csr_matrix(STACKED, dtype=np.float32), {}),
    "repeats": (
        sp.coo_array((np.tile(STACKED.data / 2, 2), np.tile(STACKED.tocoo().coords, 2))),
        {},
    ),
    "3-D": (sp.coo_array(P), {}),
    "4-D": (sp.coo_array(np.array([P] * 20)), {}),
    "3-D, action first": (sp.coo_array(P.swapaxes(0, 1)), {"layout": "action-first"}),
    "list": ([sp.csr_matrix(P[:, 0]), P[:, 1]], {"layout": "action-first"}),
    "objects": (np.array([sp.csr_matrix(P[:, a]) for a in (0, 1)]), {"layout": "action-first"}),
}


@pytest.mark.parametrize("form", SPARSE_FORMS)
def test_sparse_transitions(form):
    transitions, options = SPARSE_FORMS[form]
    mdp = lj.from_tables(transitions, R, horizon=20, **options)
    np.testing.assert_allclose(mdp.optimal_q, RIVER.optimal_q, atol=1e-5)
    assert (mdp.stationary, mdp._parts.successors.shape[-1]) == (True, 3)


def test_a_model_as_matlab_saves_it(tmp_path):
    cells = np.array([sp.csc_matrix(P[:, a]) for a in (0, 1)])
    arrays = {"transitions": cells, "rewards": sp.csc_matrix(R), "initial": np.eye(6)[0]}
    arrays |= {"horizon": 20.0, "layout": "action-first", "reward_noise": "bernoulli"}
    scipy.io.savemat(tmp_path / "river.mat", arrays)
    loaded = scipy.io.loadmat(tmp_path / "river.mat", spmatrix=True)
    mdp = lj.from_tables(**{name: loaded[name] for name in arrays})
    assert lj.optimal_value(mdp) == pytest.approx(3.397264)


def ring(states, actions=4):
    """Return sparse transitions in which action a moves a states on."""
    pairs = np.arange(states * actions)
    return sp.csr_array((np.ones(len(pairs)), (pairs, sum(divmod(pairs, actions)) % states)))


def test_100_000_states_are_never_made_dense():
    transitions, rewards = ring(100_000), np.arange(100_000) == 9
    mdp, peak = peak_memory(lambda: lj.from_tables(transitions, rewards, horizon=5))
    assert peak < 100e6
    assert lj.optimal_value(mdp) == 2
    assert mdp._parts.reachable().sum(axis=1).tolist() == [1, 4, 7, 10, 13]
    for name in ("features", "transition_factors"):
        with pytest.raises(ValueError, match="above the limit"):
            getattr(mdp, name)


def test_one_very_long_row_is_refused_unless_it_is_forbidden():
    long = sp.vstack([ring(100_000)[:-1], sp.csr_array(np.full((1, 100_000), 1e-5))])
    with pytest.raises(ValueError, match="state 99999, action 3 has 100,000 next states"):
        lj.from_tables(long, np.zeros(100_000), horizon=2)
    rewards = np.append(np.zeros(399_999), -np.inf)
    assert lj.from_tables(long, rewards, horizon=2)._parts.successors.shape[-1] == 1


@pytest.mark.parametrize("convert", [np.asarray, lambda p: sp.csr_array(p.reshape(12, 6))])
def test_a_mask_and_minus_infinity_are_the_same_and_the_row_may_be_empty(convert):
    emptied = convert(P * NO_LEFT[..., None])
    masked = lj.from_tables(emptied, R, horizon=3, available=NO_LEFT)
    marked = lj.from_tables(convert(P), np.where(NO_LEFT, R, -np.inf), horizon=3)
    assert masked._identity == marked._identity != lj.from_tables(P, R, horizon=3)._identity
    np.testing.assert_array_equal(marked.available, [NO_LEFT] * 3)
    np.testing.assert_array_equal(marked.optimal_q == -np.inf, ~marked.available)
    np.testing.assert_allclose(marked._parts.probabilities.sum(axis=-1), 1)
    assert (lj.optimal_value(marked), marked.rewards[0, 0, 0]) == (0, 0)
    with pytest.raises(ValueError, match=r"step 0, state 0, action 0 sum to 0.*pass available="):
        lj.from_tables(emptied, R, available=[NO_LEFT, np.ones((6, 2))])


def test_what_a_model_does_not_use_leaves_no_trace():
    same = lj.LinearMDP([PHI] * 4, PSI, THETA, available=np.ones((5, 3), bool))
    assert (same._identity, same._parts.available, same.features.ndim) == (DENSE._identity, None, 3)


def test_models_keep_the_identity_that_stored_sweeps_know_them_by():
    """The digests were printed by version 0.1.0."""
    assert RIVER._identity == {
        "states": 6,
        "actions": 2,
        "dim": 12,
        "horizon": 20,
        "reward_noise": 0.0,
        "features": "one-hot",
        "transitions": "bb3baf5a17b5ba4c",
        "rewards": "b7d2abf66fe00752",
        "initial": "78c19f52f7328f8e",
    }
    assert lj.envs.deep_sea()._identity == {
        "states": 10,
        "actions": 2,
        "dim": 20,
        "horizon": 10,
        "reward_noise": 0.0,
        "features": "one-hot",
        "transitions": "9fb0dc723da8df96",
        "rewards": "d682c934bc162a54",
        "initial": "abd7f97c5efd3036",
    }


def test_the_reference_plays_tables_that_have_features():
    settings = {"episodes": 8, "bonus_scale": 0.3, "ridge": 0.1}
    tables = lj.from_tables(table_of(DENSE), DENSE.rewards, features=PHI)
    (regret, data), (wanted, same) = (lj.reference.run(x, **settings) for x in (tables, DENSE))
    np.testing.assert_allclose(regret, wanted)
    np.testing.assert_array_equal(data.next_states, same.next_states)


def test_a_bundled_model_is_built_without_a_copy_or_refused():
    mdp, peak = peak_memory(lambda: lj.envs.random_linear(100, 10, 3000, 1))
    assert peak < 1.3 * mdp.features.nbytes
    with pytest.raises(ValueError, match="states × actions × dim is 300,000,000, above the limit"):
        lj.envs.random_linear(1000, 10, 30000, 1)


BAD = {
    r"reward_weights of shape \(1, 4\).*pass horizon=": lambda: lj.LinearMDP(
        PHI, PSI[0], THETA[:1]
    ),
    "state 2 has no available action at step 1": lambda: lj.from_tables(
        P, R, available=np.arange(24).reshape(2, 6, 2) // 2 != 8
    ),
    "state 0 has no available action": lambda: lj.from_tables(
        P, [-np.inf, 0, 0, 0, 0, 0], horizon=2
    ),
    "available must hold True or False": lambda: lj.from_tables(P, R, available=2 * NO_LEFT),
    "available must have shape": lambda: lj.from_tables(P, R, horizon=2, available=NO_LEFT.T),
    "state 0, action 0 is inf": lambda: lj.from_tables(P, R + np.inf, horizon=2),
    "the first axis of features is 2": lambda: lj.LinearMDP([PHI, PHI[::-1]], PSI, THETA),
    "step 1, state 0, action 0 sum to 2": lambda: lj.LinearMDP([PHI, 2 * PHI], PSI[0], THETA[0]),
    "state 5, action 1 is 2": lambda: lj.from_tables(P, 2 * R, horizon=2, reward_noise="bernoulli"),
    "deviation or 'bernoulli'": lambda: lj.from_tables(P, R, horizon=2, reward_noise="gaussian"),
    r"must have shape \[S·A, S\]": lambda: lj.from_tables(STACKED.T, R, horizon=2),
    "leave out layout": lambda: lj.from_tables(STACKED, R, horizon=2, layout="action-first"),
    "needs layout='action-first'": lambda: lj.from_tables([STACKED[:6]] * 2, R, horizon=2),
    "negative probability -1": lambda: lj.from_tables(-STACKED, R, horizon=2),
    "stored entries of transitions must not be NaN": lambda: lj.from_tables(STACKED * np.nan, R),
    "sparse rewards must have": lambda: lj.from_tables(STACKED, STACKED[:6], horizon=2),
    "map_name='8X8': KeyError": lambda: make_gymnasium("FrozenLake-v1", map_name="8X8"),
    "as in MATLAB": lambda: lj.from_tables(P.swapaxes(1, 2), R, horizon=2),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


def saved(folder, **arrays):
    np.savez(folder / "model.npz", **arrays)
    return from_npz(folder / "model.npz")


def entries(prefix, matrix):
    names = ("row", "col") if matrix.format == "coo" else ("indices", "indptr")
    return {prefix + name: getattr(matrix, name) for name in ("data", "shape", *names)}


@pytest.mark.parametrize("noise", ["bernoulli", b"bernoulli", ["Bernoulli"]])
def test_masks_step_features_and_bernoulli_rewards_from_a_file(tmp_path, noise):
    arrays = {
        "features": [PHI, PHI[::-1]],
        "transition_factors": PSI[0],
        "reward_weights": THETA[0],
    }
    mask = np.arange(15).reshape(5, 3) % 2
    expected = lj.LinearMDP(**arrays, available=mask == 1, reward_noise="bernoulli")
    assert saved(tmp_path, **arrays, available=mask, reward_noise=noise)._identity == (
        expected._identity
    )


def test_sparse_tables_from_a_file(tmp_path):
    rest = {"rewards": np.where(NO_LEFT, R, -np.inf), "horizon": 20}
    expected = lj.from_tables(P, **rest).optimal_q
    for matrix in (STACKED, STACKED.tocoo()):
        np.testing.assert_allclose(
            saved(tmp_path, **entries("transitions_", matrix), **rest).optimal_q, expected
        )
    for matrix in (STACKED.tocsc(), sp.coo_array(P)):
        sp.save_npz(tmp_path / "bare.npz", matrix)
        with np.load(tmp_path / "bare.npz") as written:
            np.testing.assert_allclose(saved(tmp_path, **written, **rest).optimal_q, expected)
    with pytest.raises(ValueError, match="as transitions_data"):
        saved(tmp_path, transitions=sp.csr_matrix(STACKED), **rest)
    outside = entries("transitions_", STACKED) | {"transitions_indices": STACKED.indices + 1}
    with pytest.raises(ValueError, match="the sparse transitions cannot be made of"):
        saved(tmp_path, **outside, **rest)


def test_a_switching_model_from_a_file(tmp_path):
    arrays = {"transitions_0": P, **entries("transitions_1_", STACKED), "horizon": 20}
    arrays |= {"rewards_0": R, "rewards_1": 2 * R}
    model = saved(tmp_path, **arrays, at=[[30.0]])
    assert (model.at, repr(model)) == ((30,), "model.npz")
    assert [*map(lj.optimal_value, model.models)] == pytest.approx([3.397264, 6.794528])
    with pytest.raises(ValueError, match="A switching model needs `at`"):
        saved(tmp_path, **arrays)
    with pytest.raises(ValueError, match="model 2 lacks rewards"):
        saved(tmp_path, **arrays, transitions_2=P, at=[30, 60])
