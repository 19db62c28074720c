"""Turns values, code and exceptions into payloads and back. Runs in both."""
