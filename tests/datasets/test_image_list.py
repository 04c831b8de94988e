import functools
import http.server
import pickle
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
from torchvision.models import ResNet18_Weights
from torchvision.models.detection import SSD300_VGG16_Weights as SSD300
from torchvision.models.video import Swin3D_T_Weights

import gpuaug
from gpuaug.datasets import ImageList
from gpuaug.datasets.reading import text
from tests.datasets.helpers import first_batch, picture, write

ROWS = [("my cat 1.jpg", 3), ("собаки/b.PNG", 0)]
CLEAN = "my cat 1.jpg 3\nсобаки/b.PNG 0\n"  # noqa: RUF001


def read(folder, content, **options):
    dataset = ImageList(write(folder / "list.txt", content), **options)
    return [(path.removeprefix(f"{folder}/"), label) for path, label in dataset.samples]


@pytest.mark.parametrize(
    "form",
    [
        "{a} 3\n{b} 0",
        "{a}\t3\n{b}   0\n",
        "{a}\t3\n{b}\t0\n",
        "{a}, 3\r{b} ,0\r",
        "{a};3;;\n;;;\n{b};0;;\n",
        "\ufeff{a} 3\r\n{b} 0\r\n\r\n",
        '"{a}","3"\n"{b}","0"\n',
        "'{a}' 3\n\"{b}\" 0\n",
        "Training set 2024\n\nfile label\n{a} 3\n# old.jpg 4\n#old.jpg 4\n{b} 0 # checked\n",
        "sep=;\npath;label\n{a};3,0\npath;label\n{b};0,0\n",
        ",path,label\n0,{a},3\n1,{b},0\n",
        'label,note,file\n3,"two\nlines",{a}\n0,,{b}\n',
        "3,{a}\n0,{b}\n",
        "./{a} 3\n._x.jpg 1\n.DS_Store 1\n{b} 0\n",
    ],
)
def test_each_form_gives_the_clean_rows(tmp_path, form):
    assert read(tmp_path, form.format(a=ROWS[0][0], b=ROWS[1][0])) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_backslashes_and_chunk_edges(tmp_path, encoding, monkeypatch):
    saved = CLEAN.replace("/", "\\").replace("\n", "\r\n").encode(encoding)
    for chunk in (15, 16, 2**20):
        monkeypatch.setattr(text, "_CHUNK", chunk)
        assert read(tmp_path, saved) == ROWS


@pytest.mark.parametrize("delimiter", [" ", "\t", ",", ";"])
def test_text_labels_stay_as_written(tmp_path, delimiter):
    labels = ["two  words", "007", '"open', "#5", '5" nail', "école"]
    content = "".join(f"w {n}.png{delimiter}{label}\n" for n, label in enumerate(labels))
    assert read(tmp_path, content) == [(f"w {n}.png", label) for n, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("content", "cause", "remedy", "labels"),
    [
        ("a.jpg 12\nb.jpg 007", "line 2.*digits", {"labels": "text"}, ["12", "007"]),
        ("a.jpg 1\nb.jpg 2\nc.jpg x", "line 3.*no number", {"labels": "class"}, [0, 1, 2]),
        ("a.jpg 1\nb.jpg 1.001", "line 2.*thousands", {"labels": "float"}, [1.0, 1.001]),
        ("a.jpg x\nb.jpg", "line 2.*missing", {"labels": "text"}, ["x", ""]),
        ("a.jpg,\nb.jpg,", "line 1.*missing", {"columns": [0]}, [None, None]),
        ("a.jpg,x\nb.jpg,y, z", "line 2.*too many", {"labels": "text"}, ["x", "y, z"]),
        ("file,age,size\na.jpg,1,2", "line 2.*several", {"columns": ("file", "size")}, [2]),
        ("a.jpg 1 0\nb.jpg 0 1", "line 1.*several", {"labels": "int"}, [[1, 0], [0, 1]]),
        (b"a.jpg x\nb.jpg \xe9", "line 2.*utf-8", {"encoding": "cp1252"}, ["x", "é"]),
    ],
)
def test_ambiguity_names_the_line_and_can_be_settled(tmp_path, content, cause, remedy, labels):
    with pytest.raises(ValueError, match=f"list.txt: {cause}"):
        read(tmp_path, content)
    assert [np.array(y).tolist() for _, y in read(tmp_path, content, **remedy)] == labels


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a.jpg,1\nTotal,1", "line 2.*does not name an image"),
        ("a.jpg,1\nb.jpg,1\nc.jpg;2", "line 3.*split at ','"),
        ("C:\\data\\a.jpg 1", "line 1.*Windows"),
        ("path,label\n", "no line names an image"),
        ("id_code,diagnosis\n", "no line names an image"),
        (b"PK\3\4", "workbook"),
    ],
)
def test_bad_lists_are_refused(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        ('"x, y"', "x, y"),
        (' "x, y" ', "x, y"),
        ('" ""x"" "', ' "x" '),
        ('"say ""x"", y"', 'say "x", y'),
        (r'"say \"x\", y"', 'say "x", y'),
        ('"x\r\ny"', "x\ny"),
        ('"x" marks it', '"x" marks it'),
        ('"open', '"open'),
        ('5" nail', '5" nail'),
    ],
)
def test_quotes_in_a_table(tmp_path, cell, label):
    content = f'file,text,id\n"a.jpg",{cell},1\n"b,1.jpg",z,2\n'
    assert read(tmp_path, content) == [("a.jpg", label), ("b,1.jpg", "z")]


def test_quotes_among_spaces_and_tabs(tmp_path):
    content = 'id file text\n1\t"a 1.jpg"  "x\ty"\n2 b.jpg z\n'
    assert read(tmp_path, content, delimiter=" ") == [("a 1.jpg", "x\ty"), ("b.jpg", "z")]


def test_a_cell_too_long_for_csv_is_not_misread(tmp_path):
    with pytest.raises(ValueError, match=r"list\.txt.*csv\.field_size_limit"):
        read(tmp_path, f'a.jpg,"{"x" * 200_000}"\n')


def test_a_byte_order_mark_outranks_the_argument(tmp_path):
    assert read(tmp_path, CLEAN.encode("utf-16"), encoding="cp1252") == ROWS


def test_a_bad_byte_far_down_is_given_its_line(tmp_path):
    with pytest.raises(ValueError, match="line 5001: this is not utf-8"):
        read(tmp_path, b"a.jpg x\n" * 5000 + b"b.jpg \xe9\n")


def test_files_settle_doubtful_rows(tmp_path):
    for name in ("first", "#1.jpg", "a.png copy.jpg", "cats/a.jpg"):
        write(tmp_path / name)
    rows = read(tmp_path, "first 0\n#1.jpg 1\na.png copy.jpg 2\nD:\\set\\cats\\a.jpg 3")
    assert rows == [("first", 0), ("#1.jpg", 1), ("a.png copy.jpg", 2), ("cats/a.jpg", 3)]


def test_names_without_extensions_lose_no_row(tmp_path):
    assert read(tmp_path, "id,label\nab,x\ncd,name") == [("ab", "x"), ("cd", "name")]
    assert read(tmp_path, "ab x\ncd name") == [("ab", "x"), ("cd", "name")]


def test_a_first_row_with_an_unknown_extension_is_no_title(tmp_path):
    assert read(tmp_path, "d/a.jgp cat\nd/b.jpg dog") == [("d/a.jgp", "cat"), ("d/b.jpg", "dog")]


def test_masks_classes_and_bare_paths(tmp_path):
    picture(tmp_path / "a 1.jpg")
    picture(tmp_path / "m/a 1.png", 4)
    _, masks = first_batch(ImageList(write(tmp_path / "l", "a 1.jpg m/a 1.png")))
    assert masks.unique().tolist() == [4]
    assert first_batch(ImageList(write(tmp_path / "l", "a 1.jpg"))).shape == (1, 3, 20, 40)
    dataset = ImageList(write(tmp_path / "l", "a 1.jpg cat"), classes=["dog", "cat"])
    assert first_batch(dataset)[1].tolist() == [1]


def test_line_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(gpuaug.limits, "max_line_length", 20)
    with pytest.raises(ValueError, match=r"line 2.*max_line_length"):
        read(tmp_path, f"a.jpg 1\n{'b' * 20}.jpg 1\n")


def test_rows_are_packed_and_survive_pickling(tmp_path):
    count = 20_000
    lines = "".join(f"folder/class_{n % 9}/image_{n:08}.jpg {n % 9}\n" for n in range(count))
    source = write(tmp_path / "list.txt", lines)
    tracemalloc.start()
    dataset = ImageList(source)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept / count < 50  # One Python string alone would take more than that.
    last = pickle.loads(pickle.dumps(dataset)).samples[-1]
    assert last == (f"{tmp_path}/folder/class_1/image_00019999.jpg", 1)


@pytest.mark.parametrize(
    "content",
    [
        "1\nEyeglasses Smiling\na.jpg -1  1\n",
        "Eyeglasses,Smiling\na.jpg,-1,1\n",
        "image_id Eyeglasses Smiling\na.jpg -1 1\n",
        '"file","Eyeglasses","Smiling"\n"7","a.jpg",-1,1\n',
    ],
)
def test_a_header_with_no_title_for_the_first_column(tmp_path, content):
    path = "file" if "file" in content else 0
    assert read(tmp_path, content, columns=(path, "Smiling")) == [("a.jpg", 1)]
    assert read(tmp_path, content, columns=(path, "Eyeglasses")) == [("a.jpg", -1)]


def test_titles_that_cannot_be_placed(tmp_path):
    with pytest.raises(ValueError, match=r"header.*fewer titles"):
        read(tmp_path, "Colour Shape\na.jpg red big round", columns=(0, "Shape"))
    with pytest.raises(ValueError, match="columns="):
        read(tmp_path, "Eyeglasses,Smiling\na.jpg,-1,1")
    assert read(tmp_path, '"file","label"\n"7","a.jpg",3') == [("a.jpg", 3)]


def test_a_coordinate_is_no_label(tmp_path):
    headers = "image,X,Y", "image,cx,y", "image,x_pos,y", "image,x1,y", "image,left,y"
    for content in ("image,x,y,species\na.jpg,12,30,owl", *(f"{h}\na.jpg,12,30" for h in headers)):
        with pytest.raises(ValueError, match="columns="):
            read(tmp_path, content)
    assert read(tmp_path, "image,x,y,label\na.jpg,12,30,4") == [("a.jpg", 4)]
    assert read(tmp_path, "image,fold,y\na.jpg,12,30") == [("a.jpg", 30)]


@pytest.mark.parametrize(
    "content",
    [
        "image_id,label\n00ab,4\n1.2,0",
        "id_code,diagnosis\n00ab,4\n1.2,0",
        "key;grade\n00ab;4\n1.2;0",
        "Eyes of 2019\n\nid_code,diagnosis\n00ab,4\n1.2,0",
        "label,id\n4,00ab\n0,1.2",
        ",id,label\n0,00ab,4\n1,1.2,0",
        "00ab 4\n1.2 0",
        "D:\\set\\00ab,4\nD:\\set\\1.2,0",
        "00ab.jpg,4\n1.2,0",
    ],
)
def test_ids_with_no_extension(tmp_path, content):
    for name in ("00ab.jpg", "00ab.json", "1.2.TIF"):
        write(tmp_path / name)
    assert read(tmp_path, content) == [("00ab.jpg", 4), ("1.2.TIF", 0)]


def test_an_id_is_never_guessed_or_lost(tmp_path):
    write(tmp_path / "img_b.png")
    assert read(tmp_path, "img_a,cat\nimg_b,dog") == [("img_a", "cat"), ("img_b.png", "dog")]
    assert read(tmp_path, "id_code,breed\nimg_b,dog") == [("img_b.png", "dog")]
    assert read(tmp_path, "id,label\nkey,cat\nimg_b,dog 2")[0] == ("key", "cat")
    write(tmp_path / "img_b.jpg")
    with pytest.raises(ValueError, match=r"img_b.jpg.*img_b.png.*extension"):
        read(tmp_path, "img_b,dog")


def test_a_namesake_never_stands_in_for_a_missing_file(tmp_path):
    write(tmp_path / "1.jpg")
    with pytest.raises(ValueError, match=r"line 2: .*dog/1.jpg.*cat.*both lead to"):
        read(tmp_path, "cat/1.jpg 0\ndog/1.jpg 1")
    write(tmp_path / "cat/2.jpg")
    assert read(tmp_path, "cat/1.jpg 0") == [("cat/1.jpg", 0)]
    write(tmp_path / "dog/2.jpg")
    assert read(tmp_path, "cat/2.jpg 0", root=tmp_path / "dog") == [("dog/cat/2.jpg", 0)]


def test_a_url_means_its_copy_only_under_a_given_root(tmp_path):
    write(tmp_path / "my cat.jpg")
    urls = ["http://host.invalid/my%20cat.jpg", "http://host.invalid/b.jpg"]
    assert [path for path, _ in read(tmp_path, "\n".join(urls))] == urls
    assert [y for y, _ in read(tmp_path, "\n".join(urls), root=tmp_path)] == ["my cat.jpg", urls[1]]


@pytest.mark.parametrize(
    ("cells", "classes", "expected"),
    [
        (["16 0 5", "7"], None, [["0", "5", "16"], ["7"]]),
        (["haze water", "clear", ""], None, [["haze", "water"], ["clear"], []]),
        (["No Finding", "Mass|Edema"], None, [["No Finding"], ["Edema", "Mass"]]),
        (["\"['a b', 'c']\"", "[]"], None, [["a b", "c"], []]),
        (["2,0", "1"], ["x", "y", "z"], [["x", "z"], ["y"]]),
        (["x z", "z"], ["z", "y", "x"], [["z", "x"], ["z"]]),
    ],
)
def test_multi_label_lists(tmp_path, cells, classes, expected):
    picture(tmp_path / "a.jpg")
    source = write(tmp_path / "l.csv", "Id,Target\n" + "".join(f"a.jpg,{c}\n" for c in cells))
    dataset = pickle.loads(pickle.dumps(ImageList(source, labels="multi", classes=classes)))
    _, rows = first_batch(dataset, len(cells))
    assert [[dataset.classes[at] for at in row.nonzero()] for row in rows] == expected
    assert (rows.shape[1], rows.sum()) == (len(dataset.classes), sum(map(len, expected)))


def test_multi_label_lists_are_told_of_their_option(tmp_path, recwarn):
    for labels in (None, "int"):
        with pytest.raises(ValueError, match=r"multi-label.*labels='multi'"):
            read(tmp_path, "Id,Target\na.jpg,16 0 5\nb.jpg,7", labels=labels)
    read(tmp_path, "a.jpg,hot dog\nb.jpg,dog\nc.jpg,polar bear", labels="class")
    assert not recwarn
    with pytest.warns(gpuaug.GpuaugWarning, match="haze water.*labels='multi'"):
        read(tmp_path, "a.jpg,haze water\nb.jpg,haze", labels="class")
    with pytest.raises(ValueError, match=r"line 1.*not in classes"):
        read(tmp_path, "a.jpg,0 2", labels="multi", classes=["x", "y"])


def listed(folder, cells, title="label", **options):
    rows = "".join(f'a.jpg,"{cell}"\n' for cell in cells)
    return ImageList(write(folder / "l.csv", f"image,{title}\n{rows}"), **options)


@pytest.mark.parametrize("labels", [None, "class"])
@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("label", ["haze water", "haze road", "clear water", "clear road"] * 2),
        ("label", ["cat dog", "dog owl", "cat owl"] * 2),
        ("label", ["cat|dog", "owl|fox"]),
        ("label", ["cat;dog", "owl"]),
        ("label", ["cat,dog", "owl,fox"]),
        ("label", ["['cat', 'dog']", "['owl']"]),
        ("tags", ["haze water", "clear road"]),
        ("movie_genres", ["Drama, War", "Comedy"]),
    ],
)
def test_joined_classes_are_told_though_no_row_holds_one_alone(tmp_path, title, cells, labels):
    with pytest.warns(gpuaug.GpuaugWarning, match=r"l\.csv.*labels='multi'.*If not"):
        assert len(listed(tmp_path, cells, title, labels=labels)) == len(cells)
    with warnings.catch_warnings(action="error"):
        assert listed(tmp_path, cells, title, labels="multi").targets[0].sum() == 2
        assert listed(tmp_path, cells, title, labels="text").targets == cells
        assert listed(tmp_path, cells, title, classes=sorted(set(cells))).classes


@pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")
@pytest.mark.parametrize("labels", [None, "class"])
@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "golden eagle", "bald eagle"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        [f"{rank} of {suit}" for rank in ("ace", "two", "king") for suit in ("spades", "clubs")],
        [f"speed limit {speed}" for speed in (30, 50, 70)],
        *(w.DEFAULT.meta["categories"] for w in (ResNet18_Weights, Swin3D_T_Weights, SSD300)),
    ],
    ids=lambda names: names[1],
)
def test_names_of_several_words_give_no_warning(tmp_path, names, labels):
    assert len(listed(tmp_path, names * 3, "labels", labels=labels)) == 3 * len(names)


@pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")
def test_transcriptions_give_no_warning(tmp_path):
    lines = ["TOTAL", "TOTAL DUE", "DUE DATE", "DATE", "TOTAL", "a|b", "so;then", "DATE DUE"]
    assert listed(tmp_path, lines).targets == lines


def test_stray_marks_do_not_join_classes_in_silence(tmp_path):
    source = write(tmp_path / "ends.csv", "a.jpg,haze water,\nb.jpg,road,\n")
    assert ImageList(source, labels="multi").classes == ["haze", "road", "water"]
    with pytest.warns(gpuaug.GpuaugWarning, match="'haze water' is one"):
        listed(tmp_path, ["haze water", "haze;water"], labels="multi")


def test_given_classes_may_hold_spaces_in_a_multi_label_list(tmp_path):
    source = write(tmp_path / "two.csv", "a.jpg,No Finding\nb.jpg,Mass\n")
    dataset = ImageList(source, labels="multi", classes=["Mass", "No Finding"])
    assert np.array(dataset.targets[:]).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match=r"line 2.*not in classes.*labels='multi'"):
        listed(tmp_path, ["haze water"], classes=["haze", "water"])


@pytest.mark.parametrize("rest", [",1,2", ";1", ",x\nb.jpg,1\nc.jpg,2,3"])
def test_quoted_lines_hold_no_secret(tmp_path, rest):
    url = f"http://bo:{'pw123' * 30}@host.invalid/a.png?sig=s456"
    with pytest.raises(ValueError, match="line") as caught:
        read(tmp_path, f"a.jpg,1\nb.jpg,1\n{url}{rest}")
    shown = str(caught.value) + repr(ImageList(write(tmp_path / "l", url)).samples)
    assert ("pw123" in shown, "s456" in shown, "host.invalid" in shown) == (False, False, True)


def test_ids_on_a_server_that_lists_no_folder(tmp_path):
    class Unlisted(http.server.SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(404)

    write(tmp_path / "00ab.png")
    write(tmp_path / "l.csv", "id_code,diagnosis\n00ab,4\n11cd,0")
    handler = functools.partial(Unlisted, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            samples = ImageList(f"{url}/l.csv").samples
        finally:
            server.shutdown()
    assert samples == [(f"{url}/00ab.png", 4), (f"{url}/11cd.png", 0)]


@pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")
def test_a_quoted_comma_may_part_classes_or_decimals(tmp_path):
    source = write(tmp_path / "list.csv", 'a.jpg,"1,4"\nb.jpg,2\n')
    with pytest.warns(gpuaug.GpuaugWarning, match="multi-label"):
        assert ImageList(source).targets == [1.4, 2]
    assert ImageList(source, labels="float").targets == [1.4, 2]
    assert ImageList(source, labels="multi").targets[0].tolist() == [0, 1, 0, 0, 1]


@pytest.mark.parametrize("joined", ["scab rust", "scab, rust", "scab+rust", "scab / rust"])
def test_one_row_of_several_classes_is_told_among_many_of_one(tmp_path, joined):
    with pytest.warns(gpuaug.GpuaugWarning, match="scab.*rust.*labels='multi'"):
        listed(tmp_path, ["scab", "rust", "healthy", "mildew", joined], labels="class")


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["cat+dog", "cat", "dog"], "is one class"),
        (["cat", "dog"], "an image has several rows"),
        (["", ""], "no row has a class"),
    ],
)
def test_a_multi_label_list_that_gives_no_row_several_classes_is_told(tmp_path, cells, said):
    with pytest.warns(gpuaug.GpuaugWarning, match=said):
        listed(tmp_path, cells, labels="multi")


@pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")
@pytest.mark.parametrize("other", ["CAT", "Cat.", "\uff23\uff41\uff54"])
def test_one_class_in_two_spellings_is_told(tmp_path, other):
    with pytest.warns(gpuaug.GpuaugWarning, match="look alike.*classes="):
        listed(tmp_path, ["Cat", other], labels="class")
    assert listed(tmp_path, ["Cat", other], classes=["Cat", other]).targets == [0, 1]
    assert listed(tmp_path, ["A", "a"], labels="class").targets == [0, 1]


@pytest.mark.parametrize(
    ("text", "samples"),
    [
        ("label,photo_no\n2,1\n1,2", [("1.png", 2), ("2.png", 1)]),
        ("image_id\n1\n2 1", [("1.png", None), ("2 1.png", None)]),
    ],
)
def test_numbered_files_are_not_taken_for_labels(tmp_path, text, samples):
    for name in ("1.png", "2.png", "2 1.png"):
        write(tmp_path / name)
    expected = [(f"{tmp_path}/{name}", label) for name, label in samples]
    assert ImageList(write(tmp_path / "l.csv", text)).samples == expected
