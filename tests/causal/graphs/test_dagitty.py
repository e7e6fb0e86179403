import networkx as nx
import pytest

from cfund import bayes
from cfund.causal import Graph

WEB_TOOL = """dag {
bb="-3,-0.5,2,1.2"
"Age at entry" [adjusted,pos="-1.400,-0.460"]
"Body mass (kg/m²)" [outcome,pos="1.4,1.621"]
Genes [latent,pos="0.000,-0.4"]
smoking.status [exposure,pos="-2.2,1.597"]
"Age at entry" -> "Body mass (kg/m²)"
"Age at entry" -> smoking.status [pos="-1.9,0.3"]
Genes -> "Body mass (kg/m²)" [beta=-.3]
Genes <-> "Age at entry" [pos="0.1,0.2"]
smoking.status -> "Body mass (kg/m²)"
}
"""


def contents(graph):
    marks = {m: set(graph.marked(m)) for m in ("exposure", "outcome", "latent", "adjusted")}
    return set(graph.nodes), set(graph.edges), set(map(frozenset, graph.bidirected)), marks


def test_text_as_the_web_tool_saves_it():
    graph = Graph(WEB_TOOL)
    assert graph.nodes == ("Age at entry", "Body mass (kg/m²)", "Genes", "smoking.status")
    assert len(graph.edges) == 4
    assert graph.bidirected == (("Genes", "Age at entry"),)
    assert graph.marked("latent") == ("Genes",)
    assert list(graph.adjustment_sets()) == [{"Age at entry"}]
    assert graph.is_adjustment_set()


@pytest.mark.parametrize(
    "text",
    [
        "Z -> X; Z -> Y; X -> Y",
        "Z->X Z->Y X->Y",
        "X <- Z -> Y <- X",
        "Z -> {X Y}\r\nX -> Y\r\n",
        "Z -> {X -> Y}",
        "{Z, X} -> Y, Z → X",
        'dag { graph [bb="0,0,1,1"] Z -> {X -> Y} }',
        "strict digraph { node [shape=box]; edge [color=red]; Z -> {X -> Y} }",
        "\ufeffdag{Z->X->Y;Z->Y;Z->Y;}",
        'digraph G {\n  rankdir=LR  // layout\n  "Z" -> X -> Y [color=red]  # why\n  Z -> Y\n}',
    ],
)
def test_spellings_of_one_graph(text):
    assert contents(Graph(text)) == contents(Graph("Z -> X\nZ -> Y\nX -> Y"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A -> B\nB -- C", r"line 2 .*B -- C.*must be ->, <- or <->"),
        ("A @-> B", "must be ->"),
        ("pdag { A -> B }", "only a dag"),
        ("dag {\nA -> B\n", "line 2 .*expected '}', got the end"),
        ("dag { A -> B } dag { C }", "expected the end"),
        ("A ->", "expected a name"),
        ("follow-up -> B", "double quotes"),
        ('"A -> B', "double quotes"),
        ("A [latnet]", "unknown mark 'latnet'"),
        ("A -> U [latent]", "mark the node on its own"),
        ("U [latent] -> A", "mark the node on its own"),
        ("age, sex -> X", "a comma does not group"),
        ("X -> M, Y", "a comma does not group"),
        ("digraph { A -> B [dir=both] }", "instead of dir=both"),
        ("A <-> A", "two different nodes"),
        ("{" * 500 + "A" + "}" * 500, "nest"),
        (" \n", "no nodes"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text_names_its_fault(text, message):
    with pytest.raises(ValueError, match=message):
        Graph(text)


@pytest.mark.parametrize("text", [WEB_TOOL, r'"say \"a\\b\"" -> "x -> y; #1"; dag <-> größe'])
def test_text_and_networkx_round_trip(text):
    graph = Graph(text)
    assert contents(Graph(str(graph))) == contents(graph)
    assert contents(Graph(graph.to_networkx())) == contents(graph)
    assert contents(eval(repr(graph))) == contents(graph)


def test_a_digraph_is_copied_with_its_latent_nodes():
    source = nx.DiGraph([(0, 1), (0, 2), (1, 2)])
    source.nodes[0]["observed"] = "no"
    graph = Graph(source)
    source.clear()
    assert list(graph.adjustment_sets(1, 2)) == []
    with pytest.raises(TypeError, match="DiGraph"):
        Graph(nx.Graph([(0, 1)]))


def test_read(tmp_path):
    path = tmp_path / "model.txt"
    path.write_bytes(WEB_TOOL.replace("\n", "\r\n").encode("utf-8-sig"))
    assert contents(Graph.read(path)) == contents(Graph(WEB_TOOL))
    with pytest.raises(TypeError, match=r"Graph\.read"):
        Graph(path)
    path.write_bytes(WEB_TOOL.encode("latin-1"))
    with pytest.raises(ValueError, match="encoding="):
        Graph.read(path)
    assert contents(Graph.read(path, encoding="latin-1")) == contents(Graph(WEB_TOOL))


def test_a_mark_counts_whatever_its_value_as_in_dagitty():
    assert Graph("U [latent=0]; V [latent=1]").marked("latent") == ("U", "V")


def test_a_variable_may_be_named_graph():
    assert Graph("graph [exposure]; graph -> y").marked("exposure") == ("graph",)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (r"a\b", r'"a\b"'),
        (r"a\\b", r'"a\\b"'),
        (r"a\"b", r'"a\\"b"'),
        ("a\\", '"a\\\\\n"'),
    ],
)
def test_backslashes_are_written_and_read_as_dagitty_does(name, written):
    graph = Graph(nx.DiGraph([(name, "y")]))
    assert f"{written} -> y" in str(graph)
    for text in (f"{written} -> y", str(graph)):
        assert Graph(text).nodes == (name, "y")
    assert eval(repr(graph)).nodes == (name, "y")


def test_a_file_of_version_1_has_each_backslash_twice():
    lines = ["dag {", r'"a\\b" [exposure]', r'"c\\"', r'"a\\b" -> "c\\"', "}"]
    assert Graph("\n".join(lines)).edges == (("a\\b", "c\\"),)


def test_a_bayesian_network_is_a_graph():
    table = {"rain": [0, 1], "wet": [0, 1], "alone": [0, 1]}
    network = bayes.Network.fit(table, {"rain": [], "wet": ["rain"], "alone": []})
    assert contents(Graph(network, latent="rain")) == contents(
        Graph("rain -> wet; alone; rain [latent]")
    )
