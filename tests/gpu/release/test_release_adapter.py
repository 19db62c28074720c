"""An adapter that a third party wrote against the release, and the reports of the commands that check one."""

import json

from release import pins


def test_each_hook_is_called_and_has_its_effect(simgpu, tmp_path, monkeypatch):
    simgpu()
    log = tmp_path / "hooks"
    log.mkdir()
    monkeypatch.setenv("HOOK_LOG", str(log))
    found = json.loads(pins.run(pins.HERE / "use_plugin.py").stdout)
    pins.check("adapter", found | {f"{hook.name} is called": True for hook in log.iterdir()})


def test_doctor_report(simgpu, config_file):
    simgpu(exclusive=True)  # For a note.
    # With no interpreter, these are problems at once, and take no time to import.
    config_file("".join(f"{name}.python = './missing'\n" for name in ("tensorflow", "torch", "cupy", "jax")))
    report = pins.report("doctor", code=1)
    rows = {row["name"]: row for row in report["frameworks"]}
    found = {f"plugflow {key}": rows["plugflow"][key] for key in ("version", "cuda", "reaches_gpu", "error")}
    found["compute_mode"] = report["gpus"][0]["compute_mode"]
    found["install_hint"] = "pip install cupy" in json.dumps(report["problems"])
    pins.check("json_doctor", pins.key_types(report) | found)


def test_env_add_report(simgpu, tmp_path, monkeypatch, config_file):
    simgpu()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    config_file("plugflow.python = './other'")  # It overrules the new one.
    environment = pins.make_environment(tmp_path / "environment")
    report = pins.report("env", "add", "pf", "extra", "--cuda", "12", "--path", environment)
    assert {"plugflow-cuda12", "extra"} <= set((environment / "pip.log").read_text().split())
    pins.check("json_env_add", pins.key_types(report))
