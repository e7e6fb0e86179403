"""Recurrent layers in plain float64 NumPy, one sequence and one step at a time."""

import numpy as np

from cfund import nn

CELLS = {
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
    "sigmoid": (nn.RNN, {"nonlinearity": "sigmoid"}),
    "lstm": (nn.LSTM, {}),
    "gru": (nn.GRU, {}),
    "gru_reset_before": (nn.GRU, {"reset_after": False}),
}


def make(cell, *sizes, rng=0, **options):
    kind, fixed = CELLS[cell]
    return kind(*sizes, rng=rng, **fixed, **options)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def step(cell, projected, h, c, w, b):
    """The new (h, c), and the function from their gradients to (dprojected, dh, dc, dw, db)."""
    if cell == "lstm":
        i, f, g, o = np.split(projected + w @ h + b, 4)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        new_c = f * c + i * g
        squashed = np.tanh(new_c)

        def back(dh, dc):
            dc = dc + dh * o * (1 - squashed**2)
            parts = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)
            d = np.concatenate([*parts, dh * squashed * o * (1 - o)])
            return d, d @ w, dc * f, np.outer(d, h), d

        return o * squashed, new_c, back

    if cell.startswith("gru"):
        (xr, xz, xn), (wr, wz, wn), (br, bz, bn) = (np.split(a, 3) for a in (projected, w, b))
        r, z = sigmoid(xr + wr @ h + br), sigmoid(xz + wz @ h + bz)
        n = np.tanh(xn + (r * (wn @ h + bn) if cell == "gru" else wn @ (r * h) + bn))

        def back(dh, dc):
            dn, dz = dh * (1 - z) * (1 - n**2), dh * (h - n) * z * (1 - z)
            if cell == "gru":
                dr, dq, operand, through_n = dn * (wn @ h + bn), dn * r, h, (dn * r) @ wn
            else:
                dr, dq, operand, through_n = dn @ wn * h, dn, r * h, dn @ wn * r
            dr = dr * r * (1 - r)
            dw = np.concatenate([np.outer(dr, h), np.outer(dz, h), np.outer(dq, operand)])
            dh = dh * z + dr @ wr + dz @ wz + through_n
            return np.concatenate([dr, dz, dn]), dh, dc, dw, np.concatenate([dr, dz, dq])

        return (1 - z) * n + z * h, c, back

    total = projected + w @ h + b
    new_h = {"tanh": np.tanh, "relu": lambda a: np.maximum(a, 0), "sigmoid": sigmoid}[cell](total)

    def back(dh, dc):
        d = dh * {"tanh": 1 - new_h**2, "relu": total > 0, "sigmoid": new_h * (1 - new_h)}[cell]
        return d, d @ w, dc, np.outer(d, h), d

    return new_h, c, back


def unroll(cell, parameters, x, h, c, lengths, truncate=None):
    """(y, h, c, cells), and the function that takes their gradients to (dx, dh, dc, grads).

    x is (steps, batch, inputs). Cells without a c pass it through.
    """
    parameters = {name: array.astype(float) for name, array in parameters.items()}
    suffixes = ["", "_reverse"] if "weight_ih_l0_reverse" in parameters else [""]
    size, h, c = h.shape[-1], h.astype(float), c.astype(float)
    inputs, passes = [x.astype(float)], []
    for index in range(len(h)):
        layer, direction = divmod(index, len(suffixes))
        if direction == 0:
            inputs.append(np.zeros((*x.shape[:2], len(suffixes) * size)))
            cells = np.zeros_like(inputs[-1])
        key, units = (
            f"_l{layer}{suffixes[direction]}",
            slice(direction * size, (direction + 1) * size),
        )
        w_ih, w_hh = parameters["weight_ih" + key], parameters["weight_hh" + key]
        b_ih, b_hh = (parameters.get(b + key, np.zeros(len(w_ih))) for b in ("bias_ih", "bias_hh"))
        for row, length in enumerate(lengths):
            state, backs = (h[index, row].copy(), c[index, row].copy()), []
            for t in range(length)[:: -1 if direction else 1]:
                *state, back = step(cell, w_ih @ inputs[layer][t, row] + b_ih, *state, w_hh, b_hh)
                inputs[-1][t, row, units], cells[t, row, units] = state
                backs.append((t, back))
            h[index, row], c[index, row] = state
            passes.append((index, layer, key, units, row, backs))

    def backward(dy, dh, dc, dcells):
        dh, dc = dh.astype(float), dc.astype(float)
        dinputs = [np.zeros_like(array) for array in inputs[:-1]] + [dy]
        grads = {name: np.zeros_like(array) for name, array in parameters.items()}
        for index, layer, key, units, row, backs in reversed(passes):
            dstate, later = (dh[index, row], dc[index, row]), None
            for t, back in reversed(backs):
                if truncate and later is not None and t // truncate != later // truncate:
                    dstate = 0, 0
                extra = dcells[t, row, units] if layer == len(inputs) - 2 else 0
                d, *dstate, dw, db = back(
                    dstate[0] + dinputs[layer + 1][t, row, units], dstate[1] + extra
                )
                dinputs[layer][t, row] += d @ parameters["weight_ih" + key]
                grads["weight_ih" + key] += np.outer(d, inputs[layer][t, row])
                grads["weight_hh" + key] += dw
                if "bias_ih" + key in grads:
                    grads["bias_ih" + key] += d
                    grads["bias_hh" + key] += db
                later = t
            dh[index, row], dc[index, row] = dstate
        return dinputs[0], dh, dc, grads

    return (inputs[-1], h, c, cells), backward
