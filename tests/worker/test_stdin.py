import sys

import pexpect

from testkit import support
from testkit.both_ways import same_output


def test_the_script_and_its_workers_share_stdin(tmp_path):
    printed = same_output(
        tmp_path,
        """
        def until_the_end():
            rest = sys.stdin.read()
            try:
                input()
            except EOFError:
                return rest

        print(input(), call(input, "two? "), task(lambda: sys.stdin.readline()), input(), call(until_the_end))
        """,
        input="1\n2\n3\n4\n5\n6",
    )
    assert printed == "two? 1 2 3\n 4 5\n6\n"


def test_a_debugger_works_on_the_callers_terminal(tmp_path):
    source = """
        import getpass, coexist

        def work(secret=20):
            breakpoint()
            secret += 1
            return secret * 2

        print("results", coexist.launch(work, work))
        with coexist.Worker("numpy") as worker:
            print("password", len(worker.call(lambda: getpass.getpass("word? "))))
            try:
                worker.call(input, "never answered? ")
            except KeyboardInterrupt:
                print("then", input("again? "))
    """
    script = str(support.write(tmp_path / "script.py", source))
    with pexpect.spawn(sys.executable, [script], encoding="utf-8", timeout=60) as terminal:

        def answer(*dialogue):
            for expected, line in zip(dialogue[::2], dialogue[1::2], strict=True):
                terminal.expect_exact(expected)
                terminal.sendline(line)

        answer("(Pdb) ", "return", "(Pdb) ", "p secret + 100", "121", "continue")
        answer("(Pdb) ", "return", "(Pdb) ", "next")
        answer("results (42, 42)\r\nword? ", "hunter2")
        terminal.expect_exact("password 7\r\nnever answered? ")
        assert "hunter2" not in terminal.before
        terminal.sendintr()
        answer("again? ", "mine")
        terminal.expect_exact("then mine")
        terminal.expect(pexpect.EOF)
