import contextlib
import ctypes
import io
import os
import pty
import subprocess
import sys
import threading

from testkit import support


def test_output_follows_a_redirection_call_by_call(script):
    printed = script("""
        import contextlib, ctypes, io, os, sys, coexist

        def speak(word):
            print(word, "é")
            ctypes.CDLL(None).printf(b"from C")
            os.write(2, b"\\xff")

        with coexist.Worker("numpy") as worker:
            worker.call(speak, "first")
            with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
                worker.call(speak, "second")
                assert (out.getvalue(), err.getvalue()) == ("second é\\nfrom C", "\\ufffd")
            worker.call(speak, "third")
    """)
    assert printed == "first é\nfrom Cthird é\nfrom C"


def test_much_output_arrives_whole_before_the_call_returns(worker):
    def flood():
        for stream in (sys.stdout, sys.stderr):
            stream.write("€" * 1_000_000)

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        worker.call(flood)
    assert out.getvalue() == err.getvalue() == "€" * 1_000_000


def test_a_broken_stream_stops_nothing(worker):
    closed = io.StringIO()
    closed.close()
    for stream in (closed, None):
        with contextlib.redirect_stdout(stream):
            assert worker.call(lambda: print("x" * 200_000) or ctypes.CDLL(None).puts(b"y")) >= 0


def test_a_terminal_stays_a_terminal_and_keeps_the_order_of_both_streams():
    source = """if True:
        import sys, coexist
        def speak():
            for n in range(200):
                print(n, file=(sys.stdout, sys.stderr)[n % 2])
            return sys.stdout.isatty(), sys.stderr.isatty()
        print(*coexist.launch(speak)[0])
    """
    near, far = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", source], stdout=far, stderr=far):
        os.close(far)
        shown = b""
        with contextlib.suppress(OSError):
            while True:
                shown += os.read(near, 4096)
    os.close(near)
    assert shown.decode().split() == [*map(str, range(200)), "True", "True"]


def test_a_caller_may_have_no_streams():
    source = (
        "import os, coexist; [os.close(fd) for fd in (0, 1, 2)]; assert coexist.launch(lambda: print(1) or 2) == (2,)"
    )
    support.python("-c", source)


def test_a_warm_worker_follows_a_redirected_descriptor(script, tmp_path):
    printed = script(f"""
        import os, coexist
        with coexist.Worker("numpy") as worker:
            worker.call(print, "before")
            saved = os.dup(1)
            os.dup2(os.open("{tmp_path}/log", os.O_WRONLY | os.O_CREAT), 1)
            worker.call(print, "during")
            os.dup2(saved, 1)
            worker.call(print, "after")
    """)
    assert (printed, (tmp_path / "log").read_text()) == ("before\nafter\n", "during\n")


def test_a_stream_that_is_stuck_holds_up_no_call_for_ever(worker):
    class Stuck(io.StringIO):
        def write(self, text):
            unstuck.wait()
            return super().write(text)

    unstuck = threading.Event()
    with contextlib.redirect_stdout(Stuck()) as out:
        worker.call(print, "late")
        unstuck.set()
        assert support.eventually(lambda: out.getvalue() == "late\n")
