"""The order of the fork and exit hooks, and locks in a forked child. Each runs as a script, since hooks last."""


def test_hooks_run_by_phase_whatever_the_order_of_registration(script):
    printed = script("""
        import os, threading
        from coexist.base import lifecycle

        def say(name):
            return lambda: print(name, flush=True)

        for phase in reversed(lifecycle.Phase):
            lifecycle.hook(phase)(say(phase.name))
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread", flush=True))).start()
    """)
    assert printed.split() == [
        *("FREEZE_MEMORY", "RESET_LOCKS", "CLOSE_DESCRIPTORS", "FORGET_PARENT"),
        *("FINISH_QUEUES", "INTERRUPT_CALLS", "thread"),
        *("CLOSE_PIPELINES", "CLOSE_RAY", "FINISH_QUEUES", "END_WORKERS", "RELEASE_RESERVATIONS"),
    ]


def test_a_hook_that_raises_does_not_stop_the_later_ones(script):
    printed = script("""
        from coexist.base import lifecycle

        lifecycle.hook(lifecycle.Phase.CLOSE_PIPELINES)(lambda: 1 / 0)
        lifecycle.hook(lifecycle.Phase.RELEASE_RESERVATIONS)(lambda: print("released"))
    """)
    assert printed == "released\n"


def test_a_lock_that_another_thread_holds_is_free_in_a_forked_child(script):
    printed = script("""
        import os, threading
        from coexist.base import locks

        theirs, ours, taken, forked = [locks.lock(), locks.rlock()], locks.rlock(), threading.Event(), threading.Event()

        def hold():
            with theirs[0], theirs[1]:
                taken.set()
                forked.wait()

        threading.Thread(target=hold).start()
        taken.wait()
        with ours:
            child = os.fork()
        if child == 0:
            print([lock.acquire(False) for lock in (*theirs, ours)], flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        print([lock.acquire(False) for lock in theirs])
        forked.set()
    """)
    assert printed == "[True, True, True]\n[False, False]\n"


def test_a_fork_takes_its_locks_in_order_and_frees_them_on_both_sides(script):
    printed = script("""
        import os
        from coexist.base import lifecycle

        class Lock:
            def __init__(self, name): self.name = name
            def acquire(self): events.append(f"+{self.name}")
            def release(self): events.append(f"-{self.name}")

        events = []
        for place in reversed(lifecycle.ForkLock):
            lifecycle.hold_across_forks(place, Lock(place.name))
        if child := os.fork():
            os.waitpid(child, 0)
        print(*events)
    """)
    assert printed == "+FORK_SERVERS +SHARED_MEMORY -SHARED_MEMORY -FORK_SERVERS\n" * 2


def test_coexists_own_fork_locks_are_free_for_other_threads_after_a_fork(script):
    printed = script("""
        import concurrent.futures, os, sys
        from coexist.ipc import arenas
        from coexist.process import fork_servers

        sys.unraisablehook = print
        if child := os.fork():
            os.waitpid(child, 0)
        with concurrent.futures.ThreadPoolExecutor() as other:
            print(*other.map(lambda lock: lock.acquire(False), [fork_servers._lock, arenas.lock]), flush=True)
        os._exit(0)
    """)
    assert printed == "True True\n" * 2
