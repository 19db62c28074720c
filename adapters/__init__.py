"""One adapter for each framework, found through the entry-point group `coexist.adapters`."""
