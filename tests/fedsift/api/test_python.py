"""fedsift from a notebook, and trackers."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from tensorboardX.proto.event_pb2 import Event

import fedsift
from strategies import FedProx
from tests.support.data import write_site
from tests.support.runs import run

QUICK = {"rounds": 2, "encoder": "head"}


def test_run_takes_keywords_and_gives_the_summary_the_folder_and_the_models(signals):
    result = fedsift.run(signals, strategy="fedprox", fedprox={"mu": 3}, min_class_size=2, **QUICK)
    same = run(signals, {"fedprox.mu": 3}, strategy="fedprox", min_class_size=2, **QUICK)
    assert result.summary == same.summary == json.loads((result.out / "summary.json").read_text())
    assert result.history.loc[3, "accuracy"] == result.summary["accuracy"]
    assert result.sites["n_train"].sum() == 144
    assert len(result.model("s0").predict(signals / "s0.npz").labels) == 45
    assert "With fedprox" in repr(result)


def test_a_second_run_sees_changed_files_and_a_changed_class(signals):
    def strategy(site):
        class Mine(FedProx):
            def select(self, round):
                return [bid for bid in round.bids if bid.site == site]

        return Mine

    first = fedsift.run(signals, strategy=strategy("s0"), **QUICK)
    write_site(signals / "<b>.npz", 5)
    second = fedsift.run(signals, strategy=strategy("<b>"), **{"mine.mu": 0}, **QUICK)
    assert [r.history["uploads"][1]["acc"] for r in (first, second)] == [["s0"], ["<b>"]]
    assert first.out != second.out
    assert "&lt;b&gt;" in second._repr_html_() and "<b>" not in second._repr_html_()


def test_a_mistake_is_an_exception_that_names_the_setting(signals):
    with pytest.raises(fedsift.UserError, match="Did you mean 'min-class-size'"):
        fedsift.run(signals, min_class=2)


def test_compare_gives_a_table_and_every_run(two_sites):
    found = fedsift.compare(two_sites, [FedProx, "fedavg,codec=int4"], seeds=2, **QUICK)
    assert list(found.table.index) == ["fedprox", "fedavg,codec=int4"]
    scores = [each.summary["accuracy"] for each in found.runs["fedprox"]]
    assert found.table.loc["fedprox", "accuracy"] == pytest.approx(sum(scores) / 2)
    sent = found.table["bytes_up_per_site"]
    assert sent["fedprox"] > 2 * sent["fedavg,codec=int4"]
    assert found.table.loc["fedprox", "pooled_accuracy"] == 1
    assert "(alone)" in repr(found) and "<table" in found._repr_html_()


def test_the_pooled_row_has_every_sites_training_samples(signals):
    found = fedsift.compare(signals, "local", seeds=1, classes_per_site=2, **QUICK)
    row = found.table.loc["local"]
    assert row["alone_accuracy"] < 0.7 and row["pooled_accuracy"] > 0.95
    assert "(pooled)" in repr(found) and "(pooled)" in (found.out / "report.html").read_text()


@pytest.mark.parametrize("strategy", ["sift", "ditto"])
def test_a_saved_model_opens_with_fedsift_alone(signals, strategy):
    model = run(signals, strategy=strategy, **QUICK).out / "sites/s0/model"
    script = f"""import sys
sys.modules.update(strategies=None, client_app=None, server_app=None, torch=None)
import fedsift
assert len(fedsift.load({str(model)!r}).predict({str(signals / "s0.npz")!r}).labels) == 45"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_tensorboard_gets_each_rounds_figures(signals):
    result = fedsift.run(signals, tracker="tensorboard", **QUICK)
    (file,) = (result.out / "tensorboard").iterdir()
    data, found = file.read_bytes(), {}
    while data:  # a record is its length, a checksum, the event and a checksum
        length = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    for key in ("accuracy", "bytes_up"):
        assert [found[key, step] for step in range(4)] == pytest.approx(list(result.history[key]))
    assert found["macro_f1", 3] == pytest.approx(result.summary["macro_f1"])


@pytest.fixture
def mlflow():
    """As much of MLflow's REST interface as a run uses."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            action = self.path.partition("?")[0].partition("/mlflow/")[2]
            made = {"info": {"run_id": "r1"}}
            known = any(earlier == "runs/create" for earlier, _ in calls)
            calls.append((action, json.loads(body or "{}")))
            reply = {
                "experiments/get-by-name": {"experiment": {"experiment_id": "1"}},
                "runs/search": {"runs": [made] * known},
                "runs/create": {"run": made},
            }
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply.get(action, {})).encode())

        do_GET = do_POST = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"mlflow:http://127.0.0.1:{server.server_port}", calls
        server.shutdown()


def test_mlflow_gets_them_in_one_run_across_a_resume(signals, mlflow):
    tracker, calls = mlflow
    settings = {"tracker": tracker, "out": "out", "encoder": "head", "resume": True}
    fedsift.run(signals, rounds=1, **settings)
    result = fedsift.run(signals, rounds=2, **settings)
    assert [action for action, _ in calls].count("runs/create") == 1
    metrics = [metric for _, body in calls for metric in body.get("metrics", [])]
    sent = {int(m["step"]): m["value"] for m in metrics if m["key"] == "bytes_up"}
    assert sent == result.history["bytes_up"].to_dict()
    assert calls[-1][1]["status"] == "FINISHED"


def test_a_tracker_that_fails_does_not_stop_the_run_and_a_misspelt_one_is_named(signals, tmp_path):
    (tmp_path / "file").touch()
    assert (
        fedsift.run(signals, tracker=f"tensorboard:{tmp_path}/file", **QUICK).summary["rounds"] == 2
    )
    with pytest.raises(fedsift.UserError, match="Did you mean 'tensorboard'"):
        fedsift.run(signals, tracker="tensorbord")
