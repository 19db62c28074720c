"""Options, units and the config file.

    units.py      parses sizes, budgets and durations
    options.py    checks the options of a task, a worker or a framework's table
    toml_file.py  reads one file, however an editor has saved it
    repairing.py  mends pasted quotation marks and `True` in a file that is not valid TOML
    loader.py     merges the files into a `Config`
    inline.py     decides whether a function runs inline
    editing.py    sets one key in a file, for `coexist env add`

All but editing.py run in any process. That one needs tomlkit, so only the command imports it.
"""

from coexist.config.loader import Config, load_config

__all__ = ["Config", "load_config"]
