"""Cases of `np.linalg`. Vectors are squared, as a library may give either sign."""

import numpy as np

from tests.tapes.checking import Case
from tests.tapes.ops.pairing import between, flat, shared

SQUARE = between(-1, 1, (2, 3, 3)) + np.diag([1.0, -2.0, 3.0])
SHAPES = {"square": SQUARE, "tall": SQUARE[0, :, :2], "wide": SQUARE[:, :2]}
POSITIVE = SQUARE[0] + np.diag([2.0, 7.0, 4.0])  # Its triangles differ, and only one is read.
TURNING = np.array([[0.3, -1.0, 0.2], [1.6, 0.1, 0.4], [0.3, -0.2, 2.0]])


def squared(factors):
    return [x * x for x in factors]


def systems():
    yield shared("det", lambda m, a: m.linalg.det(a), SQUARE)
    yield Case("kink-det", np.linalg.det, [[[1.0, 2], [2, 4]], [[0, 0], [0, 0]]], smooth=False)
    yield shared("linalg-slogdet", lambda m, a: m.linalg.slogdet(a), SQUARE)
    yield shared("linalg-power", lambda m, a: m.linalg.matrix_power(a, -2), SQUARE[0])
    for label in "tall", "wide":
        yield shared(f"linalg-pinv-{label}", lambda m, a: m.linalg.pinv(a), SHAPES[label])
    yield Case("linalg-lstsq", lambda a, b: np.linalg.lstsq(a, b)[:2], SHAPES["tall"], (3,))


def factorizations():
    def norms(m, a):
        return [*(m.linalg.norm(a, p, (2, 1)) for p in (2, -2, "nuc")), m.linalg.cond(a)]

    def eig(a):
        values, vectors = np.linalg.eig(a)
        return flat(values, vectors * vectors, np.linalg.eigvals(a))

    yield shared("linalg-cholesky", lambda m, a: m.linalg.cholesky(a @ a.mT), SQUARE)
    yield Case("linalg-cholesky-upper", lambda a: np.linalg.cholesky(a, upper=True), POSITIVE)
    yield shared("linalg-eigh", lambda m, a: squared(m.linalg.eigh(a + a.mT)), SQUARE)
    yield Case("linalg-eigvalsh", lambda a: [np.linalg.eigvalsh(a, x) for x in "LU"], POSITIVE)
    yield Case("linalg-eig", eig, TURNING)
    yield Case("linalg-eig-real", lambda a: [x.real**2 for x in np.linalg.eig(a)], POSITIVE)
    for label, matrices in SHAPES.items():
        yield shared(f"linalg-qr-{label}", lambda m, a: squared(m.linalg.qr(a)), matrices)
        yield shared(f"linalg-svd-{label}", lambda m, a: squared(m.linalg.svd(a, False)), matrices)
    tall, wide = SHAPES["tall"], SHAPES["wide"]
    yield Case("linalg-qr-complete", lambda a: squared(np.linalg.qr(a, "complete")), tall)
    yield Case(
        "linalg-svd-full", lambda a: [*squared(np.linalg.svd(a)), np.linalg.svdvals(a)], wide
    )
    yield shared("linalg-norms", norms, wide)
