"""`in_lanes` against `jax.vmap`, on seeded random cases for each rule.

A case is a function of one run and its arguments. All the cases of a kind share one compilation.
Set LANES_SEED to draw others.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from lsvi_jax.backends import lanes, xla
from lsvi_jax.backends.internals import ELEMENTWISE, equations
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.primitives.pytrees import is_key

RUNS = 7
SEED = int(os.environ.get("LANES_SEED", "0"))
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
MODES = ["promise_in_bounds", "clip", "fill"]
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


class Draw:
    """Draws arguments, each with its axis of runs: −1, or None if the runs share it."""

    def __init__(self, seed):
        self.rng = np.random.default_rng([SEED, seed])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self, least=1):
        lengths = [1, 2, 3, 4, 5, 18]
        return tuple(self.pick(lengths) for _ in range(self.rng.integers(least, 4)))

    def some(self, rank, least=0):
        return tuple(self.rng.permutation(rank)[: self.rng.integers(least, rank + 1)].tolist())

    def _argument(self, make, shape, own):
        own = self.rng.random() < 0.7 if own is None else own
        return (make((*shape, RUNS)), -1) if own else (make(shape), None)

    def floats(self, *shape, own=None):
        return self._argument(lambda size: self.rng.normal(size=size), shape, own)

    def indices(self, length, dtype, *shape, own=None):
        """Most are in range. The others are just outside it, or at the ends of their type."""
        limits = np.iinfo(dtype)
        odd = [-length - 1, -length, -1, length, length + 1, limits.min, limits.max, 2**32 + 1]
        odd, inside = (
            np.array([i for i in options if limits.min <= i <= limits.max], dtype)
            for options in (odd, range(length))
        )

        def make(size):
            options = (self.rng.choice(x, size) for x in (inside, odd))
            return np.where(self.rng.random(size) < 0.7, *options)

        return self._argument(make, shape, own)


def slices(draw):
    for dtype in INTEGERS * 2:
        shape = draw.pick([draw.shape(), draw.shape(), (300,), (300, 4)])
        sizes = [draw.pick([1, 1, n, (n + 1) // 2]) for n in shape]
        corner = [draw.indices(n, dtype) for n in shape]
        wraps = {"allow_negative_indices": draw.pick([False, max(shape) < 128])}
        yield (
            lambda x, block, *at, wraps=wraps: (
                lax.dynamic_slice(x, at, block.shape, **wraps),
                lax.dynamic_update_slice(x, block, at, **wraps),
            ),
            draw.floats(*shape),
            draw.floats(*sizes),
            *corner,
        )


def windows(draw, dtype):
    """Draw what a gather and a scatter have in common, with all of XLA's generality."""
    shape = draw.pick([draw.shape(), draw.shape(), (draw.pick([1, 5, 16, 300]),), (70, 4)])
    indexed, batch = draw.some(len(shape), 1), draw.pick([(), (1,), (4,), (2, 3)])
    sizes = [
        draw.pick([1, 1, 1, 1, n, (n + 1) // 2] if a in indexed else [n, n, 1])
        for a, n in enumerate(shape)
    ]
    paired = partners = ()
    if batch and draw.pick([True, False, False]):  # as a vmap inside the run gives
        paired, partners = (len(shape),), (len(batch) - 1,)
        shape, sizes = (*shape, batch[-1]), [*sizes, 1]
    dropped = tuple(
        a for a, n in enumerate(sizes) if n == 1 and a not in paired and draw.rng.random() < 0.8
    )
    kept = len(shape) - len(dropped) - len(paired)
    offsets = tuple(sorted(draw.rng.permutation(kept + len(batch))[:kept].tolist()))
    own = draw.pick([True, True, True, False])
    columns = [draw.indices(shape[a] - sizes[a] + 1, dtype, *batch, own=own)[0] for a in indexed]
    indices = np.stack(columns, len(batch)), -1 if own else None
    return shape, sizes, indices, (offsets, dropped, indexed, paired, partners)


def gathers(draw):
    for dtype in INTEGERS:
        for mode in MODES:
            shape, sizes, indices, numbers = windows(draw, dtype)
            numbers = lax.GatherDimensionNumbers(*numbers)
            read = functools.partial(
                lax.gather, dimension_numbers=numbers, slice_sizes=sizes, mode=mode
            )
            yield read, draw.floats(*shape), indices


def scatters(draw):
    kinds = [
        lax.scatter,
        lax.scatter_add,
        lax.scatter_sub,
        lax.scatter_mul,
        lax.scatter_min,
        lax.scatter_max,
    ]
    for i, dtype in enumerate(INTEGERS * 3):
        shape, sizes, indices, numbers = windows(draw, dtype)
        one = indices[0][..., 0] if indices[1] else indices[0]
        read = functools.partial(
            lax.gather, dimension_numbers=lax.GatherDimensionNumbers(*numbers), slice_sizes=sizes
        )
        updates = jax.eval_shape(read, np.zeros(shape), one).shape
        numbers = lax.ScatterDimensionNumbers(*numbers)
        write = functools.partial(kinds[i % 6], dimension_numbers=numbers, mode=draw.pick(MODES))
        yield write, draw.floats(*shape), indices, draw.floats(*updates)


def reductions(draw):
    def with_ties_and_nans(reduce, axis, x):
        return reduce(jnp.where(x > 1.5, jnp.nan, x.round()), axis)

    for reduce in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.all, jnp.any):
        for shape in (draw.shape(), (draw.pick([33, 48, 70, 530]), 2)):
            axes = (0,) if shape[0] > 32 else draw.some(len(shape))
            yield (lambda x, f=reduce, axes=axes: f(x.round(), axes)), draw.floats(*shape, own=True)
    for reduce in (
        jnp.argmax,
        jnp.argmin,
        jnp.max,
        jnp.cumsum,
        jnp.cumprod,
        lax.cummax,
        lax.cummin,
    ):
        for shape in (draw.shape(), (5, 5)):
            axis = int(draw.rng.integers(len(shape)))
            yield functools.partial(with_ties_and_nans, reduce, axis), draw.floats(*shape, own=True)
    yield (
        (lambda x: ((x > 0).argmax(), lax.reduce_sum(x.astype("f2"), [0]))),
        draw.floats(9, own=True),
    )


def products(draw):
    for _ in range(12):
        lengths = {letter: draw.pick([1, 2, 3, 7]) for letter in "abcd"} | {"e": draw.pick([2, 40])}
        left, right = ("".join("abcde"[i] for i in draw.some(5)) for _ in range(2))
        result = "".join(x for x in "dbaec" if x in left + right and draw.pick([True, False]))
        operands = (draw.floats(*(lengths[x] for x in side)) for side in (left, right))
        yield functools.partial(jnp.einsum, f"{left},{right}->{result}"), *operands
    for dtype, result in (("i1", "i4"), ("i1", "i1"), ("f2", "f2"), ("f4", "f8"), (bool, bool)):

        def product(a, b, dtype=dtype, result=result):
            a, b = ((9 * x).astype(dtype) for x in (a, b))
            return jnp.matmul(a, b, preferred_element_type=result)

        yield product, draw.floats(2, 5, own=True), draw.floats(5)


def shapes(draw):
    def rearranged(axis, order, x, y, filling):
        last = axis - x.ndim  # the same axis, counted from the end
        return (
            (
                x.transpose(order),
                x.reshape(-1),
                lax.reshape(x, (x.size,), order),
                jnp.flip(x, last),
            ),
            (jnp.stack([x, y], last), jnp.concatenate([x, y], last), jnp.unstack(x, axis=last)),
            (jnp.split(x, [1], last), x[..., None].squeeze(-1), x[::2], jnp.tile(x, 2)),
            lax.pad(x, filling, [(1, -1, 1)] * x.ndim),
            jnp.broadcast_to(jnp.expand_dims(x, 0), (2, *x.shape)) + y[:1],
        )

    for _ in range(3):
        shape = draw.shape()
        order = draw.some(len(shape), len(shape))
        arguments = draw.floats(*shape, own=True), draw.floats(*shape), draw.floats()
        yield functools.partial(rearranged, order[0], order), *arguments


def arithmetic(draw):
    def everything(x, y, i):
        unary = """abs ceil cos erf exp exp2 expm1 floor is_finite log log1p logistic neg round
            rsqrt sign sin sqrt square stop_gradient tanh"""
        binary = "add atan2 div eq ge gt le lt max min mul ne pow rem sub"
        bitwise = """bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic
            shift_right_logical"""
        return (
            jnp.stack([getattr(lax, name)(x) for name in unary.split()]),
            jnp.stack([getattr(lax, name)(x, y) for name in binary.split()]),
            jnp.stack([getattr(lax, name)(i, i[:1] % 5) for name in bitwise.split()]),
            (~i, lax.clz(i), lax.population_count(i), lax.select_n(i[0] % 3, x, -x, x**3)),
            (lax.clamp(y.min(), x, 1.0), lax.erf_inv(jnp.tanh(x)), x.astype("f4"), jnp.copy(x)),
            lax.optimization_barrier((x, y)),
        )

    for other in ((), (3, 1)):
        yield (
            everything,
            draw.floats(3, 2, own=True),
            draw.floats(*other),
            draw.indices(9, "i4", 3, own=True),
        )


def control(draw):
    def loops(reverse, unroll, x, rows, i):
        def step(carry, row):
            total, count = carry
            return (total / 2 + row @ x, count + 1), (total, count, row[i], x[:0])

        def tidy_step(total, row):
            return total + row, (total * x, rows[0])

        branches = [
            jnp.sin,
            lambda _: rows[0],
            lambda x: lax.fori_loop(0, i % 3, lambda k, y: y * k, x),
        ]
        return (
            lax.scan(step, (1.0, 0), rows, reverse=reverse, unroll=unroll),
            lax.scan(tidy_step, rows[0], rows, reverse=reverse, unroll=unroll),
            lax.scan(tidy_step, x, rows[:0]),
            lax.fori_loop(0, i % 5, lambda k, pair: (pair[1] + k, pair[0]), (x, rows[0])),
            lax.while_loop(lambda y: y.sum() < 9, lambda y: jnp.abs(y) + 1, x),
            lax.switch(i, branches, x),
            lax.cond(x[0] > 0, lambda: (x, 1), lambda: (rows[1], 2)),
        )

    for own in ([True, False, False], [False, True, False], [False, False, True]):
        arguments = (
            draw.floats(4, own=own[0]),
            draw.floats(3, 4, own=own[1]),
            draw.indices(3, "i4", own=own[2]),
        )
        yield (
            functools.partial(loops, draw.pick([False, True]), draw.pick([1, 2, True])),
            *arguments,
        )


def draws(draw):
    def from_keys(shape, impl, words, number):
        key, shared = jax.random.wrap_key_data(words, impl=impl), jax.random.key(5, impl=impl)
        keys = jax.random.split(key, shape)
        with jax.threefry_partitionable(False):
            older = jax.random.split(key, 3), jax.random.bits(key, (3,), "u4")
        return (
            (keys, jax.random.key_data(keys), older),
            [jax.random.bits(key, shape, dtype) for dtype in ("u1", "u2", "u4", "u8")],
            (jax.random.fold_in(key, number), jax.random.fold_in(shared, number)),
            jax.vmap(lambda key: jax.random.fold_in(key, number))(keys.ravel()),
            jax.vmap(lambda i: jax.random.fold_in(key, i))(jnp.arange(3) + number),
            jax.vmap(lambda key: jax.random.uniform(jax.random.split(key)[1], (2,)))(keys.ravel()),
        )

    for shape, own in (((), True), ((2, 0), True), (draw.shape(), False)):
        words = draw.rng.integers(2**32, size=(2, RUNS), dtype="u4"), -1
        number = draw.indices(9, draw.pick(INTEGERS), own=own)
        yield functools.partial(from_keys, shape, "threefry2x32"), words, number
    words = draw.rng.integers(2**32, size=(4, RUNS), dtype="u4"), -1
    yield (lambda x: jax.random.fold_in(jax.random.wrap_key_data(x, impl="rbg"), 3)), words


TABLE = np.arange(12.0).reshape(4, 3)


@jax.jit
def add_rows(table, values, rows):
    return table - values[rows].sum()


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (3 * g,))


def experiment(x, costs, states, actions):
    """What a user's own step may hold. All of it fits a native loop."""
    s, a, steps = states[0], actions[0], jnp.arange(len(states))
    visits = jnp.zeros((len(states), *x.shape)).at[steps, states, actions].add(1)
    return (
        (costs[states, actions], x[states, actions], x[states], x[:, actions], x[s, a], x[s]),
        (jnp.asarray(TABLE)[s, a], jnp.asarray(TABLE)[states], jnp.asarray(TABLE[0])[actions]),
        (jnp.arange(300.0)[s.astype("u1") + 98], jnp.take_along_axis(x, actions[:4, None], 1)),
        (x.at[s, a].add(1), x.at[s].set(costs[0]), x.at[states, actions].max(0.5), x.at[0].mul(2)),
        (costs.at[1, 2].set(7), costs.T @ costs, x.at[states].get(mode="fill", fill_value=-1)),
        ((visits * costs).sum(), jnp.einsum("hsa,sa->h", visits, x), jnp.vdot(visits, visits)),
        (jax.vmap(lambda row, a: row.at[a].add(row[a]))(x, actions[:4]), jax.nn.softmax(x)),
        (add_rows(x, costs, states), doubled(x), jax.checkpoint(jnp.sin)(x), x.argmax(1)),
        jax.grad(lambda x: (jax.checkpoint(doubled)(x)[states, actions] ** 2).sum())(x),
        (jnp.bincount(states, length=4), jnp.cumsum(x), x[:0].sum(), x[states[:0]]),
    )


def experiment_arguments(draw):
    indices = (draw.indices(n, "i4", 6, own=True) for n in (4, 3))
    return draw.floats(4, 3, own=True), draw.floats(4, 3, own=False), *indices


def user_code(draw):
    def without_rules(x, seed):
        gram, keys = x.T @ x + jnp.eye(3), jax.random.split(jax.random.key(seed), 3)
        jax.debug.callback(lambda x: None, x)

        def step(key, other):
            key, drawn = jax.random.split(key)
            return key, (drawn, jax.random.normal(other, (2,)))

        return (
            (jnp.sort(x, 0), jnp.argsort(x), lax.top_k(x, 2), x.at[seed].apply(jnp.sin)),
            (jnp.linalg.solve(gram, x[0]), jnp.linalg.cholesky(gram), jnp.linalg.slogdet(gram)[1]),
            (lax.scan(step, keys[0], keys), keys[seed], jax.random.categorical(keys[1], x)),
            lax.fori_loop(0, seed % 3, lambda i, key: jax.random.fold_in(key, i), keys[2]),
            (x > 0).at[seed].max(True),
        )

    yield experiment, *experiment_arguments(draw)
    yield without_rules, draw.floats(4, 3, own=True), draw.indices(4, "i4", own=True)


def shared_indices(draw):
    def read(x, indices):
        def total(x):
            return lanes.usually_shared(lambda i: x[i] ** 2, indices).sum()

        ensemble = jax.vmap(lambda i: lanes.usually_shared(lambda j: x[j], i))(indices)
        return jax.value_and_grad(total)(checkpoint_name(x, "a user's")), ensemble

    for stray in None, 0, RUNS - 1:
        indices = np.tile(draw.rng.integers(9, size=(2, 3, 1), dtype="i1"), RUNS)
        if stray is not None:
            indices[1, 2, stray] ^= 1
        yield read, draw.floats(10, own=True), (indices, -1)


KINDS = [
    slices,
    gathers,
    scatters,
    reductions,
    products,
    shapes,
    arithmetic,
    control,
    user_code,
    draws,
    shared_indices,
]


def together(kind):
    """Return one function for all the cases of a kind, its arguments, and their axes."""
    cases = list(kind(Draw(KINDS.index(kind))))
    values, axes = ([[pair[i] for pair in case[1:]] for case in cases] for i in range(2))
    return lambda given: [case[0](*x) for case, x in zip(cases, given, strict=True)], values, axes


def compiled(function, *arguments, options=QUICK_TO_COMPILE):
    def numbers(*arguments):
        return jax.tree.map(
            lambda x: jax.random.key_data(x) if is_key(x) else x, function(*arguments)
        )

    return jax.jit(numbers).lower(*arguments).compile(options)


def assert_same(found, expected):
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        if a.dtype.kind == "f":
            tolerance = 100 * np.finfo(a.dtype).eps if a.dtype == "f8" else np.finfo(a.dtype).eps
            np.testing.assert_allclose(a, b, tolerance, 1e-12, err_msg=str(path))
        else:
            np.testing.assert_array_equal(a, b, str(path))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_lanes_are_vmap_by_another_rule(kind):
    with float64_scope():
        function, values, axes = together(kind)
        expected = compiled(jax.vmap(function, (axes,), -1), values)(values)
        for written_out in (True, False):
            batched = lanes.in_lanes(
                function, (axes,), lanes.Lanes(RUNS, lax.optimization_barrier, written_out)
            )
            assert_same(compiled(batched, values)(values), expected)


def test_every_rule_has_a_case():
    met = set()
    with float64_scope():
        for kind in KINDS:
            function, values, axes = together(kind)
            one = jax.tree.map(lambda x, axis: x[..., 0] if axis else x, values, axes)
            met |= {
                eqn.primitive.name.replace("-", "_")
                for eqn in equations(jax.make_jaxpr(function)(one))
            }
    # The elementwise operations share one rule, and not every JAX has these two.
    assert {*lanes.RULES, *lanes.KEY_RULES} - met <= {"stack", "unstack", *ELEMENTWISE}
    assert len(set(ELEMENTWISE) - met) <= 3


def test_an_experiment_with_keys_and_empty_arrays_is_one_native_loop():
    def loop(turns, key, nothing, x, costs, states, actions):
        def turn(k, carry):
            key, nothing, x, _ = carry
            key, drawn = jax.random.split(key)
            results = experiment(x, costs, states + k, actions)
            return key, nothing + 1, x + jax.random.uniform(drawn, x.shape), results

        first = key, nothing, x, jax.tree.map(jnp.zeros_like, experiment(x, costs, states, actions))
        return lax.fori_loop(np.int32(0), turns, turn, first)

    with float64_scope():
        values, axes = zip(*experiment_arguments(Draw(0)), strict=True)
        values = np.int32(3), jax.random.split(jax.random.key(0), RUNS), np.ones((0, RUNS)), *values
        axes = None, -1, -1, *axes
        batched = lanes.in_lanes(loop, axes, lanes.Lanes(RUNS, xla.cpu_barrier, True))
        native = compiled(xla.natively(batched), *values, options=xla.CPU_OPTIONS)
        assert "jit(kernel)" in native.as_text()
        assert_same(native(*values), compiled(jax.vmap(loop, axes, -1), *values)(*values))
