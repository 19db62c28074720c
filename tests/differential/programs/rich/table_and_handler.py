"""The function prints a table on the script's console, and logs through `RichHandler`."""

import logging

from rich.console import Console
from rich.logging import RichHandler
from rich.table import Table

import coexist

console = Console(width=50)
logging.basicConfig(level="INFO", format="%(message)s", handlers=[RichHandler(console=console, show_time=False)])


@coexist.task
def report(scores):
    table = Table("model", "score", title="Results")
    for name, score in scores.items():
        table.add_row(name, f"{score:.2f}")
    console.print(table)
    logging.info("reported %d models", len(scores))


def main():
    report({"small": 0.5, "large": 0.75})


if __name__ == "__main__":
    main()
