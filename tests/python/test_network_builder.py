"""The graph builder, from Python."""

import numpy as np
import pytest

from bevel._graph import Graph


def test_a_built_network_has_its_ports_nodes_and_attributes():
    graph = Graph()
    graph.add_input("x", "float32", ["batch", 2])
    graph.add_constant("w", np.float32([[1, 2], [3, 4], [5, 6]]))
    graph.add_node("Gemm", ["x", "w", ""], ["y"], name="layer", transB=1, alpha=0.5)
    graph.add_node("Transpose", ["y"], ["z"], perm=[1, 0])
    graph.add_node("Gelu", ["z"], ["out"], approximate="tanh")
    graph.add_output("z", "float32", [3, None])
    graph.add_output("out")
    network = graph.finish()
    assert network.inputs == (("x", "float32", ("batch", 2)),)
    assert network.outputs == (("z", "float32", (3, None)), ("out", None, None))
    assert network.nodes[0] == ("layer", "Linear")
    assert network.run({"x": [[2, 2]]})["z"].tolist() == [[3], [7], [11]]
    with pytest.raises(ValueError, match="the graph is finished"):
        graph.finish()


def test_a_mistake_is_named():
    graph = Graph()
    graph.add_input("x", "float32")
    with pytest.raises(ValueError, match="'y' is not defined"):
        graph.add_node("Relu", ["y"], ["z"])
    with pytest.raises(TypeError, match="'alpha' is not of type float"):
        graph.add_node("Elu", ["x"], ["z"], alpha="one")
    with pytest.raises(ValueError, match="no outputs"):
        graph.finish()


def test_a_requirement_refuses_other_sizes():
    graph = Graph()
    graph.add_input("x", "float32")
    graph.add_constant("three", np.array(3))
    graph.add_node("Size", ["x"], ["size"])
    graph.add_node("Less", ["size", "three"], ["is_short"])
    graph.add_node("Require", ["x", "is_short"], ["y"], what="two numbers at most")
    graph.add_output("y")
    network = graph.finish()
    assert network.run({"x": [1, 2]})["y"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="takes only two numbers at most"):
        network.run({"x": [1, 2, 3]})
