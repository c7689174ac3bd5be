"""Puts the book inside the wheel, for ``adapterbook init``. All else is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithBook(build_py):
    """Copy the book to ``adapterbook/_book``. An editable install reads the checkout's."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        target = Path(self.build_lib, "adapterbook", "_book")
        shutil.rmtree(target, ignore_errors=True)
        for folder in ("book", "notebooks"):
            if Path(folder).is_dir():
                shutil.copytree(folder, target / folder, ignore=shutil.ignore_patterns(".*", "__*"))
        for name in ("_config.yml", "_toc.yml"):
            shutil.copyfile(name, target / name)


setup(cmdclass={"build_py": BuildWithBook})
