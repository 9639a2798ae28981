"""`--precision` on the commands."""

import json
import shutil

import numpy as np
import pytest
from narrow_models import awkward, error, ranked, ranker, tensorflows
from serving import harness
from tools.conftest import command  # noqa: F401

import unflow
from unflow import proto
from unflow.compiler.backends.llvm.tiled.backend import has_instructions
from unflow.formats import write_records
from unflow.proto import serving
from unflow.tools.tradeoff import Agreement

pytestmark = pytest.mark.skipif(not has_instructions("int8"), reason="no products of int8")


@pytest.fixture
def files(tmp_path):
    for seed, name in enumerate(("seen", "unseen")):
        np.savez(tmp_path / f"{name}.npz", **ranked(seed))
    return tmp_path / "seen.npz", tmp_path / "unseen.npz"


def with_warm_up(model, folder, inputs, signature=""):
    shutil.copytree(model, folder)
    (folder / "assets.extra").mkdir()
    log = serving.PredictionLog(predict_log={"request": {"model_spec": {"signature_name": signature}}})
    for name, value in inputs.items():
        proto.from_array(value, log.predict_log.request.inputs[name])
    write_records(folder / "assets.extra/tf_serving_warmup_requests", [log.SerializeToString()])
    return folder


def test_verify_reports_the_gain_and_the_cost(command, files):  # noqa: F811
    seen, unseen = files
    arguments = "verify", ranker(), "--precision=int8", "--calibration", seen, "--input", unseen, "--top-k=3"
    status, report, _ = command(*arguments, "--json")
    got = unflow.load(ranker(), precision="int8", calibration=seen).predict(ranked(1))["scores"]
    want, [output] = tensorflows(ranker(), ranked(1)), report["tradeoff"]["outputs"]
    kept = [len(set(a[-3:]) & set(b[-3:])) / 3 for a, b in zip(got.argsort(), want.argsort())]
    assert status == 0 and report["seconds"] and report["reference_seconds"]
    assert output["error"] == pytest.approx(error(got, want), 0.01)
    assert output["top_1"] == pytest.approx(np.mean(got.argmax(1) == want.argmax(1)))
    assert output["top_k"] == pytest.approx(np.mean(kept))
    printed = command(*arguments)[1]
    assert all(words in printed for words in ("top-3", "speed-up", "Weights that calls read", "head", "PASS"))


def test_verify_fails_where_the_error_does_not_carry_over():
    seen = {"ids": np.arange(100)}
    found = unflow.verify(awkward(), seen, signature="holed", precision="bfloat16")
    assert found.passed and "calibration's own requests" in str(found)
    rows = [{"ids": np.int32([at])} for at in range(20)]
    tolerance = (
        unflow.verify(awkward(), rows[1], signature="holed", precision="int8").tradeoff.outputs[0].error
    )
    reports = [
        unflow.verify(
            awkward(), row, signature="holed", precision="int8", calibration=rows[1], tolerance=tolerance
        )
        for row in rows[:8]
    ]
    assert {report.passed for report in reports} == {True, False}
    assert all(("BEYOND" in str(report)) != report.passed for report in reports)


def test_scores_in_one_column_are_ranked_within_their_request():
    agreement = Agreement(2)
    agreement.add(np.float32([[3], [1], [2], [0]]), np.float32([[3], [2], [1], [0]]))
    cost = agreement.cost("", "y")
    assert (cost.top_1, cost.top_k, cost.cosine) == (1, 0.5, pytest.approx(13 / 14))


def test_profile_calibrates_on_its_input(command, files):  # noqa: F811
    status, printed, _ = command("profile", ranker(), "--precision=int8", "--input", files[0], "--runs=1")
    assert status == 0 and "gather_rows" in printed


def test_predict_calibrates_the_signature_that_it_scores(command, files, tmp_path):  # noqa: F811
    seen, unseen = files
    arguments = "--signature=embed", "--precision=int8", "--calibration", seen, "-o", tmp_path / "out.jsonl"
    assert command("predict", ranker(), unseen, *arguments)[0] == 0
    got = [json.loads(line)["hidden"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert 0.002 < error(got, tensorflows(ranker(), ranked(1), "embed")) < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "--precision=int8"], "needs calibration requests"),
        (["profile", "--precision=int8"], "needs calibration requests"),
        (["verify", "--precision=int8", "--python=python"], "against the exact model"),
        (["verify", "--tolerance=0"], "need --precision"),
    ],
)
def test_a_precision_without_its_requests_is_refused(command, arguments, message):  # noqa: F811
    status, _, errors = command(*arguments, ranker())
    assert status == 1 and message in errors


def test_the_server_calibrates_each_version_on_its_warm_up_requests(tmp_path):
    (tmp_path / "secret").write_text("not for the model's eyes")
    path = np.array(bytes(tmp_path / "secret"), object)
    served = {
        "warm": with_warm_up(ranker(), tmp_path / "warm", ranked()),
        "cold": ranker(),
        "curious": with_warm_up(awkward(), tmp_path / "curious", {"path": path}, "file"),
    }
    configs = (f'config {{ name: "{name}" base_path: "{folder}" }}' for name, folder in served.items())
    (tmp_path / "models").write_text(f"model_config_list {{ {' '.join(configs)} }}")
    with harness.serve("--config", tmp_path / "models", "--precision=int8", "--workers=2") as server:
        _, reply = server.rest("warm:predict", {"instances": ranked(1)["ids"].tolist()})
        assert 0.002 < error(reply["predictions"], tensorflows(ranker(), ranked(1))) < 0.05
        assert "2 of 3 layers and 1 of 1 table are narrow" in server.log
        assert "int8 needs calibration requests" in str(server.rest("cold"))
        assert server.states("curious") == {1: "END"} and "eyes" not in server.log
