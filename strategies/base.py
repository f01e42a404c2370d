"""A strategy: four hooks at the coordinator, and a recipe. As it stands here, it is FedAvg."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from fedsift.common import logs
from fedsift.common.records import Weights
from fedsift.common.references import reference_to
from fedsift.config import settings
from fedsift.config.policy import privacy_of
from fedsift.config.settings import Config, Settings
from fedsift.data.federation import reading_of
from fedsift.errors import UserError
from fedsift.inference import validation
from fedsift.values import Plan, Terms, Training
from strategies import recipe
from strategies.composition import joined_options, joined_recipe
from strategies.federation import cohort
from strategies.hooks import Bid, Cohort, Round, Update
from strategies.maths.averaging import weighted_mean
from strategies.maths.grouping import Grouping, one_group
from strategies.method import Method
from strategies.parts import Part
from strategies.statistic import Statistic

log = logging.getLogger("fedsift")

_BITS = {"none": 32, "int8": 8, "int4": 4}


class Strategy(flower.Strategy):
    name: str
    """In summaries, and before the dot in its options' keys. By default, the class's name."""
    Options: ClassVar[type[settings.Options]] = settings.Options
    options: Any
    Recipe: ClassVar[type[recipe.Recipe]] = recipe.Recipe
    """The site's half."""
    extra_statistics: ClassVar[tuple[type[Statistic], ...]] = ()
    """What is summed over the sites, beside the method's own statistics."""
    _auto_rounds = False
    """`rounds` is 'auto'. To hooks, `settings.rounds` is a number all the same."""

    def __init_subclass__(cls) -> None:
        """A strategy with several parents has the options and the recipe of each."""
        cls.name = vars(cls).get("name", cls.__name__.lower())
        parents = [parent for parent in cls.__bases__ if issubclass(parent, Strategy)]
        for parent in set(cls.__bases__) - set(parents):
            if issubclass(parent, flower.FedAvg):
                raise UserError(
                    f"{cls.__name__} cannot derive from Flower's {parent.__name__}. Derive it from"
                    " strategies.FlowerAggregation, and return one from `flower_strategy`."
                )
        if len(parents) < 2:
            return
        cls.Options = joined_options(cls, [parent.Options for parent in parents])
        if "Recipe" not in vars(cls):
            cls.Recipe = joined_recipe(cls, [parent.Recipe for parent in parents])

    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is a Flower run config: the core settings, and this strategy's options."""
        given = Settings.of(config)
        self._auto_rounds = given.rounds == "auto"
        self.settings = given.model_copy(update={"rounds": given.most_rounds})
        inherited = {key: config[parents] for key, parents in self.inherited() if parents in config}
        self.options = self.Options.under(self.name, inherited | dict(config))

    @classmethod
    def lineage(cls) -> list[type["Strategy"]]:
        """The strategies that this one derives from, the furthest first, and then itself."""
        return [parent for parent in cls.__mro__[::-1] if issubclass(parent, Strategy)][1:]

    @classmethod
    def inherited(cls) -> list[tuple[str, str]]:
        """The options that a parent's key sets too, such as ("custom.share", "sift.share").

        The strategy's own key comes first, and one with a default of its own is not inherited.
        """
        fields = cls.Options.keys()
        return [
            (f"{cls.name}.{key}", f"{parent.name}.{key}")
            for parent in cls.lineage()
            for key, field in parent.Options.keys().items()
            if parent.name != cls.name and key in fields and fields[key].default == field.default
        ]

    # ---- The four hooks ----

    def plan(self) -> Plan:
        """What sites do. Change it with `super().plan().but(...)`."""
        chooses = type(self).select is not Strategy.select
        return Plan(upload="on-collect" if chooses else "with-offer")

    def group(self, cohort: Cohort) -> Grouping:
        """Which sites share a modality's encoder. Called if the plan asks for signatures."""
        return one_group(len(cohort.sites), "The strategy does not group sites.")

    def select(self, round: Round) -> list[Bid]:
        """The bids whose encoders are to be uploaded."""
        return round.bids

    def average(self, round: Round, part: Part, updates: list[Update]) -> None:
        """Move each group's encoder by the mean of its updates, weighted by their samples."""
        for group, members in by_group(part, updates).items():
            self.move_group(round, part, group, members)

    # ---- What built-in strategies also override ----

    def move_group(self, round: Round, part: Part, group: int, updates: list[Update]) -> None:
        """The rule within `average`, for one group. Parts that add to `average` keep working."""
        part.move(group, mean_difference(updates))

    def encoder_training(self) -> Training:
        """Which encoders sites have. Change it with `super().encoder_training().but(...)`."""
        return Training(**self.settings.model_dump(include=set(Training.model_fields)))

    def method_for(self, terms: Terms) -> type[Method]:
        """What sites tell before any round, and what their models make of it."""
        return Method

    def needs_rounds(self, terms: Terms) -> bool:
        """Whether the strategy learns in rounds. Masks, noise and visits allow none."""
        return True

    def check(self, sites: dict[str, list[str]], complete: bool) -> None:
        """Raise UserError if the options do not fit the founding sites and their modalities.

        Unless `complete`, more sites may come.
        """

    # ---- Running ----

    def config(self) -> Config:
        """Every setting and option, defaults included."""
        config = self.settings.model_dump(by_alias=True) | {"strategy": self.name}
        if self._auto_rounds:
            config["rounds"] = "auto"
        options = self.options.model_dump(by_alias=True)
        return config | {f"{self.name}.{key}": value for key, value in options.items()}

    def run_terms(self, standing: bool = False) -> Terms:
        """All that sites are asked to agree to. Raises UserError if the settings conflict."""
        given = self.settings
        only_sums = given.guarded or given.task != "classification" or given.validated
        without_rounds = standing or only_sums
        terms = Terms(
            strategy=self.name,
            rounds=0 if without_rounds else self.settings.most_rounds,
            standing=standing,
            privacy=privacy_of(self.settings),
            reading=reading_of(self.settings),
            plan=self._final_plan(),
            training=self.encoder_training(),
            recipe="" if self.Recipe is recipe.Recipe else reference_to(self.Recipe),
            statistics=[reference_to(statistic) for statistic in self.extra_statistics],
            effects=given.effects,
            subgroups=settings.listed(given.subgroups),
            validated=validation.packed(given.validated) if given.validated else "",
        )
        method = self.method_for(terms)
        terms.method = "" if method is Method else reference_to(method)
        if terms.method or terms.recipe:
            terms.options = self.options.model_dump(mode="json")
        self._check_terms(terms)
        return terms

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
        values = self.settings.model_dump(by_alias=True)
        if num_rounds is not None:
            values["rounds"] = num_rounds
            self._auto_rounds = False
        if timeout is not None:
            values["deadline"] = timeout
        self.settings = Settings.parse(values)

        logs.to_stderr()
        out = Path(self.settings.out_folder(grid.run.run_id))
        summary = cohort.run(self, grid, out)
        log.info("The outputs are in %s", out.absolute())
        scores = {key: value for key, value in summary.items() if isinstance(value, int | float)}
        return flower.Result(
            evaluate_metrics_clientapp={summary["rounds"]: MetricRecord({**scores})}
        )

    def summary(self) -> None:
        log.info("%s", self.config())

    def _final_plan(self) -> Plan:
        """The strategy's plan, with the user's choice of fusion and codec over its own."""
        plan = self.plan()
        if self.settings.fusion != "auto":
            plan = plan.but(fusion=self.settings.fusion)
        if self.settings.codec != "auto":
            plan = plan.but(bits=_BITS[self.settings.codec])
        if plan.train == "on-collect" and plan.upload == "with-offer":  # nothing is ready by then
            plan = plan.but(upload="on-collect")
        return plan

    def _check_terms(self, terms: Terms) -> None:
        if not issubclass(self.Recipe, recipe.Recipe):
            raise UserError(f"'{terms.recipe}' is no recipe. Derive it from strategies.BaseRecipe.")
        if terms.training.joint and terms.plan.fusion == "weighted":
            raise UserError(f"'{self.name}' has one joint encoder to weigh. Use fusion=linear.")
        if not terms.noised and self.settings.delta != settings.DELTA:
            raise UserError("Setting 'delta' protects nothing by itself. Set epsilon too.")
        self._check_study(terms)
        if terms.privacy and (terms.recipe or self.needs_rounds(terms)):
            raise UserError(
                f"'{self.name}', as it is set, sends updates round after round, and those are not"
                " sums that secure-sum or epsilon can cover. Use sift with its own fusion and"
                " recipe, encoder=auto and no rounds."
            )
        if terms.standing and self.needs_rounds(terms):
            raise UserError(
                f"'{self.name}', as it is set, learns in rounds, which need many sites online"
                " together. A standing federation has no rounds. Use sift with its own fusion,"
                " rounds=0 and encoder=auto, or leave --standing out."
            )
        if terms.standing and any(statistic.phase for statistic in self.extra_statistics):
            raise UserError("A visitor computes its statistics before its model, in phase 0 only.")
        if terms.standing and terms.masked:
            raise UserError(
                "A secure sum needs its sites online together, and cannot replace or erase one"
                " site's part. Leave --standing out, or use epsilon alone."
            )

    def _check_study(self, terms: Terms) -> None:
        """The settings of a clinical study need exact sums, and some need sift's."""
        if terms.exact_settings:
            setting = terms.exact_settings[0]
            if terms.noised:
                raise UserError(
                    f"'{setting}' cannot go with epsilon: one patient can move its sums too far for"
                    " noise to hide, and its intervals would be false. Use secure-sum alone."
                )
            if terms.standing:
                raise UserError(
                    f"'{setting}' needs every site's sums of one model, and visitors each see"
                    " another. Leave --standing out."
                )
        if terms.reading.task == "anomaly" and (terms.noised or terms.effects):
            raise UserError(
                "'task=anomaly' cannot go with epsilon or effects. Its limits rest on the rarest"
                " samples, which noise must hide. Use secure-sum alone."
            )
        has_no_rounds = terms.reading.task or terms.validated
        if has_no_rounds and not terms.privacy and (terms.recipe or self.needs_rounds(terms)):
            raise UserError(
                f"'{self.name}', as it is set, trains classifiers in rounds. Other tasks and"
                " 'validate' take sift with its own fusion, encoder=auto and no rounds."
            )
        reading = terms.reading
        if (reading.task == "survival") != bool(reading.duration_column):
            raise UserError("Settings 'task=survival' and 'duration-column' go together. Set both.")
        if reading.task and (reading.multi_label or self.settings.classes):
            raise UserError(
                f"'task={reading.task}' has no classes. Unset 'classes' and 'multi-label'."
            )
        if terms.validated:
            if terms.effects:
                raise UserError("'validate' fits nothing, so 'effects' needs a run of its own.")
            if (task := validation.model_in(terms).reading.task) != reading.task:
                raise UserError(f"The model to validate needs task={task or 'classification'}.")

    def _one_model_hook(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("Flower's hooks assume one model. Use plan, group, select and average.")

    configure_train = aggregate_train = configure_evaluate = aggregate_evaluate = _one_model_hook


def mean_difference(updates: Iterable[Update]) -> Weights:
    """The mean of the updates, weighted by their samples."""
    return weighted_mean((update.difference(), update.samples) for update in updates)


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
