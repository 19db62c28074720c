"""A command's function prints through click, and rejects a bad option."""

import click

import coexist


@coexist.task
def train(rate):
    if rate > 1:
        raise click.BadParameter("It must be at most 1.", param_hint="--rate")
    click.secho(f"training at {rate}", fg="green")


@click.command()
@click.option("--rate", type=float)
def command(rate):
    train(rate)


def main():
    command(["--rate", "0.5"], standalone_mode=False)
    try:
        command(["--rate", "2"], standalone_mode=False)
    except click.BadParameter as error:
        print(error.format_message())


if __name__ == "__main__":
    main()
