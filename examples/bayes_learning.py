"""Learn a network from a survey with gaps, and find the recessions in a series of growth.

Both come with statsmodels: the 1996 American National Election Study, and US quarterly GDP from
1959 to 2009 (Federal Reserve Bank of St. Louis).
"""

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.datasets import anes96, macrodata

from cfund import bayes


def voters():
    survey = anes96.load_pandas().data
    wings = ["left", "centre", "right"]
    table = pd.DataFrame(
        {
            "age": pd.qcut(survey.age, 3),
            "income": pd.qcut(survey.income, 3, ["low", "middle", "high"]),
            "college": survey.educ >= 5,
            "views": pd.cut(survey.selfLR, [0, 3, 4, 7], labels=wings),
            "party": pd.cut(survey.PID, [-1, 2, 3, 6], labels=["Democrat", "none", "Republican"]),
            "vote": survey.vote.map({0: "Clinton", 1: "Dole"}),
        }
    ).sample(frac=1, random_state=0)
    train, test = table[:700], table[700:]
    train = train.mask(np.random.default_rng(0).random(train.shape) < 0.1)  # Unanswered questions.

    net = bayes.Network.learn(train, forbidden={"age": list(table.columns)}, missing="em")
    print("Arrows, which predict but need not be causes:", net.edges)
    print("Not on the right:", net.query("vote", {"views": {"left", "centre"}}))
    guesses = np.take(net.states("vote"), net.predict_proba(test, "vote").argmax(1))
    accuracy = np.mean(guesses == test.vote)
    print(f"Held-out votes predicted: {accuracy:.0%}")
    return accuracy


def recessions():
    quarters = macrodata.load_pandas().data
    growth = 100 * np.log(quarters.realgdp).diff()  # The first is missing, which is allowed.
    guess = bayes.HiddenMarkov(
        {"growth": 0.8, "recession": 0.2},
        [[0.9, 0.1], [0.25, 0.75]],
        [stats.norm(1, 0.7), stats.norm(-0.5, 0.7)],
    )
    chain = guess.fit(growth, fixed="emission")
    path = chain.most_probable(growth)
    years = sorted({int(year) for year in quarters.year[path == "recession"]})
    print("Years with a quarter in recession:", years)
    return years


if __name__ == "__main__":
    accuracy, years = voters(), recessions()
