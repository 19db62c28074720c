"""The host's record of reservations, which all programs share. Runs in any process."""
