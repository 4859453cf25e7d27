"""The tape types, one by one, and the reference values of their operations."""

import numpy as np
import pytest

import tapes
from tapes import ArrayTape, Literal, Weight


class Logged:
    """Records the hooks that run."""

    value = 7

    def __init__(self):
        super().__init__()
        self.log = []

    def raw_backward(self, delta):
        self.log.append(delta)

    def close_upstreams(self):
        self.log.append("closed")


class Words(tapes.Monoid):
    def empty(self):
        return ""

    def combine(self, left, right):
        return left + right


class Summing(Logged, tapes.SemigroupTape):
    semigroup = Words()


class Starting(Logged, tapes.MonoidTape):
    monoid = Words()


class Descending(Weight):
    steps = 0

    def backward(self, delta):
        self.steps += 1
        self.data -= 0.003 * delta


def counting(*shape):
    return ArrayTape(np.arange(1.0, np.prod(shape) + 1).reshape(shape))


def never(*_):
    raise AssertionError("This should not have been called.")


def test_backward_makes_a_delta_only_for_a_trainable_tape():
    with Summing() as tape:
        tape.backward(lambda: "made")
    assert tape.log == ["made", "closed"]
    for constant in Literal(1), tapes.Throw(KeyError()), ArrayTape(np.ones(2)):
        assert not constant.is_trainable
        constant.backward(never)


def test_the_last_close_flushes_once_then_closes_upstreams():
    tape = Summing()
    second = tape.duplicate()
    third = second.duplicate()
    for handle, word in (tape, "a"), (third, "b"), (second, "c"):
        assert (handle.value, tape.log) == (7, [])
        handle.backward(word)
        handle.close()
    assert tape.log == ["abc", "closed"]


def test_without_a_delta_only_a_monoid_tape_calls_raw_backward():
    with Summing() as semigroup, Starting() as monoid, Starting() as fed:
        fed.backward("a")
        fed.backward("b")
    assert (semigroup.log, monoid.log, fed.log) == (["closed"], ["", "closed"], ["ab", "closed"])


@pytest.mark.parametrize(
    "make",
    [Summing, lambda: Summing().duplicate(), lambda: counting(2), lambda: Weight([1.0]).forward()],
)
def test_a_closed_handle_refuses_everything(make):
    handle = make()
    handle.close()
    for use in handle.close, handle.duplicate, lambda: handle.backward(1.0):
        with pytest.raises(RuntimeError, match="closed"):
            use()


def test_an_exception_releases_without_flushing():
    with pytest.raises(KeyError), Summing() as tape:
        tape.backward("lost")
        raise KeyError
    assert tape.log == ["closed"]


def test_literals_and_throws_close_any_number_of_times():
    literal, throw = Literal("text"), tapes.Throw(KeyError("why"))
    for tape in literal, literal, throw, throw:
        tape.duplicate().close()
    assert literal.value == "text"
    with pytest.raises(KeyError, match="why"):
        throw + 1


def test_a_long_chain_of_a_users_tapes_closes_without_recursion():
    class Link(tapes.SemigroupTape):
        def __init__(self, upstream):
            super().__init__()
            self.upstream = upstream.duplicate()

        def raw_backward(self, delta):
            self.upstream.backward(delta)

        def close_upstreams(self):
            self.upstream.close()

    first = tape = Summing()
    for _ in range(5000):
        with tape:
            tape = Link(tape)
    with tape:
        tape.backward("far")
    assert first.log == ["far", "closed"]


def test_a_users_tape_works_in_expressions():
    class Scalar(Logged, tapes.SemigroupTape):
        pass

    with Scalar() as scalar, counting(3) * scalar as product:
        product.backward(np.ones(3))
    assert scalar.log == [6, "closed"]


def test_a_scope_leaves_a_handle_to_the_tape_that_took_it_over():
    class Doubled(tapes.SemigroupTape):
        def __init__(self, upstream):
            super().__init__()
            self.value, self.upstream = 2 * upstream.value, upstream

        def raw_backward(self, delta):
            self.upstream.backward(2 * delta)

        def close_upstreams(self):
            self.upstream.close()

    assert tapes.grad(lambda x: x * Doubled(x * x))(1.0) == 6
    assert tapes.grad(Doubled)(1.0) == 2


def test_cumulative_shares_a_tape_while_it_is_open():
    weight, inputs = Weight([2.0]), []

    @tapes.cumulative
    def layer(x):
        inputs.append(x)
        with weight.forward() as tape, tape * x as product:
            return np.square(product)

    x = np.array([3.0])
    with layer(x) as first, layer(x) as second, layer(x.copy()):
        assert len(inputs) == 2
        assert first.input is second.input is x
        first.backward(1.0)
        second.backward(10.0)
    assert weight.delta == 11 * 36
    layer(x).close()
    assert len(inputs) == 3

    for _ in range(2):
        assert tapes.grad(lambda _: (layer(x) + layer(x)).sum())(weight) == 2 * 36
    assert len(inputs) == 5


def test_ops_are_tapes_of_the_contract():
    with ArrayTape(np.ones(2), is_trainable=True) as leaf, -leaf as unary, unary * 3 as binary:
        assert isinstance(unary, tapes.UnaryTape) and isinstance(binary, tapes.BinaryTape)
        assert isinstance(binary, ArrayTape) and isinstance(binary, tapes.SemigroupTape)
        assert binary.is_trainable and not (counting(2) * 3).is_trainable
        assert binary.shape == (2,)
        with binary.duplicate() as duplicate:
            duplicate.backward([1.0, 2.0])
    assert leaf.delta.tolist() == [-3, -6]


def test_an_op_made_of_others_closes_them_even_without_a_scope():
    weight = Weight(np.ones((1, 1, 2, 2)))
    with weight.forward() as kernel, counting(1, 1, 2, 2).convn(kernel) as result:
        result.backward(1.0)
    assert weight.delta.ravel().tolist() == [1, 2, 3, 4]
    vector = Weight([1.0, 1.0])
    with vector.forward() as tape, counting(2, 2).dot(tape) as result:
        result.backward(1.0)
    assert vector.delta.tolist() == [4, 6]


def test_batch_norm_closes_its_own_tapes_without_a_scope():
    images = ArrayTape(np.ones((1, 1, 1, 2)), is_trainable=True)
    with images, tapes.nn.BatchNorm2d(1, eps=0).eval()(images) as result:
        result.backward(3.0)
    assert images.delta.ravel().tolist() == [3, 3]


def test_reference_values():
    convolved = counting(1, 1, 4, 4).convn(np.ones((1, 1, 3, 3)), np.zeros(1), (3, 3), (1, 1), 1)
    rows = [[14, 24, 30, 22], [33, 54, 63, 45], [57, 90, 99, 69], [46, 72, 78, 54]]
    assert convolved.value.tolist() == [[rows]]
    columns = counting(2, 3, 3, 3).im2col(3, 1, 1)
    assert (columns.shape, columns.sum().value) == ((2, 3, 3, 3, 3, 3), 8085)
    assert counting(2, 3, 3, 3).max_pool(3).sum().value == 513
    product = Literal(np.array([[0, 5]])).dot([[2.5, -3.2, -19.5], [7.5, -5.4, 4.5]])
    assert (-product).sum().value == pytest.approx(-33)


def test_the_reference_linear_fit():
    x, y = np.array([[0, 1, 2], [4, 7, 10], [13, 15, 17]]), np.array([[3], [13], [19]])
    weight = Descending(np.zeros((3, 1)))
    losses = [tapes.train_step(lambda: ((x @ weight - y) ** 2).mean()) for _ in range(500)]
    assert losses[0] == np.mean(y**2)
    assert ([3, 6, 9] @ weight).item() == pytest.approx(12, abs=0.005)


def test_a_weight_used_twice_steps_once():
    weight = Descending([1.0, 2.0])
    assert tapes.train_step(lambda: weight.forward() * weight).tolist() == [1, 4]
    np.testing.assert_allclose(weight.data, [1 - 0.006, 2 - 0.012])
    with weight.forward() as first, weight.forward() as second:
        first.backward(1.0)
        second.backward(1.0)
    assert weight.steps == 2


def test_train_step_returns_the_value_from_before_the_update():
    weight = Descending([1.0])
    assert tapes.train_step(weight.forward) == [1]
    assert weight.data == [0.997]


def test_sum_drops_the_axes_that_it_is_given():
    assert counting(2, 3, 4).sum(0, 2).value.tolist() == [68, 100, 132]
    assert counting(2, 3, 4).sum(axis=(0, 2), keepdims=True).shape == (1, 3, 1)


def test_tied_maxima_share_one_delta():
    gradient = tapes.grad(lambda x: x.max_pool(1).sum())(np.array([[5.0, 5.0], [1.0, 2.0]]))
    assert gradient.tolist() == [[0.5, 0.5], [0, 1]]


def test_shapes_and_axes_may_be_integer_tapes():
    tape = counting(6).reshape(Literal(2), ArrayTape(3)).permute(ArrayTape([1, 0]))
    assert tape.value.tolist() == [[1, 4], [2, 5], [3, 6]]


def test_a_delta_to_one_element_of_to_seq_lands_there():
    gradient = tapes.grad(lambda x: 3 * x.to_seq()[1][0])(np.ones((2, 2)))
    assert gradient.tolist() == [[0, 0], [3, 0]]
