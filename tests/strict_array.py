"""A stand-in for CuPy that runs on the CPU and is as strict where it matters.

Use it as a device: `load_device("tests.strict_array")`. Its arrays never convert to or from
NumPy's implicitly, reductions give 0-d arrays, index arrays wrap silently, only CuPy's functions
and arguments exist, and `transfers` counts every crossing. `test_devices.py` holds these lists to
the real CuPy.
"""

import collections
import contextlib
import types

import numpy as np

transfers = collections.Counter()
"""How many "uploads" and "downloads" there were. Reading one number is a download too."""

FUNCTIONS = """
    all allclose amax amin any append arange argmax argmin argpartition argsort argwhere around
    array_equal array_split astype atleast_1d atleast_2d atleast_3d average bincount
    broadcast_arrays broadcast_to clip column_stack concatenate copy copyto count_nonzero cumprod
    cumsum diag diagonal diff digitize dot dstack einsum empty empty_like expand_dims eye
    flatnonzero flip fliplr flipud full full_like hstack inner isclose isin linspace max
    may_share_memory mean min moveaxis nan_to_num ndim nonzero ones ones_like outer pad partition
    prod put_along_axis ravel repeat reshape result_type roll round searchsorted shape
    shares_memory size sort split squeeze stack std sum swapaxes take take_along_axis tensordot
    tile trace transpose tri tril triu unique unwrap var vdot vstack where zeros zeros_like
    imag iscomplexobj real
""".split()  # noqa: SIM905
METHODS = """
    all any argmax argmin argsort astype clip copy cumprod cumsum diagonal dot fill flatten max
    mean min nonzero prod ravel repeat reshape round searchsorted squeeze std sum swapaxes take
    trace transpose var view
""".split()  # noqa: SIM905
LINALG = ["cholesky", "det", "eig", "eigh", "inv", "norm", "pinv", "qr", "slogdet", "solve", "svd"]
FFT = ["fft", "ifft", "irfft", "rfft"]
MISSING_UFUNCS = {"isnat", "matvec", "spacing", "vecdot", "vecmat"}
MISSING_ARGUMENTS = {
    "*": {"correction", "device", "initial", "like", "mean", "stable", "subok", "where"},
    "argpartition": {"kind", "order"},
    "argsort": {"order"},
    "clip": {"max", "min"},
    "count_nonzero": {"keepdims"},
    "einsum": {"out"},
    "isin": {"kind"},
    "partition": {"kind", "order"},
    "reshape": {"shape"},
    "sort": {"order"},
    "take": {"mode"},
    "unique": {"sorted"},
}
_HOST_RESULTS = {
    "iscomplexobj",
    "may_share_memory",
    "ndim",
    "result_type",
    "shape",
    "shares_memory",
    "size",
}
_CREATORS = {"arange", "empty", "eye", "full", "linspace", "ones", "tri", "zeros"}


class ndarray:
    __slots__ = ("__weakref__", "_host")
    __hash__ = None
    base = None  # as if no array were a view

    def __init__(self, host):
        self._host = host

    @property
    def __cuda_array_interface__(self):
        raise TypeError("A strict array has no device memory to hand out.")

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed; use asnumpy().")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if ufunc.__name__ in MISSING_UFUNCS or any(map(_is_foreign, inputs)):
            return NotImplemented
        strict = _Ufunc(ufunc)
        return (strict if method == "__call__" else getattr(strict, method))(*inputs, **options)

    def __array_function__(self, function, kinds, arguments, options):
        names = {"numpy.linalg": LINALG, "numpy.fft": FFT}.get(function.__module__, FUNCTIONS)
        if function.__name__ not in names or set(kinds) - {ndarray, np.ndarray}:
            return NotImplemented
        return _strict(function)(*arguments, **options)

    def __getattr__(self, name):
        if name in ("dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"):
            return getattr(self._host, name)
        if name in ("T", "mT", "real", "imag"):
            return ndarray(getattr(self._host, name))
        if name in METHODS:
            return types.MethodType(_strict(getattr(np.ndarray, name)), self)
        raise AttributeError(f"A strict array has no attribute {name!r}.")

    def get(self, stream=None, order="C", out=None, blocking=True):
        if not blocking:  # it arrives, and counts, when it is waited for
            _in_flight.append((self.copy(), out))
            return out
        transfers["downloads"] += 1
        if out is None:
            return self._host.copy(order)
        if (out.shape, out.dtype) != (self.shape, self.dtype):
            raise ValueError("get() needs an out of the same shape and dtype.")
        out[...] = self._host
        return out

    def set(self, arr, stream=None):
        if (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise ValueError("set() needs a NumPy array of the same shape and dtype.")
        transfers["uploads"] += 1
        self._host[...] = arr

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __format__(self, specification):
        return format(self.get(), specification)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key):
        key = _key(key, self.shape)
        # An ellipsis makes NumPy give a 0-d view, as CuPy does, instead of a scalar.
        return ndarray(self._host[key if any(part is ... for part in key) else (*key, ...)])

    def __setitem__(self, key, value):
        self._host[_key(key, self.shape)] = _operand(value)

    def __reduce__(self):
        return asarray, (self.get(),)

    def __deepcopy__(self, memo):
        return self.copy()

    def __repr__(self):
        return f"strict({self._host!r})"


def _is_foreign(operand):
    return not isinstance(operand, ndarray | np.ndarray) and hasattr(operand, "__array_ufunc__")


def _operand(value):
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, int | float | complex | np.generic):
        return value
    raise TypeError(f"Unsupported type {type(value)}: upload it with asarray().")


def _unwrap(argument):
    if isinstance(argument, list | tuple):
        return type(argument)(map(_unwrap, argument))
    return _operand(argument) if isinstance(argument, ndarray | np.ndarray) else argument


def _wrap(result):
    if isinstance(result, list | tuple):
        return tuple(map(_wrap, result)) if isinstance(result, tuple) else list(map(_wrap, result))
    return result if result is None else ndarray(np.asarray(result))


def _key(key, shape):
    """The index as NumPy's, with index arrays wrapped around instead of checked."""
    parts = [
        asarray(part)._host if isinstance(part, ndarray | np.ndarray | list) else part
        for part in (key if isinstance(key, tuple) else (key,))
    ]
    widths = [
        0 if part is None or part is ... else np.ndim(part) if np.asarray(part).dtype == bool else 1
        for part in parts
    ]
    axis = 0
    for position, part in enumerate(parts):
        if isinstance(part, np.ndarray) and part.dtype.kind in "iu" and part.size:
            parts[position] = part.astype(np.int64) % shape[axis]
        axis += len(shape) - sum(widths) if part is ... else widths[position]
    return tuple(parts)


def _check_arguments(name, options):
    if missing := (MISSING_ARGUMENTS["*"] | MISSING_ARGUMENTS.get(name, set())) & set(options):
        raise TypeError(f"CuPy's {name}() has no argument {missing.pop()!r}.")


def _strict(function):
    name = function.__name__

    def strict(*arguments, **options):
        _check_arguments(name, options)
        if name not in _CREATORS | _HOST_RESULTS | {"einsum"}:
            first = arguments[0]
            if not isinstance(first[0] if isinstance(first, list | tuple) else first, ndarray):
                raise TypeError(f"Unsupported type {type(first)}: upload it with asarray().")
        plain = {key: _unwrap(option) for key, option in options.items()}
        if name == "take":
            plain["mode"] = "wrap"
        with np.errstate(all="ignore"):
            result = function(*_unwrap(arguments), **plain)
        if name in _HOST_RESULTS:
            return result
        return _wrap(result) if options.get("out") is None else options["out"]

    return strict


class _Ufunc:
    def __init__(self, ufunc):
        self.ufunc = ufunc

    def __call__(self, *inputs, out=None, **options):
        _check_arguments(self.ufunc.__name__, options)
        out = out[0] if isinstance(out, tuple) else out
        if out is not None:
            options["out"] = _operand(out)
        with np.errstate(all="ignore"):
            result = self.ufunc(*map(_operand, inputs), **options)
        return _wrap(result) if out is None else out

    def at(self, a, indices, b):
        if a.dtype.kind == "c" or (a.dtype.itemsize < 4 and a.dtype != np.float16):
            raise TypeError(f"CuPy's ufunc.at does not support {a.dtype}.")
        self.ufunc.at(_operand(a), _key(indices, a.shape), _operand(b))


def _define_operators():
    def forward(ufunc):
        def method(self, *other):
            if other and getattr(other[0], "__array_ufunc__", True) is None:
                return NotImplemented
            return ufunc(self, *other)

        return method

    binary = {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "truediv": np.divide,
        "floordiv": np.floor_divide,
        "mod": np.remainder,
        "pow": np.power,
        "matmul": np.matmul,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
        "lshift": np.left_shift,
        "rshift": np.right_shift,
    }
    one_way = {
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "eq": np.equal,
        "ne": np.not_equal,
        "neg": np.negative,
        "pos": np.positive,
        "abs": np.absolute,
        "invert": np.invert,
    }
    for name, ufunc in (binary | one_way).items():
        setattr(ndarray, f"__{name}__", forward(ufunc))
    for name, ufunc in binary.items():
        setattr(ndarray, f"__r{name}__", lambda self, other, f=ufunc: f(other, self))
        setattr(ndarray, f"__i{name}__", lambda self, other, f=ufunc: f(self, other, out=self))


_define_operators()


def array(obj, dtype=None, copy=True, order="K", blocking=False):
    if isinstance(obj, ndarray):
        host = np.array(obj._host, dtype, copy=copy or None, order=order)
        return obj if host is obj._host else ndarray(host)
    transfers["uploads"] += 1
    return ndarray(np.array(obj, dtype, order=order))


def asarray(a, dtype=None, order=None, *, blocking=False):
    return array(a, dtype, False, order or "K")


def ascontiguousarray(a, dtype=None):
    return ndarray(np.ascontiguousarray(_operand(a), dtype))


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out) if isinstance(a, ndarray) else np.asarray(a, order=order)


linalg = types.SimpleNamespace(**{name: _strict(getattr(np.linalg, name)) for name in LINALG})


class _Stream(contextlib.nullcontext):
    def __init__(self, null=False, non_blocking=False):
        super().__init__()

    def synchronize(self):
        pass

    def record(self):
        return _Event()


class _Event:
    def __init__(self):
        self._downloads, _in_flight[:] = _in_flight.copy(), []

    def synchronize(self):
        for array, out in self._downloads:
            array.get(out=out)


_in_flight = []

pinned = {}
"""The size of the host memory that is registered at each address."""

cuda = types.SimpleNamespace(
    Stream=_Stream,
    get_current_stream=_Stream,
    alloc_pinned_memory=bytearray,
    runtime=types.SimpleNamespace(
        memGetInfo=lambda: (1 << 30, 1 << 30),
        hostRegister=lambda ptr, size, flags: pinned.update({ptr: size}),
        hostUnregister=pinned.pop,
    ),
)


def get_default_memory_pool():
    return types.SimpleNamespace(get_limit=lambda: 0)


def __getattr__(name):
    found = None if name.startswith("_") else vars(np).get(name)
    if isinstance(found, np.ufunc) and name not in MISSING_UFUNCS:
        return _Ufunc(found)
    if name in FUNCTIONS:
        return _strict(found)
    if isinstance(found, type) and issubclass(found, np.number | np.bool_):
        return found
    if name in ("broadcast_shapes", "dtype", "finfo", "iinfo", "inf", "nan", "newaxis", "pi"):
        return found
    raise AttributeError(f"The strict array module has no attribute {name!r}.")
