"""Classes that are sent by value: their hooks act once, and as they did. Most of these run as scripts."""

import ctypes

import pytest

import coexist
from testkit import support


def test_the_scripts_own_hooks_act_once(script):
    printed = script("""
        import abc, collections.abc, dataclasses, typing
        from testkit.comparing import same_in_worker

        NAMES = []

        class Meta(abc.ABCMeta):
            @classmethod
            def __prepare__(mcs, name, bases, *, unit): return {"unit": unit}
            def __new__(mcs, name, bases, body, *, unit):
                print("created", name)
                body["fields"] = [key for key in body if key.startswith("x")]
                return super().__new__(mcs, name, bases, body)
            def __init__(cls, *args, unit):
                NAMES.append(cls.__name__)
                cls.serial = len(NAMES)
            def __setattr__(cls, name, value):
                super().__setattr__(name, value + 100 if name == "serial" else value)

        class Shape(metaclass=Meta, unit="m"):
            x1 = 1
            @abc.abstractmethod
            def area(self): ...
        class Square(Shape, unit="cm"):
            x2 = 2
            def area(self): return 4
        Shape.register(int)

        def metaclass():
            abstract = bool(Shape.__abstractmethods__)
            return NAMES, Square.serial, Square.unit, Square.fields, Square().area(), abstract, isinstance(1, Shape)

        class Field:
            def __set_name__(self, owner, name):
                self.name = name
                owner.columns = [*getattr(owner, "columns", []), name]
            def __get__(self, instance, owner): return self.name
        class Table:
            a, b = Field(), Field()
        def descriptors(): return Table.columns, Table().b

        class Doubled:
            def __init_subclass__(cls, by):
                run = cls.run
                cls.run = lambda self: by * run(self)
                dataclasses.dataclass(cls)
        class Job(Doubled, by=3):
            size: int = 2
            def run(self): return self.size
        def subclass_hook():
            class Later(Doubled, by=5):
                def run(self): return 1
            return Job(size=4).run(), repr(Job()), Later().run()

        T = typing.TypeVar("T")
        class Sized(typing.Protocol[T]):
            def size(self) -> T: ...
        @typing.runtime_checkable
        class Runs(typing.Protocol):
            def run(self): ...
        class Box(Sized[int], typing.Generic[T]):
            def __init__(self): self.made = True
        class Row(typing.TypedDict, total=False):
            name: str
        def typing_classes():
            return isinstance(Job(), Runs), Box[str]().made, str(Box.__parameters__), Row.__optional_keys__

        class Loss: pass
        class Huber(Loss): pass
        @collections.abc.Sequence.register
        class Hinge(Loss): pass
        def unnamed_subclasses():
            return [(each.__name__, issubclass(each, collections.abc.Sequence)) for each in Loss.__subclasses__()]

        same_in_worker(unnamed_subclasses, metaclass, descriptors, subclass_hook, typing_classes, framework="numpy")
    """)
    assert printed == "created Shape\ncreated Square\n"


def test_an_installed_librarys_registries_get_their_entries(script, tmp_path):
    library = """
        import weakref
        BY_KEY, NAMES, RECORDS, INFO = {}, [], [], weakref.WeakKeyDictionary()
        class Catalogue:
            def __init__(self): self.kinds = {}
        CATALOGUE = Catalogue()
        class Plugin:
            known = set()
            def __init_subclass__(cls, key):
                print("registered", key)
                BY_KEY[key] = cls
                NAMES.append(cls.__name__)
                RECORDS.append((key, cls.make))
                INFO[cls] = {"key": key}
                CATALOGUE.kinds.setdefault("plugins", {})[key] = lambda: cls()
                Plugin.known.add(cls)
            @classmethod
            def make(cls): return cls()
    """
    support.write(tmp_path / "site-packages/plugins.py", library)
    printed = script(f"""
        import sys
        sys.path.append("{tmp_path}/site-packages")
        import copyreg, pickle, plugins
        from testkit.comparing import same_in_worker

        class Mine(plugins.Plugin, key="a".upper()): pass
        copyreg.pickle(Mine, lambda _: (str, ("custom",)))

        def look():
            made = [plugins.RECORDS[0][1](), plugins.CATALOGUE.kinds["plugins"]["A"]()]
            found = plugins.BY_KEY, plugins.NAMES, len(plugins.RECORDS), plugins.INFO[Mine], plugins.Plugin.known
            return found, list(map(type, made)), pickle.loads(pickle.dumps(Mine()))

        same_in_worker(look, framework="numpy")
    """)
    assert printed == "registered A\n"


def test_hooks_that_register_in_closures_other_packages_and_native_code(script, tmp_path):
    libraries = {
        "catalogue": """
            class Catalogue:
                def __init__(self): self.items = {}
                def add(self, key, cls): self.items[key] = cls
            MAIN = Catalogue()
        """,
        "plugins": """
            import functools, optree, catalogue
            def make():
                table = {}
                def put(key, cls): table[key] = cls
                return put, table.get
            put, get = make()
            @functools.singledispatch
            def show(value): return "unknown"
            class Plugin:
                def __init_subclass__(cls, key):
                    put(key, cls)
                    catalogue.MAIN.add(key, cls)
                    show.register(cls, lambda _: key)

            KINDS, ORDER = (), []
            class Node:
                def __init_subclass__(cls):
                    cls.tags.append("node")
                    cls.size *= 2
                    ORDER.append(cls)
                    optree._C.register_node(cls, lambda _: ([0] * cls.size, None), print, optree.AutoEntry, "native")
            class Meta(type):
                def __new__(mcs, name, bases, body):
                    global KINDS
                    cls = super().__new__(mcs, name, bases, body)
                    KINDS += (cls,)
                    return cls
            class Named:
                def __init_subclass__(cls, name="default"): globals()[name] = cls
        """,
    }
    for name, source in libraries.items():
        support.write(tmp_path / f"site-packages/{name}.py", source)
    script(f"""
        import sys
        sys.path.append("{tmp_path}/site-packages")
        import catalogue, optree, plugins, pytest, coexist
        from testkit.comparing import same_in_worker

        class Mine(plugins.Plugin, key="a"): pass
        def elsewhere(): return plugins.get("a"), catalogue.MAIN.items, plugins.show(Mine())

        class Tree(plugins.Node):
            tags, size = [], 1
        class Kind(metaclass=plugins.Meta): pass
        def replayed():
            leaves = optree.tree_leaves(Tree(), namespace="native")
            return leaves, Tree.tags, Tree.size, plugins.ORDER, plugins.KINDS == (Kind,)

        @optree.register_pytree_node_class(namespace="own")
        class Pair:
            def tree_flatten(self): return [1, 2], None
            @classmethod
            def tree_unflatten(cls, *_): return cls()
        def decorated(): return optree.tree_leaves(Pair(), namespace="own")

        class Unnamed(plugins.Plugin, key="b"):
            size = 1
        def by_key(): return plugins.get("b").size

        same_in_worker(by_key, elsewhere, replayed, decorated, framework="numpy")

        class Keyed(plugins.Named, name="keyed"): pass
        with coexist.Worker("numpy") as worker:
            assert worker.call(by_key) == 1
            Unnamed.size = 2
            assert worker.call(by_key) == 2
            with pytest.warns(coexist.IsolationWarning, match="Keyed may not be registered.*module of its own"):
                worker.call(lambda: Keyed.__name__)
    """)


def test_a_ctypes_type_is_refused_with_the_way_round(worker):
    class Triple(ctypes.Array):
        _type_, _length_ = ctypes.c_int, 3

    with pytest.raises(coexist.TransferError, match="module of its own"):
        worker.call(lambda: len(Triple()))


def test_classes_of_libraries_that_read_their_bodies(script):
    script("""
        import attrs, pydantic, traitlets, typing, yaml
        from testkit.comparing import same_in_worker

        T = typing.TypeVar("T")
        class Settings(pydantic.BaseModel, extra="forbid"):
            rate: float = pydantic.Field(0.1, gt=0)
            _calls: int = pydantic.PrivateAttr(default=3)
            @pydantic.field_validator("rate")
            @classmethod
            def halve(cls, rate): return rate / 2
            @pydantic.computed_field
            def twice(self) -> float: return 2 * self.rate
        class Tree(pydantic.BaseModel, typing.Generic[T]):
            item: T
            children: list["Tree[T]"] = []
        settings, tree = Settings(rate="4"), Tree[int](item="1", children=[{"item": 2}])
        def with_pydantic():
            class More(Settings):
                depth: int = 1
            dumps = More(rate=2).model_dump(), tree.model_dump(), Tree[str](item="a").model_dump()
            return settings, settings._calls, Settings.model_json_schema(), dumps, type(tree) is Tree[int]

        @attrs.define
        class Point:
            x: int = attrs.field(converter=int, validator=attrs.validators.ge(0))
            tags: list = attrs.Factory(list)
        def with_attrs():
            point = Point("1")
            point.x = "5"
            return point, attrs.asdict(attrs.evolve(point, x=2)), repr(point), attrs.fields(Point).x.name

        class Knob(traitlets.HasTraits):
            level = traitlets.Int(1)
            @traitlets.observe("level")
            def remember(self, change): self.last = change["old"]
        def with_traitlets():
            knob = Knob(level=2)
            knob.level = 3
            return knob.last, knob.trait_names()

        class Monster(yaml.YAMLObject):
            yaml_tag = "!Monster"
        def with_yaml():
            monster = yaml.load("!Monster {legs: 8}", yaml.Loader)
            return type(monster) is Monster, yaml.dump(monster)

        same_in_worker(with_pydantic, with_attrs, with_traitlets, with_yaml, framework="numpy")
    """)


def test_flax_classes_and_other_pytrees(script):
    script("""
        import dataclasses, functools, jax, jax.numpy as jnp, optax, coexist
        from flax import linen, nnx, serialization, struct
        from flax.training import train_state
        from testkit.comparing import same_in_worker

        def describe(tree):
            leaves = jax.tree.leaves_with_path(tree)
            return [(jax.tree_util.keystr(path), jnp.asarray(leaf).tolist()) for path, leaf in leaves]

        class Params(struct.PyTreeNode):
            weights: jax.Array
            name: str = struct.field(pytree_node=False, default="w")
        @struct.dataclass
        class Batch:
            rows: jax.Array
        params = Params(jnp.ones(2))
        def structs():
            restored = serialization.from_bytes(params, serialization.to_bytes(params.replace(weights=jnp.zeros(2))))
            return describe(restored), describe(serialization.to_state_dict(Batch(jnp.ones(1))))

        class Net(linen.Module):
            width: int = 2
            @linen.compact
            def __call__(self, x): return linen.Dense(self.width)(x)
        class Outer(linen.Module):
            inner: linen.Module
            def setup(self): self.scale = self.param("scale", lambda _: 2.0)
            def __call__(self, x): return self.inner(x) * self.scale
        class State(train_state.TrainState):
            extra: int
        net, inputs = Outer(Net(3)), (jax.random.key(0), jnp.ones(1))
        state = State.create(apply_fn=net.apply, params=net.init(*inputs), tx=optax.sgd(1.0), extra=1)
        def with_linen():
            stepped = state.apply_gradients(grads=state.params)
            return describe([stepped, state.apply_fn(state.params, jnp.ones(1)), Net().init(*inputs)])

        class Count(nnx.Variable): pass
        class Block(nnx.Module):
            def __init__(self):
                self.linear, self.count = nnx.Linear(1, 3, rngs=nnx.Rngs(0)), Count(jnp.zeros(()))
            def __call__(self, x): return self.linear(x)
        block = Block()
        def with_nnx():
            output = nnx.jit(lambda model: model(jnp.ones(1)))(block)
            return describe([output, block, nnx.state(Block(), Count), nnx.merge(*nnx.split(block))])

        @jax.tree_util.register_pytree_node_class
        class Unkeyed:
            def tree_flatten(self): return [1], None
            @classmethod
            def tree_unflatten(cls, *_): return cls()
        @jax.tree_util.register_pytree_with_keys_class
        class Keyed(Unkeyed):
            def tree_flatten_with_keys(self): return [(jax.tree_util.GetAttrKey("one"), 1)], None
        @functools.partial(jax.tree_util.register_dataclass, data_fields=["a"], meta_fields=["b"])
        @dataclasses.dataclass
        class Plain:
            a: int
            b: str
        def pytrees(): return describe([Unkeyed(), Keyed(), Plain(1, "b")])

        @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
        def damp(by, x): return x
        damp.defvjp(lambda by, x: (damp(by, x), None), lambda by, _, gradient: (gradient * by,))
        @jax.custom_jvp
        def steep(x): return x
        steep.defjvp(lambda xs, tangents: (steep(*xs), 3 * tangents[0]))
        def derivatives(): return float(jax.grad(lambda x: damp(0.5, steep(x)))(1.0))

        same_in_worker(structs, with_linen, with_nnx, pytrees, derivatives, framework="jax")
        same_in_worker(structs)
    """)


def test_subclasses_of_scalars_arrays_and_enums_are_exact(script):
    script("""
        import collections, dataclasses, datetime, decimal, enum, fractions, pathlib, numpy as np
        from testkit.comparing import same_in_worker

        class Gain(np.float32, enum.Enum):
            HIGH = 1.5
        class Day(datetime.date, enum.Enum):
            FIRST = 2020, 1, 2
        class Size(collections.namedtuple("Size", "w h"), enum.Enum):
            BIG = 3, 4
        @dataclasses.dataclass
        class Legs:
            count: int
        class Animal(Legs, enum.Enum):
            DOG = 4
        class Label(int, enum.Enum):
            CAT = 1, "cat"
            def __new__(cls, number, text):
                member = int.__new__(cls, number)
                member._value_, member.text = -number, text.upper()
                return member
            @enum.property
            def loud(self): return self.text + "!"
        class Odd(enum.Enum):
            NAN, THING = float("nan"), Legs(1)
        class Bits(enum.IntFlag):
            A, B = 1, 2
        class Strict(enum.Flag):
            A = enum.auto()
        unnamed = Bits(9)
        def enums():
            try:
                refused = Strict(4)
            except ValueError:
                refused = True
            members = [Gain.HIGH, Day.FIRST, Size.BIG, Animal.DOG, Label(-1), Odd.NAN, Odd.THING, unnamed, ~Bits.A]
            values = float(Gain.HIGH + 1), Day.FIRST.day, Size.BIG.h, Animal.DOG.count, Label.CAT + 1, Label.CAT.loud
            return members, list(map(repr, members)), values, refused, list(Bits)

        def tagged(base, *args):
            value = type("Tagged", (base,), {})(*args)
            value.unit = "m"
            return value
        values = [
            tagged(float, 1.5), tagged(int, 2), tagged(str, "s"), tagged(tuple, [1]), tagged(np.float32, 1.5),
            tagged(np.float64, 0.1), tagged(np.int8, 3), tagged(np.str_, "ab"), tagged(datetime.date, 2020, 1, 2),
            tagged(decimal.Decimal, "1.5"), tagged(fractions.Fraction, 1, 3), tagged(pathlib.PosixPath, "a"),
            tagged(collections.Counter, "aab"), tagged(collections.defaultdict, list), tagged(set, [1]),
        ]
        class Metres(float):
            def __new__(cls, feet): return super().__new__(cls, feet * 0.25)
        class Span(tuple):
            def __new__(cls, start, stop): return super().__new__(cls, (start, stop))
        class Pair(collections.namedtuple("Pair", "a b")):
            def __new__(cls, a): return super().__new__(cls, a, 2 * a)
        converted = [Metres(8), Span(1, 2), Pair(1)]
        def scalars(): return [(type(each), repr(each), each.unit) for each in values], values, converted

        class Signal(np.ndarray):
            def __array_finalize__(self, parent): self.rate = getattr(parent, "rate", None)
        signal = np.arange(10000.0).view(Signal)
        signal.rate = 8
        arrays = [
            signal, np.arange(3.0).view(np.recarray), np.rec.fromarrays([[1], [2.0]], names="a,b"),
            np.rec.fromarrays([[1], [2.0]], names="a,b")[0], np.asmatrix([[1, 2]]), np.char.array(["a "]),
            np.ma.array([1, 2], mask=[0, 1], fill_value=9, hard_mask=True), np.ma.array([1.0]), np.ma.array(signal),
            np.ma.array([(1, 2)], mask=[(0, 1)], dtype="i4,i4"), np.array([{}], object).view(Signal), np.ma.masked,
        ]
        def describe(each):
            extras = [repr(getattr(each, name, None)) for name in ("rate", "hardmask", "mask", "baseclass")]
            return type(each), repr(each), repr(each.dtype), extras
        def subclasses_of_arrays(): return list(map(describe, arrays)), signal[1:].rate

        same_in_worker(enums, scalars, subclasses_of_arrays, framework="numpy")
    """)
