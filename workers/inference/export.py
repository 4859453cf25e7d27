"""A run's weights in another file, copied a block at a time, as a table may exceed memory."""

import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from numpy.lib import format as npy
from safetensors import SafetensorError, safe_open

from parameter_server.storage.sharding import WeightSpec
from tapes.devices import as_array
from tapes.nn.keyed_tables import keys_name
from workers.data.formats.table import some_of
from workers.inference.outputs import scratch_folder, writing
from workers.models import kind_of
from workers.runs.weights_file import StreamedArray, map_weights, write_weights
from workers.system.urls import Location


def table_names(weights: Path, table: str) -> list[str]:
    """The arrays of the layer `table`: its rows, and the keys of a dynamic one."""
    arrays = map_weights(weights, mode="r")
    matrices = [name for name, array in arrays.items() if array.ndim == 2]
    tables = {x.removesuffix(".weight"): x for x in matrices if x.split(".")[-1] == "weight"}
    if (rows := tables.get(table.removesuffix(".weight"))) is None:
        listed = sorted(tables, key=lambda name: -len(arrays[tables[name]]))
        raise ValueError(f"The run has no table {table!r}. It has {some_of(listed) or 'none'}.")
    return [name for name in (rows, keys_name(rows)) if name in arrays]


def trainable_names(model: Any) -> list[str]:
    return [name for name, is_trained in kind_of(model).trainable(model).items() if is_trained]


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
                npy.write_array(member, as_array(array), allow_pickle=False)  # widens bfloat16


WRITERS = {".safetensors": write_safetensors, ".npz": write_npz}


def export_weights(weights: Path, output: Location, names: Iterable[str] | None = None) -> None:
    """All the arrays, or only those with these `names`."""
    if names is None:
        with writing(output) as stream:
            WRITERS[output.suffix.lower()](weights, stream)
        return
    with scratch_folder(output) as folder:
        arrays, chosen = map_weights(weights, mode="r"), Path(folder, weights.name)
        specs = {name: WeightSpec(arrays[name].shape, arrays[name].dtype) for name in names}
        write_weights(chosen, {x: StreamedArray(specs[x], [arrays[x].ravel()]) for x in specs})
        export_weights(chosen, output)
