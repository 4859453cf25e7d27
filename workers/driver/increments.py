"""Whether a checkpoint is full, or holds only the rows that changed since the one before."""

from parameter_server.storage.checkpoints import Checkpoint, DamagedCheckpointError, Store
from parameter_server.storage.resharding import Call
from workers.system import logger

MOST_INCREMENTS = 32  # after one full checkpoint


def choose_base(
    store: Store, last: int, call: Call, shards: int, *, checksums: bool
) -> Checkpoint | None:
    """The checkpoint of step `last` if the next should build on it, or None for a full one.

    An increment must save half of the bytes, and a chain's increments together may be as large
    as a full checkpoint. That bounds the room on disk, and the time that a resume takes.
    """
    increment, full = map(sum, zip(*(call(shard, "sizes") for shard in range(shards)), strict=True))
    if 2 * increment > full:
        return None
    try:
        base = Checkpoint(store.path(last))
        increments = base.chain[1:]
        is_long = len(increments) >= MOST_INCREMENTS
        is_large = increment + sum(each.nbytes for each in increments) > full
        if is_long or is_large or not base.row_sets:  # format 1 names none
            return None
        base.verify(checksums=checksums)
    except DamagedCheckpointError as error:
        logger.warning("%s, so the next checkpoint is a full one.", error)
        return None
    return base
