"""Declares the subcommands and their arguments. Each function's docstring is its text in `--help`."""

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
from coexist.cli import configuration, doctor, environments, run, views

_REFRESH_SECONDS = 1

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
    """Run the `coexist` command."""
    app(prog_name="coexist")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"coexist {importlib.metadata.version('coexist-gpu')}")
        raise typer.Exit


@app.callback()
def _global_options(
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
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget, as in 4GiB or 50%, or auto to learn it.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="A GPU's index or UUID, several, 'all' or 'cpu'.")
    ] = None,
    framework: Annotated[
        list[str] | None, typer.Option(metavar="F", help="Give the GPU only to this. Repeatable.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="What to call the command in `status` and in errors.")
    ] = None,
    driver_cap: Annotated[
        bool | None,
        typer.Option(
            "--driver-cap/--no-driver-cap",
            help="Insist on enforcing the budget at the driver, or do without. By default it is on where it works.",
            show_default=False,
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run an unchanged script or program under a reservation, and print its peak use on stderr.

    The exit code is the command's own; or 137 if it was stopped for its memory, 125 if it got none,
    126 if it cannot be run, and 127 if it is not found.
    """
    flags = {"memory": memory, "device": device, "framework": framework or None, "name": name, "driver_cap": driver_cap}
    with _exit_on_error(run.EXIT_NOT_STARTED):
        try:
            code = run.supervise(command, flags, as_json=as_json)
        except KeyboardInterrupt:  # While it waits in the queue.
            code = -int(signal.SIGINT)
    run.exit_as(code)


@app.command("status")
def _status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show who holds each GPU, and who waits."""
    console = Console()
    with _exit_on_error(1), contextlib.suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                while True:
                    live.update(views.status(coexist.status(), console.width), refresh=True)
                    time.sleep(_REFRESH_SECONDS)
        while True:
            if as_json:
                print(json.dumps(coexist.status()), flush=True)
            else:
                console.print(views.status(coexist.status(), console.width))
            if not watch:
                return
            time.sleep(_REFRESH_SECONDS)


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
    with _exit_on_error(2), Console(stderr=True).status("Starting each framework in a process of its own"):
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
    with _exit_on_error(1):
        written = configuration.write_new(path)
    print(json.dumps({"path": written}) if as_json else f"Wrote {views.printable_line(written)}")


@config_app.command("show")
def _config_show(as_json: AsJson = False) -> None:
    """Print each value in effect, and where it came from."""
    with _exit_on_error(1):
        values = configuration.values_in_effect()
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
            help="CUDA's major version. By default, the newest that the driver and the GPUs support.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Build an environment with the framework's GPU build, check it, and record it in your config file."""
    with _exit_on_error(1):
        report = environments.add(framework, packages or [], path=path, cuda=cuda)
    print(json.dumps(report) if as_json else views.environment(report))


@contextlib.contextmanager
def _exit_on_error(code: int) -> Iterator[None]:
    """Print any of coexist's own errors without a traceback, and exit with this code."""
    try:
        yield
    except coexist.Error as error:
        lines = [views.printable_line(line) for line in str(error).split("\n")]
        print("coexist:", "\n".join(lines), file=sys.stderr)
        raise typer.Exit(code) from None
