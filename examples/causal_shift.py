"""Why causes matter for prediction: they survive a shift in the data, and correlates need not.

Two models predict a pump's wear. One sees only its causes. The other also sees how often the pump
was inspected, which at the first plant follows the wear closely, and so predicts it better. Then
both move to a plant that inspects on a fixed schedule.
"""

import numpy as np

from cfund import causal

DIAGRAM = causal.Graph("age -> load; {age load} -> wear; wear -> inspections")


def plant(rng, inspects_worn_pumps, mean_load=0.0, pumps=5000):
    age = rng.normal(size=pumps)
    load = mean_load - 0.5 * age + rng.normal(size=pumps)
    wear = 1.5 * age + 2 * load + rng.normal(size=pumps)
    inspections = inspects_worn_pumps * wear + rng.normal(0, 0.4, pumps)
    return {"age": age, "load": load, "wear": wear, "inspections": inspections}


def fit(table, columns):
    """Fit wear by least squares, and return a function that scores the fit on a table, as R²."""

    def features(table):
        return np.column_stack([np.ones(len(table["wear"])), *(table[name] for name in columns)])

    slopes = np.linalg.lstsq(features(table), table["wear"])[0]
    return lambda new: 1 - np.mean((new["wear"] - features(new) @ slopes) ** 2) / new["wear"].var()


def main():
    rng = np.random.default_rng(0)
    training, same_plant = plant(rng, True), plant(rng, True)
    new_plant = plant(rng, False, mean_load=1.0)

    causes = [cause for cause, effect in DIAGRAM.edges if effect == "wear"]
    correlates = [name for name in training if name != "wear"]
    print(f"{'R^2 of a model on':44}  same plant  new plant")
    for title, columns in (("the causes", causes), ("all correlates", correlates)):
        score = fit(training, columns)
        label = f"{title} ({', '.join(columns)})"
        print(f"{label:44}  {score(same_plant):10.2f}  {score(new_plant):9.2f}")

    # The same confusion misleads a decision: inspections go with wear, but do not cause it.
    print(f"\n{DIAGRAM.identify('inspections', 'wear')}: fewer inspections would change nothing.")


if __name__ == "__main__":
    main()
