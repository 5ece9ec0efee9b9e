"""Find out before the first step whether checkpoints can be written, and say why one could not."""

import errno
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch.distributed.checkpoint import CheckpointException

from hydratron.checkpoint.retention import Retention
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError, causes
from hydratron.run.checkpoints import list_checkpoints, remove_partial

log = logging.getLogger(__name__)

_FIXES = {
    errno.ENOSPC: "Make room there",
    errno.EDQUOT: "Make room within your quota",
    errno.EFBIG: "Raise `ulimit -f`, or choose a file system that takes larger files",
    errno.EMFILE: "Raise `ulimit -n`",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Get the right to write there"),
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR, errno.ENOTEMPTY), "Move away what is in the way"),
}


def check_room(retention: Retention, ranks: Ranks, own_bytes: int, saves: int) -> None:
    """Collective. Each rank makes a file as large as its part of a checkpoint, and leaves nothing behind."""
    root = retention.root
    probe, size = root / ".probe", sum(ranks.gather(own_bytes))
    existed = ranks.from_first(root.exists)

    def count_free_space() -> None:
        with explained(root, ranks.rank):
            root.mkdir(exist_ok=True)
            remove_partial(root)
            shutil.rmtree(probe, ignore_errors=True)
            _check_free_space(retention, size, saves)

    def make_file() -> str:
        with explained(root, ranks.rank):
            probe.mkdir(parents=True, exist_ok=True)
            with (probe / str(ranks.rank)).open("wb") as file:
                file.truncate(own_bytes)
                _claim_blocks(file.fileno(), own_bytes)
        return str(ranks.rank)

    try:
        ranks.from_first(count_free_space)
        names = ranks.together(make_file)
        ranks.from_first(lambda: check_shared(probe, names))
    finally:
        shutil.rmtree(probe, ignore_errors=True)
        if not existed:
            with suppress(OSError):
                root.rmdir()
    ranks.gather(None)  # no rank may still be tidying up when the first checkpoint begins


def check_shared(folder: Path, names: Iterable[str]) -> None:
    """On rank 0, for the files that all ranks wrote."""
    if missing := [name for name in names if not (folder / name).exists()]:
        raise UserError(f"rank 0 cannot see {folder / missing[0]}; run_dir must be shared by all machines")


def _check_free_space(retention: Retention, size: int, saves: int) -> None:
    disk, count = shutil.disk_usage(retention.root), retention.most_added(saves)
    if not disk.total or count * size <= disk.free:  # some network mounts report no size
        return
    lack = (
        f"this run needs room for {count:,} checkpoint(s) of {_amount(size)} in {retention.root}, "
        f"where {_amount(disk.free)} are free"
    )
    if retention.keep is None and size <= disk.free:  # none is lost, and there is time to move some away
        log.warning("%s. It will stop when the disk is full, unless you set checkpoint.keep.", lack)
    else:
        fewer = ", lower checkpoint.keep or save less often" if size <= disk.free else ""
        raise UserError(f"{lack}. Make room{fewer}, or name another run_dir.")


def _claim_blocks(descriptor: int, size: int) -> None:
    """Unlike the count of free bytes, this meets a quota."""
    if size and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                raise


def _amount(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


@contextmanager
def explained(path: Path, rank: int) -> Iterator[None]:
    """`path` is a checkpoint or the folder of them. What the system did not refuse is a fault of ours."""
    try:
        yield
    except (OSError, CheckpointException) as error:
        failure: BaseException = error
        if isinstance(error, CheckpointException):  # which is no `Exception`
            rank, (failure, *_) = min(error.failures.items())
        cause = next((each for each in causes(failure) if isinstance(each, OSError)), None)
        if cause is None:
            raise RuntimeError(f"rank {rank} could not save {path}") from error
        is_checkpoint = path.name.startswith("step_")
        earlier = list_checkpoints(path.parent if is_checkpoint else path)
        intact = (
            f" {earlier[0].name} is intact." if earlier else " The run has no checkpoint." * is_checkpoint
        )
        fix = _FIXES.get(cause.errno or 0, "Check that file system")
        raise UserError(
            f"rank {rank} could not write {path}: {cause}.{intact} {fix}, then repeat the command."
        ) from None
