from testkit.both_ways import same_output


def test_a_global_console_prints_in_a_worker(tmp_path):
    printed = same_output(
        tmp_path,
        """
        from rich.console import Console
        from rich.theme import Theme

        console = Console(width=12, force_terminal=True, color_system="standard", theme=Theme({"loud": "red"}))
        errors = Console(file=sys.stderr)

        def report():
            console.print("[loud]one[/loud] two three four")
            errors.print("five")

        task(report), call(report), call(report)
        """,
    )
    assert printed == "\x1b[31mone\x1b[0m two \nthree four\n" * 3
