"""Importing a package's modules fills its registry, and the function looks a name up there."""

import zoo.large  # noqa: F401
from zoo import registry

import coexist


@registry.register("custom")
def custom():
    return {"width": 7}


@coexist.task
def build(name):
    return registry.BUILDERS[name](), sorted(registry.BUILDERS)


def main():
    build("large")
    build("custom")
    try:
        build("huge")
    except KeyError as error:
        print("unknown:", error)


if __name__ == "__main__":
    main()
