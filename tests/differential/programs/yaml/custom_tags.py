"""The script teaches PyYAML a tag and a representer, which the function uses by loading and dumping."""

import pathlib

import yaml

import coexist

yaml.SafeLoader.add_constructor("!path", lambda loader, node: pathlib.Path(loader.construct_scalar(node)))
yaml.SafeDumper.add_multi_representer(pathlib.Path, lambda dumper, path: dumper.represent_scalar("!path", str(path)))


class Schedule(yaml.YAMLObject):
    yaml_tag = "!Schedule"
    yaml_loader = yaml.SafeLoader


@coexist.task
def load(text):
    config = yaml.safe_load(text)
    return config, yaml.safe_dump({"data": config["data"] / "train"})


def main():
    load("data: !path /data\nschedule: !Schedule {rate: 0.5}")


if __name__ == "__main__":
    main()
