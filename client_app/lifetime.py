"""The privacy that a site has spent, over all its runs and visits: STORE/privacy.json."""

from pathlib import Path

from fedsift.common import files
from fedsift.config.policy import OwnerRefusesError, Policy
from fedsift.privacy import accounting

SPENT = "its owner's epsilon is spent"


class Lifetime:
    """A damaged file stops the site, since to start it afresh would be to spend twice."""

    def __init__(self, store: Path, policy: Policy, run: str) -> None:
        self._path, self._policy, self._run = store / "privacy.json", policy, run

    def in_run(self) -> dict[str, float]:
        """The rho of each release."""
        return self._runs().get(self._run, {})

    def allows(self, rho: float) -> bool:
        if self._policy.epsilon == "none":
            return True
        limit = accounting.rho_of(self._policy.epsilon, self._policy.delta) * (1 + 1e-10)
        return sum(sum(run.values()) for run in self._runs().values()) + rho <= limit

    def charge(self, release: str, rho: float) -> None:
        """Before it is sent. A release that is on record costs nothing more."""
        if release in self.in_run():
            return
        if not self.allows(rho):
            raise OwnerRefusesError(SPENT, "Nothing more can leave under this `epsilon`.")
        runs, policy = self._runs(), self._policy
        runs.setdefault(self._run, {})[release] = rho
        total = sum(sum(run.values()) for run in runs.values())
        about = {
            "epsilon": round(accounting.epsilon_of(total, policy.delta), 6),
            "delta": policy.delta,
            "limit": None if policy.epsilon == "none" else policy.epsilon,
        }
        files.write_json(self._path, {**about, "rho": runs})

    def _runs(self) -> dict[str, dict[str, float]]:
        return files.read_json(self._path)["rho"] if self._path.exists() else {}
