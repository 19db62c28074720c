"""The engine "ray". It is imported only when asked for, and runs in the caller, except for `node`."""
