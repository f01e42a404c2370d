"""The built-in strategies, and what writing one takes."""

from fedsift.protocol import Plan
from fedsift.settings import Options as BaseOptions
from fedsift.settings import setting
from strategies.base import Strategy
from strategies.cfl import CFL
from strategies.ditto import Ditto
from strategies.fecfl import FECFL
from strategies.fedadam import FedAdam
from strategies.fedavg import FedAvg
from strategies.fedbn import FedBN
from strategies.fedmultimodal import FedMultimodal
from strategies.fedprox import FedProx
from strategies.fl_fd import FLFD
from strategies.flash import Flash
from strategies.fmcl import FMCL
from strategies.harmony import Harmony
from strategies.ifca import IFCA
from strategies.local import Local
from strategies.loop.hooks import Bid, Cohort, Round, Update
from strategies.loop.state import Part
from strategies.maths.grouping import Grouping
from strategies.mfedmc import MFedMC
from strategies.mmfed import MMFed
from strategies.pacfl import PACFL
from strategies.recipe import Recipe as BaseRecipe
from strategies.scaffold import Scaffold
from strategies.sift import Sift
from strategies.site.task import Task

__all__ = [
    "CFL", "FECFL", "FLFD", "FMCL", "IFCA", "PACFL", "BaseOptions", "BaseRecipe", "Bid", "Cohort",
    "Ditto", "FedAdam", "FedAvg", "FedBN", "FedMultimodal", "FedProx", "Flash", "Grouping",
    "Harmony", "Local", "MFedMC", "MMFed", "Part", "Plan", "Round", "Scaffold", "Sift", "Strategy",
    "Task", "Update", "setting",
]  # fmt: skip
