"""The progress bar."""

from tqdm.auto import tqdm

from pyro_mmlda.data import processes


def progress_bar(stage: str, shown: bool | None, unit: str, total: int | None = None) -> tqdm:
    """With `shown=None` it appears only in terminals and notebooks. One process draws it."""
    hidden = True if processes.rank() else None if shown is None else not shown
    return tqdm(desc=stage, total=total, unit=f" {unit}", disable=hidden, leave=False)
