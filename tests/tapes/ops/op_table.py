"""The cases of `test_ops.py`: each NumPy function beside its PyTorch counterpart."""

import numpy as np

import tapes
from tests.tapes.checking import Case
from tests.tapes.ops import composed_table, fourier_table, linalg_table, special_table
from tests.tapes.ops.pairing import between, same, shared, twin

SHAPES = {"matrix": (2, 3), "0d": (), "empty": (0, 3)}
PAIRS = {"broadcast": ((2, 1, 3), (4, 1)), "0d": ((), (3,)), "empty": ((0, 3), (1, 3))}
AXES = {"all": None, "last": -1, "two": (0, -1)}
MASK = np.array([[True, False, True], [False, False, True]])
IDS = np.array([[2, 0], [-1, 2]])
CUBE = (2, 3, 4)
SQUARE = np.random.default_rng(0).standard_normal((2, 3, 3)) + 4 * np.eye(3)


def named(name, label, *inputs, alias=None, **options):
    def counterpart(torch, *x):
        return getattr(torch, alias or name)(*x)

    return twin(f"{name}-{label}", getattr(np, name), counterpart, *inputs, **options)


def elementwise():
    aliases = {"fabs": "abs", "radians": "deg2rad", "degrees": "rad2deg", "power": "pow"}
    domains = {
        (-2, 2): "negative positive absolute fabs square exp exp2 expm1 sin cos arctan sinh cosh "
        "tanh arcsinh deg2rad radians rad2deg degrees",
        (1.2, 3): "log log2 log10 log1p sqrt reciprocal arccosh",
        (-0.9, 0.9): "tan arcsin arccos arctanh",
    }
    for domain, names in domains.items():
        for name in names.split():
            for label, shape in SHAPES.items():
                yield named(name, label, between(*domain, shape), alias=aliases.get(name))
    binary = "add subtract multiply divide power remainder maximum minimum hypot arctan2"
    for name in [*binary.split(), "logaddexp", "logaddexp2"]:
        for label, (left, right) in PAIRS.items():
            inputs = between(0.5, 2, left), between(0.5, 2, right, seed=1)
            yield named(name, label, *inputs, alias=aliases.get(name))
    yield twin("cbrt", np.cbrt, lambda _, x: x.sign() * x.abs() ** (1 / 3), (2, 3))
    yield same("operators", lambda a, b: (1 - a) * -b / 3 + 2 / (abs(b) + 1) - +a % 2, (3,), (3,))
    yield same("powers", lambda x: x**2 + x**3 + 2**x + (x * x) ** -0.5 + x**1, (2, 3))
    yield same("comparisons", lambda a, b: a * (a > b) + b * (a <= 0) + a * (a != b), (3,), (3,))
    yield same("integers", lambda x, n: x * n + n / x, (2,), IDS)
    yield shared("where", lambda m, c, a, b: m.where(c, a, b), MASK, (3,), (2, 1))
    yield shared("where-scalar", lambda m, x: m.where(x > 0, x, 0.5), (2, 3))
    yield shared("clip", lambda m, x: m.clip(x, -0.5, 0.5) + x.clip(min=0.2), (2, 3))
    yield shared("clip-tapes", lambda m, *x: m.clip(*x), (4, 3), [-0.5, 0, 0.1], [0.2])
    yield shared("nan_to_num", lambda m, x: m.nan_to_num(x, nan=1, posinf=2), [1, np.nan, np.inf])
    yield twin("astype", lambda x: x.astype(np.float64).astype(x.dtype), lambda _, x: x * 1, (3,))
    yield twin("copy", np.copy, lambda _, x: x.clone(), (3,))
    yield twin(
        "stop_gradient",
        lambda x: x * tapes.stop_gradient(x),
        lambda _, x: x * x.detach(),
        (3,),
        smooth=False,
    )


def kinks():
    def kink(name, function, *inputs):
        return shared(f"kink-{name}", function, *inputs, smooth=False)

    zeros = np.zeros(3)
    yield kink("abs", lambda m, x: abs(x), zeros)
    yield kink("maximum", lambda m, a, b: m.maximum(a, b) + 2 * m.minimum(a, b), zeros, zeros)
    yield kink("clip", lambda m, x: m.clip(x, 0, 1), [0.0, 1.0])
    yield kink("max", lambda m, x: m.amax(x, -1), [[1.0, 1.0, 0.0], [2.0, 2.0, 2.0]])
    yield kink("norm", lambda m, x: m.linalg.norm(x) + m.linalg.norm(x, 3), zeros)
    yield kink("power", lambda m, x: x**0 + x**1 + x**2, zeros)
    yield kink("exponent", lambda m, a, b: a**b, zeros, [0.0, 1.0, 2.0])
    yield kink("root-of-clip", lambda m, x: m.sqrt(x.clip(min=0)), [-1.0, 4.0])
    yield kink(
        "root-of-maximum", lambda m, *x: m.sqrt(m.maximum(x[0], x[1] * 1)), [-1.0, 4], [0, 0]
    )
    yield kink("std", lambda m, x: x.std(), np.ones(3))
    yield same("prod-zeros", lambda x: x.prod(1), [[0.0, 2, 3], [0, 0, 4], [1, 2, 3]])


def reductions():
    def torch_prod(torch, x, axis, keepdims):
        for dimension in range(x.ndim) if axis is None else np.atleast_1d(axis).tolist():
            x = x.prod(dimension, keepdim=True)
        return x if keepdims else x.squeeze() if axis is None else x.squeeze(axis)

    counterparts = {
        "sum": lambda torch, x, axis, keep: x.sum(axis, keepdim=keep),
        "mean": lambda torch, x, axis, keep: x.mean(axis, keepdim=keep),
        "var": lambda torch, x, axis, keep: x.var(axis, correction=0, keepdim=keep),
        "std": lambda torch, x, axis, keep: x.std(axis, correction=0, keepdim=keep),
        "max": lambda torch, x, axis, keep: x.amax(axis or (), keep),
        "min": lambda torch, x, axis, keep: x.amin(axis or (), keep),
        "prod": torch_prod,
    }
    for name, counterpart in counterparts.items():
        inputs = [(label, axis, label == "last", CUBE) for label, axis in AXES.items()]
        inputs += [("0d", None, False, ())]
        inputs += [("empty", 1, False, (0, 3))] * (name not in ("var", "std"))
        for label, axis, keep, shape in inputs:
            yield twin(
                f"{name}-{label}",
                lambda x, f=name, axis=axis, keep=keep: getattr(np, f)(x, axis, keepdims=keep),
                lambda torch, x, f=counterpart, axis=axis, keep=keep: f(torch, x, axis, keep),
                shape,
            )
    yield same("sum-of-nothing", lambda x: x.sum(0), (0, 3))
    yield twin("var-ddof", lambda x: x.var(0, ddof=1), lambda _, x: x.var(0), (4, 2))
    yield shared("cumsum", lambda m, x: m.cumsum(x, -2), CUBE)
    yield twin("cumsum-flat", np.cumsum, lambda _, x: x.ravel().cumsum(0), (2, 3))
    yield twin(
        "average",
        lambda x, w: np.average(x, 0, w),
        lambda _, x, w: w @ x / w.sum(),
        (2, 3),
        [1, 3.0],
    )
    for order in None, 1, 2, 3, np.inf, -np.inf:
        yield shared(f"norm-{order}", lambda m, x, p=order: m.linalg.norm(x, p, -1), (2, 3))
    for order in None, "fro", 1, -1, np.inf:
        yield shared(f"norm-matrix-{order}", lambda m, x, p=order: m.linalg.norm(x, p), (2, 3))


def products():
    for left, right in [
        *[((3,), (3,)), ((2, 3), (3,)), ((3,), (3, 2)), ((2, 3), (3, 4)), (CUBE, (4, 2))],
        *[((4,), (2, 4, 3)), ((2, 3), CUBE), ((2, 1, 2, 3), CUBE), (CUBE, (4,))],
        *[((0, 3), (3, 2)), ((2, 0), (0, 3))],
    ]:
        yield named("matmul", f"{left}{right}", left, right)
    yield same("matmul-tied", lambda x, w: x @ w @ w @ w.T, (2, 3), (3, 3))
    yield twin("dot", np.dot, lambda _, a, b: a @ b, (2, 3), (3, 2))
    yield twin("dot-0d", np.dot, lambda _, a, b: a * b, (), (3,))
    yield twin("dot-3d", np.dot, lambda t, a, b: t.tensordot(a, b, ([1], [1])), (2, 3), CUBE)
    yield named("inner", "", (2, 3), (4, 3))
    yield named("outer", "", (2,), (3,))
    yield named("vdot", "", (3,), (3,))
    yield shared("tensordot", lambda m, a, b: m.tensordot(a, b), CUBE, (3, 4, 2))
    yield shared("tensordot-0", lambda m, a, b: m.tensordot(a, b, 0), (2,), (3,))
    yield shared(
        "tensordot-axes", lambda m, a, b: m.tensordot(a, b, ([-1, 0], [0, 1])), CUBE, (4, 2)
    )
    for formula, *shapes in [
        *[("ij,jk", (2, 3), (3, 2)), ("bij,bkj->bik", CUBE, CUBE), ("ij->i", (2, 3))],
        *[("ii", (3, 3)), ("iij,j->ij", (2, 2, 3), (3,)), ("iii->i", (2, 2, 2))],
        *[("...ij,...j->...i", (2, 1, 2, 3), (4, 3)), ("ij,ij->ij", (1, 3), (2, 3))],
        *[("i,j,ij->", (2,), (3,), (2, 3)), (",i", (), (3,)), ("ij,jk->k", (0, 3), (3, 2))],
        *[("ij,ij->j", (2, 3), (1, 3)), ("bA,Ac...", (2, 3), (3, 2, 2))],
    ]:
        yield shared(f"einsum-{formula}", lambda m, *x, f=formula: m.einsum(f, *x), *shapes)
    for matrix, sides in (SQUARE[0], (3,)), (SQUARE, (3, 2)), (SQUARE[0], (2, 3, 1)):
        yield shared(f"solve-{sides}", lambda m, a, b: m.linalg.solve(a, b), matrix, sides)
    yield shared("inv", lambda m, a: m.linalg.inv(a), SQUARE)


def shapes():
    yield same("reshape", lambda x: x.reshape(4, -1) + x.reshape((4, 6)), CUBE)
    yield same("reshape-0d", lambda x: x.reshape(1, 1), ())
    yield same("reshape-empty", lambda x: x.reshape(3, 0), (0, 3))
    yield twin("reshape-F", lambda x: x.reshape(6, order="F"), lambda _, x: x.T.ravel(), (2, 3))
    yield same("ravel", lambda x: x.ravel() + x.flatten(), (2, 3))
    yield same("squeeze", lambda x: x.squeeze(-2) + x.squeeze(), (1, 2, 1, 3))
    yield twin("expand_dims", lambda x: np.expand_dims(x, -2), lambda _, x: x[:, None], (2, 3))
    yield from (named(f"atleast_{rank}d", "", ()) for rank in (1, 2, 3))
    yield twin("transpose", lambda x: x.transpose(1, -1, 0), lambda _, x: x.permute(1, 2, 0), CUBE)
    yield same("T", lambda x: x.T + x.mT + x.swapaxes(-1, 0), (2, 3))
    yield twin("matrix_transpose", lambda x: np.matrix_transpose(x), lambda _, x: x.mT, CUBE)
    yield shared("moveaxis", lambda m, x: m.moveaxis(x, 0, -1), CUBE)
    yield shared("broadcast_to", lambda m, x: m.broadcast_to(x, CUBE), (3, 1))
    yield shared("flip", lambda m, x: m.flip(x, (0, -1)) + m.flipud(x) * m.fliplr(x), CUBE)
    yield shared("roll", lambda m, x: m.roll(x, (1, -1), (1, 2)) * m.roll(x, 5), CUBE)
    yield shared("triangles", lambda m, x: m.tril(x, -1) + 2 * m.triu(x, 1), CUBE)
    for reps in (2,), (2, 1, 3), (0, 1):
        yield shared(f"tile-{reps}", lambda m, x, reps=reps: m.tile(x, reps), (2, 3))


def joins():
    yield shared("concatenate", lambda m, a, b: m.concatenate([a, b, a], -1), (2, 3), (2, 1))
    yield shared("concatenate-empty", lambda m, *x: m.concatenate(x), (0, 3), (2, 3))
    yield shared("stack", lambda m, a, b: m.stack([a, b, a], -2), (2, 3), (2, 3))
    yield shared("stack-0d", lambda m, *x: m.stack(x), (), ())
    for name in "hstack", "vstack", "dstack", "column_stack":
        yield shared(name, lambda m, *x, name=name: getattr(m, name)(x), (3,), (3,))
    yield twin("append", np.append, lambda t, a, b: t.cat([a.ravel(), b]), (2, 3), (2,))
    yield twin("split", lambda x: np.split(x, 2, -1)[::-1], lambda _, x: x.split(2, -1)[::-1], CUBE)
    for where in 3, [1, 1, -1, 9]:
        yield twin(
            f"array_split-{where}",
            lambda x, where=where: np.array_split(x, where, 2),
            lambda _, x, where=where: x.tensor_split(where, 2),
            CUBE,
        )
    yield shared("hsplit", lambda m, x: [m.hsplit(x, 2)[1], m.vsplit(x, 2)[0]], (2, 4))
    yield twin("unstack", lambda x: np.unstack(x, axis=-1), lambda _, x: x.unbind(-1), (2, 3))
    modes = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}
    for mode, alias in modes.items():
        yield twin(
            f"pad-{mode}",
            lambda x, mode=mode: np.pad(x, ((0, 0), (1, 0), (2, 3)), mode),
            lambda torch, x, mode=alias: torch.nn.functional.pad(x, (2, 3, 1, 0), mode),
            CUBE,
        )
    yield Case("pad-symmetric", lambda x: np.pad(x, 4, mode="symmetric"), (2, 3))
    yield Case("pad-values", lambda x: np.pad(x, 1, constant_values=[(1, 2), (3, 4)]), (2, 3))
    yield Case("pad-value", lambda x: np.pad(x, (1, 2), constant_values=7), (2, 3))


def indexing():
    keys = np.s_[1, (1, -1, 0), 1:, (..., None, slice(1, None, 2)), :0, (), [1, 1, 0], []]
    keys += np.s_[:, [2, 2], 1:], np.s_[[0, 1], :, [3, 3]], np.s_[..., IDS], MASK, (MASK, 1)
    for number, key in enumerate(keys):
        yield same(f"index-{number}", lambda x, key=key: x[key], CUBE)
    yield twin("index-reversed", lambda x: x[::-1], lambda _, x: x.flip(0), (3,))
    yield same("index-0d", lambda x: x * x + x[None][0] + x[...] + x * x, ())
    yield same("index-array", lambda x, ids: x[ids], (3, 2), IDS)
    yield same("index-by-value", lambda x: x[x > 0], (2, 3), traceable=False)
    yield same("index-and-whole", lambda x: x[0] + x + x[1] * x, (2, 3))
    yield same("iterate", lambda x: sum(row * row for row in x), (3, 2))
    yield twin("take", lambda x, i: np.take(x, i, -1), lambda _, x, i: x[:, i], (2, 3), IDS)
    yield twin("take-flat", np.take, lambda t, x, i: t.take(x, i), (2, 3), IDS)
    yield twin(
        "take_along_axis",
        lambda x, ids: np.take_along_axis(x, ids, -1),
        lambda torch, x, ids: torch.take_along_dim(x, ids % 3, -1),
        (2, 3),
        IDS,
    )
    yield twin("sort", lambda x: np.sort(x, -2), lambda _, x: x.sort(-2)[0], CUBE)
    yield twin("sort-flat", lambda x: np.sort(x, None), lambda _, x: x.ravel().sort()[0], (2, 3))
    yield twin("repeat", lambda x: x.repeat(2, -2), lambda _, x: x.repeat_interleave(2, 1), CUBE)
    yield twin(
        "repeat-each",
        np.repeat,
        lambda _, x, n: x.repeat_interleave(n),
        (3,),
        [2, 0, 1],
        traceable=False,
    )
    yield same("diagonal", lambda x: x.diagonal(-1, 2, 1), CUBE)
    yield named("trace", "", (3, 3))
    yield shared("diag", lambda m, x: m.diag(m.diag(x, 1), -1), (3, 3))
    yield shared("diff", lambda m, x: m.diff(x, 2), CUBE)


def windows():
    def on_tape(method):
        """These are methods of tapes and weights alone."""

        def function(x, *others):
            if hasattr(x, "convn"):
                return method(x, *others)
            result = method(tapes.ArrayTape(x), *others)
            return result if result.is_trainable else result.value

        return function

    for kernel, stride, padding in ((3, 3), 1, 1), ((2, 3), (2, 1), (0, 2)), ((1, 1), 3, 0):
        settings = kernel, stride, padding
        yield twin(
            f"convn-{settings}",
            on_tape(lambda x, w, b, s=settings: x.convn(w, b, *s)),
            lambda torch, x, w, b, s=settings: torch.conv2d(x, w, b, *s[1:]),
            (2, 2, 5, 4),
            (3, 2, *kernel),
            (3,),
        )
        yield twin(
            f"im2col-{settings}",
            on_tape(lambda x, s=settings: x.im2col(*s).ravel()),
            lambda t, x, s=settings: t.nn.functional.unfold(x, s[0], 1, s[2], s[1]).ravel(),
            (1, 2, 5, 4),
        )
    yield twin("max_pool", on_tape(lambda x: x.max_pool(0, 2)), lambda _, x: x.amax((0, 2)), CUBE)


FAMILIES = elementwise, kinks, reductions, products, shapes, joins, indexing, windows
FAMILIES += composed_table.arrays, special_table.special
# These mix the elements of a row, as products do.
MIXING = composed_table.statistics, composed_table.samples, composed_table.products
MIXING += linalg_table.systems, linalg_table.factorizations, fourier_table.spectra
CASES = [case for family in FAMILIES + MIXING for case in family()]
