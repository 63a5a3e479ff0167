"""Folders with tables, for tests that read labels and decode no pixels."""

from monai_dtsc.data.catalog import read_catalog
from monai_dtsc.data.settings import ReadSettings


def files(root, *names, **tables):
    """Empty pictures, and for each keyword a CSV file of that name."""
    root.mkdir(parents=True, exist_ok=True)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for name, text in tables.items():
        (root / f"{name}.csv").write_text(text)
    return root


def numbered(root, header, *rows):
    """0.png, 1.png and so on, and a labels.csv with a row for each."""
    text = "".join(f"{number}.png,{row}\n" for number, row in enumerate(rows))
    return files(root, *(f"{number}.png" for number in range(len(rows))), labels=f"image,{header}\n{text}")


def catalog(root, known=(), **keys):
    return read_catalog(ReadSettings.of({"dataset_dir": root, **keys}), known=known)


def read(root, column="label", **keys):
    """A column of the cases, in the order of their names."""
    return list(catalog(root, **keys).cases[column])
