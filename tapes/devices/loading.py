"""Loading a device's array module, and explaining the errors of a GPU."""

import contextlib
import importlib
from collections.abc import Iterator

import numpy as np

from tapes.devices.arrays import ArrayModule


def load_device(name: str) -> ArrayModule:
    """The array module for "cpu", for "cuda", or at the dotted path of a CuPy look-alike."""
    if name == "cpu":
        return np
    if name == "cuda":
        return _load_cupy()
    if isinstance(name, str) and "." in name:
        return importlib.import_module(name)
    raise ValueError(f"device must be 'cpu' or 'cuda', not {name!r}.")


def _load_cupy() -> ArrayModule:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(
            "device='cuda' needs CuPy: pip install 'tapefleet[cuda13]' "
            "(or 'tapefleet[cuda12]' for a CUDA 12 driver)."
        ) from error
    fix = "Check that `nvidia-smi` lists one and that CUDA_VISIBLE_DEVICES does not hide it"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"device='cuda' found no GPU with a working NVIDIA driver ({error}). "
            f"{fix}, or use device='cpu'."
        ) from None
    if not count:
        raise RuntimeError(f"device='cuda' found no GPU. {fix}, or use device='cpu'.")
    return cupy


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """Add the fix to the CuPy errors that a job can meet even though it works on the CPU."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_cupys = type(error).__module__.startswith("cupy")
        if is_cupys and (isinstance(error, MemoryError) or "alloc" in str(error).lower()):
            raise MemoryError(
                f"The GPU ran out of memory: {str(error).rstrip('.')}. Raise micro_batches, which "
                "keeps the batch and cuts it finer; or put fewer workers on each GPU; or, if the "
                "weights are what is large, use workers=1, whose server keeps them on the host."
            ) from None
        raise
    except TypeError as error:
        if "Unsupported type <class 'numpy.ndarray'>" in str(error):
            error.add_note(
                "A NumPy array met a plain array on the GPU, such as a column of the batch. Wrap "
                "the constant as tapes.Literal(constant), which is uploaded when it is used."
            )
        raise
