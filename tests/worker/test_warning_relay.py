import warnings

import pytest

import coexist
from testkit.both_ways import same_output


def test_pytest_sees_the_warning_itself(worker):
    class Special(UserWarning):
        pass

    for call in (worker.call, worker.call, lambda *args: coexist.launch(lambda: args[0](*args[1:]))):
        with pytest.warns(Special, match="careful") as caught:
            call(lambda: warnings.warn(Special("careful"), stacklevel=1))
        assert [each.filename for each in caught] == [__file__]


def test_warnings_are_shown_as_in_a_direct_call(tmp_path):
    printed = same_output(
        tmp_path,
        """
        import contextlib, io, logging, warnings

        def warn():
            for _ in range(2):
                warnings.warn("careful")

        def keep_to_itself():
            with warnings.catch_warnings(record=True) as own:
                warn()
            with warnings.catch_warnings(action="always"):
                warn()
            return len(own)

        task(warn), task(warn), call(warn)
        for action in ("default", "always", "ignore"):
            with warnings.catch_warnings(record=True, action=action) as caught:
                call(warn), call(warn)
            print(action, [(str(each.message), each.lineno) for each in caught])
        print(call(keep_to_itself))

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, category, *_: print("shown", message, category)
            call(warn)
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()) as redirected:
            logging.basicConfig(stream=sys.stdout)
            logging.captureWarnings(True)
            call(lambda: (print("first"), warn(), print("last")))
        print(redirected.getvalue())
        """,
    )
    assert "shown careful" in printed
    assert "first\nWARNING:py.warnings:" in printed
