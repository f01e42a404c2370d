from benchmarks import tasks
from fedsift.data.federation import forget
from tests.support.data import write_site


def test_a_result_is_reused_only_for_the_same_code_settings_and_data(two_sites, monkeypatch):
    def folder(**changes):
        forget()
        return tasks.run("label", {"data": str(two_sites), "rounds": 0} | changes)[2]

    first = folder()
    written = (first / "summary.json").stat().st_mtime_ns
    assert folder() == first and (first / "summary.json").stat().st_mtime_ns == written
    others = [folder(prior="uniform")]
    write_site(two_sites / "s0.npz", 9)
    others.append(folder())
    monkeypatch.setattr(tasks, "_code", lambda: "other")
    assert len({first, *others, folder()}) == 4
