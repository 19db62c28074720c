"""Finds the programs, and reads what each declares.

A program is `programs/LIBRARY/NAME.py`, or `programs/LIBRARY/NAME/main.py` with its own modules beside it. It is an
ordinary script that uses `coexist.task`, and prints the state that it cares about. Its last statement, by custom the
`if __name__ == "__main__":` block, is run a second time for the warm worker.

A program that declares nothing must behave as it does directly, with no warning. Comments declare the rest:

    # word: PATTERN            It differs, and coexist warns or raises. This must match "Class: message".
    # way round: OLD -> NEW    With this text replaced, it prints and writes what the original does directly.
    # varies: GLOB             These files hold times or random ids. Print what matters of them instead.
"""

import ast
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent / "programs"


@dataclass
class Program:
    #: The script, or the folder that has `main.py`.
    path: Path

    def __repr__(self):
        return f"{self.path.parent.name}/{self.path.stem}"

    @property
    def sources(self):
        """The text of each file, by its relative path."""
        if self.path.is_file():
            return {"main.py": self.path.read_text()}
        files = [path for path in sorted(self.path.rglob("*")) if path.is_file() and path.suffix != ".pyc"]
        return {str(path.relative_to(self.path)): path.read_text() for path in files}

    @property
    def sources_with_way_round(self):
        sources = self.sources
        sources["main.py"] = re.sub(r"(?m)^# way round: .*", "", sources["main.py"])
        for old, new in (line.split(" -> ") for line in self.declared("way round")):
            assert any(old in text for text in sources.values()), f"{self} has no {old!r} to replace."
            sources = {name: text.replace(old, new) for name, text in sources.items()}
        return sources

    @property
    def own_packages(self):
        return {Path(name).parts[0].removesuffix(".py") for name in self.sources}

    @property
    def leading_imports(self):
        """The import statements before its first other statement or own module. They can run before a fork."""
        tree = ast.parse(self.sources["main.py"])
        statements = tree.body[1:] if ast.get_docstring(tree) else tree.body
        return list(itertools.takewhile(lambda node: package_of(node) not in {None, *self.own_packages}, statements))

    @property
    def library(self):
        """The library that its folder is named for, if it starts by importing that, and otherwise an empty string."""
        name = self.path.parent.name
        return name if name in map(package_of, self.leading_imports) else ""

    def declared(self, key):
        return re.findall(rf"(?m)^# {key}: (.*)", self.sources["main.py"])


def find_all():
    paths = [*FOLDER.glob("*/*.py"), *(path.parent for path in FOLDER.glob("*/*/main.py"))]
    return [Program(path) for path in sorted(paths)]


def package_of(statement):
    """Return the top-level package that a statement imports, or None if it is no import."""
    match statement:
        case ast.Import(names=[ast.alias(name=name)]) | ast.ImportFrom(module=name):
            return name.partition(".")[0]
    return None
