import types

options = types.SimpleNamespace(words=4, width=8)
