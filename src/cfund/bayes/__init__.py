"""Bayes' rule, conjugate priors, confusion matrices, discrete networks and hidden Markov models."""

from cfund.bayes._belief import Belief, Marginals
from cfund.bayes._classifiers.confusion import ConfusionMatrix, MulticlassMatrix
from cfund.bayes._classifiers.prevalence import Shifted, shift_prevalence
from cfund.bayes._classifiers.thresholds import Threshold, threshold_for_cost, threshold_for_recall
from cfund.bayes._conjugate import Beta, Dirichlet, Gamma, Normal, NormalGamma
from cfund.bayes._errors import ImpossibleEvidenceError, QueryTooLargeError
from cfund.bayes._frequencies import conditional, joint, marginal
from cfund.bayes._markov.chain import HiddenMarkov
from cfund.bayes._model import Variable
from cfund.bayes._network import Network

__all__ = [
    "Belief",
    "Beta",
    "ConfusionMatrix",
    "Dirichlet",
    "Gamma",
    "HiddenMarkov",
    "ImpossibleEvidenceError",
    "Marginals",
    "MulticlassMatrix",
    "Network",
    "Normal",
    "NormalGamma",
    "QueryTooLargeError",
    "Shifted",
    "Threshold",
    "Variable",
    "conditional",
    "joint",
    "marginal",
    "shift_prevalence",
    "threshold_for_cost",
    "threshold_for_recall",
]
