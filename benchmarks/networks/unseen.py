"""Models that no kernel, rule or cost was tuned on. One that tuning looks at moves out of here."""

import itertools


def _through(x, layer):
    return layer(x)


def ssd_lite(lib, widths=(16, 32, 64, 128, 256, 256), anchors=3, classes=11):
    """A MobileNetV1, with a separable head on each of its last three scales."""

    def separable(inputs, outputs, stride=1, activation="ReLU6"):
        spread = lib.unit(inputs, inputs, 3, stride, inputs, "ReLU6")
        return lib.chain(spread, lib.unit(inputs, outputs, activation=activation))

    def ssd_lite(m, x):
        levels = list(itertools.accumulate(m.stages, _through, initial=m.stem(x)))
        found = [head(y).swapaxes(1, 3) for head, y in zip(m.heads, levels[-3:], strict=True)]
        return lib.concat([y.reshape(len(y), -1, classes + 4) for y in found], 1)

    return lib.module(
        ssd_lite,
        stem=lib.unit(3, widths[0], 3, 2, activation="ReLU6"),
        stages=[
            lib.chain(separable(a, b, 2), separable(b, b)) for a, b in itertools.pairwise(widths)
        ],
        heads=[separable(n, anchors * (classes + 4), activation=None) for n in widths[-3:]],
    )


def vovnet(lib, stages=((64, 112), (80, 256), (96, 384))):
    """Each block joins the outputs of a chain of convolutions, and then weighs the channels."""

    def aggregate(m, x):
        return m.merge(lib.concat(list(itertools.accumulate(m.steps, _through, initial=x)), 1))

    layers, width = [lib.unit(3, 32, 3, 2), lib.unit(32, 64, 3, 2)], 64
    for i, (inner, outputs) in enumerate(stages):
        steps = [lib.unit(n, inner, 3) for n in (width, inner, inner)]
        gains = lib.excitation(outputs, outputs // 4, "ReLU", "Hardsigmoid")
        merge, width = lib.chain(lib.unit(width + 3 * inner, outputs), gains), outputs
        layers += [lib.nn.MaxPool2d(3, 2, ceil_mode=True) if i else None]
        layers += [lib.module(aggregate, steps=steps, merge=merge)]
    return lib.chain(*layers, lib.classifier(width, 1000))


def pose_estimator(lib, width=64, joints=17):
    """An hourglass of bottlenecks that norm their input first; then a pixel shuffle."""
    nn = lib.nn

    def bottleneck():
        sizes = (width, width // 2, 1), (width // 2, width // 2, 3), (width // 2, width, 1)
        steps = [
            lib.chain(nn.BatchNorm2d(a), nn.ReLU(), nn.Conv2d(a, b, k, padding=k // 2))
            for a, b, k in sizes
        ]
        return lib.residual(lib.chain(*steps))

    def hourglass(depth):
        middle = hourglass(depth - 1) if depth > 1 else bottleneck()
        lower = nn.MaxPool2d(2), bottleneck(), middle, bottleneck(), nn.Upsample(scale_factor=2)
        return lib.residual(lib.chain(*lower), bottleneck())

    stem = lib.unit(3, 32, 7, 2), lib.unit(32, width, 3, 2), bottleneck()
    head = lib.unit(width, width), nn.Conv2d(width, 4 * joints, 1), nn.PixelShuffle(2)
    return lib.chain(*stem, hourglass(3), *head)


def convmixer(lib, width=128, depth=6):
    """Patches, and then large depthwise kernels and pointwise layers, each before its norm."""
    nn = lib.nn

    def step(*sizes, **options):
        return lib.chain(nn.Conv2d(*sizes, **options), nn.GELU(), nn.BatchNorm2d(width))

    def block():
        across = step(width, width, 7, padding=3, groups=width)
        return lib.chain(lib.residual(across), step(width, width, 1))

    return lib.chain(
        step(3, width, 2, 2), *[block() for _ in range(depth)], lib.classifier(width, 10)
    )


def sound_tagger(lib, widths=(1, 32, 64, 128), classes=50):
    """Pairs of convolutions on a spectrogram, and attention over time, as in PANNs."""
    nn, F = lib.nn, lib.F

    def sound_tagger(m, x):
        frames = m.norm(m.body(x).mean(3).swapaxes(1, 2))
        return (F.softmax(m.weights(frames), 1) * F.sigmoid(m.scores(frames))).sum(1)

    blocks = [
        lib.chain(lib.unit(a, b, 3), lib.unit(b, b, 3), nn.AvgPool2d(2))
        for a, b in itertools.pairwise(widths)
    ]
    heads = {name: nn.Linear(widths[-1], classes) for name in ("weights", "scores")}
    return lib.module(sound_tagger, body=lib.chain(*blocks), norm=nn.LayerNorm(widths[-1]), **heads)


def vocoder(lib, widths=(192, 96, 48, 24), strides=(8, 4, 2)):
    """Transposed convolutions between dilated residual stacks, as in multi-band MelGAN."""
    nn = lib.nn

    def conv(inputs, outputs, kernel, dilation=1):
        border = nn.ReflectionPad1d(dilation * (kernel // 2)) if kernel > 1 else None
        layer = nn.Conv1d(inputs, outputs, kernel, dilation=dilation)
        return lib.chain(nn.LeakyReLU(0.2), border, layer)

    layers = [nn.Conv1d(80, widths[0], 7, padding=3)]
    for (inputs, n), stride in zip(itertools.pairwise(widths), strides, strict=True):
        layers += [
            nn.LeakyReLU(0.2),
            nn.ConvTranspose1d(inputs, n, 2 * stride, stride, stride // 2),
        ]
        layers += [
            lib.residual(lib.chain(conv(n, n, 3, 3**i), conv(n, n, 1)), nn.Conv1d(n, n, 1))
            for i in range(3)
        ]
    return lib.chain(*layers, conv(widths[-1], 4, 7), nn.Tanh())


def sleep_stager(lib, width=64):
    """A short and a long filter side by side, and then an LSTM, as in DeepSleepNet."""
    nn = lib.nn

    def branch(kernel, stride, pool):
        first = lib.unit(2, width // 2, kernel, stride, rank=1), nn.MaxPool1d(pool)
        rest = [lib.unit(n, width, 7, rank=1) for n in (width // 2, width, width)]
        return lib.chain(*first, *rest, nn.MaxPool1d(2))

    def sleep_stager(m, x):
        features = lib.concat([m.fine(x), m.coarse(x)], 2).swapaxes(1, 2)
        return m.out(m.context(features)[0][:, -1])

    return lib.module(
        sleep_stager,
        fine=branch(51, 6, 8),
        coarse=branch(401, 50, 4),
        context=nn.LSTM(width, 96, batch_first=True),
        out=nn.Linear(96, 5),
    )


def minimal_gated_unit(lib, size=96):
    """A recurrent cell with one gate, written by hand, with an output at each step."""
    nn, F = lib.nn, lib.F

    def minimal_gated_unit(m, x):
        state, states = lib.zeros(x, (len(x), size)), []
        for t in range(x.shape[1]):
            gate = F.sigmoid(m.gate(lib.concat([x[:, t], state], 1)))
            fresh = F.tanh(m.fresh(lib.concat([x[:, t], gate * state], 1)))
            state = (1 - gate) * state + gate * fresh
            states.append(state)
        return m.out(lib.stack(states, 1))

    cell = {name: nn.Linear(20 + size, size) for name in ("gate", "fresh")}
    return lib.module(minimal_gated_unit, out=nn.Linear(size, 4), **cell)
