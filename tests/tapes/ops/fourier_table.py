"""Cases of `np.fft`, and of the parts of complex values."""

import numpy as np

from tests.tapes.checking import Case
from tests.tapes.ops.pairing import flat, shared


def transform(name, *settings):
    """Each setting is the arguments after the array, which PyTorch has in the same order."""

    def function(m, a, b):
        signal = a if name.startswith(("rfft", "ihfft")) else a + 1j * b
        return flat(b, [getattr(m.fft, name)(signal, *each) for each in settings])

    return shared(f"fft-{name}", function, (3, 4), (4,))


def spectra():
    for name in "fft", "ifft", "rfft", "irfft":
        yield transform(name, (), (3, -1, "ortho"), (6, 0, "forward"))
        yield transform(f"{name}2", ((2, 5), (1, 0), "ortho"))
        yield transform(f"{name}n", ())
    yield transform("hfft", (), (3, 0, "forward"))
    yield transform("ihfft", (), (3, 0, "ortho"))
    yield shared("shifts", lambda m, x: [m.fft.fftshift(x), m.fft.ifftshift(x, 1)], (2, 3))

    def parts(m, a, b):
        z = a + 1j * b
        return flat(abs(z), m.angle(z), z.conj() * a / m.exp(z), m.real(z[[0, 0]]), m.imag(z @ z))

    yield shared("complex-parts", parts, (2, 2), (2,))
    yield Case("complex-close", lambda x: np.real_if_close(x * 1j * 1j), (2,), downloads=2)
