"""Tables and settings in the forms that people have them in."""

import bz2
import lzma
import tomllib
import zipfile

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet
import pytest

import flower_raco as raco
from flower_raco import DataWarning, Job, UserError, fit
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.reading import read_columns
from flower_raco.core.spec.schema import FileLayout
from flower_raco.inspection.checks import read_checked
from flower_raco.inspection.reading import find_layout, read_owners_columns
from flower_raco.inspection.totals import total_rows

from helpers import COLUMNS, edit, job, make_sites, quick_job, table

pytestmark = pytest.mark.filterwarnings("error::flower_raco.DataWarning")

ROWS = table(60)
CLEAN = ROWS.to_csv(index=False)
HEADER = list(ROWS)
ARFF = """% Synthetic rows
@relation rows
@attribute score numeric
@attribute age integer
@attribute region {north,south,west}
@attribute sex {F,M}
@attribute y {no,yes}
@data
""" + ROWS.to_csv(index=False, header=False)


def assert_reads_as_clean(source, **data):
    found, clean = (read_checked(each, job(data=data).data).records() for each in (source, ROWS))
    np.testing.assert_array_equal(found.inputs, clean.inputs)
    np.testing.assert_array_equal(found.labels, clean.labels)


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def workbook(path, hidden=(), **sheets):
    with pd.ExcelWriter(path) as book:
        for name, rows in sheets.items():
            rows.to_excel(book, sheet_name=name, index=False)
            book.sheets[name].sheet_state = "hidden" if name in hidden else "visible"
    return path


def test_compressed_files_and_arff_read_as_the_clean_one(tmp_path):
    zipped(tmp_path / "a.zip", {"d/": "", "d/rows.csv": CLEAN, "__MACOSX/d/._rows.csv": "x"})
    (tmp_path / "a.csv.bz2").write_bytes(bz2.compress(CLEAN.encode()))
    (tmp_path / "a.csv.xz").write_bytes(lzma.compress(CLEAN.encode()))
    (tmp_path / "a.arff").write_text(ARFF)
    pyarrow.parquet.write_table(pa.table(polars.from_pandas(ROWS)), tmp_path / "views.parquet")
    for path in tmp_path.iterdir():
        assert_reads_as_clean(path)


def test_arff_is_read_as_weka_quotes_it(tmp_path):
    header = "@relation r\n@attribute 'the use' string\n@attribute\tn integer\n@data\n"
    (path := tmp_path / "a.arff").write_text(f"{header}radio,2.7\n'Zo\u00eb\\'s car', ?\n", "utf-8")
    found = read_owners_columns(path, ["the use", "n"], FileLayout())
    assert found.to_numpy().tolist() == [["radio", "2.7"], ["Zo\u00eb's car", "?"]]


def test_what_is_not_read_says_what_to_do(tmp_path):
    with pytest.raises(UserError, match=r"2 files \('a.csv', 'b.csv'\); unpack it"):
        assert_reads_as_clean(zipped(tmp_path / "a.zip", {"a.csv": CLEAN, "b.csv": CLEAN}))
    with pytest.raises(UserError, match=r"unpack 'a\.arff'"):
        assert_reads_as_clean(zipped(tmp_path / "a.zip", {"a.arff": ARFF}))
    (arff := tmp_path / "a.arff").write_text(ARFF + "1,2,west,F,no,7\n")
    with pytest.raises(UserError, match=r"line 69.* save the file as CSV"):
        assert_reads_as_clean(arff)
    arff.write_text(ARFF)
    with pytest.raises(UserError, match="one row can stop all others"):
        read_columns(arff, HEADER, FileLayout())
    ROWS.to_feather(tmp_path / "a.feather")
    with pytest.raises(UserError, match="save it as CSV, Parquet or"):
        assert_reads_as_clean(tmp_path / "a.feather")


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_job_can_list_the_columns_of_a_file_without_a_header(tmp_path, separator):
    ROWS.to_csv(path := tmp_path / "a.data", index=False, header=False, sep=separator)
    with pytest.raises(UserError, match="list its columns as `header`"):
        assert_reads_as_clean(path)
    assert_reads_as_clean(path, header=HEADER)
    with pytest.raises(UserError, match="lists 6 columns, and the rows have 5"):
        assert_reads_as_clean(path, header=[*HEADER, "more"])
    path.write_text("An export\n" + path.read_text())
    with pytest.warns(DataWarning, match="rows above row 2 are skipped"):
        assert_reads_as_clean(path, header=HEADER)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,2,ham\n3,4,spam\n", [["1", "ham"], ["3", "spam"]]),
        ("1,5;2,5;ham\n3,5;4,5;ham\n", [["1,5", "ham"], ["3,5", "ham"]]),
        ("1,2,ham\n3,4,ham\n5;6;7,8,ham\n", [["1", "ham"], ["3", "ham"], ["5;6;7", "ham"]]),
        ("1,,\n3,4,\n", [["1", ""], ["3", ""]]),
        ("\ufeff1,2,ham\n\ufeff3,4,ham\n", [["1", "ham"], ["3", "ham"]]),
        ('"x\n' + "z\n" * 60 + '",2,ham\n3,4,ham\n', [["x\n" + "z\n" * 60, "ham"], ["3", "ham"]]),
    ],
    ids=[
        "a name as a label",
        "decimal commas",
        "stray semicolons",
        "an empty last column",
        "two exports joined",
        "a first record of many lines",
    ],
)
def test_every_row_of_a_file_without_a_header_is_a_record(tmp_path, text, expected):
    (path := tmp_path / "a.csv").write_text(text, "utf-8")
    layout = find_layout(path, ["spam"], "utf-8", ["a", "b", "spam"])
    for read in (read_owners_columns, read_columns):
        assert read(path, ["a", "spam"], layout).to_numpy().tolist() == expected


def test_a_files_own_header_comes_before_the_listed_one(tmp_path):
    ROWS.iloc[:, ::-1].to_csv(tmp_path / "a.csv", index=False)
    ROWS.to_excel(tmp_path / "a.xlsx", index=False, header=False)
    for path in tmp_path.iterdir():
        assert_reads_as_clean(path, header=HEADER)


def test_a_sheet_without_a_header_is_found_by_its_width(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        ROWS[["age"]].to_excel(book, sheet_name="Notes", index=False, header=False)
        ROWS.to_excel(book, sheet_name="Data", index=False, header=False, startrow=1)
        book.sheets["Data"]["A1"] = "An export"
    with pytest.warns(DataWarning, match="rows above row 2 are skipped"):
        assert_reads_as_clean(path, header=HEADER)
    for header in ([*HEADER, "more"], HEADER[:2]):
        with pytest.raises(UserError, match="the rows have 5 cells"):
            find_layout(path, ["age"], "utf-8", header)


def test_init_and_a_site_take_the_columns_of_a_file_without_a_header(cli, tmp_path):
    (site,) = make_sites(tmp_path, {"a": ROWS}).values()
    ROWS.to_csv(data := site.with_name("data.csv"), index=False, header=False)
    assert "--header" in cli("init", data, "--label", "y").err
    drafted = cli("init", data, "--label", "y", "--header", ",".join(HEADER)).out
    assert tomllib.loads(drafted)["data"]["header"] == HEADER
    (tmp_path / "job.toml").write_text(drafted)
    assert cli("site", "check", "job.toml", "--site", site).status == 2
    edit(site, '# header = ["age", "sex"]', f"header = {HEADER}")
    assert "60 usable rows" in cli("site", "check", "job.toml", "--site", site).out
    data.write_text(data.read_text().replace(",", ";"))
    assert 'set separator = ";"' in cli("site", "check", "job.toml", "--site", site).out
    data.write_text(CLEAN)
    assert "name its own columns" in cli("site", "check", "job.toml", "--site", site).out


def test_a_hidden_sheet_is_read_only_if_no_visible_one_will_do(cli, tmp_path):
    path = workbook(tmp_path / "a.xlsx", ["Old"], Old=table(20, 1).assign(more=1), New=ROWS)
    assert_reads_as_clean(path)
    assert len(read_columns(path, HEADER, FileLayout())) == 60
    assert len(read_columns(path, HEADER, FileLayout(sheet="Old"))) == 20
    assert "rows = 60 " in cli("init", path, "--label", "y").out
    with pytest.warns(DataWarning, match="hidden sheet 'Data' is read"):
        assert_reads_as_clean(workbook(path, ["Data"], Notes=ROWS[["age"]], Data=ROWS))
    with pytest.warns(DataWarning, match="only 'May' is read"):
        assert_reads_as_clean(workbook(path, May=ROWS, June=table(20, 1)))


@pytest.mark.parametrize(
    ("extra", "names"),
    [
        (ROWS[["score", "age"]].sum().round(2).to_dict(), ["score", "age"]),
        (ROWS[["score", "age"]].mean().round(2).to_dict(), ["score", "age", "sex"]),
        ({"score": 30, "age": 600}, ["score", "age", "sex"]),
        ({"region": "Grand Total", "age": 30}, ["region", "age"]),
        ({"score": "Average", "age": 30}, ["score", "age"]),
    ],
    ids=["sum", "mean", "subtotal", "title", "title in place of a number"],
)
def test_a_row_of_totals_is_named(extra, names):
    schema = job(data={"columns": {name: COLUMNS[name] for name in names}}).data
    read_checked(ROWS, schema, names)
    with pytest.warns(DataWarning) as caught:
        read_checked(pd.concat([ROWS, pd.DataFrame([extra])]), schema, names)
    assert "row 61 looks like a total" in str(caught[-1].message)


def test_a_sum_is_found_in_bands_and_above_a_mean_and_ordinary_rows_are_not():
    banded = job(data={"columns": {"age": {"bands": [40]}}}).data
    ages = pd.DataFrame({"age": [*ROWS["age"], ROWS["age"].sum(), ROWS["age"].mean()]})
    with pytest.warns(DataWarning, match="row 61 looks like a total"):
        read_checked(ages, banded, ["age"])
    odd = ROWS.assign(region=["Average"] * 6 + [*ROWS["region"][6:]], age=[95, *ROWS["age"][1:]])
    schema = job(data={"columns": {name: COLUMNS[name] for name in ("age", "region")}}).data
    assert len(read_checked(odd, schema).table) == 60


def test_signed_numbers_and_declared_words_make_no_total():
    columns = {"x": {"min": -2, "max": 2}, "c": {"categories": ["Good", "Average"]}}
    schema, rng = job(data={"columns": columns}).data, np.random.default_rng(0)
    for _ in range(50):
        rows = pd.DataFrame({"x": rng.integers(-2, 3, 12), "c": ["Average", *["Good"] * 11]})
        assert not list(total_rows(ParsedTable(rows, schema)))


def test_a_draft_of_a_few_weeks_dates_is_no_sliver(cli):
    ROWS.assign(day=pd.date_range("2024-02-03", periods=20).repeat(3)).to_csv("a.csv", index=False)
    drafted = tomllib.loads(cli("init", "a.csv", "--label", "y").out)["data"]["columns"]["day"]
    assert list(map(str, drafted.values())) == ["2024-02-01", "2024-02-29"]


def test_numbers_in_a_sliver_of_their_bounds_are_named_in_training_and_in_use(cli):
    wide = job(data={"columns": COLUMNS | {"age": {"min": 0, "max": 1000}}}, strategy={"steps": 2})
    with pytest.warns(DataWarning, match="'age' lies between 18 and 80, a sliver of its bounds"):
        run = fit(wide, table(300).assign(age=lambda t: [900, *t["age"][1:]]), out="run")
    with pytest.warns(DataWarning, match="'age' .* sliver"):
        run.predict(ROWS)
    assert len(run.predict(ROWS.head(3))) == 3
    assert len(raco.describe(wide, ROWS).table)


@pytest.mark.parametrize(
    "convert",
    [
        pa.Table.from_pandas,
        pa.RecordBatch.from_pandas,
        polars.from_pandas,
        lambda rows: polars.from_pandas(rows).cast({"sex": polars.Categorical}),
    ],
)
def test_polars_frames_and_arrow_tables_train_as_a_pandas_frame(convert):
    rows = ROWS.assign(age=ROWS["age"].astype("Int64").mask(ROWS.index == 3))
    run, expected = (fit(quick_job(), each, seed=0) for each in (convert(rows), rows))
    np.testing.assert_array_equal(run.parameters, expected.parameters)
    pd.testing.assert_frame_equal(run.predict(convert(rows)), expected.predict(rows))


def test_a_jobs_dict_takes_numpys_numbers_and_a_frames_numbered_columns():
    rows = ROWS.assign(sex=ROWS["sex"] == "M", y=1 * (ROWS["y"] == "yes")).set_axis(
        range(5), axis=1
    )
    given = {
        "data": {
            "label": rows.columns[4],
            "classes": np.unique(rows[4]),
            "rows": np.int64(60),
            "columns": {
                0: {"min": np.float32(-3.1), "max": np.int8(4)},
                np.int64(2): {"categories": rows[2].drop_duplicates().sort_values()},
                3: {"categories": np.unique(rows[3]), "feature": np.False_},
                "band": {"from": 1, "bands": np.array([30, 50])},
            },
        },
        "privacy": raco.Privacy(np.int64(1), np.float32(1e-5)),
        "constraints": [raco.DemographicParity(by=3, bound=np.float32(0.1))],
        "strategy": {"steps": np.int32(3)},
    }
    written = {
        "data": {
            "label": "4",
            "classes": [0, 1],
            "rows": 60,
            "columns": {
                "0": {"min": -3.1, "max": 4},
                "2": {"categories": ["north", "south", "west"]},
                "3": {"categories": ["False", "True"], "feature": False},
                "band": {"from": "1", "bands": [30, 50]},
            },
        },
        "privacy": {"epsilon": 1, "delta": 1e-5},
        "constraints": [{"kind": "demographic_parity", "by": "3", "bound": 0.1}],
        "strategy": {"steps": 3},
    }
    run = fit(given, rows, seed=np.int64(0), split=np.int64(2))
    assert run.job.to_toml() == Job.checked(written, "the job").to_toml()
    np.testing.assert_array_equal(run.parameters, fit(written, rows, seed=0, split=2).parameters)


def test_a_frontier_and_a_search_take_arrays():
    assert len(raco.frontier(quick_job(), ROWS, np.array([0.1, 0.2])).points) == 3
    rates = {"strategy.learning_rate": np.array([1, 3])}
    assert len(raco.tune(quick_job(), ROWS, rates).report["search"]["trials"]) == 2
