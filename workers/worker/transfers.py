"""Moving many arrays between host and device for the price of one."""

import contextlib
import weakref
from collections.abc import Mapping

import numpy as np

from parameter_server.storage.sharding import Layout, WeightSpec
from tapes.devices import Array, ArrayModule


class PinnedMemory:
    """Host memory that a GPU writes to directly, for as long as this object lives."""

    def __init__(self, memory: np.ndarray, device: ArrayModule) -> None:
        runtime = device.cuda.runtime
        # Some memory cannot be pinned. The driver then copies through a buffer of its own.
        with contextlib.suppress(RuntimeError):
            runtime.hostRegister(memory.ctypes.data, memory.nbytes, 0)
            weakref.finalize(self, _unpin, memory, runtime).atexit = False


def _unpin(memory: np.ndarray, runtime: ArrayModule) -> None:
    with contextlib.suppress(RuntimeError):  # a GPU that has failed has been reported already
        runtime.hostUnregister(memory.ctypes.data)


def upload_together(arrays: Mapping[str, np.ndarray], device: ArrayModule) -> dict[str, Array]:
    specs = {name: WeightSpec(array.shape, array.dtype) for name, array in arrays.items()}
    layout = Layout(specs, {}, 1, split=False)
    packed = np.zeros(layout.nbytes, np.uint8)
    for name, view in layout.views(packed).items():
        view[...] = arrays[name]
    return layout.views(device.asarray(packed))
