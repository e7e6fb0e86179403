"""What a good classifier's positive result means when the disease is rare.

Trains on scikit-learn's copy of the Wisconsin breast cancer data (Wolberg, Street and
Mangasarian), in which 37% of the cases are malignant, and carries the result to a screening
programme in which 0.5% are.
"""

import numpy as np
from sklearn.datasets import load_breast_cancer

from cfund import bayes

FEATURES = ["worst radius", "worst texture", "worst smoothness", "worst concave points"]
SCREENING_PREVALENCE = 0.005


def main():
    data = load_breast_cancer()
    order = np.random.default_rng(0).permutation(len(data.target))
    train, tune, test = np.split(order, [250, 400])

    columns = {"diagnosis": data.target_names[data.target]}
    for name in FEATURES:
        values = data.data[:, list(data.feature_names).index(name)]
        columns[name] = np.digitize(values, np.quantile(values[train], [0.25, 0.5, 0.75]))

    def rows(index):
        return {name: column[index] for name, column in columns.items()}

    edges = [("diagnosis", name) for name in FEATURES] + [("worst radius", "worst concave points")]
    net = bayes.Network.fit(rows(train), edges)
    malignant = net.states("diagnosis").index("malignant")
    scores = net.predict_proba(columns, "diagnosis")[:, malignant]
    print(net)
    print(
        "A large, smooth mass:", net.query("diagnosis", {"worst radius": 3, "worst smoothness": 0})
    )

    # The cut is chosen on one part of the data and judged on another, so that it is not flattered.
    truth = columns["diagnosis"] == "malignant"
    cut = bayes.threshold_for_cost(truth[tune], scores[tune], miss=5, false_alarm=1)
    matrix = bayes.ConfusionMatrix.from_labels(truth[test], scores[test] >= cut.value)
    print(f"\nFlag scores from {cut.value:.3f}. On the held-out cases:\n{matrix}")

    screening = matrix.at_prevalence(SCREENING_PREVALENCE)
    low, high = screening.interval("precision")
    print(
        f"\nAt a prevalence of {SCREENING_PREVALENCE:.1%}, a flagged case is malignant with "
        f"probability {screening.precision:.1%} (95% interval {low:.1%} to {high:.1%})."
    )


if __name__ == "__main__":
    main()
