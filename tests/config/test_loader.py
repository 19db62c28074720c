import json
import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

import coexist
from coexist.config import load_config, loader, toml_file, units
from coexist.config.options import Options
from coexist.config.units import FractionOfTotal, MiB, Share, Size

GiB = 1024 * MiB

CLEAN = """mode = "partition"
reserve = "128MiB"  # never handed out
wait = "2m"

[tensorflow]
per_process_gpu_memory_fraction = 0.4
allow_growth = true

[torch]
memory = "1.5GB"
"""


@pytest.mark.parametrize(
    "value, expected",
    [
        *((text, Size(2 * GiB)) for text in ("2GiB", "2G", "2g", " 2 gib ", "2Gi", "2048M", "2\u00a0GiB", 2 * GiB)),
        *((text, Size(1_500_000_000)) for text in ("1.5 GB", "1,5 GB", "1,50gb", "1500 mb", "1500000000")),
        *((text, Share(0.5)) for text in ("50%", "50 %", "50,0%", 0.5)),
        ("0,125 GiB", Size(128 * MiB)),
        (1.0, Share(1)),
    ],
)
def test_budgets_as_people_write_them(value, expected):
    assert units.parse_budget(value) == expected


@pytest.mark.parametrize(
    "value, message",
    [
        ("1,500 MB", "ambiguous. Write '1500 MB' or '1.500 MB'"),
        *((value, "no unit") for value in (1, 2048, "2048", -5)),
        *((value, "under 1 MiB") for value in (0, "5kb")),
        *((value, "not a valid share") for value in (2.0, 0.0, float("nan"), "0%", "150%")),
        *((value, "not a size") for value in (True, "", "-1G", "2 GiB each", [1], "9" * 5000)),
        ("2 gigs", "unknown unit"),
    ],
)
def test_bad_budgets(value, message):
    with pytest.raises(coexist.ConfigError, match=message):
        coexist.task(memory=value)


def test_the_two_ways_to_give_a_budget_exclude_each_other():
    with pytest.raises(coexist.ConfigError, match="Keep one"):
        coexist.task(memory="1G", per_process_gpu_memory_fraction=0.5)


def test_a_clean_file(config_file):
    config_file(CLEAN)
    tables = {
        "tensorflow": Options(memory=FractionOfTotal(0.4), allow_growth=True),
        "torch": Options(memory=Size(1_500_000_000)),
    }
    assert load_config() == loader.Config("partition", 128 * MiB, 512 * MiB, wait=120, tables=tables)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.upper().encode(),
        CLEAN.replace("never", "jam\u00e1s").encode("cp1252"),
        CLEAN.replace(" = ", "\u00a0=\u00a0").replace('"partition"', "\u201cpartition\u201d").encode(),
        CLEAN.replace("[tensorflow]", "[ TF ]").replace("torch", "PyTorch").replace("_", "-").encode(),
        CLEAN.replace("1.5GB", " 1,5 gb").replace("0.4", '"0,4"').replace("true", '"True"').encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(config_file, content):
    config_file(CLEAN)
    clean = load_config()
    config_file(content)
    assert load_config() == clean


@pytest.mark.parametrize(
    "content, message",
    [
        ('resrve = "1G"', "`resrve` is not a setting. Did you mean 'reserve'"),
        ('[torch]\nmemroy = "1G"', "`torch.memroy` is not a setting. Did you mean 'memory'"),
        ('[tensorflw]\nmemory = "1G"', "Did you mean 'tensorflow'"),
        ('memory = "1G"', "belongs in a framework's table"),
        ('[torch]\nmode = "auto"', "belongs above the first table"),
        ('mode = "partiton"', "`mode`: .*Did you mean 'partition'"),
        ('[torch]\nmemory = "2 GX"', r"in \[torch\], `memory`: '2 GX' has an unknown unit"),
        ('[host."elsewhere-*".torch]\nmemory = 2', r"in \[host.'elsewhere-\*'.torch\], `memory`: 2 has no unit"),
        ("[torch]\nmemory = 2GiB", "not valid TOML.*line 2.*'memory = 2GiB'.*quotes"),
        ("[torch]\nallow_growth = true", "always grows"),
        ('[tf]\nmemory = "1G"\n[tensorflow]\nmemory = "2G"', "second table for tensorflow"),
        ('mode = "auto"\nMode = "isolate"', "set twice"),
        ('torch = "1G"', "must be a table"),
        ("host = 1", "must be a table"),
        ('wait = "soon"', "not a time"),
        (b'[torch]\npython = "/caf\xe9/python"', "not UTF-8"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (MiB + 1), "larger than 1 MiB"),
        ('"\\u001b[2J" = 1', r"\\x1b\[2j"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_named_with_its_key(config_file, content, message):
    path = config_file(content)
    with pytest.raises(coexist.ConfigError, match=message) as caught:
        coexist.launch(int)
    assert str(caught.value).startswith(f"{path}: ")


def test_a_file_that_is_missing_or_no_file(monkeypatch, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("absent", "does not exist"), ("", "Is a directory"), ("pipe", "is a pipe")):
        monkeypatch.setenv("COEXIST_CONFIG", str(tmp_path / name))
        with pytest.raises(coexist.ConfigError, match=message):
            load_config()


FRAGMENTS = ["[", "]", "=", '"', ".", "\n", "{", "}", "1", "0.5", "true", "host", "torch", "env", "memory", "device"]


@given(st.lists(st.sampled_from([*FRAGMENTS, "\n[torch]\n", "python=", "timeout=", "mode=", '"x"', "[1]", "{a=1}"])))
def test_no_content_gives_any_other_error(tmp_path_factory, fragments):
    path = tmp_path_factory.getbasetemp() / "fragments.toml"
    path.write_text("".join(fragments))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COEXIST_CONFIG", str(path))
        try:
            assert load_config().reserve == 256 * MiB
        except coexist.ConfigError as error:
            assert str(error).startswith(str(path))


def test_later_wins_key_by_key(config_file, tmp_path, monkeypatch):
    (tmp_path / "system.toml").write_text('context = "1G"\nwait = 5\n[tf]\nmemory = "1G"\ndevice = 1\nenv = {A = 1}')
    (tmp_path / "coexist").mkdir()
    (tmp_path / "coexist/config.toml").write_text('wait = 6\n[tf]\nper_process_gpu_memory_fraction = 0.3\nenv.B = "b"')
    monkeypatch.setattr(loader, "SYSTEM_FILE", str(tmp_path / "system.toml"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(socket, "gethostname", lambda: "GPU-node-7.example.org")
    config_file("""
        [host."gpu-node-?"]
        wait = 7
        tf.device = 2
        [host."cpu-*".tf]
        device = "cpu"
        [tf]
        device = 3
    """)
    loaded = load_config()
    assert (loaded.context, loaded.wait) == (GiB, 7)
    assert loaded.tables == {"tensorflow": Options(memory=FractionOfTotal(0.3), device=(2,), env={"A": "1", "B": "b"})}


def test_it_is_never_read_from_the_current_folder(tmp_path, monkeypatch):
    for name in ("coexist.toml", "config.toml", "coexist/config.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('mode = "partition"')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    assert load_config().mode == "auto"


def test_a_table_reaches_the_worker_and_arguments_win(config_file):
    config_file('[toyflow]\nenv = {A = "file", B = "file"}\ntimeout = "0.2s"')

    def read():
        __import__("toyflow")
        return os.environ["A"], os.environ["B"]

    assert coexist.task(read, framework="toyflow", env={"B": "argument"}, timeout=60)() == ("file", "argument")
    with pytest.raises(TimeoutError):
        coexist.task(__import__("time").sleep, framework="toyflow")(600)


def test_a_missing_interpreter_matters_only_where_it_is_used(config_file, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = config_file('[toyflow]\npython = "~/envs/toy/bin/python"')
    assert coexist.launch(int) == (0,)
    with pytest.raises(coexist.ConfigError) as caught:
        coexist.Worker("toyflow")
    assert str(caught.value).startswith(f"{path}: `toyflow.python`: there is no interpreter at '{tmp_path}/envs/toy")


@pytest.mark.parametrize("mistake", ["allow_growth = True", "memory = \u201c2G\u201d", "memory\u00a0= '2G'\u200b"])
@given(st.text("\u201c\u201d\u2018\u2019\u00a0\u200b\"'\\#=,\n True", max_size=12), st.booleans())
def test_mending_one_line_changes_no_other_value(mistake, text, is_multiline):
    literal = json.dumps(text, ensure_ascii=False)
    if is_multiline:
        literal = '"""\n' + "\n".join(json.dumps(line, ensure_ascii=False)[1:-1] for line in text.split("\n")) + '"""'
    content = f'[torch.env]\nNOTE = {literal} # It\u2019s "so\n[tensorflow]\n{mistake}\nenv = {{ NOTE = {literal} }}'
    tables = toml_file.parse(content.encode())
    assert tables["torch"]["env"] == tables["tensorflow"]["env"] == {"NOTE": text}


@pytest.mark.parametrize(
    "written, value",
    [
        ("\u201cit\u2019s\u201d", "it\u2019s"),
        ("\u2018it\u2019s\u2019", "it\u2019s"),
        ('"a, b\u201d', "a, b"),
        ('\u201ca" # "b"', "a"),
        ("\u201csay \\\u201chi\\\u201d\u201d", 'say "hi"'),
        ("\u201c\u201c\u201ca\nb = True\u201d\u201d\u201d", "a\nb = True"),
        ("\u201c\u201d", ""),
    ],
)
def test_pasted_quotation_marks_are_mended_only_where_they_enclose_a_value(written, value):
    assert toml_file.parse(f"a = {written}\nb = 'x'".encode()) == {"a": value, "b": "x"}


def test_a_line_whose_marks_are_too_mixed_to_pair_still_opens_and_changes_no_other():
    content = 'env = { A = "x\u201c, \u201dB" = "y" }\nNOTE = "it\u2019s"'
    assert toml_file.parse(content.encode()) == {"env": {"A": "x", "B": "y"}, "NOTE": "it\u2019s"}


def test_invisible_characters_in_a_setting_make_no_difference(config_file):
    config_file('["torch\u200b"]\nmemory = "2G\u200b"\n[tensorflow]\nallow_growth = True')
    assert load_config().tables["torch"].memory == Size(2 * GiB)


def test_the_line_that_cannot_be_mended_is_named(config_file):
    config_file("[tensorflow]\nallow_growth = True\nmemory = \u201c2G")
    with pytest.raises(coexist.ConfigError, match=r"line 3.*memory"):
        load_config()
