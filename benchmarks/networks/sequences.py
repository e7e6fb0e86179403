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


def speaker_embedder(lib, width=192, scale=4):
    """Dilated convolutions on slices of the channels, and attentive pooling, as in ECAPA-TDNN."""
    nn, part = lib.nn, width // scale

    def frames(inputs, outputs, kernel=1, dilation=1):
        conv = nn.Conv1d(inputs, outputs, kernel, 1, kernel // 2 * dilation, dilation)
        return lib.chain(conv, nn.ReLU(), nn.BatchNorm1d(outputs))

    def ladder(m, x):
        found = [x[:, :part]]
        for k, rung in enumerate(m.rungs, 1):
            found.append(rung(x[:, k * part : (k + 1) * part] + found[-1]))
        return lib.concat(found, 1)

    def block(dilation):
        rungs = lib.module(
            ladder, rungs=[frames(part, part, 3, dilation) for _ in range(scale - 1)]
        )
        excite = lib.excitation(width, 64, "ReLU", "Sigmoid", 1)
        return lib.residual(lib.chain(frames(width, width), rungs, frames(width, width), excite))

    def speaker_embedder(m, x):
        levels = itertools.accumulate(m.blocks, lambda y, block: block(y), initial=m.stem(x))
        y = m.merge(lib.concat(list(levels)[1:], 1))
        weights = m.attention(y)
        mean = (weights * y).sum(2)
        variance = (weights * (y - mean[:, :, None]) ** 2).sum(2)
        return m.out(lib.concat([mean, (variance + 1e-4) ** 0.5], 1))

    scores = nn.Conv1d(3 * width, 64, 1), nn.Tanh(), nn.Conv1d(64, 3 * width, 1)
    return lib.module(
        speaker_embedder,
        stem=frames(80, width, 5),
        blocks=[block(dilation) for dilation in (2, 3, 4)],
        merge=frames(3 * width, 3 * width),
        attention=lib.chain(*scores, nn.Softmax(2)),
        out=nn.Linear(6 * width, 192),
    )


def inception_time(lib, width=32):
    nn = lib.nn

    def branches(m, x):
        narrow = m.narrow(x)
        return m.after(lib.concat([*[conv(narrow) for conv in m.convs], m.pooled(x)], 1))

    def block(inputs):
        return lib.module(
            branches,
            narrow=nn.Conv1d(inputs, width, 1, bias=False),
            convs=[nn.Conv1d(width, width, k, 1, k // 2, bias=False) for k in (39, 19, 9)],
            pooled=lib.chain(nn.MaxPool1d(3, 1, 1), nn.Conv1d(inputs, width, 1, bias=False)),
            after=lib.chain(nn.BatchNorm1d(4 * width), nn.ReLU()),
        )

    def group(inputs):
        body = lib.chain(block(inputs), block(4 * width), block(4 * width))
        return lib.residual(body, lib.unit(inputs, 4 * width, activation=None, rank=1), "ReLU")

    return lib.chain(group(6), group(4 * width), lib.classifier(4 * width, 8, 1))


def waveform_denoiser(lib, widths=(1, 24, 48, 96, 192)):
    """Strided gated convolutions around an LSTM, as in Demucs."""
    nn = lib.nn

    def gated(width):
        return nn.Conv1d(width, 2 * width, 1), nn.GLU(1)

    def waveform_denoiser(m, x):
        _, *skips = itertools.accumulate(m.encoders, lambda y, encode: encode(y), initial=x)
        y = m.context(skips[-1].swapaxes(1, 2))[0].swapaxes(1, 2)
        for decode in m.decoders:
            y = decode(y + skips.pop())
        return y

    pairs = list(itertools.pairwise(widths))
    return lib.module(
        waveform_denoiser,
        encoders=[lib.chain(nn.Conv1d(a, b, 8, 4, 2), nn.ReLU(), *gated(b)) for a, b in pairs],
        context=nn.LSTM(widths[-1], widths[-1], 2, batch_first=True),
        decoders=[
            lib.chain(*gated(b), nn.ConvTranspose1d(b, a, 8, 4, 2), nn.ReLU() if a > 1 else None)
            for a, b in reversed(pairs)
        ],
    )


def recurrent_highway(lib, size=80, depth=2):
    """A cell written by hand, which takes `depth` gated steps for each input."""
    nn, F = lib.nn, lib.F

    def recurrent_highway(m, x):
        state, steps = lib.zeros(x, (len(x), size)), []
        for t in range(x.shape[1]):
            for k, layer in enumerate(m.of_state):
                sums = layer(state) if k else layer(state) + m.of_input(x[:, t])
                gate = F.sigmoid(sums[:, size:])
                state = gate * F.tanh(sums[:, :size]) + (1 - gate) * state
            steps.append(state)
        return m.out(lib.stack(steps, 1))

    return lib.module(
        recurrent_highway,
        of_input=nn.Linear(24, 2 * size, bias=False),
        of_state=[nn.Linear(size, 2 * size) for _ in range(depth)],
        out=nn.Linear(size, 5),
    )


def raw_audio(lib, widths=(64, 64, 128, 256)):
    """One long strided filter, and then pairs of short ones between pools, as in M11."""
    nn = lib.nn
    layers = [nn.Conv1d(1, widths[0], 80, 4), nn.BatchNorm1d(widths[0]), nn.ReLU()]
    for inputs, width in itertools.pairwise(widths):
        layers += [nn.MaxPool1d(4), *[lib.unit(n, width, 3, rank=1) for n in (inputs, width)]]
    return lib.chain(*layers, lib.classifier(widths[-1], 35, 1))


def ecg_classifier(lib, widths=(32, 48, 64, 96)):
    """Residual blocks with long kernels, and a GRU in both directions."""
    nn = lib.nn

    def block(inputs, outputs):
        body = lib.unit(inputs, outputs, 7, 2, rank=1), lib.unit(outputs, outputs, 7, 1, 1, None, 1)
        shortcut = lib.chain(nn.AvgPool1d(2, ceil_mode=True), nn.Conv1d(inputs, outputs, 1))
        return lib.residual(lib.chain(*body), shortcut, "ELU")

    def ecg_classifier(m, x):
        return m.out(m.context(m.body(x).swapaxes(1, 2))[0].mean(1))

    blocks = [block(*pair) for pair in itertools.pairwise(widths)]
    return lib.module(
        ecg_classifier,
        body=lib.chain(lib.unit(12, widths[0], 15, 2, rank=1), *blocks),
        context=nn.GRU(widths[-1], 64, batch_first=True, bidirectional=True),
        out=nn.Linear(128, 9),
    )


def nowcaster(lib, width=32):
    """A GRU of convolutions, written by hand, which takes frames and gives the next."""
    nn, F = lib.nn, lib.F

    def nowcaster(m, x):
        state = lib.zeros(x, (len(x), width, x.shape[3] // 2, x.shape[4] // 2))
        for t in range(x.shape[1]):
            frame = F.relu(m.encode(x[:, t]))
            gates = F.sigmoid(m.gates(lib.concat([frame, state], 1)))
            fresh = F.tanh(m.fresh(lib.concat([frame, gates[:, :width] * state], 1)))
            state = state + gates[:, width:] * (fresh - state)
        return m.decode(state)

    return lib.module(
        nowcaster,
        encode=nn.Conv2d(1, 16, 3, 2, 1),
        gates=nn.Conv2d(16 + width, 2 * width, 3, padding=1),
        fresh=nn.Conv2d(16 + width, width, 3, padding=1),
        decode=nn.ConvTranspose2d(width, 1, 4, 2, 1),
    )
