"""The host's record of reservations, which all programs share. Runs in any process.

`ledger_files` keeps the locked files, `entries` writes and reads what they contain, and `restoring` mends a deletion.
"""
