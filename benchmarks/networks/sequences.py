"""Models of sound, text and sensors."""

import itertools


def keyword_spotter(lib):
    separable = [(lib.unit(64, 64, 3, groups=64), lib.unit(64, 64)) for _ in range(4)]
    stem = lib.nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), lib.nn.ReLU()
    return lib.chain(*stem, *itertools.chain(*separable), lib.classifier(64, 12))


def text_reader(lib):
    def text_reader(m, x):
        columns = m.features(x)[:, :, 0].swapaxes(1, 2)
        return m.letters(m.context(columns)[0])

    widths, pools = itertools.pairwise((1, 32, 64, 128, 128)), (2, 2, (2, 1), (4, 1))
    stages = [
        (lib.unit(*pair, 3), lib.nn.MaxPool2d(pool))
        for pair, pool in zip(widths, pools, strict=True)
    ]
    return lib.module(
        text_reader,
        features=lib.chain(*itertools.chain(*stages)),
        context=lib.nn.LSTM(128, 128, 2, batch_first=True, bidirectional=True),
        letters=lib.nn.Linear(256, 96),
    )


WAVENET_WIDTH, WAVENET_DILATIONS = 16, [1 << (i % 8) for i in range(16)]


def wavenet(lib):
    nn, width = lib.nn, WAVENET_WIDTH

    def gated(m, x):
        both = m.dilated(x)
        y = m.mix(lib.F.tanh(both[:, :width]) * lib.F.sigmoid(both[:, width:]))
        return y + x[:, :, -y.shape[2] :]

    blocks = [
        lib.module(
            gated,
            dilated=nn.Conv1d(width, 2 * width, 3, dilation=d),
            mix=nn.Conv1d(width, width, 1),
        )
        for d in WAVENET_DILATIONS
    ]
    return lib.chain(nn.Conv1d(1, width, 1), *blocks, nn.Conv1d(width, 1, 1))


def quartznet(lib, width=128):
    def separable(inputs, kernel, stride=1, activation="ReLU"):
        depthwise = lib.nn.Conv1d(
            inputs, inputs, kernel, stride, kernel // 2, groups=inputs, bias=False
        )
        return lib.chain(depthwise, lib.unit(inputs, width, activation=activation, rank=1))

    def block(kernel):
        body = lib.chain(separable(width, kernel), separable(width, kernel, activation=None))
        return lib.residual(body, lib.unit(width, width, activation=None, rank=1), "ReLU")

    last = lib.unit(width, 2 * width, rank=1), lib.nn.Conv1d(2 * width, 29, 1), lib.nn.LogSoftmax(1)
    return lib.chain(separable(64, 33, 2), *map(block, (33, 39, 51, 63, 75)), *last)


def activity_tcn(lib, width=48):
    nn = lib.nn

    def causal(dilation):
        conv = nn.Conv1d(width, width, 3, dilation=dilation)
        return lib.chain(
            nn.ConstantPad1d((2 * dilation, 0), 0.0), conv, nn.BatchNorm1d(width), nn.ReLU()
        )

    def block(dilation):
        excite = lib.excitation(width, width // 8, "ReLU", "Sigmoid", 1)
        return lib.residual(lib.chain(causal(dilation), causal(dilation), excite), None, "ReLU")

    return lib.chain(nn.Conv1d(9, width, 1), *map(block, (1, 2, 4, 8)), lib.classifier(width, 6, 1))


def _around(lib, before, recurrent, after):
    def recurrent_model(m, x):
        return m.after(m.recurrent(m.before(x))[0])

    return lib.module(recurrent_model, before=before, recurrent=recurrent, after=after)


def forecaster(lib):
    nn = lib.nn
    return _around(lib, nn.Identity(), nn.LSTM(6, 40, 2, batch_first=True), nn.Linear(40, 2))


def denoiser(lib):
    nn = lib.nn
    before, after = (
        lib.chain(nn.Linear(161, 128), nn.ReLU()),
        lib.chain(nn.Linear(128, 161), nn.Sigmoid()),
    )
    return _around(lib, before, nn.GRU(128, 128, 2, batch_first=True), after)


def layer_norm_lstm(lib, size=64):
    nn, F = lib.nn, lib.F

    def layer_norm_lstm(m, x):
        h = c = lib.zeros(x, (len(x), size))
        steps = []
        for t in range(x.shape[1]):
            sums = m.norm(m.of_input(x[:, t]) + m.of_state(h))
            i, f, g, o = (sums[:, k * size : (k + 1) * size] for k in range(4))
            c = F.sigmoid(f) * c + F.sigmoid(i) * F.tanh(g)
            h = F.sigmoid(o) * F.tanh(m.cell_norm(c))
            steps.append(h)
        return m.out(lib.stack(steps, 1))

    return lib.module(
        layer_norm_lstm,
        of_input=nn.Linear(32, 4 * size),
        of_state=nn.Linear(size, 4 * size, bias=False),
        norm=nn.LayerNorm(4 * size),
        cell_norm=nn.LayerNorm(size),
        out=nn.Linear(size, 8),
    )


def mlp(lib):
    nn = lib.nn
    return lib.chain(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
