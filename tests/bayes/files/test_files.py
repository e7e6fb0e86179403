import gzip
import re
import warnings

import numpy as np
import pandas as pd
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


@pytest.mark.filterwarnings("ignore:cfund will read every label back")
@pytest.mark.parametrize("name", ["n.bif", "n.bifxml"])
@pytest.mark.parametrize(
    "states",
    [
        ["(0, 5]", "(5, 10]"],
        ["", " é // ;"],
        ["}", "property"],
        ["table", "1e3"],
        ["<5", "lt_5"],
        ['5"', "a\nb\0"],
        ["a b", "a,b"],
        [2, -1],
        [True, False],
        [0.5, 1e30],
    ],
)
def test_labels_survive_writing_and_pyagrum_reads_them(tmp_path, states, name):
    table = [[1 / 3, 2 / 3], [1e-300, 1]]
    net = Network([Variable("b c", states, table, ["|"]), Variable("|", states, table[0])])
    net.write(tmp_path / name)
    assert_same(Network.read(tmp_path / name), net)
    peer = pytest.importorskip("pyagrum").loadBN(str(tmp_path / name))
    assert_allclose(peer.cpt(0).toarray(), table, atol=1e-6)


def test_only_bif_needs_stand_ins_and_says_so(tmp_path):
    with pytest.warns(UserWarning, match="'lt_5' for '<5'.*bifxml") as caught:
        DEMO.write(tmp_path / "n.bif")
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        DEMO.write(tmp_path / "n.bifxml")
    peer = pytest.importorskip("pyagrum").loadBN(str(tmp_path / "n.bifxml"))
    assert peer.variable("b").labels() == DEMO.states("b")


def test_quoted_and_typed_labels_of_format_version_1(read):
    net = read(
        'network unknown {\n}\nvariable "b c" {\n  type discrete [ 2 ] { "0.5", "1e+30" };\n'
        "  property cfund_label_type float;\n}\n"
        'variable "|" { type discrete [ 2 ] { "(0, 5]", "" }; }\n'
        'probability ( "b c" | "|" ) {\n  ("(0, 5]") 1.0, 0.0;\n  ("") 0.5, 0.5;\n}\n'
        'probability ( "|" ) {\n  table 0.25, 0.75;\n}\n'
    )
    assert (net.states("b c"), net.states("|")) == ((0.5, 1e30), ("(0, 5]", ""))
    assert net.query("b c")[0.5] == 0.625


@pytest.mark.parametrize(
    "states",
    [
        ["corner shop", "street stall"],
        ["(0, 5]", "(5, 10]"],
        ["rent (social)", "own"],
        ["a|b", "c"],
    ],
)
def test_bif_as_pgmpy_writes_it(read, states):
    a, b = states
    net = read(
        f"network my net {{\n}}\nvariable shop type {{\n    type discrete [ 2 ] {{ {a}, {b} }};\n"
        "    property weight = None ;\n}\n"
        "variable shop {\n    type discrete [ 1 ] { very busy };\n}\n"
        "variable y {\n    type discrete [ 2 ] { 0, 1 };\n}\n"
        "probability ( shop type ) {\n    table 0.25, 0.75 ;\n}\n"
        f"probability ( shop | shop type ) {{\n    ( {a} ) 1.0;\n    ( {b} ) 1.0;\n\n}}\n"
        "probability ( y | shop type, shop ) {\n"
        f"    ( {b}, very busy ) 0.5, 0.5;\n    ( {a}, very busy ) 1.0, 0.0;\n\n}}\n"
    )
    assert net.states("shop type") == (a, b)
    assert net.parents("y") == ("shop type", "shop")
    assert net.query("y")[0] == 0.625


@pytest.mark.filterwarnings("ignore:cfund will read every label back")
@pytest.mark.parametrize("name", ["n.bif", "n.xml.gz"])
def test_a_network_on_bins_is_saved_and_still_finds_them(tmp_path, name):
    frame = pd.DataFrame({"age": pd.cut([1, 7, 8, np.nan], [0, 5, 10]), "y": [0, 1, 1, 0]})
    net = Network.fit(frame, [("age", "y")], missing="drop")
    net.write(tmp_path / name)
    found = Network.read(tmp_path / name)
    assert_array_equal(found.predict_proba(frame, "y"), net.predict_proba(frame, "y"))
    assert found.query("age")[pd.Interval(0, 5)] == net.query("age")["(0, 5]"]


def test_random_networks_survive_writing(tmp_path, random_network):
    net = random_network(np.random.default_rng(0), 40)
    net.write(tmp_path / "n.bif.gz")
    assert_same(Network.read(tmp_path / "n.bif.gz"), net)


@pytest.mark.parametrize("states", [[1, "1"], [(0, 1), (1, 2)]])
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
