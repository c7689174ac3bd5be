"""Images, in folders and in tables."""

import io
import struct
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image

from adapterbook.data.task import load_tasks, save_tasks
from adapterbook.data.user import LIMITS, Options, inspect, load
from adapterbook.data.user.values import open_image
from adapterbook.errors import InputError


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8))


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


@pytest.fixture
def folder(write, tmp_path):
    def folder(name="pets", start=0):
        for i in range(start, start + 12):
            write(
                saved(noise(i)), f"{name}/{('cat', 'dog')[i % 2]}/{i}.{'PNG' if i < 3 else 'png'}"
            )
        return tmp_path / name

    return folder


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(Image.new("I;16", (4, 4), 90 * 257)), (90, 90, 90)),
        (saved(Image.new("F", (4, 4), 0.2), "TIFF"), (51, 51, 51)),
        (saved(Image.new("RGB", (4, 4), (9, 80, 200)).quantize()), (9, 80, 200)),
        (saved(Image.new("P", (4, 4), 0), transparency=0), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (4, 4), (0, 51))), (204, 204, 204)),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
    ],
    ids="grey bilevel 16-bit float palette clear-palette clear half-clear cmyk".split(),  # noqa: SIM905
)
def test_every_mode_becomes_rgb(data, colour):
    image = open_image(data)
    assert (image.mode, image.getpixel((1, 1))) == ("RGB", colour)


RAMP = np.linspace(0, 1, 256).reshape(16, 16)


@pytest.mark.parametrize(
    ("dtype", "least", "peak"),
    [
        *(("uint16", 0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        ("int32", 0, 10**7),
        ("int32", -1000, 3000),
        *(("float32", 0, peak) for peak in (0.001, 1, 1.02, 60, 255, 256.5)),
        ("float32", -1, 1),
    ],
)
def test_a_deep_ramp_runs_from_black_to_white(dtype, least, peak):
    deep = Image.fromarray((least + RAMP * (peak - least)).astype(dtype))
    assert np.abs(np.asarray(open_image(saved(deep, "TIFF")))[..., 0] - RAMP * 255).max() < 1.01


def test_an_infinite_pixel_leaves_the_others_as_they_are():
    deep = Image.fromarray(np.array([[0.2, 1, np.inf, np.nan]], dtype="float32"))
    assert np.asarray(open_image(saved(deep, "TIFF")))[0, :, 0].tolist() == [51, 255, 255, 0]


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_deep_colour(bits):
    colours = np.stack([RAMP, RAMP.T, 1 - RAMP], axis=-1)
    rows = (colours * (2**bits - 1)).round().astype(">u2")
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    assert np.array_equal(open_image(png), (colours * 255).round())


@pytest.mark.parametrize(("ink", "paper"), [(255, 0), (0, 255)])
def test_a_drawing_on_a_clear_ground_stays_visible(ink, paper):
    drawing = Image.new("LA", (2, 1), (ink, 0))
    drawing.putpixel((0, 0), (ink, 255))
    assert np.asarray(open_image(saved(drawing)))[0, :, 0].tolist() == [ink, paper]


def test_exif_rotation_is_applied_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = open_image(saved(noise(0).rotate(90, expand=True), exif=exif))
    assert np.array_equal(upright, noise(0))
    assert np.array_equal(open_image(saved(upright)), noise(0))


def test_large_images_are_reduced_or_refused(monkeypatch):
    photo = saved(Image.new("RGB", (1600, 800)), "JPEG")
    assert open_image(photo).size == (768, 384)
    monkeypatch.setitem(LIMITS, "pixels", 1000)
    with pytest.raises(InputError, match="limit of 1,000 pixels"):
        open_image(photo)


def test_a_folder_with_litter(folder, write, tmp_path):
    path = folder("unpacked/pets")
    for litter in (".DS_Store", "cat/.DS_Store", "cat/._0.png", "../__MACOSX/a/0.png", "dog/a.txt"):
        write(b"litter", f"unpacked/pets/{litter}")
    tasks, summary = load(path.parent)
    assert (summary["task"], summary["labels"]) == ("image_classification", {"cat": 6, "dog": 6})
    assert list(summary["left_out"]) == ["not an image"]
    (task,) = load_tasks(save_tasks(tasks, tmp_path / "s"), tmp_path / "s", test=True)
    classes = {noise(i).tobytes(): i % 2 for i in range(12)}
    assert [classes[row["image"].tobytes()] for row in task.train] == list(task.train["label"])


def test_split_folders_and_identical_pixels(folder, write):
    path = folder("pets/Train").parent
    folder("pets/test", start=20)
    write(saved(noise(20), "BMP"), "pets/Train/cat/copy.bmp")
    summary = inspect(path)
    assert summary["splits"] == {"train": 10, "validation": 2, "test": 12}
    assert summary["left_out"]["also in the test split"]["first"][0].endswith("copy.bmp")


def test_a_class_may_be_called_train(folder):
    path = folder()
    (path / "cat").rename(path / "train")
    assert inspect(path)["labels"] == {"dog": 6, "train": 6}


@pytest.mark.parametrize("data", [b"", b"not an image", saved(noise(0))[:90]], ids=len)
def test_a_corrupt_image_is_named(folder, write, data):
    write(data, "pets/dog/bad.jpg")
    with pytest.raises(InputError, match=r"bad\.jpg cannot be read"):
        inspect(folder())


def test_a_table_of_paths(folder, write):
    files = sorted(folder().glob("*/*"))
    rows = [{"filename": f"pets\\{f.parent.name}\\{f.name}", "pet": f.parent.name} for f in files]
    assert inspect(write(rows))["columns"] == {"image": "filename", "label": "pet"}
    rows[3]["filename"] = "gone.png"
    with pytest.raises(InputError, match=r"row 5: .*gone\.png"):
        inspect(write(rows))


def test_parquet_images_and_class_names(tmp_path):
    kinds = {"img": datasets.Image(), "pet": datasets.ClassLabel(names=["dog", "cat"])}
    cells = {"img": [noise(i) for i in range(9)], "pet": [0, 0, 1] * 3}
    rows = datasets.Dataset.from_dict(cells, features=datasets.Features(kinds))
    rows.to_parquet(tmp_path / "pets.parquet")
    summary = inspect(tmp_path / "pets.parquet")
    assert (summary["task"], summary["labels"]) == ("image_classification", {"cat": 3, "dog": 6})


@pytest.fixture
def tree(write, tmp_path):
    def tree(folders):
        for number, name in enumerate(folders.split()):
            for i in range(4):
                write(saved(noise(4 * number + i)), f"tree/{name}/{i}.png")
        return tmp_path / "tree"

    return tree


@pytest.mark.parametrize(
    "folders",
    [
        "seg_train/cat seg_train/dog seg_test/cat seg_test/dog seg_pred",
        "TrainingSet/x/cat TrainingSet/x/dog TestSet/y/cat TestSet/y/dog",
        "cat/train dog/train cat/test dog/test",
        "a/b/train/cat a/b/train/dog a/b/holdout/cat a/b/holdout/dog",
    ],
)
def test_folders_named_for_splits_give_the_splits(tree, folders):
    summary = inspect(tree(folders))
    assert summary["labels"] == {"cat": 8, "dog": 8}
    assert summary["splits"] == {"train": 6, "validation": 2, "test": 8}


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train test", "named for splits are no classes"),
        ("val/cat val/dog test/cat test/dog", "no train split"),
        ("cat", "single class 'cat'"),
    ],
)
def test_folders_that_cannot_be_learnt_from(tree, folders, message):
    with pytest.raises(InputError, match=message):
        inspect(tree(folders))


def test_either_level_of_folders_may_be_the_classes(tree):
    path = tree("day/cat day/dog night/cat")
    with pytest.raises(InputError, match=r"'folder'.*'subfolder'.*--label-column"):
        inspect(path)
    assert inspect(path, Options(label_column="subfolder"))["labels"] == {"cat": 8, "dog": 4}


def test_a_hidden_class_is_reported_and_a_link_upward_is_not_followed(tree):
    path = tree(".NET go java")
    (path / "go" / "up").symlink_to("..")
    summary = inspect(path)
    assert summary["labels"] == {"go": 4, "java": 4}
    hidden = summary["left_out"]["folder that is hidden or has no images"]
    assert hidden["first"] == [str(path / ".NET")]
