"""A metaclass that keeps a registry lists each class once."""

import coexist

REGISTRY = []


class Registered(type):
    def __init__(cls, *args):
        super().__init__(*args)
        REGISTRY.append(cls.__name__)


class Plugin(metaclass=Registered):
    pass


assert coexist.launch(lambda: (Plugin.__name__, list(REGISTRY))) == (("Plugin", ["Plugin"]),)
