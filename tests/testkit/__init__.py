"""Helpers that the tests share. Workers import them too, so none imports a framework at its top."""
