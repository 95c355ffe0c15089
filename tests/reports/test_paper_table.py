import csv
import io
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import FIXTURES_DIRECTORY, create_faces, invoke_cli, raises_error

import megabench

pytestmark = pytest.mark.filterwarnings("ignore::megabench.MegabenchWarning")


def create_result(
    name, test_set="A", noise_std=0.8, identity_count=20, mislabelled_probe_count=0, command=megabench.run, **options
):
    """Run `command` on synthetic faces, with the first `mislabelled_probe_count` probes replaced by distractors."""
    probes, labels, gallery = create_faces(0, identity_count, noise_std=noise_std)
    probes[:mislabelled_probe_count] = gallery[:mislabelled_probe_count]
    return command(probes, labels, gallery, name=name, test_set=test_set, **{"distractors": "all"} | options)


@pytest.fixture(scope="module")
def results():
    return [
        create_result("good"),
        create_result("close", mislabelled_probe_count=2),
        create_result("poor", noise_std=1.6),
        create_result("good", "B", identity_count=12),
        create_result("poor", "B", identity_count=12, noise_std=1.6),
    ]


def get_cells(table):
    return {(cell["model"], cell["test_set"], cell["figure"]): cell for cell in table.to_dict()["cells"]}


def test_table_default_layout(results):
    [table] = megabench.table(results).build_tables()
    assert table.header == ["Model", "A: Rank 1", "A: TAR at FAR 1e-4", "B: Rank 1", "B: TAR at FAR 1e-4"]
    assert [row[0] for row in table.rows] == ["good", "close", "poor"]
    assert table.rows[1][3:] == ["-", "-"]


def test_table_cells_equal_results(results):
    actual = get_cells(megabench.table(results))
    for result in results:
        assert actual[result.name, result.metadata.test_set, "rank@1"]["value"] == result.figures()["rank@1"]


def test_table_marks_best_and_not_significantly_worse(results):
    lines = megabench.table(results[:3], figures="rank@1").render("markdown").splitlines()
    good_line, close_line, poor_line = (line for line in lines if line.startswith(("| good", "| close", "| poor")))
    assert ("**" in good_line, "†" in good_line) == (True, False)
    assert ("**" in close_line, "†" in close_line) == (False, True)
    assert ("**" in poor_line, "†" in poor_line) == (False, False)


def test_table_p_values_equal_those_of_compare(results):
    expected = {
        comparison["a"]: comparison["p"]
        for comparison in megabench.compare(results[:3], figures="rank@1").to_dict()["comparisons"]
    }
    actual = get_cells(megabench.table(results))
    assert {name: actual[name, "A", "rank@1"]["p"] for name in expected} == expected


def test_table_lowest_eer_is_best(results):
    table = megabench.table(results, figures="eer")
    assert [key[:2] for key, cell in get_cells(table).items() if cell["best"]] == [("good", "A"), ("good", "B")]
    assert "No test was possible for A EER, B EER" in table.render()


def test_table_selects_metrics(results):
    actual = get_cells(megabench.table(results, figures="rank@5,B:TAR@1e-3"))
    assert {key[1:] for key in actual} == {("A", "rank@5"), ("B", "tar@0.001")}


def test_table_rejects_unknown_metric(results):
    with raises_error(r"No result has rank@1 on C\. Available metrics: A: rank@1, "):
        megabench.table(results, figures="C:rank@1")


def test_table_separates_incomparable_results(results):
    actual = get_cells(
        megabench.table(results[0], create_result("other", metric="l2"), create_result("small", distractors=100))
    )
    assert {key[:2] for key in actual} == {("good", "A (1)"), ("other", "A (2)"), ("small", "A (3)")}


def test_table_merges_identify_and_verify():
    separate_results = [create_result("good", command=command) for command in (megabench.identify, megabench.verify)]
    assert get_cells(megabench.table(separate_results)) == get_cells(megabench.table(create_result("good")))


def test_table_row_order(results):
    renamed_results = [results[0].renamed(name) for name in ("ours", "epoch10", "base", "epoch2")]
    assert megabench.table(renamed_results).to_dict()["models"] == ["ours", "epoch2", "epoch10", "base"]


def test_table_devkit_results():
    assert megabench.table(FIXTURES_DIRECTORY / "plain").to_dict()["cells"][0]["figure"] == "rank@1"


def test_table_csv():
    result_paths = [
        create_result(name, noise_std=noise_std, out=f"{noise_std}.h5").path
        for name, noise_std in (("=a", 0.8), ("b", 1.6))
    ]
    rows = list(csv.DictReader(io.StringIO(invoke_cli("table", *result_paths, "--format", "csv"))))
    assert [(row["model"], row["best"]) for row in rows] == [("'=a", "1")] * 2 + [("b", "0")] * 2
    assert all(float(row["low"]) <= float(row["value"]) <= float(row["high"]) for row in rows)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
@pytest.mark.parametrize("figures", ["rank@1", "rank@1,rank@5,rank@10,tar@1e-4,tar@1e-3,tar@1e-2,dir@0.1,eer"])
def test_table_latex_compiles(results, figures):
    renamed_results = [result.renamed(f"[{result.name}]_50% & \\input{{x}}$^~#", "*a_b") for result in results[:3]]
    latex = megabench.table(renamed_results, results[3:], figures=figures).render("latex")
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(f"{preamble}\\begin{{document}}Text.\n{latex}\n\\end{{document}}", encoding="utf-8")
    process = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, input="")
    assert process.returncode == 0, process.stdout
    assert "Overfull" not in process.stdout
