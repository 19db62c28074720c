"""The commands and their arguments."""

import contextlib
import importlib.metadata
import json
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live

import coexist
from coexist.adapter import NEWEST_CUDA
from coexist.base.text import printable
from coexist.cli import configuration, doctor, environments, run, views

app = typer.Typer(
    help="Share a GPU between frameworks and between programs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
config_app = typer.Typer(help="Write or show the config file.", no_args_is_help=True)
app.add_typer(config_app, name="config")
env_app = typer.Typer(help="Give a framework an environment of its own.", no_args_is_help=True)
app.add_typer(env_app, name="env")

AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


def main() -> None:
    app(prog_name="coexist")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"coexist {importlib.metadata.version('coexist-gpu')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command("run", context_settings={"allow_interspersed_args": False})
def _run(
    command: Annotated[
        list[str], typer.Argument(metavar="[--] COMMAND...", help="A script's or program's command line.")
    ],
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The budget, as in 4GiB or 50%.")] = None,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="A GPU's index or UUID, several, 'all' or 'cpu'.")
    ] = None,
    framework: Annotated[
        list[str] | None, typer.Option(metavar="F", help="Give the GPU only to this. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run an unchanged script or program under a reservation, and tell its peak use on stderr.

    The exit code is the command's own; or 137 if it was stopped for its memory, 125 if it got none,
    126 if it cannot be run, and 127 if it is not found.
    """
    code = -int(signal.SIGINT)
    with _failing_with(125), contextlib.suppress(KeyboardInterrupt):  # While it waits its turn.
        code = run.supervise(command, {"memory": memory, "device": device, "framework": framework or None}, as_json)
    run.exit_as(code)


@app.command("status")
def _status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show who holds each GPU, and who waits."""
    console = Console()
    with _failing_with(1), contextlib.suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for _ in _every_second(True):
                    live.update(views.status(coexist.status(), console.width), refresh=True)
        for _ in _every_second(watch):
            if as_json:
                print(json.dumps(coexist.status()), flush=True)
            else:
                console.print(views.status(coexist.status(), console.width))


@app.command("doctor")
def _doctor(
    python: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Check the frameworks of this interpreter or environment. Repeatable."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the driver, the GPUs and each framework. The exit code is 1 if there is a problem."""
    console = Console()
    with _failing_with(2), Console(stderr=True).status("Starting each framework in a process of its own"):
        report = doctor.examine(python or ())
    if as_json:
        print(json.dumps(report))
    else:
        console.print(views.doctor(report))
    raise typer.Exit(1 if report["problems"] else 0)


@config_app.command("init")
def _config_init(
    path: Annotated[Path | None, typer.Argument(help="Where to write it. By default, your own config file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a commented config file for this host's GPUs. It never replaces one."""
    with _failing_with(1):
        written = configuration.write_new(path)
    print(json.dumps({"path": written}) if as_json else f"Wrote {printable(written, 4096)}")


@config_app.command("show")
def _config_show(as_json: AsJson = False) -> None:
    """Print each value in force, and where it came from."""
    with _failing_with(1):
        values = configuration.values_in_force()
    if as_json:
        print(json.dumps(values))
    else:
        print(views.config(values))


@env_app.command("add")
def _env_add(
    framework: Annotated[str, typer.Argument(help="As in tensorflow, torch, cupy or jax.")],
    packages: Annotated[
        list[str] | None, typer.Argument(help="More for pip to install, as in pandas or torch==2.14.1.")
    ] = None,
    path: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where to build it. By default, in your data folder.")
    ] = None,
    cuda: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=environments.OLDEST_CUDA,
            max=NEWEST_CUDA,
            help="CUDA's major version. By default, the newest that the driver and the cards support.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Build an environment with the framework's GPU build, check it, and record it in your config file."""
    with _failing_with(1):
        report = environments.add(framework, packages or [], path, cuda)
    print(json.dumps(report) if as_json else environments.describe(report))


def _every_second(goes_on: bool) -> Iterator[None]:
    yield
    while goes_on:
        time.sleep(1)
        yield


@contextlib.contextmanager
def _failing_with(code: int) -> Iterator[None]:
    try:
        yield
    except coexist.Error as error:
        print("coexist:", "\n".join(printable(line, 4096) for line in str(error).split("\n")), file=sys.stderr)
        raise typer.Exit(code) from None
