"""What differs between the versions of Python, and can be tried on all of them."""

from coexist.pickling.nesting import MAX_LEVELS, TOO_DEEP


def test_typing_objects_of_a_script_are_sent(script):
    script("""
        import typing, coexist

        P, Ts, Id = typing.ParamSpec("P"), typing.TypeVarTuple("Ts"), typing.NewType("Id", int)

        def call(f: typing.Callable[P, Id], row: tuple[*Ts], *args: P.args, later: list["Id"] = (), **kwargs: P.kwargs):
            return Id(f(*args)), Id.__supertype__, P.__name__, Id, call.__annotations__["args"].__origin__ is P

        assert coexist.task(call)(abs, (), -1) == call(abs, (), -1)
    """)


def test_the_stated_depth_of_nesting_passes(script):
    assert f"up to {MAX_LEVELS:,} " in TOO_DEEP
    script(f"""
        import sys, types, coexist
        sys.setrecursionlimit(100_000)
        value = None
        for _ in range({MAX_LEVELS}):
            value = types.SimpleNamespace(inner=value)
        assert coexist.task(lambda same: same)(value).inner.inner
    """)


def test_ctrl_c_never_leaves_a_lock_held(script):
    script("""
        import signal
        from coexist.base import locks

        def spin(lock):
            signal.setitimer(signal.ITIMER_REAL, 1e-4)
            while True:
                with lock:
                    pass

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for lock in [locks.lock(), locks.rlock()] * 500:
            try:
                spin(lock)
            except KeyboardInterrupt:
                assert "unlocked" in repr(getattr(lock, "_lock", lock))
    """)
