"""Each `--key value` that a refusal of data offers ends that refusal when it is typed."""

import re
import shlex

import pytest
from fire.parser import DefaultParseValue

from monai_dtsc.errors import InputError
from tests.making import class_folders, cohort, dicom, save, stripes

OPTION = re.compile(r"""--(\w+) ("[^"]*"|'[^']*'|\w+)""")


def table(header, row, count=12, extra=""):
    """Pictures 0.png, 1.png and so on, and a labels.csv in which `row(k)` follows each name."""

    def make(root):
        for k in range(count):
            save(root / f"{k}.png", stripes(k))
        (root / "labels.csv").write_text(f"{header}\n" + "".join(f"{k}.png,{row(k)}\n" for k in range(count)) + extra)

    return make


def ab(k):
    return "ab"[k % 2]


def side(k):
    return "train" if k < 8 else "test"


def pictures(*patterns):
    def make(root):
        for k in range(6 * len(patterns)):
            save(root / patterns[k % len(patterns)].format(k), stripes(k))

    return make


def scans(**tags):
    def make(root):
        for k in range(12):
            dicom(root / ab(k) / f"{k}.dcm", stripes(k), **{tag: values[k > 8] for tag, values in tags.items()})

    return make


def two_tables(root):
    PLAIN(root)
    (root / "labels.csv").rename(root / "mine.csv")
    (root / "about.csv").write_text("image,age\n0.png,60\n")


def folders_and_table(root):
    class_folders(root, {"part1": 6, "part2": 6})
    (root / "mine.csv").write_text("image,label\n" + "".join(f"{k:03d},{ab(k)}\n" for k in range(1, 13)))


def copies(root):
    pictures("images/{}.png", "images/{}.png")(root)
    save(root / "old" / "0.png", stripes(99))
    (root / "labels.csv").write_text("image,label\n" + "".join(f"{k},{ab(k)}\n" for k in range(12)))


PLAIN = table("image,label", ab)
FINDINGS = {"multi_label": True}
# Each refusal: its data, the keys that meet it, and how many remedies it offers.
REFUSALS = {
    "two label columns": (table("image,class,diagnosis", lambda k: f"{ab(k)},x"), {}, 1),
    "no label column": (table("image,Tumour grade,age", lambda k: f"{ab(k)},{k}"), {}, 1),
    "no image column": (table("photo,label", ab), {}, 1),
    "a doubtful patient": (table("image,label,pat_no", lambda k: f"{ab(k)},{k}"), {}, 2),
    "no split": (table("image,label,set", lambda k: f"{ab(k)},x"), {}, 1),
    "two splits": (table("image,label,s1,s2", lambda k: f"{ab(k)},{side(k)},{side(11 - k)}"), {}, 1),
    "a flag for a side": (table("image,label,test", lambda k: f"{ab(k)},{int(k > 7)}"), {}, 2),
    "NA": (table("image,label", lambda k: ("a", "b", "NA", "c")[k % 4]), {"classes": {"c": "a"}}, 2),
    "None among findings": (table("image,label", lambda k: ("a|b", "b", "None")[k % 3]), {}, 3),
    "-1": (table("image,label", lambda k: k % 3 - 1.0), {}, 2),
    "ages": (table("image,label", lambda k: 30 + 3 * k), {}, 1),
    "a class for each case": (table("image,label", lambda k: f"name {k}", 22), {}, 1),
    "commas": (table("image,label", lambda k: ("a", "b", '"a, b"')[k % 3]), {}, 2),
    "semicolons in findings": (table("image,label", lambda k: ("a", "b", "a;b")[k % 3]), FINDINGS, 2),
    "two marks in a row": (table("image,a,b", lambda k: f"{k % 2},{k // 2 % 2}"), {}, 1),
    "no mark in a row": (table("image,a,b", lambda k: ("1,0", "0,1", "0,0")[k % 3]), {}, 2),
    "a cell that is no mark": (table("image,a,b,c", lambda k: f"{k % 2},{1 - k % 2},{0 if k else 2}"), {}, 1),
    "no negatives": (table("image,a,b", lambda k: ("1,", ",1", ",")[k % 3]), FINDINGS, 1),
    "rows that disagree": (table("image,label", ab, extra="0.png,b\n"), {}, 3),
    "readers who disagree": (table("image,label,reader", lambda k: f"{ab(k)},A", extra="0.png,b,B\n"), FINDINGS, 4),
    "a row without a file": (table("image,label", ab, extra="gone.png,a\n"), {}, 1),
    "a name of two files": (copies, {}, 1),
    "several tables": (two_tables, {}, 1),
    "folders and a table": (folders_and_table, {}, 1),
    "a side or a class": (pictures("test_positive/{}.png", "test_negative/{}.png"), {}, 1),
    "views in a column": (table("image,label,View", lambda k: f"{ab(k)},{('PA', 'AP', 'LL')[k // 4]}"), {}, 2),
    "views in names": (pictures("a/{}_pa.png", "b/{}_pa.png", "a/plate{}_pa.png", "b/{}_lat.png"), {}, 2),
    "views in headers": (scans(ViewPosition=["PA", "LL"]), {}, 2),
    "modalities": (scans(Modality=["DX", "US"]), {}, 2),
    "masks": (pictures("a/{}.png", "b/{}.png", "a/{}_seg.png", "c/{}.png"), {"exclude": "c"}, 2),
    "a leak": (table("image,label,patient,split", lambda k: f"{ab(k)},p{k % 8},{side(k)}"), {}, 2),
    "a class only in test": (table("image,label,split", lambda k: f"{ab(k) if k < 11 else 'c'},{side(k)}"), {}, 2),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_every_remedy_works_when_typed(name, tmp_path):
    make, keys, count = REFUSALS[name]
    make(tmp_path)
    with pytest.raises(InputError) as refusal:
        cohort(tmp_path, 8, **keys)
    remedies = OPTION.findall(str(refusal.value))
    assert len(remedies) == count, str(refusal.value)
    for key, typed in remedies:
        (word,) = shlex.split(typed)
        assert len(cohort(tmp_path, 8, **{**keys, key: DefaultParseValue(word)}).side("train", True))
