"""Type aliases and type parameters of Python 3.12, and the lazy annotations of 3.14."""

import sys

PRELUDE = """
    import dataclasses, functools, sys, typing, pytest, coexist

    def assert_same_in_worker(function):
        [in_worker] = coexist.launch(function)
        assert in_worker == function(), (in_worker, function())
"""


def test_type_aliases_are_sent_by_value(script):
    script(f"""{PRELUDE}
    type Vector = list[float]
    type Tree[T] = T | list[Tree[T]]
    type Later = Undefined

    def scale(x: Vector, unused: Later = None) -> Vector:
        return [2 * each for each in x]

    @dataclasses.dataclass
    class Point:
        place: Vector

    def tree():
        leaf, branch = typing.get_args(Tree.__value__)
        return str(Tree[int]), Tree.__module__, leaf is Tree.__type_params__[0], branch.__args__[0].__origin__ is Tree

    assert_same_in_worker(lambda: (scale([1.0]), Point([2.0]), Vector.__value__, scale.__annotations__["x"] is Vector))
    assert_same_in_worker(tree)
    assert_same_in_worker(lambda: (Vector, Tree[int], Tree.__type_params__))
    with pytest.raises(NameError, match="Undefined"):
        coexist.launch(lambda: Later.__value__)
    """)


def test_generic_functions_and_classes(script):
    script(f"""{PRELUDE}
    def first[T: int, S: (str, bytes), *Ts, **P](x: T, *args: P.args, **kwargs: P.kwargs) -> T:
        return x, T.__bound__, S.__constraints__, T.__infer_variance__, str(first.__type_params__)

    def unbounded[T: Undefined](x: T):
        return x

    class Node[T: Node]:
        def __init__(self, value: T):
            self.value = value

        def pair[U](self, other: U) -> tuple[T, U]:
            return T is Node.__parameters__[0], T.__bound__ is Node, other

    class Leaf[T](Node[T]):
        type Own = list[T]

    class Row[T](typing.TypedDict):
        cell: T

    assert_same_in_worker(lambda: (first(1), unbounded(2), Leaf[int](3).pair(4), Row[int](cell=5)))
    assert_same_in_worker(lambda: (str(typing.get_type_hints(Node.pair)), str(Leaf.Own.__value__), Node[int]))
    """)


def test_an_alias_of_a_guest_does_not_import_it(script):
    script(f"""{PRELUDE}
    import toyflow

    type Batch = list[toyflow.Model]

    def run(batch: Batch = ()):
        return "toyflow" in sys.modules

    assert coexist.task(run, framework="numpy")() is False
    with pytest.raises(coexist.TransferError, match="another framework.*framework="):
        coexist.task(lambda: Batch.__value__, framework="numpy")()
    assert coexist.task(lambda: str(Batch.__value__), framework="toyflow")() == "list[toyflow.Model]"
    """)


def test_an_alias_in_an_importable_module_is_sent_by_name(script, site):
    site("shapes.py", "type Shape = tuple[int, ...]")
    script(f"""{PRELUDE}
    from shapes import Shape

    assert_same_in_worker(lambda: Shape is sys.modules["shapes"].Shape)
    """)


if sys.version_info >= (3, 13):

    def test_defaults_of_type_parameters(script):
        script(f"""{PRELUDE}
    type Pair[T = int] = tuple[T, T]
    Old = typing.TypeVar("Old", default=str)

    class Box[T = bytes]:
        pass

    assert_same_in_worker(lambda: [each.__default__ for each in (*Pair.__type_params__, *Box.__type_params__, Old)])
    """)


if sys.version_info >= (3, 14):

    def test_annotations_that_cannot_be_evaluated(script):
        script(f"""{PRELUDE}
    import annotationlib, threading

    LOCK = threading.Lock()  # A forward reference holds the globals, and this one cannot be pickled.

    def partly(x: int, y: Undefined, z: list[Undefined]):
        return x

    def wrong(x: sys.no_such_name, y: "text" | None):
        return x

    @dataclasses.dataclass
    class Point:
        x: int
        rest: Undefined = None

    def known(value):
        found = annotationlib.get_annotations(value, format=annotationlib.Format.FORWARDREF)
        return list(found), found["x"]

    assert_same_in_worker(
        lambda: (partly(1, 2, 3), wrong(4, 5), dataclasses.astuple(Point(6)), known(partly), known(Point))
    )
    """)

    def test_singledispatch_and_wraps_find_lazy_annotations(script):
        script(f"""{PRELUDE}
    def of_int(x: int):
        return "int"

    def use():
        describe = functools.singledispatch(lambda x: "other")
        describe.register(of_int)
        return describe(1), functools.wraps(of_int)(lambda x: x).__annotations__

    assert_same_in_worker(use)
    """)
