import gzip
import re
import warnings

import numpy as np
import pandas as pd
import pytest

from workers.data.formats.files import read_table
from workers.data.formats.table import Options
from workers.readers import read

CLEAN = """day,city,income,age,member
2024-01-15,Zürich,52340.5,34,true
2024-02-03,"Rio, RJ",-1200.25,51,false
2023-11-28,Oslo,,29,true
"""
EUROPEAN = """day;city;income;age;member
15.01.2024;Zürich;52.340,5;34;TRUE
03.02.2024;Rio, RJ;-1.200,25;51;FALSE
28.11.2023;Oslo;#N/A;29;TRUE
"""
EXPECTED = {
    "day": np.array(["2024-01-15", "2024-02-03", "2023-11-28"], "datetime64[us]"),
    "city": np.array(["Zürich", "Rio, RJ", "Oslo"], object),
    "income": np.array([52340.5, -1200.25, np.nan]),
    "age": np.array([34, 51, 29]),
    "member": np.array([True, False, True]),
}
SAVED = {
    "clean": CLEAN,
    "european": EUROPEAN,
    "spaces between thousands": EUROPEAN.replace("52.340", "52\u00a0340").replace("-1.2", "-1 2"),
    "tabs": CLEAN.replace(",", "\t").replace("\t RJ", ", RJ"),
    "gzip": gzip.compress(CLEAN.encode()),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": EUROPEAN.encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-16 without a mark, little-endian": EUROPEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "dashes for units": CLEAN.replace("member\n", "member\n,,[-],-,\n"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("false\n", "false\n\n  \n,,,,\n") + ",,,,\n",
    "title": "Members,,,,\n,,,,\n" + CLEAN,
    "bare title": "Members, as of June\nExported by: us\n\n" + EUROPEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "spaces after commas": CLEAN.replace(",", ", ").replace(",  RJ", ", RJ"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas below the header": CLEAN.replace("e\n", "e,\n"),
    "money": CLEAN.replace("52340.5", '"$52,340.50"').replace("-1200.25", '"($1,200.25)"'),
    "null": CLEAN.replace(",,", ",NULL,"),
}


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with warnings.catch_warnings(action="ignore"):
            return read(path, **options)

    return load


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_clean_columns(load, way):
    columns = load(SAVED[way])
    assert list(columns) == list(EXPECTED)
    for name, expected in EXPECTED.items():
        np.testing.assert_array_equal(columns[name], expected, strict=True)
        assert columns[name].flags.writeable


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("31/01/2024", "2024-01-31"),
        ("1/31/24", "2024-01-31"),
        ("01.02.2024", "2024-02-01"),
        ("2024/1/31", "2024-01-31"),
        ("31-Jan-99", "1999-01-31"),
        ("31JAN2024", "2024-01-31"),
        ("Sept. 3, 24", "2024-09-03"),
        ("Jun-10-12", "2012-06-10"),
        ("3. 2. 2024 7:05", "2024-02-03T07:05"),
        ("Wednesday, January 31st, 2024", "2024-01-31"),
        ("1/31/2024 12:05 AM", "2024-01-31T00:05"),
        ("1/31/2024 1:05:09.5 PM", "2024-01-31T13:05:09.5"),
        ("2024-01-31T13:00:00+02:00", "2024-01-31T11:00"),
        ("31 Jan 2024 13:00 -0130", "2024-01-31T14:30"),
    ],
)
def test_dates(load, text, moment):
    assert load(f'day,n\n"{text}",1\n')["day"][0] == np.datetime64(moment)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a;b\n1,234;1\n0,5;1\n", {}, [1.234, 0.5]),
        ("a;b\n1.234;1\n0,5;1\n", {}, [1234, 0.5]),
        ("a;b\n1.234;1\n0.5;1\n", {}, [1.234, 0.5]),
        ("ip,a\n192.168.100.200,1.799\n", {}, [1.799]),
        ("a,price\n192.168.100.200,1.799\n", {}, ["192.168.100.200"]),
        ("a;n\n192.168.100.200;1\n", {}, ["192.168.100.200"]),
        ("a;n\n1.234.567.890;1\n", {}, [1234567890]),
        ("a;n\n1.200.100.150;1\n987.654.321;1\n1.000.000;1\n", {}, [1200100150, 987654321, 1e6]),
        ("a;n\n1.000.000.000;1\n", {}, [10**9]),
        ("a,n\n1.234.567,1\n", {}, ["1.234.567"]),
        ('a,b\n"1,5",5\n', {}, ["1,5"]),
        ('a,b\n"1,5",5\n', {"decimal": ","}, [1.5]),
        ('a,b\n"12,34,567.5",5\n', {}, [1234567.5]),
        ("a,b\n-9.5,1\n2,1\n,1\n", {"missing": "-9.5"}, [np.nan, 2, np.nan]),
        ("a,b\n-9,1\n2,1\n", {"missing": "-9.0"}, [np.nan, 2]),
        ("a,b\n-,-\nx,y\n", {}, ["-", "x"]),
        ("a\n-\n1\n", {}, [np.nan, 1]),
        ("a;b\n1.234;5\n", {"decimal": ","}, [1234]),
        ('a,b\n"1,234",5\n', {}, [1234]),
        ("a,b\n12.5%,1\n", {}, [0.125]),
        ("a,b\nCHF 183.50,1\n-7 CHF,1\n", {}, [183.5, -7]),
        ("a,b\nEUR-1,1\nEUR2,1\n", {}, ["EUR-1", "EUR2"]),
        ("a;b\n637,5 kr;1\n", {}, [637.5]),
        ("a,b\n5%,1\n0.07,1\n(50%),1\n", {}, [0.05, 0.07, -0.5]),
        ('a\n1.5\n""\n\n  \n2.5\n', {}, [1.5, np.nan, 2.5]),
        ('a\r\nx\r\n""\r\n\r\ny\r\n', {}, ["x", None, "y"]),
        ("PAR1,a\n1,2\n", {}, [2]),
        ("a,b\n\u22123,1\n4-,1\n+5,1\n", {}, [-3, -4, 5]),
        ("a,b\n-999.0,1\nunknown,1\n2,1\n", {"missing": "-999,unknown"}, [np.nan, np.nan, 2]),
        ("a,b\nNA,NA\n1,2\n", {}, [np.nan, 1]),
        ("a,b\n007,1\n12,1\n", {}, ["007", "12"]),
        ("a,b\nNA,1\nNone,1\nx,1\n", {}, [None, "None", "x"]),
        ("a,b\nNA,1\n1,1\n", {"text": ["A"]}, ["NA", "1"]),
        ("a,b\n1.2.10,1\n", {}, ["1.2.10"]),
        ('a,b\n"x\ny",1\n5" nail,2\n', {}, ["x\ny", '5" nail']),
        ("a\n1\n2\n", {}, [1, 2]),
        ("a,0,1,2\nx,5,6,7\n", {}, ["x"]),
        (",a\n0,5\n1,6\n", {}, [5, 6]),
        ("a,b\n日本,1\n".encode("shift-jis"), {"encoding": "shift-jis"}, ["日本"]),
    ],
)
def test_values(load, content, options, expected):
    np.testing.assert_equal(load(content, **options)["a"].tolist(), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,b\n1,2\n\n3,4,5\n6,7\n", "Line 4 has 3 fields"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "Line 4 has 2 fields"),
        ('a,b\n1,x\n2,"y\n3,z\n4,w\n', "Line 3 has a quote"),
        ("Title\n\na,b\n1,2\n\n3,oops\n5,6\n", "Line 6, column 'b': 'oops' is not a number"),
        ("a;b\n1,234;5\n", "Line 2, column 'a'.*--decimal"),
        ("a;b\n1,5;1\n2,5;1\n3.5;1\n", "Line 4, column 'a'.*decimal mark"),
        ("a,b\n01/02/2024,1\n", "Line 2, column 'a'.*--date-order"),
        ("a,b\n2023-02-28,1\n2023-02-29,1\n", "Line 3, column 'a'.*not a date"),
        ("a,b\n13/01/2024,1\n01/13/2024,1\n", "Line 3, column 'a'.*not a date"),
        ("a,a\n1,2\n", "2 columns 'a'"),
        ("5.1,3.5,x\n4.9,3.0,y\n", "--header-line 0"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "Line 4 holds the total"),
        ("a,b,c\n,kg,cm\nx,1,2\ny,3,4\n", "Line 2, column 'b'"),
        ("a,b\n-,kg\n1,2\n3,4\n", "Line 2, column 'b'.*units"),
        (b"a,b\n\x81,2\n", "not text in UTF-8.*--encoding"),
        ("a,b\n1,あ\n2,あ".encode()[:-1], "not text in UTF-8.*line 3"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        (b"\x89PNG\0\0\0\0", "not text"),
    ],
)
def test_what_is_broken_or_ambiguous_is_named(load, content, message):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        load(content)


def test_a_stray_far_below_the_first_rows_is_found(load):
    with pytest.raises(ValueError, match=r"Line 200,002, column 'b': 'x'"):
        load("a,b\n" + "1,2.5\n" * 200_000 + "1,x\n")


@pytest.mark.parametrize(
    "text", ["Junior 10-12", "June 10-12", "Marble 12 24", "5 Decks 20", "1 Mayor 2024", "40-50-60"]
)
def test_what_only_resembles_a_date_stays_text(load, text):
    assert load(f"a,n\n{text},1\n")["a"].tolist() == [text]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("value", ["1.799", "1,799", "1.5", "1,5", "01/02/2024"])
def test_a_column_never_changes_how_another_is_read(load, delimiter, value):
    def outcome(other):
        try:
            return load(f'a{delimiter}b\n"{value}"{delimiter}"{other}"\n')["a"].tolist()
        except ValueError as error:
            return str(error)

    for other in "0,5", "0.5", "1.234.567", "192.168.100.200", "13/01/2024", "01/13/2024":
        assert outcome(other) == outcome("x")


@pytest.mark.parametrize("rows", [3, 3000])
def test_a_late_value_counts_as_an_early_one_does(load, rows):
    start = "a,b\n" + "".join(f"{n},1\n" for n in range(rows))
    for code in "007", "-9223372036854775807", "18446744073709551615":
        assert load(f"{start}{code},1\n")["a"][-2:].tolist() == [str(rows - 1), code]
    for stray in "0x1F", "0X1f", "-0x1F", "1_000":
        with pytest.raises(ValueError, match=f"Line {rows + 2:,}, column 'a': '{stray}'"):
            load(f"{start}{stray},1\n")
    assert load(f"{start}0.5,1\n")["a"][-2:].tolist() == [rows - 1, 0.5]


@pytest.mark.parametrize("gap", ["", "NA", " n/a ", "-1", "-1.0"])
@pytest.mark.parametrize("first", [2**53 + 1, -(2**58) - 1, 2**60 + 1, 2**63 + 1])
def test_ids_beside_a_gap_keep_every_bit(load, first, gap):
    missing = [gap] if gap.startswith("-") else []
    ids = load(f"a,b\n{first},1\n{gap},5\n{first + 1},1\n", missing=missing)["a"]
    assert [int(ids[0]), ids[1], int(ids[2])] == [first, None, first + 1]


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("other", ["1.0", "0.5", "inf", "1e3", "2"])
@pytest.mark.parametrize("ending", ["", ".0", ".00"])
@pytest.mark.parametrize("first", [2**53, -(2**60) - 2, 2**63 + 1, 10**30])
def test_ids_keep_their_digits_beside_any_number(load, first, ending, other, rows):
    content = "a,b\n" + f"{other},1\n" * rows + f"{first}{ending},1\n{first + 1}{ending},1\n"
    european = content.replace(",", ";").replace(".", ",")
    for ids in load(content)["a"], load(european)["a"]:
        assert [int(re.split("[.,]", str(each))[0]) for each in ids[-2:]] == [first, first + 1]


@pytest.mark.parametrize("large", ["-3.4e38", "1e+30", f"{-3.4e38:f}", f"{2**60}.0", "inf"])
def test_a_large_float_stays_a_float(load, large):
    assert load(f"a,b\n0.5,1\n{large},1\n")["a"].tolist() == [0.5, float(large)]


def test_a_models_numbered_classes_keep_their_digits(tmp_path):
    (path := tmp_path / "data.csv").write_text(f"a,b\n{2**60}.0,1\n{2**60 + 1},1\n")
    ids = read_table(path, Options(kinds={"a": "number"})).columns["a"]
    assert ids.tolist() == [2**60, 2**60 + 1]


@pytest.mark.parametrize("decimal", [None, ","])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("other", ["192.168.100.300", "unknown", "0", "192.168.001.010", "::1"])
def test_addresses_stay_text_beside_any_value(tmp_path, other, delimiter, decimal):
    values = ["192.168.100.200", other]
    (path := tmp_path / "data.csv").write_text(f"{delimiter}n\n".join(["a", *values, ""]))
    table = read_table(path, Options(decimal=decimal))
    assert table.columns["a"].tolist() == values
    assert "--decimal" not in " ".join(table.notes)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("last", [b"caf\xe9\n", b"caf\xc3"])
def test_damaged_utf8_is_named_by_its_line_and_shown_as_read(tmp_path, last, newline):
    content = b"n,a\n" + "1,café\n".encode() * 50 + b"1," + last
    (path := tmp_path / "data.csv").write_bytes(content.replace(b"\n", newline))
    with pytest.warns(UserWarning, match="Line 52 is not UTF-8.*windows-1252.*'cafÃ©'"):
        read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "½¼§±", "ÉÈÀÇ", "\u201cx\u201d", "(°C)", "charset=cp1252 é"])
def test_the_encoding_is_found_from_any_one_value(load, encoding, text):
    for before in "", "x,1\n" * 40_000:
        assert load(f"a,b\n{before}{text},1\n".encode(encoding))["a"][-1] == text


def test_a_character_may_lie_across_the_blocks_of_an_excerpt(load):
    for padding in range(4):
        content = f"a,b\n{'x' * (2**17 - 8 + padding)}日本,1\n" + "x,1\n" * 40_000
        assert load(content)["a"][0].endswith("x日本")


def test_a_training_files_encoding_holds_for_later_ones(tmp_path):
    (path := tmp_path / "data.csv").write_bytes("a,b\n日本,1\n".encode("shift-jis"))
    assert read_table(path, Options(dialect={"encoding": "shift-jis"})).columns["a"][0] == "日本"


def test_python_is_told_the_keyword_for_a_flag(load):
    with pytest.raises(ValueError, match=r"read\(path, date_order=\.\.\.\)"):
        load("a,b\n01/02/2024,1\n")


def test_a_file_without_a_header(load):
    columns = load("5.1,x\n4.9,y\n", header_line=0, ignore=["column_2"])
    np.testing.assert_equal(columns, {"column_1": [5.1, 4.9]})


def test_what_is_skipped_or_assumed_is_reported(tmp_path):
    path = tmp_path / "data.csv"
    path.write_bytes("Café\nzip,b,c\n01234,1,2\n".encode("cp1252"))
    with pytest.warns(UserWarning) as caught:
        read(path)
    reported = " ".join(str(warning.message) for warning in caught)
    assert all(words in reported for words in ("leading zeros", "windows-1252", "'Café'"))


@pytest.mark.parametrize(
    ("content", "remark"),
    [
        ("n,b,c\nx,1,5\ny,2,5\nz,4,6\n,7,16\n", "line 5 are the sums"),
        ("a,b\n5%,1\n6,2\n7%,9\n", "'a' mixes percentages"),
        ("a,b\n-,-\n1,2\n", "Line 2 holds only dashes, and is skipped"),
        (f"a,b\n0.5,1\n{2**60 + 1},1\n", "Line 3, column 'a'.*more digits than a float holds"),
        ("a;b\n192.168.100.300;1\n", "'a' is read as numbers; if it holds addresses"),
        ('a,b\n2,1\n"1,5",1\n', "Line 3, column 'a': '1,5' .*--decimal ,"),
        ('a,b\n"1,234",1\n', "Line 2, column 'a': '1,234' .*--decimal ,"),
        ("a\tb\n1.234\t0,5\n", "Line 2, column 'a': '1.234' .*--decimal ,"),
        ("a,b\nEUR 38,1\nEUR 39,1\n", "'a' is read as amounts of EUR"),
        ("a\r1\r\r2\r", "1 empty row.*line 3"),
        ("a\n0.1\n\n0.9\n\n", "1 empty row.*line 3"),
        ("a\r\n\r\n0.9\r\n", "1 empty row.*line 2"),
    ],
)
def test_what_may_not_be_meant_is_reported(tmp_path, content, remark):
    (tmp_path / "data.csv").write_bytes(content.encode())
    with pytest.warns(UserWarning, match=remark):
        read(tmp_path / "data.csv")


@pytest.mark.parametrize(
    "content",
    [
        "n,b,c\nx,1,5\ny,2,5\nz,4,6\nw,7,15\n",
        "a,b\n0,0\n1,1\n0,0\n1,1\n",
        "a\n1\n2\n\n",
        "name,score\nbob,-\nann,2\n",
    ],
)
def test_an_ordinary_file_gets_no_remark(tmp_path, content):
    (tmp_path / "data.csv").write_text(content)
    assert read_table(tmp_path / "data.csv", Options()).notes == []


def test_a_known_dialect_decides_only_what_is_ambiguous(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("a;day\n1,234;01/02/2024\n")
    options = Options(dialect={"decimal": ",", "date_order": "mdy"})
    columns = read_table(path, options).columns
    assert (columns["a"][0], columns["day"][0]) == (1.234, np.datetime64("2024-01-02"))
    path.write_text('a,b\n"1,234",1.234\n')
    np.testing.assert_equal(read_table(path, options).columns, {"a": [1.234], "b": [1.234]})
    path.write_text("a;day\n1.5;13/02/2024\n")
    columns = read_table(path, options).columns
    assert (columns["a"][0], columns["day"][0]) == (1.5, np.datetime64("2024-02-13"))


@pytest.mark.parametrize(("sep", "decimal"), [(",", "."), (";", ","), ("\t", ","), ("|", ".")])
def test_what_pandas_writes_comes_back_exactly(load, sep, decimal):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "real": rng.normal(size=500) * 10.0 ** rng.integers(-9, 9, 500),
            "whole": rng.integers(-(10**17), 10**17, 500),
            "text": rng.choice(["a,b", 'say "x"', "c;d", "e\tf"], 500),
        }
    )
    columns = load(frame.to_csv(index=False, sep=sep, decimal=decimal))
    for name in frame:
        np.testing.assert_array_equal(columns[name], frame[name])
