"""Models with validators, a generic and private state are validated on both sides."""

import typing

import pydantic

import coexist

T = typing.TypeVar("T")


class Optimizer(pydantic.BaseModel):
    name: typing.Literal["sgd", "adam"] = "sgd"
    rate: float = pydantic.Field(0.1, gt=0, alias="lr")
    _source: str = pydantic.PrivateAttr("script")

    @pydantic.field_validator("name", mode="before")
    @classmethod
    def lower(cls, value):
        return value.lower()

    @pydantic.computed_field
    @property
    def label(self) -> str:
        return f"{self.name}@{self.rate}"


class Result(pydantic.BaseModel, typing.Generic[T]):
    best: T


@coexist.task
def tune(start, changes):
    best = Optimizer.model_validate(start.model_dump(by_alias=True) | changes)
    return Result[Optimizer](best=best), start.model_fields_set, Optimizer.model_json_schema()


def main():
    result, *_ = tune(Optimizer(lr=0.5), {"name": "ADAM"})
    print(result.model_dump_json(), isinstance(result, Result[Optimizer]))
    try:
        tune(Optimizer(), {"lr": -1})
    except pydantic.ValidationError as error:
        print(error.errors()[0]["type"])


if __name__ == "__main__":
    main()
