"""On Python 3.11, an exception that has been sent to a thread and is not raised can hang a profiler or a debugger."""

import pytest

pytestmark = pytest.mark.timeout(120)

PROFILED = """
        sys.setprofile(lambda *_: None)
        print((lambda: "profiled")())
"""


def test_a_profiler_works_after_an_inline_function_was_stopped(script):
    source = """
        import sys, time, pytest, coexist
        channel = coexist.Channel()

        def spin():
            channel.put("begun")
            while True:
                time.sleep(0.001)

        with pytest.raises(ZeroDivisionError):
            coexist.launch(spin, lambda: (channel.get(), 1 / 0), mode="inline")
    """
    assert script(source + PROFILED) == "profiled\n"


@pytest.mark.parametrize("profiler", [None, "lambda *_: None"])
def test_and_while_the_target_is_blocked_which_raises_once_it_goes_on(script, profiler):
    source = f"""
        import sys, threading
        from coexist.base import async_exceptions, waits
        sys.setswitchinterval(100)  # The target runs until it blocks.
        gate = threading.Lock()
        gate.acquire()
        target = waits.run_in_thread(gate.acquire, "target")
        sys.setprofile({profiler})
        async_exceptions.raise_in_thread(target.thread.ident, KeyError)
    """
    end = """
        gate.release()
        print(repr(target.exception()))
    """
    assert script(source + PROFILED + end) == "profiled\nKeyError()\n"
