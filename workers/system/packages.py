"""Tapefleet's three packages, whose short names a user's own files can hide."""

from pathlib import Path

OUR_PACKAGES = "tapes", "parameter_server", "workers"


def refuse_shadows(folder: Path) -> None:
    """For a folder that is about to come first on a search path."""
    for name in OUR_PACKAGES:
        if (shadow := folder / f"{name}.py").exists():
            raise ValueError(f"{shadow} has the name of Tapefleet's package {name!r}. Rename it.")
