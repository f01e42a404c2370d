"""The built-in strategies, and what writing one takes."""

from fedsift.config.settings import Options as BaseOptions
from fedsift.config.settings import setting
from fedsift.privacy.vectors import Field
from fedsift.values import Plan
from strategies.base import Strategy
from strategies.baselines.cfl import CFL
from strategies.baselines.ditto import Ditto
from strategies.baselines.fecfl import FECFL
from strategies.baselines.fedadam import FedAdam
from strategies.baselines.fedavg import FedAvg
from strategies.baselines.fedbn import FedBN
from strategies.baselines.fedmultimodal import FedMultimodal
from strategies.baselines.fedprox import FedProx
from strategies.baselines.fl_fd import FLFD
from strategies.baselines.flash import Flash
from strategies.baselines.harmony import Harmony
from strategies.baselines.ifca import IFCA
from strategies.baselines.local import Local
from strategies.baselines.mmfed import MMFed
from strategies.baselines.pacfl import PACFL
from strategies.baselines.random_selection import RandomSelection
from strategies.baselines.scaffold import Scaffold
from strategies.flower import FlowerAggregation
from strategies.fmcl import FMCL
from strategies.fmcl_mfedmc import FMCLMFedMC, WithinGroups
from strategies.hooks import Bid, Cohort, Round, Update
from strategies.maths.grouping import Grouping
from strategies.mfedmc import MFedMC
from strategies.parts import Part
from strategies.recipe import Recipe as BaseRecipe
from strategies.sift import Sift
from strategies.site.task import Task
from strategies.statistic import SiteData, Statistic, Totals

__all__ = [
    "CFL", "FECFL", "FLFD", "FMCL", "IFCA", "PACFL", "BaseOptions", "BaseRecipe", "Bid", "Cohort",
    "Ditto", "FMCLMFedMC", "FedAdam", "FedAvg", "FedBN", "FedMultimodal", "FedProx", "Field",
    "Flash", "FlowerAggregation", "Grouping", "Harmony", "Local", "MFedMC", "MMFed", "Part", "Plan",
    "RandomSelection", "Round", "Scaffold", "Sift", "SiteData", "Statistic", "Strategy", "Task",
    "Totals", "Update", "WithinGroups", "setting",
]  # fmt: skip
