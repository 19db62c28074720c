"""What a worker inherits from the script: settings, sources and an interpreter. Runs in the caller and in workers.

settings             reads the script's settings and seeds, and applies the changes in a worker
python_state         Python's own part of those, with `logging_state` for logging, and `memo` to read them cheaply
libraries            the settings of other libraries, with `library_receiver` to apply them, and `packed` to send them
found_settings       those of libraries that have no adapter, with `received_settings` to apply them
log_records          takes a worker's log records to the caller, with `log_handlers` for the handlers' stand-ins
thread_settings      takes a thread's own settings to another thread
process_state        the interpreter's and the process's own switches
modules              what the script has assigned or changed in modules, its own or a library's
sources              the user's modules, for a worker on another machine
interpreters         a worker's Python and its module path, with `interpreter_probe` and `folders`
"""
