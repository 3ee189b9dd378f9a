"""The copy of a project in which its install script runs.

So a build leaves nothing in the user's tree, and meets no earlier build's wheel or build/lib.
"""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from harness.builders.virtualenv.package_tree import (
    LEVELS_ABOVE,
    folders_to_repository,
    outermost_package,
)
from harness.sources.copying import is_build_output, is_large, link_surroundings
from harness.sources.ignored import ignored_in, is_bookkeeping
from harness.util.files import Signature, signatures


class ProjectCopy:
    """Making one copies the project into `home`. The build then runs in `root`.

    Call `link_to_originals` after the build. The copy is not removed before its virtualenv is,
    since an editable install leads into it.
    """

    def __init__(self, project: Path, home: Path, mounted: Collection[Path] = ()) -> None:
        self._originals: dict[str, Path] = {}
        real = project.resolve()
        top = outermost_package(project)
        # A build may ask git for its version, so go up to the top of the repository too.
        levels = max(LEVELS_ABOVE, len(folders_to_repository(top.resolve())))
        copy = link_surroundings(top.resolve(), home, levels)
        self.root = copy / real.relative_to(top.resolve())
        self._places = {project: self.root, real: self.root, top: copy}
        self._project = real
        self._ignored = ignored_in(top)
        self._mounted = mounted
        self._copy(top, copy)
        if not self.root.exists():
            # It lies in a folder that is left out, such as a virtualenv.
            self._copy(project, self.root)
        self._as_copied = self._signatures()

    def place_of(self, path: Path) -> Path:
        """Return where the copy has a path, or the path itself if it was not copied."""
        path = Path(os.path.normpath(path))
        for original, copy in self._places.items():
            if path.is_relative_to(original):
                return copy / path.relative_to(original)
        return path

    def origin_of(self, path: Path) -> Path:
        """Return the original of a path in the copy, or any other path as it is."""
        for original, copy in self._places.items():
            for root in (copy, copy.resolve()):
                if path.is_relative_to(root):
                    return original / path.relative_to(root)
        return path

    def link_to_originals(self) -> None:
        """After the build, make a link of each file that it left alone, so that none goes stale."""
        for name, signature in self._signatures().items():
            if signature == self._as_copied.get(name):
                os.unlink(name)
                os.symlink(self._originals[name], name)

    def _signatures(self) -> dict[str, Signature]:
        return signatures({name: Path(name) for name in self._originals})

    def _copy(self, folder: Path, target: Path) -> None:
        """Copy a folder, and link only to what is too large, unreadable or no input.

        Links are kept few, since a build could write through one.
        """
        target.mkdir(parents=True)
        for path in folder.iterdir():
            copy = target / path.name
            if is_build_output(path):
                continue
            if path.is_symlink() and not os.path.isabs(os.readlink(path)):
                copy.symlink_to(self.place_of(folder / os.readlink(path)))
            elif path.is_symlink():
                copy.symlink_to(self.place_of(Path(os.path.realpath(path))))
            elif not os.access(path, os.R_OK) or is_bookkeeping(path):
                copy.symlink_to(path)
            elif path.is_dir() and not self._is_large_data(path):
                self._copy(path, copy)
            elif path.is_file() and not is_large(path):
                shutil.copy2(path, copy)
                self._originals[str(copy)] = path
            elif path.name not in ("build", "dist"):
                copy.symlink_to(path)

    def _is_large_data(self, folder: Path) -> bool:
        is_outside = not folder.resolve().is_relative_to(self._project)
        may_be_data = is_outside or folder in self._ignored or folder in self._mounted
        return may_be_data and not self._project.is_relative_to(folder) and is_large(folder)
