"""Does quitting smoking make people gain weight? A study from its diagram to its report.

NHEFS followed 1,629 American smokers from 1971 to 1982. The data are from the NCHS and the NIA, as
Hernán and Robins prepared them for "Causal Inference: What If", through the causaldata package.
This writes smoking_study.csv and smoking_study.png.
"""

import matplotlib.pyplot as plt
import pandas as pd
from causaldata import nhefs

from cfund import causal

NAMES = {
    "qsmk": "quit",
    "wt82_71": "weight gain",
    "wt71": "weight",
    "smokeintensity": "cigarettes",
    "smokeyrs": "years smoked",
    "active": "activity",
}
CODES = {
    "quit": {0: "no", 1: "yes"},
    "sex": {0: "men", 1: "women"},
    "race": {0: "white", 1: "other"},
    "education": dict(enumerate(["8th grade", "some high", "high", "some college", "college"], 1)),
    "exercise": {0: "much", 1: "moderate", 2: "little"},
    "activity": {0: "high", 1: "moderate", 2: "low"},
}
people = nhefs.load_pandas().data.rename(columns=NAMES)
people = people.assign(**{name: people[name].astype(int).map(CODES[name]) for name in CODES})

# 1. Say what causes what, and see whether the data contradict it. In braces, each arrow holds and
# every name takes part in the arrows outside. Appetite was not measured.
graph = causal.Graph("""
    quit [exposure]; "weight gain" [outcome]; appetite [latent]
    {
        {age sex race} -> education
        {age sex race education} -> {
            "years smoked" -> {cigarettes -> {exercise -> {activity -> weight}}}
        }
    } -> {quit -> {appetite -> "weight gain"}}
""")
print(graph.test(people), end="\n\n")

# 2. Estimate. The graph chooses the confounders, and those who were weighed again in 1982 are
# weighted to stand for the 63 who were not.
question = {"table": people, "treatment": "quit", "outcome": "weight gain", "missing": "weight"}
weight = causal.effect(**question, graph=graph, by="sex")
print(weight, end="\n\n")

# 3. See whether other reasonable analyses agree. The first is the book's.
measurements = ["age", "cigarettes", "years smoked", "weight"]
textbook = causal.effect(
    **question,
    graph=graph,
    method="ipw",
    terms="linear",
    squares=measurements,
)
analyses = {
    "Unadjusted": (weight.crude, weight),
    "Adjusted": (weight.difference, weight),
    **{f"  {sex}": (each.difference, each) for sex, each in weight.subgroups.items()},
}
for name, result in {
    "Weighting alone, as in the book": textbook,
    "Outcome model alone": causal.effect(**question, graph=graph, method="regression"),
    "Among those who quit": causal.effect(**question, graph=graph, target="att"),
}.items():
    analyses[name] = result.difference, result

# 4. Report.
report = pd.DataFrame(
    [(name, r.rows["yes"], r.rows["no"], kg, *kg.interval) for name, (kg, r) in analyses.items()],
    columns=["Analysis", "Quit", "Went on", "Gain (kg)", "95% from", "to"],
).round(1)
report.to_csv("smoking_study.csv", index=False)
print(report.set_index("Analysis").to_string())
print(
    f"\nE-value {weight.e_value:.1f}; for the interval's lower end, {weight.e_value_interval:.1f}"
)

figure, panels = plt.subplot_mosaic("AC;BC", figsize=(12, 6.5), layout="constrained")
weight.plot(panels["A"]).set(title="Quitting smoking and weight, 1971 to 1982")
panels["A"].set_xlabel("Extra weight gained by quitting, kg (95% interval)")
weight.plot_overlap(panels["B"])
weight.plot_balance(panels["C"])
figure.savefig("smoking_study.png", dpi=150)
