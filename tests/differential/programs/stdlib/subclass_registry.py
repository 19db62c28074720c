"""A metaclass and `__init_subclass__` keep registries, and a descriptor validates a field."""

import abc

import coexist

NAMES = []


class Listed(abc.ABCMeta):
    def __init__(cls, *args, **kwargs):
        super().__init__(*args)
        NAMES.append(cls.__name__)


class Positive:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"
        owner.checked = (*getattr(owner, "checked", ()), name)

    def __get__(self, instance, owner=None):
        return self if instance is None else getattr(instance, self.name)

    def __set__(self, instance, value):
        if value <= 0:
            raise ValueError(f"{self.name[1:]} must be positive")
        setattr(instance, self.name, value)


class Loss(metaclass=Listed):
    by_key = {}
    weight = Positive()

    def __init_subclass__(cls, key):
        assert key not in Loss.by_key
        Loss.by_key[key] = cls

    def __init__(self, weight):
        self.weight = weight

    @abc.abstractmethod
    def __call__(self, error): ...


class Absolute(Loss, key="l1"):
    def __call__(self, error):
        return self.weight * abs(error)


class Squared(Loss, key="l2"):
    def __call__(self, error):
        return self.weight * error**2


@coexist.task
def evaluate(key, weight):
    loss = Loss.by_key[key](weight)
    return loss, loss(-3), loss.checked, NAMES


def main():
    evaluate("l2", 2)
    try:
        evaluate("l1", 0)
    except ValueError as error:
        print(error)
    print(NAMES)


if __name__ == "__main__":
    main()
