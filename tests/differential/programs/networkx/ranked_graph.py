"""A graph is only read, though its views are cached on it."""

import networkx as nx

import coexist


@coexist.task
def rank(graph):
    return dict(graph.degree), nx.shortest_path(graph, 0, 3), sorted(graph.edges(data="weight"))


def main():
    graph = nx.path_graph(4)
    nx.set_edge_attributes(graph, 0.5, "weight")
    rank(graph)
    print(graph)


if __name__ == "__main__":
    main()
