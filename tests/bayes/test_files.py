import gzip
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cfund.bayes import Network, Variable

BIF = """network demo {
}
variable a {
  type discrete [ 2 ] { None, <5 };
}
variable b {
  type discrete [ 3 ] { x/y, >=7.5, table };
}
probability ( a ) {
  table 0.25, 0.75;
}
probability ( b | a ) {
  (<5) 0.5, 0.5, 0;
  (None) 0.1, 0.2, 0.7;
}
"""
XML = """<?xml version="1.0"?>
<BIF VERSION="0.3"><NETWORK>
<VARIABLE><NAME>a</NAME><OUTCOME>None</OUTCOME><OUTCOME>&lt;5</OUTCOME></VARIABLE>
<VARIABLE TYPE="nature"><NAME> b </NAME>
  <OUTCOME>x/y</OUTCOME><OUTCOME>>=7.5</OUTCOME><OUTCOME>table</OUTCOME></VARIABLE>
<DEFINITION><FOR>a</FOR><TABLE>0.25 0.75</TABLE></DEFINITION>
<DEFINITION><FOR>b</FOR><GIVEN>a</GIVEN>
  <TABLE>0.1 0.2 0.7 <!-- row --> 0.5 0.5 0</TABLE></DEFINITION>
</NETWORK></BIF>
"""
ROWS = "(<5) 0.5, 0.5, 0;\n  (None) 0.1, 0.2, 0.7;"
DEMO = Network(
    [
        Variable("a", ["None", "<5"], [0.25, 0.75]),
        Variable("b", ["x/y", ">=7.5", "table"], [[0.1, 0.2, 0.7], [0.5, 0.5, 0]], ["a"]),
    ]
)


@pytest.fixture
def read(tmp_path):
    def read_(content, name="net.bif", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Network.read(tmp_path / name, **options)

    return read_


def assert_same(found, expected):
    assert (found.variables, found.edges) == (expected.variables, expected.edges)
    for name in expected.variables:
        assert repr(found.states(name)) == repr(expected.states(name))
        assert_array_equal(found.table(name), expected.table(name))


@pytest.mark.parametrize(
    "text",
    [
        BIF,
        "\ufeff" + BIF.replace("\n", "\r\n"),
        BIF.replace("\n", ' // a "note; {\r'),
        BIF.replace(" ", " /* ; \n // */\t"),
        re.sub(r"\s*([{}()\[\];|,])\s*", r"\1", BIF),
        BIF.replace(",", "").replace("b | a", '"b" "a"').replace("None", '"None"'),
        BIF.replace(ROWS, "table 0.1 0.5 0.2 0.5 0.7 0;"),
        BIF.replace("(None)", "default"),
        BIF.replace("{\n", '{ property "a; }" ; property url = http://a.b/c;\n'),
        BIF[BIF.index("probability") :] + BIF[: BIF.index("probability")],
    ],
)
def test_spellings_of_one_bif_file(read, text):
    assert_same(read(text), DEMO)


def test_xml_compression_and_encodings(read):
    for name in ("n.xml", "n.xmlbif", "N.BIFXML"):
        assert_same(read("\ufeff" + XML.replace("\n", "\r\n"), name), DEMO)
    assert_same(read(gzip.compress(XML.encode("utf-16")), "n.xml.gz"), DEMO)
    assert_same(read(gzip.compress(BIF.encode()), "n.bif.gz"), DEMO)
    latin = (BIF + "// Kjærulff").encode("latin-1")
    assert_same(read(latin, encoding="latin-1"), DEMO)
    assert_same(read("\ufeff" + BIF, encoding="utf-8"), DEMO)
    with pytest.raises(ValueError, match=r"line 16: it is not UTF-8.*encoding="):
        read(latin)
    with pytest.raises(ValueError, match="gzip"):
        read(gzip.compress(BIF.encode())[:-20], "n.bif.gz")
    with pytest.raises(ValueError, match=r"must end in \.bif"):
        read(BIF, "n.net")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[ 3 ]", "[ 2 ]", "line 7: 'b' declares 2 states but lists 3"),
        ("discrete [ 3 ]", "continuous", "line 7: expected 'discrete'"),
        ("x/y", "table", "line 7: .*'table' is repeated"),
        ("variable b", "variable a", "line 6: .*declared twice"),
        ("b | a", "b | c", "line 12: variable 'c' is not declared"),
        ("b | a", "a", "line 12: .*two probability blocks"),
        ("(None)", "(<5)", "line 14: .*two rows"),
        ("(None)", "(none)", "line 14: .*not states of the parents"),
        ("(None) 0.1, 0.2, 0.7;", "", r"line 12: .*incomplete.*\('None'\) is missing"),
        ("0.2, 0.7", "0.2, 0.6", r"line 14: P\(b \| a=None\) must sum to 1"),
        ("0.2, 0.7", "0.2, nan", "line 14: .*from 0 to 1"),
        ("0.2, 0.7", "0.2,\n O.7", "line 15: expected a number or ';', got 'O.7'"),
        ("0.25, 0.75", "0,25 0,75", "line 10: expected 2 numbers for 'a', got 4"),
        ("0.75;", "0.75", "line 10: this statement has no ';'"),
        ("(None)", "table", "line 12: .*both a table and rows"),
        ("variable b", "/* variable b", "line 6: .*never closed"),
        ("( a ) {\n  table", "( a | b ) {\n  default", "line 9: there is a cycle"),
        (BIF, "", "line 1: the file declares no variable"),
    ],
)
def test_a_fault_in_bif_is_named_with_its_line(read, old, new, message):
    with pytest.raises(ValueError, match=rf"net\.bif: {message}"):
        read(BIF.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("&lt;", "<", "line 3: it is not well-formed"),
        ("0.25 0.75", "1", "line 6: expected 2 numbers"),
        ("0.25 0.75", "0 0", "line 6: .*all zero"),
        ("0.25 0.75", "a b", "line 6: the table of 'a'"),
        ("<GIVEN>a", "<GIVEN>c", "line 7: variable 'c' is not declared"),
        ("nature", "decision", "line 4: 'b' is a decision node"),
        ("<FOR>a", "<FOR>b", "line 7: 'b' has a second"),
        ("<BIF ", '<!DOCTYPE BIF [<!ENTITY e "e">]><BIF ', "line 2: the entity 'e'"),
        ("<NETWORK>", "<NETWORK>" * 100, "line 2: elements nest"),
    ],
)
def test_a_fault_in_xml_is_named_with_its_line(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(XML.replace(old, new), "net.xml")


def test_every_truncation_is_refused_with_a_line(read):
    for text, name in ((BIF, "n.bif"), (XML, "n.xml")):
        for length in range(len(text) - 1):
            with pytest.raises(ValueError, match=r"line \d+"):
                read(text[:length], name)


@pytest.mark.parametrize("filler", ["/* ", '"', "/", "( ", " ", "property "])
def test_long_runs_of_nonsense_are_refused(read, filler):
    with pytest.raises(ValueError, match="line 1"):
        read("network n {" + filler * 100_000)


def test_size_limits(read):
    with pytest.raises(ValueError, match="limit of 33,554,432 bytes"):
        read(gzip.compress(b" " * (1 << 20)) * 1000, "n.bif.gz")
    with pytest.raises(ValueError, match="limit of 100 bytes"):
        read(BIF, max_bytes=100)
    assert_same(read(BIF, max_bytes=1 << 60), DEMO)
    names = [f"v{i}" for i in range(31)]
    text = "".join(f"variable {name} {{ type discrete[2] {{a, b}}; }}\n" for name in names)
    text += f"probability ({' '.join(names)}) {{ default 1 0; }}"
    with pytest.raises(ValueError, match="line 32: the 2,147,483,648 numbers"):
        read(text)


@pytest.mark.parametrize(
    "states",
    [
        ["(0, 5]", "(5, 10]"],
        ["", " é // ;"],
        ["}", "property"],
        [2, -1],
        [True, False],
        [0.5, 1e30],
    ],
)
def test_labels_survive_writing(tmp_path, states):
    table = [[1 / 3, 2 / 3], [1e-300, 1]]
    net = Network([Variable("b c", states, table, ["|"]), Variable("|", states, table[0])])
    net.write(tmp_path / "n.bif")
    assert_same(Network.read(tmp_path / "n.bif"), net)


def test_random_networks_survive_writing(tmp_path, random_network):
    net = random_network(np.random.default_rng(0), 40)
    net.write(tmp_path / "n.bif.gz")
    assert_same(Network.read(tmp_path / "n.bif.gz"), net)


@pytest.mark.parametrize("states", [['5"', "6"], ["a\nb", "c"], [1, "1"], [(0, 1), (1, 2)]])
def test_a_refusal_to_write_keeps_the_old_file(tmp_path, states):
    (path := tmp_path / "n.bif").write_text("old")
    with pytest.raises(ValueError, match="BIF cannot hold"):
        Network([Variable("a", states, [0.5, 0.5])]).write(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_files_of_other_tools(shared, asia):
    folder = shared / "network_dialects"
    refused = {
        "agrum_carpo.bif": "incomplete",
        "agrum_carpo.bifxml": "all zero",
        "javabayes_asia.xml": "not well-formed",
        "javabayes_dog.xml": "not well-formed",
    }
    for name, cause in refused.items():
        with pytest.raises(ValueError, match=rf"line \d+: .*{cause}"):
            Network.read(folder / name)
    nets = {path.name: Network.read(path) for path in folder.iterdir() if path.name not in refused}
    assert len(Network.read(folder / "agrum_water_latin1.bif.gz", encoding="latin-1").edges) == 66
    for name in nets["agrum_dog.bifxml"].variables:
        flat = nets["javabayes_dog.bif"].table(name.replace("-", "_"))
        assert_array_equal(nets["agrum_dog.bifxml"].table(name), flat)
    assert_allclose(nets["agrum_asia.bif"].query("positive_XraY")["d1"], asia.query("xray")["yes"])
    assert_allclose(nets["javabayes_asia.bif"].query("XRay")["Abnormal"], asia.query("xray")["yes"])
    assert nets["agrum_sprinkler.bif"].query("w")["1"] == pytest.approx(0.6471)
