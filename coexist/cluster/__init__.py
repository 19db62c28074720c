"""The engine "ray": stations on the nodes of a cluster. It is imported only when that engine is asked for."""
