"""The build step that turns the flat modules of a clone into the package `fastinstshadow`."""

import re
from pathlib import Path

from setuptools.command.build_py import build_py

PACKAGE = "fastinstshadow"


def prefixed(source: str, siblings: list[str]) -> str:
    """`import losses` and `from fis import FIS`, as they must read in the package."""
    names = "|".join(siblings)
    source = re.sub(rf"(?m)^( *)from ({names})\b", rf"\1from {PACKAGE}.\2", source)
    return re.sub(rf"(?m)^( *)import ({names})$", rf"\1from {PACKAGE} import \2", source)


class Build(build_py):
    def find_package_modules(self, package: str, folder: str) -> list[tuple[str, str, str]]:
        """All but this file, which needs setuptools."""
        modules = super().find_package_modules(package, folder)
        return [module for module in modules if module[1] != "build"]

    def run(self) -> None:
        self.force = True  # an earlier build's files are prefixed already
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib, PACKAGE)
        siblings = [path.stem for path in package.iterdir()]
        for path in package.rglob("*.py"):
            path.write_text(prefixed(path.read_text("utf-8"), siblings), "utf-8")
        (package / "__init__.py").write_text('"""FastInstShadow and MISS in plain PyTorch."""\n')
