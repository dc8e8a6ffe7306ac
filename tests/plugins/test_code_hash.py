from bench.plugins.code_hash import code_hash
from bench.plugins.registry import load_methods, read_plugins
from tests.support import ROOT, write

# A hash that moves marks users' stored runs as changed. If your edit changes no result, add its hash to
# RELEASED_HASHES in bench/core/migrate.py. If it does change results, put the new hash here.
HASHES = {
    "atas": "ae785f3b64",
    "elle-a": "5d16425645",
    "fgsm": "9dd528878a",
    "fgsm-ckpt": "f40df4e862",
    "fgsm-ckpt@variant=table1": "2b94d1e407",
    "fgsm-ga": "3998cbc972",
    "fgsm-ga@variant=table1": "91dbbcee77",
    "fgsm-law": "7e2ce8f4c5",
    "fgsm-pco": "6cb3d29fc3",
    "fgsm-pgi": "18554f93f1",
    "fgsm-pgi@variant=table1": "b92defb499",
    "fgsm-rs": "282496a570",
    "fgsm-rs@variant=table1": "282496a570",
    "fgsm-rs-cs": "b3caae1930",
    "fgsm-uap": "62da9d2f97",
    "fgsm-uap@variant=table1": "6e1f82e758",
    "free-at": "4085cf0f4a",
    "free-at@variant=table1": "b0c6104c90",
    "gat": "129323fcb2",
    "gat@variant=table1": "1be9f969c8",
    "liet": "ed142f0be4",
    "mart": "9415d13e9a",
    "multigrad": "46337b3521",
    "n-aaer": "99cfc66b9f",
    "n-fgsm": "e7dfe8e087",
    "no-at": "c1a76001c8",
    "nuat": "62a17894ef",
    "nuat@variant=table1": "1c6fc82b31",
    "pgd-at": "637c9cbe90",
    "pgd-at@variant=table1": "637c9cbe90",
    "pgd-at-awp": "6dc5d8d9b4",
    "rs-aaer": "c4ee3ee71e",
    "sora": "65e37b227a",
    "tdat": "c361f1a124",
    "trades": "35c9dc3d3c",
    "trades@variant=table1": "35c9dc3d3c",
    "trades-awp": "4e4e6ef092",
    "zerograd": "8dfaa0bf74",
}


def test_the_packaged_methods_keep_their_hashes():
    assert {name: code_hash(entry.method) for name, entry in load_methods().items()} == HASHES


def test_allowing_graphs_is_no_change_of_code(tmp_path):
    source = (ROOT / "docs" / "examples" / "zerograd.py").read_text()
    edits = source, source.replace('2021")', '2021", graphs=True)'), source.replace('2021")', '2021", qub=False)')
    entries = [load_methods(read_plugins([write(tmp_path / "zerograd.py", text)]))["zerograd"] for text in edits]
    original, graphed, other = (code_hash(entry.method) for entry in entries)
    assert entries[1].graphs
    assert original == graphed != other
