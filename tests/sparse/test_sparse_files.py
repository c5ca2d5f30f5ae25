import bz2
import gzip
import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from benchlib import InputError, sparse
from benchlib.sparse import files

HEAD = "%%MatrixMarket matrix coordinate real general\n"
MARKET = f"{HEAD}% a comment\n2 3 2\n1 3 1.5\n2 1 -2\n"
EDGES = [[0, 1, 0], [0, 0, 1], [0, 0, 0]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse") / "my matrix"

    def from_content(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return sparse.read(path)

    return from_content


def test_real_matrices_equal_scipys_reading(data):
    paths = sorted(data.glob("mtx/*.mtx"))
    assert paths
    for path in paths:
        expected = scipy.sparse.coo_array(scipy.io.mmread(path)).toarray()
        found = sparse.read(path)
        np.testing.assert_array_equal(found.to_dense().numpy(), expected, path.name, strict=True)
        assert found.values().numel() == np.count_nonzero(expected)


def test_cora(data):
    graph = sparse.read(data / "cora/cora.cites")
    assert (tuple(graph.shape), sparse.nonzeros(graph)) == ((2708, 2708), 5429)


@given(
    arrays.arrays(np.int64, (2, 4, 4), elements=st.integers(-3, 3)),
    st.sampled_from(["general", "symmetric", "skew-symmetric", "hermitian"]),
    st.sampled_from([np.int64, np.float64, np.complex128]),
    st.booleans(),
)
def test_what_scipy_writes_reads_back(read, parts, symmetry, dtype, as_array):
    complex_values = dtype is np.complex128 or symmetry == "hermitian"
    a = parts[0] + 1j * parts[1] if complex_values else parts[0].astype(dtype)
    a = (
        a
        + {"general": 0, "symmetric": a.T, "skew-symmetric": -a.T, "hermitian": a.conj().T}[
            symmetry
        ]
    )
    file = io.BytesIO()
    scipy.io.mmwrite(file, a if as_array else scipy.sparse.coo_array(a), symmetry=symmetry)
    assert np.array_equal(read(file.getvalue()).to_dense(), a)


@pytest.mark.parametrize(
    "content",
    [
        MARKET.encode("utf-8-sig"),
        MARKET.encode("utf-16"),
        gzip.compress(MARKET.encode(), mtime=0),
        MARKET.replace("\n", "\r\n\r\n"),
        MARKET.replace("\n", "\r"),
        bz2.compress(MARKET.encode(), 1),
        MARKET.upper(),
        MARKET.replace(".", ","),
        MARKET.replace("1.5", "15D-1"),
        *(MARKET.replace(" ", mark) for mark in ("\t", ";", ",", ", ")),
        f"{HEAD}2 3 4\n1 3 1\n1 3 0.5\n2 1 -2\n2 2 0\n",
    ],
)
def test_matrix_market_as_people_save_it(read, content):
    found = read(content)
    assert found.to_dense().tolist() == [[0, 0, 1.5], [-2, 0, 0]]
    assert found.values().numel() == 2


@pytest.mark.parametrize(
    "content",
    [
        *(f"5{mark}20\n20{mark}100\n" for mark in (" ", "\t", ",", ";", "|", ", ", "   ")),
        "# from a crawl\n% too\n\n5 20 # the first\n20 100",
        '\ufeff"Source","Target"\r\n"5","20"\r\n,\r\n20,100,\r\n',
        "paper cites\n5 20\n20 100\n",
        "target;time;source\n20;7;5\n100;8;20\n",
        "ann b,bob\nbob,cy\n",
        "node1,node2\nnode2,node3\n",
        "5.000000000000000000e+00 2.0E+01\n20 1e2\n",
        "5.0 20.0\n20 100\n",
        ",Unnamed: 0,source,target\n0,0,5,20\n1,1,20,100\n",
        "Unnamed: 0,0,1\n0,5,20\n1,20,100\n",
        "5 20 {}\n20 100 {'colour': 'red'}\n",
        '"from" "to"\n"1" 5 20\n"2" 20 100\n',
        '"","V1","V2"\n"1",5,20\n"2",20,100\n',
        "source,target,weight\n5,20,\n20,100,\n",
        "source,target,label\n5,20,\n20,100,x\n",
    ],
)
def test_edge_lists_as_people_save_them(read, content):
    assert read(content).to_dense().tolist() == EDGES


@pytest.mark.parametrize(
    "content",
    [
        "1 2 {'weight': 0.5, 'a': 1}\n1 2 {}\n",
        "1 2 {'weight': np.float64(1.5)}\n",
        "1 2 0.5\n1 2 1\n",
        "a;b;weight\n1;2;1,5\n",
        "1 2 1,5\n",
        "from,to,similarity\n1,2,1.5\n",
    ],
)
def test_weights_are_read_and_summed(read, content):
    assert read(content).to_dense().tolist() == [[0, 1.5], [0, 0]]


def npz(save, *values, **named):
    file = io.BytesIO()
    save(file, *values, **named)
    return file.getvalue()


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(read, layout):
    matrix = scipy.sparse.coo_array(np.array(EDGES, float)).asformat(layout)
    assert read(npz(scipy.sparse.save_npz, matrix)).to_dense().tolist() == EDGES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (MARKET[:-7], "declares 2 entries and holds 1: it is truncated"),
        (MARKET[:-3], "line 5 has 2 fields"),
        (MARKET + "1 1 1\n", "holds 3"),
        (MARKET.replace("1.5", "1.5x"), "line 4: '1.5x' is not a number"),
        (MARKET.replace("1.5", "1,500"), "decimals or thousands"),
        (MARKET.replace("1 3 1.5", "0 3 1.5"), "count from 1"),
        (MARKET.replace("1 3 1.5", "1.5 3 1"), "not a 64-bit integer"),
        (MARKET.replace("real", "boolean"), "not a Matrix Market format"),
        (MARKET.replace("general", "symmetric"), "not square"),
        (HEAD.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1\n", "both sides"),
        (HEAD, "ends before its sizes"),
        (f"{HEAD}999999999999 1 0\n", "limit"),
        (f"A title\n{MARKET}", "first line"),
        (gzip.compress(MARKET.encode(), mtime=0)[:-9], "truncated"),
        (npz(np.savez, a=np.ones(2)), "save_npz"),
        (npz(np.savez, a=np.ones(2))[:-9], "truncated"),
        (
            npz(np.savez, format="csr", shape=(1, 1), data=[1], indices=[5], indptr=[0, 1]),
            "save_npz",
        ),
        (b"\x89PNG\0\0", "binary"),
        ("", "no edge"),
        ("1 2\n3 4\n5", "line 3 has one field"),
        ("1 2\n3 4 5\n", "line 2 has 3 fields"),
        ("1 2\n3 4\n5 six\n", "line 3: 'six' is not a node id"),
        ("0.5 0.25\n0.1 0.7\n", "not a node id"),
        ("(1, 2)\n(1, 3)\n", "not a node id"),
        ("1 2\t5\n", "not a node id"),
        ("#REF!\t2\n1\t2\n", "line 1 holds the spreadsheet error"),
        ("cat dog\nann bob\n", "header or an edge"),
        ("1 2 3 4\n", "4 columns"),
        ("0,1\n5,20\n20,100\n", "header that pandas writes"),
        (",Unnamed: 0,5,20\n0,0,20,100\n", "may once have been an edge"),
        ("3 2\n1 2\n2 3\n", "numbers of nodes and edges"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_malformed_file_is_named_with_its_cause(read, content, cause):
    with pytest.raises(InputError, match=f"my matrix: .*{cause}"):
        read(content)


def test_a_last_number_that_may_be_cut_warns(read):
    with pytest.warns(UserWarning, match="cut short"):
        read(MARKET.strip())


def test_a_file_that_unpacks_too_far_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        read(gzip.compress(b"1 2\n" * 1000, mtime=0))


@pytest.mark.filterwarnings("ignore:.*cut short")
@given(
    st.sampled_from([MARKET, "a,b\n1,2\n2,3\n"]),
    st.integers(0, 80),
    st.text(' \n,;"%#-.019ex', max_size=4),
)
@example(MARKET, 999, "")
@example("a,b\n1,2\n2,3\n", 999, "")
def test_any_damage_gives_a_matrix_or_a_message(read, text, at, inserted):
    damaged = text[:at] + inserted + text[at + 1 :]
    try:
        assert read(damaged).ndim == 2
    except InputError as error:
        assert damaged != text
        assert "my matrix" in str(error)


def test_a_name_is_one_node_in_both_unicode_forms(read):
    assert read("source,target\nRen\u00e9,Ada\nAda,Rene\u0301\n").shape == (2, 2)


@pytest.mark.parametrize(
    "text",
    [
        "3, 4, 3\n0 2 2 3 \n0 3 1 \n",
        "\ufeff3,4,3\r\n0 2 2 3\r\n\r\n0 3 1",
        "3 4 3\n0\t2\t2\t3\n0\t3\t1\n\n",
    ],
)
def test_an_smtx_file(read, text):
    assert read(text).to_dense().tolist() == [[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2, 4, 3\n0 2 3\n0 3", "2 column indices, and its first line implies 3"),
        ("2, 4, 3\n0 2 3\n", "has 2 lines"),
        ("2, 4, 3\n0 4 3\n0 3 1", "must rise from 0 to 3"),
        ("2, 4, 3\n0 2 3\n0 4 1", "outside its 4 columns"),
        ("2, 4, 3\n0 2 3\n0 x 1", "whole numbers"),
        ("2, 4\n0 2 3\n0 3 1", "three numbers"),
    ],
)
def test_a_damaged_smtx_file_names_the_cause(tmp_path, text, words):
    (tmp_path / "a.smtx").write_text(text)
    with pytest.raises(InputError, match=words):
        sparse.read(tmp_path / "a.smtx")
