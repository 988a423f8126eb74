"""Writing a command's files, so that all of them are replaced or none is."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from pyro_mmlda.cli.interrupts import ctrl_c

MODEL, ASSIGNMENTS, PROBABILITIES, ACCURACY, CONFUSION, REPORT = RESULTS = (
    "model.safetensors",
    "assignments.csv",
    "level_probabilities.csv",
    "truth_accuracy.csv",
    "truth_confusion.csv",
    "report.html",
)
"""Every file that `fit` may write."""

Writer = Callable[[Path], object]


def check_destination(folder: Path, names: Iterable[str], overwrite: bool) -> None:
    """Refuse before the work what could not be written after it."""
    for path in (folder / name for name in names):
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is a folder or a device. Choose another --out.")
        if path.exists() and not overwrite:
            raise ValueError(f"{path} exists. Choose another --out, or --overwrite.")
    if not (nearest := _nearest(folder)).is_dir():
        raise ValueError(f"{nearest} is not a folder. Choose another --out.")
    with _writing(folder):
        tempfile.TemporaryFile(dir=nearest).close()


def write_results(
    folder: Path, writers: Mapping[str, Writer], overwrite: bool, outdated: Iterable[str] = ()
) -> None:
    """Have each writer make its file aside, and then move them all into the folder.

    Those of the `outdated` files that have no writer are removed in the same step.
    """
    names = [*writers, *(n for n in outdated if n not in writers and (folder / n).exists())]
    # On the same file system, so that moving is atomic; but a failure creates no folder.
    stage = _nearest(folder) / f".pyro-mmlda-{uuid.uuid4().hex}"
    try:
        with _writing(folder):
            stage.mkdir()
        for name, write in writers.items():
            with _writing(folder / name):
                write(stage / name)
        ctrl_c.ignore_from_now()
        check_destination(folder, names, overwrite)  # Another run may have finished meanwhile.
        _move_all(names, stage, folder)
    finally:
        ctrl_c.ignore_from_now()
        shutil.rmtree(stage, ignore_errors=True)


def _move_all(names: Sequence[str], stage: Path, folder: Path) -> None:
    """The earlier files are copied first, so that those already replaced can be put back."""
    # Outside the stage, which is always removed.
    earlier = stage.with_name(f"earlier-results-{uuid.uuid4().hex[:8]}")
    staged, changed = {path.name for path in stage.iterdir()}, []
    try:
        for name in names:
            if (path := folder / name).exists():
                with _writing(path):
                    earlier.mkdir(exist_ok=True)
                    shutil.copy2(path, earlier / name, follow_symlinks=False)
                    if name in staged:
                        shutil.copymode(path, stage / name)
        for name in names:
            with _writing(folder / name):
                folder.mkdir(parents=True, exist_ok=True)
                if name in staged:
                    (stage / name).replace(folder / name)
                else:
                    (folder / name).unlink()
            changed.append(name)
    except BaseException:
        _put_back(changed, earlier, folder)
        shutil.rmtree(earlier, ignore_errors=True)
        raise
    shutil.rmtree(earlier, ignore_errors=True)


def _put_back(names: Sequence[str], earlier: Path, folder: Path) -> None:
    try:
        for name in names:
            if os.path.lexists(earlier / name):
                (earlier / name).replace(folder / name)
            else:
                (folder / name).unlink()
    except OSError as error:
        raise OSError(
            f"Only some files in {folder} could be replaced, and that could not be undone "
            f"({error.strerror}). To have the earlier ones back, move them from {earlier}."
        ) from error


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Name the file that the user knows, and not its stand-in."""
    try:
        yield
    except OSError as error:
        is_denied = isinstance(error, PermissionError)
        cure = " If it is open in another program, close it." if is_denied else ""
        raise OSError(
            f"Cannot write {path}: {error.strerror or error}.{cure} No file was changed."
        ) from error
