"""A strategy: four hooks on the round loop, and a recipe. As it stands here, it is FedAvg."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from fedsift.common import logs
from fedsift.common.records import Array
from fedsift.common.references import reference_to
from fedsift.config import settings
from fedsift.config.settings import Config, Settings
from fedsift.errors import UserError
from fedsift.models.model import Model
from fedsift.values import Plan, Pooled
from strategies import recipe
from strategies.loop.hooks import Bid, Cohort, Round, Update
from strategies.loop.run import run
from strategies.loop.state import Part, State
from strategies.maths.averaging import weighted_mean
from strategies.maths.grouping import Grouping, one_group

_BITS = {"none": 32, "int8": 8, "int4": 4}


class Strategy(flower.Strategy):
    name: str
    """In summaries, and before the dot in its options' keys. By default, the class's name."""
    Options: ClassVar[type[settings.Options]] = settings.Options
    options: Any
    Recipe: ClassVar[type[recipe.Recipe]] = recipe.Recipe
    """The site's half."""
    _may_stop = False
    """`rounds` is 'auto'. To hooks, `settings.rounds` is a number all the same."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is a Flower run config: the core settings, and this strategy's options."""
        given = Settings.of(config)
        self._may_stop = given.rounds == "auto"
        self.settings = given.model_copy(update={"rounds": given.most_rounds})
        inherited = {own: config[key] for own, key in self.inherited() if key in config}
        self.options = self.Options.under(self.name, inherited | dict(config))

    @classmethod
    def lineage(cls) -> list[type["Strategy"]]:
        """The strategies that this one derives from, the furthest first, and then itself."""
        return [each for each in cls.__mro__[::-1] if issubclass(each, Strategy)][1:]

    @classmethod
    def inherited(cls) -> list[tuple[str, str]]:
        """The options that a parent's key sets too, such as ("custom.share", "sift.share").

        The strategy's own key comes first, and one with a default of its own is not inherited.
        """
        own = cls.Options.keys()
        return [
            (f"{cls.name}.{key}", f"{parent.name}.{key}")
            for parent in cls.lineage()
            for key, about in parent.Options.keys().items()
            if parent.name != cls.name and key in own and own[key].default == about.default
        ]

    # ---- The four hooks ----

    def plan(self) -> Plan:
        """What sites do. Change it with `super().plan().but(...)`."""
        copied = set(Plan.model_fields) & set(Settings.model_fields) - {"fusion"}
        chooses = type(self).select is not Strategy.select
        return Plan(
            upload="on-collect" if chooses else "with-offer",
            **{name: getattr(self.settings, name) for name in copied},
        )

    def group(self, cohort: Cohort) -> Grouping:
        """Which sites share a modality's encoder. Called if the plan asks for signatures."""
        return one_group(len(cohort.sites), "The strategy does not group sites.")

    def select(self, round: Round) -> list[Bid]:
        """The bids whose encoders are to be uploaded."""
        return round.bids

    def average(self, round: Round, part: Part, updates: list[Update]) -> None:
        """Move each group's encoder by the mean of its updates, weighted by their samples."""
        for group, own in by_group(part, updates).items():
            part.move(group, weighted_mean((u.difference(), u.samples) for u in own))

    # ---- Running ----

    def check(self, sites: dict[str, list[str]], complete: bool) -> None:
        """Raise UserError if the options do not fit the founding sites and their modalities.

        Unless `complete`, more sites may come.
        """

    def welcome(self, state: State, sites: dict[str, float]) -> dict[str, dict[str, Pooled]]:
        """What each site gets of the others' sums at enrolment, given the bytes it has room for."""
        return {}

    def review(self, state: State, round: int, reports: list[Array]) -> None:
        """Set `state.advice` and `state.settled` from what sites tried on training samples."""

    def shared_model(self, state: State, plain: Model) -> Model:
        """The model that belongs to no site. `plain` averages the largest groups' encoders."""
        return plain

    def config(self) -> Config:
        """Every setting and option, defaults included."""
        options = self.options.model_dump(by_alias=True)
        core = self.settings.model_dump(by_alias=True) | {"strategy": self.name}
        core |= {"rounds": "auto"} if self._may_stop else {}
        return core | {f"{self.name}.{key}": value for key, value in options.items()}

    def final_plan(self) -> Plan:
        """The strategy's plan, with the user's choice of fusion and codec over its own."""
        plan = self.plan()
        if self.Recipe is not recipe.Recipe:
            options = self.options.model_dump(mode="json")
            plan = plan.but(recipe=reference_to(self.Recipe), options=options)
        if self.settings.fusion != "auto":
            plan = plan.but(fusion=self.settings.fusion)
        if self.settings.codec != "auto":
            plan = plan.but(bits=_BITS[self.settings.codec])
        if plan.train == "on-collect" and plan.upload == "with-offer":  # nothing is ready by then
            plan = plan.but(upload="on-collect")
        if plan.joint and plan.fusion == "weighted":
            raise UserError(f"'{self.name}' has one joint encoder to weigh. Use fusion=linear.")
        recipe.recipe_of(plan)
        if self.settings.epsilon == "none" and self.settings.delta != settings.DELTA:
            raise UserError("Setting 'delta' protects nothing by itself. Set epsilon too.")
        self._check_guards(plan)
        return plan

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: object = None,
    ) -> flower.Result:
        """Run to the end and write the outputs. The result holds the final scores."""
        if initial_arrays or train_config or evaluate_config or evaluate_fn:
            raise UserError(
                "A fedsift strategy takes no arrays, configs or evaluate_fn: sites make the"
                " initial weights and the scores. Call start(grid)."
            )
        given = {"rounds": num_rounds, "deadline": timeout}
        changes = {key: value for key, value in given.items() if value is not None}
        self.settings = Settings.parse(self.settings.model_dump(by_alias=True) | changes)
        self._may_stop &= num_rounds is None
        logs.to_stderr()
        out = Path(self.settings.out_folder(grid.run.run_id))
        summary = self._run(grid, out)
        logging.getLogger("fedsift").info("The outputs are in %s", out.absolute())
        scores = {key: value for key, value in summary.items() if isinstance(value, int | float)}
        return flower.Result(
            evaluate_metrics_clientapp={summary["rounds"]: MetricRecord({**scores})}
        )

    def _run(self, grid: Grid, out: Path) -> dict[str, Any]:
        return run(self, self.settings, self.config(), grid, out)

    def _check_guards(self, plan: Plan) -> None:
        if self.settings.guarded:
            raise UserError(
                f"'{self.name}', as it is set, sends updates round after round, and those are not"
                " sums that secure-sum or epsilon can cover. Use sift with its own fusion and"
                " recipe, encoder=auto and no rounds."
            )

    def summary(self) -> None:
        logging.getLogger("fedsift").info("%s", self.config())

    def _one_model_hook(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("Flower's hooks assume one model. Use plan, group, select and average.")

    configure_train = aggregate_train = configure_evaluate = aggregate_evaluate = _one_model_hook


def by_group(part: Part, updates: Iterable[Update]) -> dict[int, list[Update]]:
    groups = defaultdict(list)
    for update in updates:
        groups[part.members[update.site]].append(update)
    return dict(groups)


def by_site(bids: Iterable[Bid]) -> dict[str, list[Bid]]:
    sites = defaultdict(list)
    for bid in bids:
        sites[bid.site].append(bid)
    return dict(sites)
