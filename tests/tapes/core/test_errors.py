"""A mistake is a clear error, never a silently wrong gradient."""

import math
import operator
import pickle

import numpy as np
import pytest

import tapes
from tapes import Weight, grad

IMAGES = (1, 1, 2, 3)

MISTAKES = [
    (lambda x: x + np.ones(4), ValueError, r"add of \(2, 3\) and \(4,\)"),
    (lambda x: x @ x, ValueError, r"matmul of \(2, 3\) and \(2, 3\).*3 and 2"),
    (lambda x: x.dot(x), ValueError, r"dot of \(2, 3\) and \(2, 3\)"),
    (lambda x: np.concatenate([x, x.T]), ValueError, r"concatenate of \(2, 3\) and \(3, 2\)"),
    (lambda x: np.einsum("ij,jk", x, x), ValueError, r"einsum of \(2, 3\) and \(2, 3\)"),
    (lambda x: np.linalg.solve(x, x), ValueError, "solve of.*square"),
    (lambda x: x.reshape(4), ValueError, r"reshape of \(2, 3\).*\(4,\)"),
    (lambda x: x.reshape(x[0, 0], -1), TypeError, "integer"),
    (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
    (lambda x: x[[0, 2]], IndexError, "2 is out of bounds"),
    (lambda x: x[x], IndexError, "integers or booleans"),
    (lambda x: x.im2col(1), ValueError, r"im2col.*\(2, 3\)"),
    (lambda x: x.reshape(IMAGES).im2col(3), ValueError, "larger"),
    (lambda x: x.reshape(IMAGES).im2col(1, 0), ValueError, "stride"),
    (lambda x: x.reshape(IMAGES).convn(np.ones(IMAGES), None, 2), ValueError, "contradicts"),
    (lambda x: x.reshape(IMAGES).convn(np.ones(IMAGES), np.ones(2)), ValueError, "bias"),
    (lambda x: x[0].to_seq(), ValueError, "matrix"),
    (np.linalg.tensorinv, TypeError, "numpy.linalg.tensorinv has no gradient rule"),
    (np.nanmedian, TypeError, "numpy.nanmedian has no"),
    (np.modf, TypeError, "numpy.modf has no"),
    (np.add.reduce, TypeError, "numpy.add.reduce has no"),
    (lambda x: np.sum(x, where=True), TypeError, "sum with where="),
    (lambda x: x.mean(dim=1), TypeError, "mean takes axis=, not dim="),
    (lambda x: np.pad(x, 1, "empty"), TypeError, "pad with mode='empty'"),
    (lambda x: np.pad(x, 1, "mean", stat_length=1), TypeError, "pad with stat_length="),
    (lambda x: np.linalg.norm(x, 3), ValueError, "ord=3 is not a norm of matrices"),
    (lambda x: np.linalg.qr(x, "raw"), TypeError, "qr with mode='raw'"),
    (lambda x: np.linalg.svd(x, hermitian=True), TypeError, "svd with hermitian="),
    (np.linalg.eigh, np.linalg.LinAlgError, r"Square.*\(2, 3\)"),
    (lambda x: np.quantile(x, 0.5, method="lower"), TypeError, "quantile.*method='lower'"),
    (lambda x: np.quantile(x, x[0, 0]), TypeError, "quantile of a trainable q"),
    (lambda x: np.percentile(x, 101), ValueError, "from 0 to 100"),
    (lambda x: np.cov(x, aweights=[1, 2, 3]), TypeError, "cov with aweights="),
    (lambda x: np.cross(x.T, x.T), TypeError, "cross of vectors whose length is not 3"),
    (lambda x: np.partition(x, 3), ValueError, "kth=3 is out of bounds"),
    (lambda x: np.select([x], [x]), TypeError, "boolean"),
    (lambda x: np.fft.rfft(x, norm="unit"), ValueError, "rfft of.*unit"),
    (lambda x: np.nan_to_num(x, True), TypeError, "nan_to_num.*positional"),
    (lambda x: x.sum() * 1j, TypeError, "The loss is complex"),
    (np.asarray, TypeError, "drop its gradient"),
    (lambda x: np.array([x[0, 0], x[0, 1]]), TypeError, "np.stack"),
    (lambda x: np.ones((2, 2)).dot(x), TypeError, "drop its gradient"),
    (lambda x: math.exp(x[0, 0]), TypeError, r"drop its gradient.*item\(\)"),
    (pickle.dumps, TypeError, "pickled"),
    (lambda x: operator.setitem(x, 0, 1), TypeError, "written to"),
    (lambda x: operator.setitem(np.ones((2, 3)), 0, x[0]), TypeError, "drop its gradient"),
    (lambda x: operator.setitem(np.ones(3), 0, x[0, 0]), (TypeError, ValueError), "sequence|drop"),
    (lambda x: operator.iadd(np.ones((2, 3)), x), TypeError, "in-place"),
    (lambda x: np.exp(np.ones((2, 3)), out=x), TypeError, "written to"),
    (lambda x: np.add.at(x, 0, 1), TypeError, "written to"),
    (lambda x: np.copyto(x, 0), TypeError, "written to"),
    (lambda x: tapes.stop_gradient(x * 2).fill(0), ValueError, "read-only"),
    (lambda x: x.value.fill(0), ValueError, "read-only"),
    (lambda x: x, ValueError, r"scalar.*shape \(2, 3\)"),
    (lambda x: None, ValueError, "scalar.*NoneType"),
    (lambda x: x.duplicate().sum(), RuntimeError, r"duplicate\(\) was never closed"),
    (lambda x: tapes.train_step(x.sum), NotImplementedError, "Training and gradcheck cannot"),
    (lambda x: tapes.Mean(x.sum(), x.sum()), ValueError, "count gets no gradient"),
    (lambda x: tapes.UnaryTape(x, x, abs), TypeError, "plain array"),
    (lambda x: tapes.UnaryTape(1.0, x, lambda _: np.ones(2)), ValueError, "does not fit"),
    (lambda x: tapes.UnaryTape(1.0, x, lambda delta: delta * x), TypeError, "rule.*plain"),
]


@pytest.mark.parametrize(("function", "kind", "message"), MISTAKES)
def test_mistake(function, kind, message):
    with pytest.raises(kind, match=message):
        grad(function)(np.ones((2, 3)))


def test_integers_cannot_be_trained():
    with pytest.raises(TypeError, match=r"A weight must be floating-point.*astype"):
        Weight(np.arange(3))
    with pytest.raises(TypeError, match="floating-point"):
        grad(np.sin)(1)


def test_a_tape_cannot_be_carried_into_the_next_pass():
    kept = []
    grad(lambda x: kept.append(x * 2) or x)(1.0)
    with pytest.raises(RuntimeError, match="stop_gradient"):
        grad(lambda x: x * kept[0])(1.0)
    assert grad(lambda x: x * tapes.stop_gradient(kept[0]))(1.0) == 2


def test_reusing_an_index_array_does_not_move_the_gradient():
    def function(x):
        ids = np.array([0])
        picked = x[ids]
        ids[0] = 1
        return picked.sum()

    assert grad(function)(np.ones(2)).tolist() == [1, 0]


def test_step_functions_give_plain_arrays():
    def function(x):
        for result in x > 0, x.argmax(), np.floor(x), x.astype(int), np.zeros_like(x), x // 2:
            assert isinstance(result, np.ndarray | np.generic)
        return (x * np.round(x) + np.full_like(x, x[0])).sum()

    assert grad(function)(np.array([1.2, 2.9])).tolist() == [3, 3]
