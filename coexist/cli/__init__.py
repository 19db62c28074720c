"""The `coexist` command. main.py declares the subcommands, and views.py formats their reports.

    run       run.py, with monitor.py, signals.py and summary.py; inside.py and site/sitecustomize.py
    status    coexist.status()
    doctor    doctor.py, with trials.py and mounts.py
    env add   environments.py
    config    configuration.py

site/sitecustomize.py and inside.py run in each Python process that `coexist run` starts.
trials.py runs in the command's process, in an interpreter named by `doctor --python`, and in their workers.
Every other file runs only in the command's own process.
"""
