"""A run's weights in another file, copied a block at a time, as a table may exceed memory."""

import shutil
import zipfile
from pathlib import Path
from typing import IO

from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

from workers.runs.weights_file import map_weights


def write_safetensors(weights: Path, stream: IO[bytes]) -> None:
    try:
        with safe_open(weights, framework="numpy"), weights.open("rb") as source:
            shutil.copyfileobj(source, stream)
    except SafetensorError as error:
        raise ValueError(f"{weights} is damaged ({error}).") from error


def write_npz(weights: Path, stream: IO[bytes]) -> None:
    arrays = map_weights(weights, mode="r")  # Linux refuses a writable map larger than its memory
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in sorted(arrays.items()):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


WRITERS = {".safetensors": write_safetensors, ".npz": write_npz}
