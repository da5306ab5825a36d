"""The one writer of traces, reports, baselines and reproducers. Its failures are `OSError`s.

It replaces only a file of the same kind, only with a whole one, and with no wider permissions.
"""

import errno
import itertools
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

EARLIER = "earlier-traces"
"""The folder, beside an output, for what must neither be lost nor pass for the latest run's."""


@dataclass(frozen=True)
class Kind:
    name: str
    """As in "it is not a trace"."""
    recognises: Callable[[Path], bool]

    def is_foreign(self, path: Path) -> bool:
        """An empty file, such as `mktemp` makes, has nothing to lose."""
        return os.path.isfile(path) and path.stat().st_size > 0 and not self.recognises(path)


def reason(error: OSError) -> str:
    return error.strerror or str(error)


def anchored(path: str | os.PathLike[str]) -> Path:
    """The same place, wherever the program goes next. It stays relative if the working folder has gone."""
    with suppress(FileNotFoundError):
        return Path(path).absolute()
    return Path(path)


def check(path: str | os.PathLike[str], kind: Kind) -> None:
    """Raise if something at `path` may not be replaced."""
    target = Path(path)
    if not target.exists():
        return
    if not target.is_file():
        raise OSError(errno.EISDIR, "it is a folder or a device, not a file")
    if kind.is_foreign(target):
        raise OSError(errno.EEXIST, f"it is not {kind.name}, so it is left alone; choose another name")
    if not os.access(target, os.W_OK):  # a rename would not ask
        raise OSError(errno.EACCES, "it is read-only")


@contextmanager
def replacing(path: str | os.PathLike[str], kind: Kind, *, keep_old: bool = False) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block succeeds. `keep_old` sets the old aside."""
    target = Path(os.path.realpath(path))
    check(target, kind)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                _copy_access(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old:
            set_aside(target)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    """The mode, the access list and, as far as this user may, the group and the owner."""
    before = old.stat()
    if os.name == "posix":
        with suppress(OSError):
            os.chown(new, -1, before.st_gid)
            os.chown(new, before.st_uid, -1)
    with suppress(PermissionError):  # some network and FAT mounts have no modes to set
        shutil.copystat(old, new)
        if new.stat().st_gid != before.st_gid:  # the old group's rights must not go to another
            new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)


def set_aside(path: Path) -> Path | None:
    """Move a file to a free name in `EARLIER`. Several ranks may try at once, and all but one get None."""
    if not path.is_file():
        return None
    folder = path.parent / EARLIER
    folder.mkdir(exist_ok=True)
    place = claim(folder / path.name)
    try:
        # If another rank has since made a folder at `path`, this fails, since `place` is a file.
        return path.replace(place)
    except (FileNotFoundError, NotADirectoryError):
        place.unlink()
        return None


def claim(wanted: Path) -> Path:
    """Create an empty file with this name, or with the first free one of `name-2`, `name-3` and so on."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
    path = wanted
    while True:
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            path = next(numbered)
