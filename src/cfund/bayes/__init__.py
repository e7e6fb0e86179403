"""Bayes' rule, conjugate priors, confusion matrices and exact inference in discrete networks."""

from cfund.bayes._belief import Belief
from cfund.bayes._classifiers.confusion import ConfusionMatrix, MulticlassMatrix
from cfund.bayes._classifiers.thresholds import Threshold, threshold_for_cost, threshold_for_recall
from cfund.bayes._conjugate import Beta, Dirichlet, Gamma, Normal, NormalGamma
from cfund.bayes._errors import ImpossibleEvidenceError, QueryTooLargeError
from cfund.bayes._frequencies import conditional, joint, marginal
from cfund.bayes._model import Variable
from cfund.bayes._network import Network

__all__ = [
    "Belief",
    "Beta",
    "ConfusionMatrix",
    "Dirichlet",
    "Gamma",
    "ImpossibleEvidenceError",
    "MulticlassMatrix",
    "Network",
    "Normal",
    "NormalGamma",
    "QueryTooLargeError",
    "Threshold",
    "Variable",
    "conditional",
    "joint",
    "marginal",
    "threshold_for_cost",
    "threshold_for_recall",
]
