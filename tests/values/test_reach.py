import torch

from benchlib.values.reach import reach


class Node:
    def __init__(self, following):
        self.following, self.children = following, []


def test_a_large_graph_of_plain_objects_is_cut_short_and_hides_no_tensor_beside_it():
    graph = None
    for _ in range(50_000):
        graph = Node(graph)
    first, last = torch.ones(1), torch.ones(1)
    found = [id(each.value) for each in reach([first, graph, {"weights": Node(last)}])]
    assert len(found) < 10_000 and {id(first), id(last)} <= set(found)
