"""Checks coexist on a real GPU. docs/gpu-evidence.md is the manual."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class CannotRun(Exception):
    """No check can run. The text names the cause and the fix."""
