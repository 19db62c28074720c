"""What a function needs in another process: its frameworks, its pickle and the settings of its script."""
