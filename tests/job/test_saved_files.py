"""Files as people save them, files past the limits, and files of random bytes."""

import contextlib
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raytuner
from raytuner import InputError, Search
from raytuner.build import JobParts
from raytuner.core.tables import escape_formula, read_table
from raytuner.core.values import parse_cell_number
from raytuner.job.schema import Job
from raytuner.logs.follower import LogFollower
from raytuner.logs.formats import LogFormat
from raytuner.model.keys import ModelKeys
from raytuner.store.files import write_csv
from tests.support import DATA, job_keys, make_job

JOB = json.dumps(job_keys(mp_degree=[2, 4], use_recompute=True), indent=1)
ROWS = "mp_degree,dp_degree,micro_batch_size,use_recompute\n8,1,4,true\n4,2,1,false\n"


def candidates_of(tmp_path, data, name="job.json"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    job = make_job(configs_csv=str(tmp_path / name)) if name.endswith(".csv") else raytuner.load_job(tmp_path / name)
    return Search(job).candidates


@pytest.mark.parametrize(
    "data",
    [
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB.encode("utf-16-be"),
        JOB.replace("\n", "\r\n"),
        JOB.replace('"auto"', '" Auto"').replace("Maximize", "maximize"),
        JOB.replace("true", '"TRUE"')
        .replace(": 16", ": 16.0")
        .replace(": 32000", ': "32,000"')
        .replace(" 4\n", ' "4"\n'),
        JOB.replace('"mp_degree"', '" MP_Degree "').replace("num_layers", "Num_Layers"),
    ],
    ids=["BOM", "UTF-16", "UTF-16 without BOM", "CRLF", "words", "numbers", "keys"],
)
def test_job_variants(tmp_path, data):
    assert candidates_of(tmp_path, data) == candidates_of(tmp_path, JOB)


@pytest.mark.parametrize(
    ("note", "encodings"),
    [
        ("Größe \u2013 “µs” in €", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
        ("模型配置 🚀", ["utf-8", "utf-16", "utf-16-le"]),
        ("é", ["utf-8", "cp1252"]),
    ],
)
@pytest.mark.parametrize("padding", ["", " "], ids=["one length", "a byte more"])
def test_text_is_the_same_in_every_encoding(tmp_path, note, encodings, padding):
    for encoding in encodings:
        (tmp_path / "job.yaml").write_bytes(
            f"env: {{NOTE: {note}}}\nmodel_cfg: {{num_layers: 4}}{padding}".encode(encoding)
        )
        assert raytuner.load_job(tmp_path / "job.yaml").env == {"NOTE": note}, encoding


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "cp1251"])
def test_a_comment_in_an_encoding_that_we_do_not_read_does_no_harm(tmp_path, encoding):
    comment = "# настройки\n" if encoding == "cp1251" else "# 設定、学習率\n"
    assert candidates_of(tmp_path, (comment + JOB).encode(encoding), "job.yaml") == candidates_of(tmp_path, JOB)


@pytest.mark.parametrize(
    "data",
    [
        ROWS.encode("utf-8-sig"),
        ROWS.replace(",", "\t").encode("utf-16"),
        ROWS.replace("\n", "\r"),
        "sep=;\r\n" + ROWS.replace(",", ";").replace("4", "4,0"),
        "Layouts by mp_degree, March\n,,,\n" + ROWS.replace("true\n", "true\n\n,,,\n"),
        ROWS.replace("mp_degree,", " MP Degree , ").replace("8,", "8 , ").upper(),
        ROWS.replace("4", '"4.0"').replace("\n", ",\n"),
    ],
    ids=["BOM", "Unicode text", "CR", "semicolons", "title and empty rows", "headers", "numbers"],
)
def test_csv_variants(tmp_path, data):
    assert candidates_of(tmp_path, data, "rows.csv") == candidates_of(tmp_path, ROWS, "rows.csv")


@pytest.mark.parametrize(
    ("text", "value"), [("4,74", 4.74), ("1.234,5", 1234.5), ("1,234.5", 1234.5), ("26130", 26130)]
)
def test_measured_figures(text, value):
    assert parse_cell_number(text, decimal_comma=True) == value


LAUGHS = "a0: &a0 {k: v}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 15))
LAUGHS += "b0: &b0 [*a14, *a14, *a14]\n"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("job.json", '{\n"a": 1,\n}', "job.json, line 3, column 1: not valid JSON"),
        ("job.json", '{"nodes": 1, "nodes": 2}', "'nodes' appears twice"),
        ("job.json", JOB.replace(": 32000", ': "32.000"'), "vocab_size: '32.000' could be a decimal or thousands"),
        ("job.json", "[]", "this is a list"),
        ("job.json", " " * (2 << 20), "larger than the limit"),
        ("job.json", "[" * 100_000, "nested deeper"),
        ("job.yaml", "[" * 100_000, "nested deeper"),
        ("job.yaml", LAUGHS, "aliases expanded"),
        ("job.yaml", "a: &a [*a]", "refers to itself"),
        ("job.yaml", "a: !!python/object/apply:os.getpid []", "job.yaml, line 1: not valid YAML"),
        ("job.yaml", "nodes: 1\nnodes: 2", "line 2: not valid YAML: found duplicate key"),
        (
            "job.json",
            json.dumps(job_keys(custom_search_dim={k: [*range(100)] for k in "abcdef"})),
            "limit of 1,000,000",
        ),
        ("job.json", json.dumps(job_keys({"num_layers": 2**29}, refined_recompute=["a"])), "limit of 1,000,000"),
        ("job.json", json.dumps(job_keys(nodes=10**9, gpus_per_node=10**9)), "limit of 1,000,000 GPUs"),
        ("rows.csv", "mp_degree,MP_DEGREE\n8,4", "line 1: the column mp_degree appears twice"),
        ("rows.csv", ROWS + "8,1,2,true,5\n", "line 4: 5 cells under 4 headers"),
        ("rows.csv", ROWS + "#DIV/0!,1,2,true\n", "line 4: mp_degree: expected a whole number"),
        ("rows.csv", "a,b\n1,2", "no header line"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals_name_the_cause(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        candidates_of(tmp_path, data, name)


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('os')",
        "mp.__class__",
        "(lambda: 1)()",
        "[x for x in (1,)]",
        "'a' * 10**9",
        "9**9**9",
        "mp / 0",
        "-" * 1900 + "1",
    ],
    ids=lambda value: value[:20],
)
def test_constraints_cannot_run_code_or_run_away(expression):
    with pytest.raises(InputError, match="constraint"):
        Search(make_job(constraints=[expression]))


SCALARS = st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | st.text(max_size=8) | st.just("auto")
KEYS = st.sampled_from(["min", "max", "name", "value", "mp_degree", "search_stage", "sharding_overlap", "x"])
ANY_JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=6
)
JOB_KEYS = [*Job.model_fields, *(f"model_cfg.{key}" for key in ModelKeys.model_fields)]


@pytest.mark.parametrize("key", JOB_KEYS)
def test_any_value_under_any_key_is_read_or_refused(key):
    @settings(max_examples=15)
    @given(ANY_JSON)
    def check(value):
        with contextlib.suppress(InputError):
            job = raytuner.load_job(job_keys(gpus_per_node=2, command="t", use_recompute=False), {key: value})
            search = Search(job)
            assert all(isinstance(word, str) for word in JobParts(job).builder.render(search.candidates[0]).argv)
            assert search.ask() in (None, *search.candidates)

    check()


@given(st.binary(max_size=20), st.integers(0, len(ROWS)), st.sampled_from(["rows.csv", "job.json", "job.yaml"]))
def test_damaged_files_are_read_or_refused(noise, position, name):
    clean = (ROWS if name == "rows.csv" else JOB).encode()
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InputError):
        assert candidates_of(Path(folder), clean[:position] + noise + clean[position:], name)


@given(st.text(alphabet="=+-@'\",; \nab1", min_size=1, max_size=8).filter(lambda text: text == text.strip()))
def test_text_survives_a_csv_and_is_never_a_formula(text):
    assert escape_formula(text)[0] not in "=+-@"
    with tempfile.TemporaryDirectory() as folder:
        write_csv(path := Path(folder, "t.csv"), [{"a": 1, "b": text}])
        assert read_table(path, ["a", "b"]).rows[0].cells["b"] == text


LOGS = [path.read_bytes() for path in sorted((DATA / "logs").glob("*.log"))]


@given(st.sampled_from(LOGS), st.binary(max_size=40), st.integers(1, 300))
def test_a_log_reads_the_same_however_it_arrives(log, noise, piece_bytes):
    whole, pieces = LogFollower(LogFormat("tps")), LogFollower(LogFormat("tps"))
    whole.feed(data := noise + b"\n" + log)
    for start in range(0, len(data), piece_bytes):
        pieces.feed(data[start : start + piece_bytes])
    assert whole.findings() == pieces.findings()


@given(
    st.floats(1e-3, 1e12),
    st.sampled_from(["tps: {!r}", "a=1 tps={:.9e},b=2", "'tps': '{:,.6f}'", "loss 3, {:.6f} tps"]),
)
def test_any_figure_is_read_back(value, form):
    follower = LogFollower(LogFormat("tps"))
    follower.feed(form.format(value).encode() + b"\n")
    assert follower.findings().metric.recent == pytest.approx([value], rel=1e-3)
