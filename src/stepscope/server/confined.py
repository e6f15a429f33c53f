"""Keeping the dashboard from showing what a link in a logdir leads out to."""

import os
from pathlib import Path

from stepscope.formats import layout
from stepscope.storage.local import LocalStore
from stepscope.storage.store import Entry


class ConfinedStore(LocalStore):
    """A local folder, without the files that are only linked into it."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.left_out: list[str] = []
        """The runs that the last listing lacked, in whole or in part, for that reason."""
        self._inside: dict[str, Entry] = {}

    def scan(self) -> dict[str, Entry]:
        listing, root = super().scan(), os.path.realpath(self.root)
        folders: dict[str, str] = {}

        def is_inside(path: str) -> bool:
            folder, name = os.path.split(f"{root}/{path}")
            if folder not in folders:
                folders[folder] = os.path.realpath(folder)
            real = Path(folders[folder], name)
            return (real.resolve() if real.is_symlink() else real).is_relative_to(root)

        # An entry names its inode, so one that is unchanged is the file that was checked before.
        known = self._inside
        self._inside = {p: e for p, e in listing.items() if known.get(p) == e or is_inside(p)}
        outside = map(layout.identify, listing.keys() - self._inside.keys())
        self.left_out = sorted({file.run for file in outside if file})
        return self._inside
