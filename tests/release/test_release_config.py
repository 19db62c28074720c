"""Config files that the release read and edited, in each spelling and encoding that it took."""

import shutil

import pytest
from release import pins

FILES = sorted(path.stem for path in (pins.HERE / "config").glob("*.toml"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return pins.make_environment(tmp_path_factory.mktemp("environment"))


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", "/home/user")
    (tmp_path / "coexist").mkdir()
    return tmp_path / "coexist/config.toml"


def values_in_force(folder):
    rows = pins.report("config", "show")
    found = {"keys": sorted(row["key"] for row in rows if row["source"] != "default")}
    for row in rows:
        value = row["value"].replace(str(folder), "FOLDER") if isinstance(row["value"], str) else row["value"]
        found[row["key"]] = [value, row["source"].replace(str(folder), "FOLDER")]
    return found


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_the_release_read_it(name, user_file):
    shutil.copy(pins.HERE / f"config/{name}.toml", user_file)
    pins.check(f"config_{name}", values_in_force(user_file.parent))


def test_the_file_that_the_variable_names_wins(user_file, monkeypatch):
    shutil.copy(pins.HERE / "config/every_key.toml", user_file)
    named = shutil.copy(pins.HERE / "config/utf16_le.toml", user_file.with_name("named.toml"))
    monkeypatch.setenv("COEXIST_CONFIG", str(named))
    pins.check("config_two_files", values_in_force(user_file.parent))


@pytest.mark.parametrize(
    "name, encoding",
    [("every_key", "utf-8"), ("bom_crlf_spellings", "utf-8"), ("utf16_le", "utf-16-le")],
)
def test_env_add_leaves_what_the_release_left(name, encoding, user_file, environment):
    shutil.copy(pins.HERE / f"config/{name}.toml", user_file)
    pins.report("env", "add", "plugflow", "--path", environment)
    text = user_file.read_bytes().decode(encoding).replace(str(environment), "ENVIRONMENT")
    pins.check(f"env_add_{name}", {"lines": text.splitlines(keepends=True)})


def test_config_reports(user_file):
    written = pins.report("config", "init")
    assert written["path"] == str(user_file)
    pins.check("json_config", pins.key_types(written, "init") | pins.key_types(pins.report("config", "show"), "show"))
