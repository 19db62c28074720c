"""Process pools: a task that is sent to one, and one that is started inside a worker."""

import pytest


def test_a_task_goes_to_any_pool(script):
    script("""
        import concurrent.futures, copy, multiprocessing, os, joblib, multiprocess, coexist

        RATE = 3

        @coexist.task(framework="numpy", env={"MARK": "set"})
        def scaled(x):
            return x * RATE, os.environ["MARK"], scaled.__name__

        def plain(x): return x * RATE, os.environ["MARK"], "scaled"

        if __name__ == "__main__":
            expected = 6, "set", "scaled"
            tasks = [coexist.task(scaled, timeout=60), coexist.task(plain, framework="numpy", env={"MARK": "set"})]
            for library, method in [(multiprocessing, "fork"), (multiprocess, "spawn")]:
                with library.get_context(method).Pool(1) as pool:
                    assert [pool.apply(task, [2]) for task in tasks] == [expected] * 2
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
                assert executor.submit(scaled, 2).result() == expected
            assert joblib.Parallel(2)([joblib.delayed(scaled)(2)]) == [expected]
            assert copy.deepcopy(scaled).__wrapped__ is scaled.__wrapped__
    """)


@pytest.mark.parametrize("library", ["multiprocessing", "multiprocess"])
def test_a_pool_in_a_worker_has_the_scripts_functions_and_globals(script, library):
    printed = script(f"""
        import dataclasses, functools, coexist
        print("top")

        RATE, OFFSET = 3, 0

        @dataclasses.dataclass
        class Result:
            value: int

        def start(offset):
            global OFFSET
            OFFSET = offset

        def shifted(x): return x + OFFSET
        @functools.cache
        def scaled(x): return Result(shifted(x * RATE))
        @coexist.task(framework="numpy")
        def isolated(x): return x * RATE

        def in_pool(method):
            import {library}
            with {library}.get_context(method).Pool(1, start, [10]) as pool:
                return pool.map(scaled, [1]), method == "spawn" and pool.apply(isolated, [2])

        with coexist.Worker("numpy") as worker:
            for method in ("fork", "spawn", "forkserver"):
                [result], six = worker.call(in_pool, method)
                assert result.value == 13 and six == (method == "spawn" and 6), (method, result, six)
    """)
    assert printed == "top\n"
