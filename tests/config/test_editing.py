import codecs
import os

import pytest

import coexist
from coexist.config import editing

ENTRY = 'python = "/new"'


@pytest.mark.parametrize(
    "before, after",
    [
        ("", f"[tensorflow]\n{ENTRY}\n"),
        ("wait = 1 # No newline", f"wait = 1 # No newline\n\n[tensorflow]\n{ENTRY}\n"),
        ('#[tensorflow]\n#python = "/old"\n', f'#[tensorflow]\n#python = "/old"\n\n[tensorflow]\n{ENTRY}\n'),
        ("[ TF ] # Mine\r\nmemory = 0.5\r\n", f"[ TF ] # Mine\r\n{ENTRY}\r\nmemory = 0.5\r\n"),
        ("[jax]\npython='/old'\n[tf]\nPython='/old' # Why\n", "[jax]\npython='/old'\n[tf]\nPython=\"/new\" # Why\n"),
        ("[tf]\npython = \u201c/old\u201d\nallow_growth = True", f"[tf]\n{ENTRY}\nallow_growth = True"),
        ("tf.memory = 0.5\n[jax]\n", f'tf.memory = 0.5\n"tf".{ENTRY}\n[jax]\n'),
        ("tf = { memory = 0.5 }\n", f"tf = {{ {ENTRY}, memory = 0.5 }}\n"),
        ("tf = {}\n", f"tf = {{ {ENTRY} }}\n"),
        ("tf = { python='/old', memory = 0.5 }\n", 'tf = { python="/new", memory = 0.5 }\n'),
        ("wait = 1\r[tf]\rallow_growth = True\r", f"wait = 1\r[tf]\r{ENTRY}\rallow_growth = True\r"),
        ("\u200b[tf]\npython = '/old'\u200b # Why\n", f"\u200b[tf]\n{ENTRY}\u200b # Why\n"),
        ("[tf.env]\nA = 1\n[jax]\n[tf]\n", f"[tf.env]\nA = 1\n[jax]\n[tf]\n{ENTRY}\n"),
        ("[tensorflow.env]\nA = 1\n", f"[tensorflow.env]\nA = 1\n\n[tensorflow]\n{ENTRY}\n"),
        ('[host.x.tf]\npython = "/old"\n', f'[host.x.tf]\npython = "/old"\n\n[tensorflow]\n{ENTRY}\n'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_changes_one_key_and_no_other_byte(config_file, before, after, encoding):
    path = config_file(before.encode(encoding))
    for _ in range(2):
        editing.set_text(path, "tensorflow", "python", "/new")
        assert path.read_bytes() == after.encode(encoding)
    assert coexist.config.load_config().tables["tensorflow"].python == "/new"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_the_byte_order_is_kept(config_file, encoding):
    path = config_file("\ufeff[torch]\n".encode(encoding))
    editing.set_text(path, "torch", "python", "/new")
    assert path.read_bytes() == f"\ufeff[torch]\n{ENTRY}\n".encode(encoding)


def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    editing.set_text(tmp_path / "new/config.toml", "torch", "python", "/new")
    assert (tmp_path / "new/config.toml").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_link_its_mode_an_old_encoding_and_an_odd_path_survive(config_file, tmp_path):
    path = config_file(b"# caf\xe9\n")
    odd = '/a "b"\\ \U0001f600/python'
    path.chmod(0o640)
    (tmp_path / "link").symlink_to(path)
    editing.set_text(tmp_path / "link", "torch", "python", odd)
    assert (tmp_path / "link").is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert path.read_bytes().startswith(b"# caf\xe9\n") and coexist.config.load_config().tables["torch"].python == odd
    assert sorted(os.listdir(tmp_path)) == ["coexist.toml", "link"]


@pytest.mark.parametrize(
    "content, value, message",
    [
        (b"[torch", "/new", "not valid TOML"),
        (b"", "/caf\udce9", "by hand"),
        (codecs.BOM_UTF16_LE + b"#\0#", "/new", "by hand"),
    ],
)
def test_what_cannot_be_edited_is_left_as_it_is(config_file, content, value, message):
    path = config_file(content)
    with pytest.raises(coexist.ConfigError, match=message):
        editing.set_text(path, "torch", "python", value)
    assert path.read_bytes() == content
