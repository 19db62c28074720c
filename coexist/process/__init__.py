"""Templates, the workers that they fork, and the handles on both. Everything here takes plain data."""
