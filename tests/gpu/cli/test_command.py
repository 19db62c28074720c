"""The `coexist` command, run as a user runs it."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
from rich.console import Console
from rich.terminal_theme import DIMMED_MONOKAI

import coexist
from coexist.cli import views
from coexist.ledger import entries, ledger_files
from testkit import support
from testkit.support import MiB, command

COMMAND = "-mcoexist"


def test_help_version_and_wrong_usage():
    assert all(name in command("--help").stdout for name in ("run", "status", "doctor", "config"))
    assert re.fullmatch(r"coexist \d+\.\d+\.\d+\n", command("--version").stdout)
    assert "Missing argument" in command("run", code=2).stderr
    assert "unknown unit" in command("run", "--memory", "2 lots", "true", code=125).stderr


def test_run_passes_arguments_input_and_exit_codes_through(simgpu, tmp_path):
    simgpu()
    done = command(
        "run", "--", "sh", "-c", 'cat; echo "$@"; exit 7', "sh", "--json", "$HOME; x", input="typed\n", code=7
    )
    assert done.stdout == "typed\n--json $HOME; x\n"
    assert done.stderr == "coexist: no sample found it on the GPU. Use that lasts less than 0.1 s can be missed.\n"
    assert command("run", "echo", "--memory").stdout == "--memory\n"
    command("run", "sh", "-c", "kill -SEGV $$", code=-signal.SIGSEGV)
    assert "cannot run no-such?program" in command("run", "no-such\x1bprogram", code=127).stderr
    command("run", support.write(tmp_path / "data", ""), code=126)
    assert "can never fit" in command("run", "--memory", "1TiB", "true", code=125).stderr


def test_with_no_gpu_it_still_runs():
    assert "ran with no GPU" in command("run", "--memory", "900GiB", "true").stderr
    assert "hides every GPU" in command("status").stdout


def test_run_goes_by_the_name_that_it_is_given(simgpu):
    simgpu()
    status = [sys.executable, COMMAND, "status"]
    assert (
        "coexist run: nightly sweep (" in command("run", "--name", "nightly sweep", "--memory", "1GiB", *status).stdout
    )
    assert "nightly sweep" in command("run", "--name", "nightly sweep", "--memory", "1TiB", "true", code=125).stderr
    assert "one line of text" in command("run", "--name", "", "true", code=125).stderr


@pytest.mark.usefixtures("no_driver_cap")
def test_run_reports_a_programs_peak_and_stops_it_past_its_budget(simgpu, toycaffe):
    gpu = simgpu(4096, 4096)
    train = toycaffe / "toycaffe-train"
    done = command("run", "--memory", "1GiB", "--device", "1", train, 640, 0)
    assert done.stderr == "coexist: its peak use was 940 MiB, context included. --memory 960MiB covers that.\n"
    done = command("run", "--memory", "256MiB", "--json", "sh", "-c", f"{train} 3500 0; echo after", code=137)
    report = json.loads(done.stderr)
    assert not done.stdout and "past its budget of 256 MiB" in report["stopped"] and gpu.used() == [0, 0]
    assert report["budget"] == 256 * MiB and 768 * MiB < report["peak"] < 3500 * MiB


def test_run_suggests_a_budget_only_from_a_run_that_got_what_it_asked_for(simgpu):
    simgpu()

    def run(mib, code):
        source = f"import toyflow; kept = toyflow.allocate(200 << 20); toyflow.allocate({mib} << 20)"
        return command("run", "--memory", "1GiB", sys.executable, "-c", source, code=code).stderr.splitlines()[-1]

    refused = run(2048, code=1)
    assert "may need more" in refused
    assert "covers" not in refused
    assert re.search(r"peak use was [5-9]\d\d MiB.*covers that, unless it ran out", run(1, code=0))


def test_run_caps_an_unchanged_scripts_framework_as_it_is_imported(gpu, framework, tmp_path):
    script = support.write(
        tmp_path / "train.py",
        f"""
        import sys
        assert not {{"numpy", "coexist"}} & sys.modules.keys()
        from testkit import gpu_work
        print(gpu_work.fill("{framework}"))
        """,
    )
    assert 384 <= int(command("run", "--memory", "512MiB", sys.executable, script).stdout) <= 512


def test_run_caps_a_framework_in_an_environment_that_has_no_coexist(simgpu, apart):
    simgpu()
    source = "from testkit import gpu_work; print(gpu_work.fill('torch'))"
    assert 384 <= int(command("run", "--memory", "512MiB", apart["torch"], "-c", source, cwd="/").stdout) <= 512


def test_run_keeps_the_scripts_gpu_guests_and_own_sitecustomize(simgpu, tmp_path, monkeypatch):
    simgpu(4096, 4096)
    support.write(tmp_path / "sitecustomize.py", "print('their own')")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{tmp_path}")
    source = """if True:
        import os; os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        import toyflow, coexist
        from testkit import gpu_work
        print(toyflow.limit, os.environ["CUDA_VISIBLE_DEVICES"], gpu_work.fill("cupy"))
        print(coexist.task(lambda: toyflow.limit >> 20, memory="1GiB")())
    """
    done = command("run", "--memory", "64MiB", "--device", "1", "--framework", "cupy", sys.executable, "-c", source)
    assert done.stdout.split("\n")[1:3] == ["their own", "0 1 64"] and done.stdout.endswith("1024\n")
    assert "CUDA_VISIBLE_DEVICES would leave its reservation" in done.stderr and "beside that" in done.stderr


def test_a_script_under_run_keeps_its_own_partition_and_its_choice_among_its_gpus(simgpu):
    simgpu(8192, 8192, 8192)
    source = "import coexist; coexist.partition(toyflow='1GiB'); import toyflow; print(toyflow.limit >> 20)"
    assert command("run", sys.executable, "-c", source).stdout == "1024\n"
    source = (
        "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '1'; from testkit import gpu_work as w; print(w.fill('cupy'))"
    )
    done = command(
        "run",
        "--memory",
        "64MiB",
        "--device",
        "0,1",
        sys.executable,
        "-c",
        f"{source}, os.environ['CUDA_VISIBLE_DEVICES'] == '1' or 1 / 0",
    )
    assert done.stdout == "64\n" and "would leave" not in done.stderr


@pytest.mark.usefixtures("no_driver_cap")
def test_run_stops_a_command_that_leaves_its_gpu(simgpu, toycaffe):
    simgpu(8192, 8192)
    line = f"CUDA_VISIBLE_DEVICES=1 {toycaffe}/toycaffe-train 6000 0"
    assert (
        "on which it has no reservation"
        in command("run", "--memory", "1GiB", "--device", "0", "sh", "-c", line, code=137).stderr
    )


@pytest.mark.usefixtures("no_driver_cap")
def test_run_lasts_while_the_commands_children_use_the_gpu(simgpu, toycaffe, program):
    gpu = simgpu()
    until_it_allocates = f'until [ "$(grep -cs "^$! cuMemAlloc" {gpu.trace})" -ge 2 ]; do sleep 0.01; done'
    line = f"{toycaffe}/toycaffe-train 6000 0 & {until_it_allocates}"
    done = command("run", "--memory", "256MiB", "sh", "-c", line, code=137)
    assert "past its budget" in done.stderr and gpu.used() == [0]

    running = program(
        None,
        COMMAND,
        "run",
        "sh",
        "-c",
        f"{sys.executable} -c 'import toyflow; toyflow.allocate(1); input()'; echo after",
    )
    assert support.eventually(lambda: gpu.used() != [0], 60)
    running.terminate()
    assert running.wait() == -signal.SIGTERM and gpu.used() == [0]


def test_a_report_that_cannot_be_written_changes_no_exit_code():
    with open("/dev/full", "w") as full:
        assert subprocess.call([sys.executable, COMMAND, "run", "sh", "-c", "exit 7"], stderr=full) == 7


ECHO = """if True:
    import signal, sys, time
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda number, _: print("got", number, flush=True))
    print("ready", sys.stdin.isatty(), __import__("os").getpid(), flush=True)
    while True:
        time.sleep(0.05)  # A signal that lands just before a sleep is handled only after it.
"""


def has_handler(pid, number):
    mask = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(mask, 16) >> (number - 1) & 1


@pytest.mark.parametrize("last", [signal.SIGTERM, signal.SIGKILL])
def test_run_forwards_signals(simgpu, program, last):
    simgpu()
    running = program(None, COMMAND, "run", "--memory", "1GiB", sys.executable, "-c", ECHO, start_new_session=True)
    pid = int(running.stdout.readline().split()[2])
    support.wait_for(lambda: has_handler(running.pid, signal.SIGUSR1))
    children = psutil.Process(running.pid).children
    for send, number in ((os.kill, signal.SIGUSR1), (os.killpg, signal.SIGINT), *((os.kill, n) for n in (10, 2, 10))):
        support.wait_for(lambda: support.is_idle(pid))
        before = set(children())
        send(running.pid, number)
        assert running.stdout.readline() == f"got {number:d}\n"  # A second copy of the last would come first.
        if send is os.killpg:  # `run` replaces its signal detector once it has handled a signal to the group.
            support.wait_for(lambda before=before: set(children()) - before)
    running.send_signal(last)
    assert running.wait() == -last and support.eventually(lambda: support.is_gone(pid))


def test_run_leaves_the_terminal_to_the_command(simgpu):
    simgpu()
    terminal, commands_end = pty.openpty()
    arguments = ["setsid", "--ctty", sys.executable, COMMAND, "run", sys.executable, "-c", ECHO]
    with subprocess.Popen(arguments, stdin=commands_end, stdout=subprocess.PIPE, text=True) as running:
        assert running.stdout.readline().startswith("ready True")
        os.write(terminal, b"\x03")
        assert running.stdout.readline() == "got 2\n"
        running.send_signal(signal.SIGUSR1)
        assert running.stdout.readline() == "got 10\n"  # And no second Ctrl-C before it.
        running.terminate()
    os.close(terminal)
    os.close(commands_end)


def test_status_shows_each_holder_and_the_queue(simgpu, program, toycaffe, tmp_path):
    """With STATUS_PICTURE set to a path, this draws the README's picture."""
    simgpu(24576)
    scripts = {
        "serve.py": "w = coexist.Worker('cupy', memory='6GiB'); w.call(gpu_work.hold, 'cupy', 4200)",
        "explore.py": "w = coexist.Worker('torch'); w.call(gpu_work.hold, 'torch', 1500)",
        "legacy.py": "gpu_work.hold('cupy', 2000)",
        "train.py": "gpu_work.hold('torch', 5000)",
        "sweep.py": "print(flush=True); coexist.task(gpu_work.hold, framework='cupy', memory='10GiB')('cupy', 1)",
    }
    for name, line in scripts.items():
        imports = "import sys, coexist\nfrom testkit import gpu_work"
        support.write(tmp_path / name, f"{imports}\n{line}\nprint(flush=True); sys.stdin.read()")
        under = (
            [COMMAND, "run", "--memory", "8GiB", "--framework", "torch", sys.executable] if name == "train.py" else []
        )
        program(None, *under, name, cwd=tmp_path).stdout.readline()
    assert support.eventually(lambda: coexist.status()["queue"])

    report = json.loads(command("status", "--json").stdout)
    rows = {
        (each["program"], each["budget"], each["used"] // MiB, each["guard"]) for each in report["gpus"][0]["holders"]
    }
    assert rows == {
        ("serve.py", 6144 * MiB, 4500, "allocator cap"),
        ("explore.py", None, 1800, "allocator cap"),
        ("python", None, 2300, "nothing"),
        ("coexist run", 8192 * MiB, 5300, "allocator cap, driver cap, watchdog"),
    }
    shown = command("status").stdout
    assert re.search(r"serve\.py: a Worker \(\d+\) +cupy +6,144 MiB +4,500 MiB +allocator cap", shown)
    assert re.search(r"Waiting\n.*\n1 .*sweep\.py: hold .*10,752 MiB of GPU 0", shown)
    bar = shown.splitlines()[1]
    assert len(bar) == 100 and abs(bar.count("█") - 57) <= 2 and abs(bar.count("▒") - 23) <= 2

    watching = program(None, COMMAND, "status", "--watch", "--json")
    assert all(json.loads(watching.stdout.readline())["queue"] for _ in range(2))
    watching.send_signal(signal.SIGINT)
    assert watching.wait() == 0

    if path := os.environ.get("STATUS_PICTURE"):
        console = Console(record=True, width=108)
        console.print(views.status(report, 108))
        picture = console.export_svg(title="coexist status", theme=DIMMED_MONOKAI)
        Path(path).write_text(re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL))  # They would be fetched.


def test_other_users_text_is_shown_without_markup_or_control_characters(simgpu):
    simgpu()
    uuid = coexist.status()["gpus"][0]["uuid"]
    markup = "[red]x[/b]\x1b]0;t\x07\n\u202e:smile:"
    fields = json.loads(entries.new("", {uuid: MiB}).dump()) | dict.fromkeys(["name", "program", "guard"], markup)
    with contextlib.ExitStack() as cleanup:
        for ticket in (0, 1):
            cleanup.callback(ledger_files.LedgerFile.create(json.dumps(fields | {"ticket": ticket}).encode()).remove)
        shown = command("status").stdout
    assert shown.count("[red]x[/b]?]0;t???:smile:") == 5 and "\x1b" not in shown


def test_config_init_writes_budgets_that_fit_and_replaces_nothing(simgpu, tmp_path, config_file):
    simgpu(16384, 8192)
    home = {"XDG_CONFIG_HOME": str(tmp_path / "new home")}
    path = Path(json.loads(command("config", "init", "--json", env=home).stdout)["path"])
    text = path.read_text()
    assert (
        path == tmp_path / "new home/coexist/config.toml" and "Simulated 8192 MiB" in text and not tomllib.loads(text)
    )
    assert "is left as it is" in command("config", "init", env=home, code=1).stderr and path.read_text() == text

    config_file(re.sub(r"^#(?!python)(?=\S)", "", text, flags=re.MULTILINE).replace("device = 0", "device = 1"))
    config = coexist.config.load_config()
    assert coexist.config.Config(tables=config.tables) == config and len(config.tables) == 5
    assert all(
        each.reserved[0] > 1024 * MiB
        for each in coexist.plan(*(coexist.task(int, framework=n) for n in config.tables)).placements
    )


def test_config_show_gives_each_value_with_its_source(tmp_path, config_file):
    own = support.write(tmp_path / "coexist/config.toml", "wait = '1m'\n[pytorch]\nmemory = '2G'\nenv = { A = 'b' }")
    named = config_file(
        "[host.'*'.torch]\nmemory = '50%'\ndevice = [0, 1]\n[tf]\nper_process_gpu_memory_fraction = 0.4"
    )
    home = {"XDG_CONFIG_HOME": str(tmp_path)}
    rows = {
        each.pop("key"): tuple(each.values())
        for each in json.loads(command("config", "show", "--json", env=home).stdout)
    }
    assert rows["reserve"] == ("256MiB", "default") and rows["wait"] == ("60s", f"{own}: `wait`")
    assert rows["torch.memory"] == ("50%", f"{named}: `host.'*'.torch.memory`") and rows["torch.device"][0] == [0, 1]
    assert rows["torch.env.A"] == ("b", f"{own}: `pytorch.env.A`")
    assert rows["tensorflow.per_process_gpu_memory_fraction"] == (0.4, f"{named}: `tf.per_process_gpu_memory_fraction`")
    assert re.search(r'mode +"auto" +default', command("config", "show").stdout)
