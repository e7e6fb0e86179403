"""Forecast the sea temperature of the El Niño region with an LSTM, and beat the naive forecasts.

The series is NOAA's monthly mean for Niño 1+2, 1950 to 2010, from statsmodels. The model learns
from the first 42 years, stops early on the next 7, and is scored on the last 12.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from statsmodels.datasets import elnino

from cfund import nn

WINDOW = 24  # months that the model sees
VALIDATION_START, TEST_START = 42 * 12, 49 * 12

celsius = elnino.load_pandas().data.drop(columns="YEAR").to_numpy().ravel()
months = np.arange(len(celsius))

# Everything that is estimated comes from the training years.
climate = celsius[:VALIDATION_START].reshape(-1, 12).mean(axis=0)[months % 12]
anomaly = celsius - climate
season = 2 * np.pi * months / 12
features = np.stack([anomaly, np.sin(season), np.cos(season)], axis=1)

# Window i holds the months before month i + WINDOW, whose anomaly is its target.
x = sliding_window_view(features[:-1], WINDOW, axis=0).transpose(0, 2, 1)  # (N, WINDOW, 3)
y = anomaly[WINDOW:, None]
splits = [VALIDATION_START - WINDOW, TEST_START - WINDOW]
(x_train, x_valid, x_test), (y_train, y_valid, _) = np.split(x, splits), np.split(y, splits)

rng = np.random.default_rng(0)
model = nn.Sequential(
    nn.LSTM(3, 32, batch_first=True, output="last", rng=rng), nn.Linear(32, 1, rng=rng)
)
nn.fit(
    model,
    x_train,
    y_train,
    loss=nn.mse_loss,
    optimizer=nn.Adam(model, lr=5e-3),
    epochs=100,
    batch_size=32,
    clip_norm=1.0,
    validation=(x_valid, y_valid),
    patience=15,
    rng=rng,
)

test = months[TEST_START:]
forecasts = {
    "the same month last year": celsius[test - 12],
    "last month": celsius[test - 1],
    "the month's long-run mean": climate[test],
    "last month's anomaly": climate[test] + anomaly[test - 1],
    "LSTM": climate[test] + nn.predict(model, x_test)[:, 0],
}
errors = {name: np.sqrt(np.mean((f - celsius[test]) ** 2)) for name, f in forecasts.items()}
print(f"Root mean square error one month ahead, over {len(test)} held-out months:")
for name, error in errors.items():
    print(f"  {name:26} {error:.3f} K")
