"""Files as people save them give what clean ones give, or a message that names the place."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adapterbook.data.user import LIMITS, Options, inspect, load
from adapterbook.errors import InputError

ROWS = [(f"the café film, take {i}", ("neg", "pos")[i % 2]) for i in range(20)]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
BODY = "".join(f'"{text}",{label}\n' for text, label in ROWS)
CLEAN = "text,label\n" + BODY
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def content(path, **options):
    (task,), _ = load(path, Options(**options))
    return task.kind, task.labels, [s.to_list() for s in (task.train, task.validation, task.test)]


SAME = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-no-mark.csv": CLEAN.encode("utf-16-le"),
    "old-mac.CSV": CLEAN.replace("\n", "\r"),
    "accents-apart.csv": CLEAN.replace("é", "e\u0301"),
    "semicolons.csv": "text;label\n" + "".join(f"{t};{label}\n" for t, label in ROWS),
    "hint.csv": "sep=|\ntext|label\n" + "".join(f"{t}|{label}\n" for t, label in ROWS),
    "tabs.tsv": "text\tlabel\n" + "".join(f"{t}\t{label}\n" for t, label in ROWS),
    "title.csv": "Reviews\n\n" + CLEAN,
    "padded-title.csv": "Reviews,\n,\n" + CLEAN,
    "details.csv": "Exported,2024-01-02\nRows,20\n\n" + CLEAN,
    "foreign-header.csv": "Exportiert,heute\n\nSatz,Urteil\n" + BODY,
    "no-header.csv": BODY,
    "header-case.csv": " TEXT , Label \n" + BODY,
    "empty-rows.csv": CLEAN.replace("pos\n", "pos\n\n,\n  \n", 2),
    "joined.csv": CLEAN.replace("pos\n", "pos\ntext,label\n", 1),
    "spare-column.csv": CLEAN.replace("\n", ",\n"),
    "index.csv": ",text,label\n" + "".join(f'{i},"{t}",{c}\n' for i, (t, c) in enumerate(ROWS)),
    "totals.csv": CLEAN + "Total,20\n",
    "label-case.csv": CLEAN.replace(",neg", ", NEG ", 2).replace(",pos", ",Pos.", 1),
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "key-case.jsonl": LINES.replace('"text"', '"Text"', 3),
    "list.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "by-id.json": json.dumps({f"r{i}": record for i, record in enumerate(RECORDS)}),
    "columns.json": json.dumps({key: [r[key] for r in RECORDS] for key in RECORDS[0]}),
    "pandas.json": json.dumps({k: dict(enumerate(r[k] for r in RECORDS)) for k in RECORDS[0]}),
    "pandas-split.json": json.dumps({"columns": ["text", "label"], "data": ROWS}),
}


def test_the_clean_file(write):
    summary = json.loads(json.dumps(inspect(write(CLEAN))))
    assert summary["task"] == "text_classification"
    assert summary["columns"] == {"text": "text", "label": "label"}
    assert (summary["rows"], summary["labels"]) == (20, {"neg": 10, "pos": 10})
    assert summary["head"] == RECORDS[:5]
    assert summary["left_out"] == {}


@pytest.mark.parametrize("name", SAME)
def test_a_variant_equals_the_clean_file(write, name):
    assert content(write(SAME[name], name)) == content(write(CLEAN))


def test_parquet_equals_the_clean_file(write, tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "data.parquet")
    assert content(tmp_path / "data.parquet") == content(write(CLEAN))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "it\u2019s “fine” \u2013 5 € for a crème brûlée…"),
        ("cp1252", "Größe und Qualität überzeugen"),
        ("cp1252", "un très bon film, à voir"),
        ("cp1250", "Tento film byl příliš dlouhý a děj neměl spád"),
        ("cp1254", "Bu filmi çok beğendim, herkese teşekkürler"),
        ("cp1250", "Zażółć gęślą jaźń, był to świetny film"),
        ("cp1251", "Это был очень хороший фильм, всем советую"),
        ("cp932", "この映画はとても面白かったです"),
        ("gb18030", "这部电影非常好看我们都很喜欢"),
        ("cp949", "이 영화는 정말 재미있었습니다"),
    ],
)
def test_windows_encodings(write, encoding, text):
    summary = inspect(write(CLEAN.replace("the café film", text).encode(encoding)))
    assert summary["head"][0]["text"] == f"{text}, take 0"
    assert "--encoding" in summary["notes"][0]


@pytest.mark.parametrize("text", ["é", "<meta charset=cp1251> é", "a +AGEAYgBj- b", "~{<:Ky2;S{~}"])
def test_valid_utf8_is_read_as_such_wherever_its_odd_letters_stand(write, text):
    plain = "".join(f"{'long words ' * 2000}{i},{label}\n" for i, (_, label) in enumerate(ROWS))
    for rows in (f"{text},neg\n{plain}", f"{plain}{text},neg\n"):
        _, _, splits = content(write(f"text,label\n{rows}"))
        assert text in [row["text"] for split in splits for row in split]


def test_plain_ascii_needs_no_note(write):
    assert inspect(write(CLEAN.replace("é", "e\x1b[0m")))["notes"] == []


def test_a_given_encoding_is_used(write):
    path = write(CLEAN.encode("cp850"))
    assert inspect(path, Options(encoding="cp850"))["head"] == RECORDS[:5]


def test_a_familiar_word_in_the_data_is_not_a_header(write):
    bare = "".join(f"{('review', 'question')[i % 2]},about {i} things\n" for i in range(20))
    assert inspect(write(bare))["labels"] == {"question": 10, "review": 10}
    words = "en,de\n" + "".join(f"{w},das {w}\n" for w in ("cat", "dog", "answer", "sun", "sea"))
    assert inspect(write(words), Options(label_column="de"))["rows"] == 5


def test_quoted_line_breaks_and_bare_quotes(write):
    path = write(CLEAN.replace("film, take 0", 'film\n\nsaid ""no""').replace("\n", "\r\n"))
    assert inspect(path)["head"][0]["text"] == 'the café film\n\nsaid "no"'
    tabs = SAME["tabs.tsv"].replace("the", '"the', 1).replace("take 2\t", 'take 2"\t')
    summary = inspect(write(tabs, "data.tsv"))
    assert (summary["rows"], summary["head"][0]["text"]) == (20, '"the café film, take 0')


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["NA", "None", "null", "nan"], {"NA": 6, "None": 6, "null": 6, "nan": 6}),
        (["007", "7"], {"007": 12, "7": 12}),
        (["0", "1", "0.0", "1.0"], {"0": 12, "1": 12}),
        (["0", "1", "0,0", "1,00"], {"0": 12, "1": 12}),
    ],
)
def test_labels_stay_labels(write, reviews, written, expected):
    assert inspect(write(reviews(24, written)))["labels"] == expected


def test_codes_stay_apart_and_a_merger_is_noted(write, reviews):
    codes = ["250", "250.0", "250.00", "401.9"]
    rows = [{"text": r["text"], "category": r["label"]} for r in reviews(24, codes)]
    assert inspect(write(rows))["labels"] == dict.fromkeys(codes, 6)
    assert inspect(write(reviews(24, ["1", "1.0", "2"])))["notes"] == ["'1.0' counted as '1'."]


@pytest.mark.parametrize("indent", ["    ", "\t"])
def test_code_keeps_its_indentation(write, indent):
    rows = [{"prompt": f"def f{i}():", "completion": f"{indent}return {i}"} for i in range(20)]
    assert inspect(write(rows))["head"][0]["answer"] == f"{indent}return 0"


def test_a_quoted_tsv_cell_may_look_like_a_row(write, reviews):
    rows = [{"label": row["label"], "text": row["text"]} for row in reviews()]
    rows[0]["text"] = "first\nsecond\tthird"
    summary = inspect(write(rows, "data.tsv", delimiter="\t"))
    assert (summary["rows"], summary["head"][0]) == (20, rows[0])


def scores(reviews, values):
    return [{"text": r["text"], "score": r["label"]} for r in reviews(20, values)]


@pytest.mark.parametrize(
    ("values", "separator", "decimal", "expected"),
    [
        (["1,5", "1.234,5"], ";", None, [1.5, 1234.5]),
        (["1.5", "1,234.5"], ",", None, [1.5, 1234.5]),
        (["1\xa0234,5", "\u22122,5"], ";", None, [1234.5, -2.5]),
        (["1.234", "0.500"], "\t", None, [1.234, 0.5]),
        (["1.234", "2,5"], ";", None, [1234, 2.5]),
        (["1.234", "5.678"], ";", ",", [1234, 5678]),
        (["1,234", "5,678"], ",", ",", [1.234, 5.678]),
        (["1.5e-3", "$2.50"], ",", None, [0.0015, 2.5]),
        (["-$1.50", "$-2.25"], ",", None, [-1.5, -2.25]),
        (["(1.50)", "2.25-"], ",", None, [-1.5, -2.25]),
        (["₹1,23,456.50", "₹7.25"], ",", None, [123456.5, 7.25]),
    ],
)
def test_numbers(write, reviews, values, separator, decimal, expected):
    path = write(scores(reviews, values), delimiter=separator)
    summary = inspect(path, Options(decimal=decimal))
    assert summary["task"] == "regression"
    assert [row["label"] for row in summary["head"][:2]] == expected


@pytest.mark.parametrize(
    ("values", "separator", "message"),
    [
        (["1.234", "5.678"], ";", "row 2 has '1.234'.*--decimal"),
        (["1,234", "5,678"], ",", "row 2 has '1,234'.*--decimal"),
        (["$1.5", "€2.5"], ",", "row 3 has '€2.5'.*one unit"),
        (["1.5", "2,5"], ";", "row 2 has '1.5', but .*row 3 has '2,5'"),
        (["1.5"] * 9 + ["about 2"], ",", "row 11 has 'about 2'"),
    ],
)
def test_doubtful_numbers_are_asked_about(write, reviews, values, separator, message):
    with pytest.raises(InputError, match=message):
        inspect(write(scores(reviews, values), delimiter=separator))


@pytest.mark.parametrize("form", ["USD {}.50", "{},50 zł", "R$ {},50", "{}.5 kg"])
def test_amounts_with_a_unit_are_never_text_to_generate(write, reviews, form):
    rows = [{"text": row["text"], "price": form.format(i)} for i, row in enumerate(reviews(30))]
    assert [row["label"] for row in inspect(write(rows))["head"][:2]] == [0.5, 1.5]
    for name in ("target", "output"):
        with pytest.raises(InputError, match="--task regression"):
            inspect(write([{"text": row["text"], name: row["price"]} for row in rows]))


def test_rows_left_out_are_counted(write, reviews):
    rows = scores(reviews, ["1.5", "2.5"])
    rows[0]["score"], rows[1]["score"], rows[2]["text"] = "n/a", "#DIV/0!", " "
    path = write(rows)
    summary = inspect(path)
    assert summary["rows"] == 17
    assert summary["left_out"] == {
        "no label": {"count": 2, "first": [f"{path}, row 2", f"{path}, row 3"]},
        "no text": {"count": 1, "first": [f"{path}, row 4"]},
    }


FAULTY = {
    "empty.csv": ("", " is empty"),
    "blank.jsonl": ("\ufeff\n \n", " is empty"),
    "header.csv": ("text,label\n", " has no rows"),
    "one-column.csv": ("text\nfine\ndull\n", " has one column"),
    "one-column.tsv": ("text\n" + "".join(f"{c}, take {t[-2:]}\n" for t, c in ROWS), " has one"),
    "one-class.csv": (CLEAN.replace("neg", "pos"), ", row 2 .* single class 'pos'"),
    "slip.csv": (CLEAN + "a dull one,negg\n", ", row 22: the class 'negg' is too small.*'neg'"),
    "long-row.csv": (CLEAN + "dull, slow,neg\n", ", row 22 has 3 field"),
    "short-row.csv": (CLEAN + "dull\n", ", row 22 has 1 field"),
    "open-quote.csv": (CLEAN + '"dull,neg\nslow,neg\n', ", row 22 .*quote"),
    "cut-letter.csv": (CLEAN.encode() + "café".encode()[:-1], ", line 22 is not valid utf-8"),
    "cut.jsonl": (LINES + '{"text": "du', ", line 21 is not valid JSON"),
    "scalar.jsonl": (LINES + "3\n", ", line 21 is not an object"),
    "multi.jsonl": (LINES.replace('"pos"', '["pos", "neg"]', 1), ", line 2 has several values"),
    "cut.parquet": (b"PAR1 and no more", " is not a sound Parquet"),
    "book.xlsx": (b"PK\x03\x04", " is a workbook.*CSV"),
    "renamed.csv": (b"PK\x03\x04", " is a workbook"),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_names_the_file_and_the_row(write, name):
    data, message = FAULTY[name]
    with pytest.raises(InputError, match=name + message):
        inspect(write(data, name))


@pytest.mark.parametrize("name", ["bom.csv", "lines.jsonl", "list.json"])
@pytest.mark.parametrize("limit", ["bytes", "rows", "columns", "classes", "characters in a cell"])
def test_limits(write, monkeypatch, name, limit):
    monkeypatch.setitem(LIMITS, limit, 1)
    with pytest.raises(InputError, match=f"limit of 1 {limit}"):
        inspect(write(SAME[name], name))
