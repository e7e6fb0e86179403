"""Models that no kernel, rule or cost was tuned on. One that tuning looks at moves out of here."""

import itertools


def tiny_yolo(lib):
    """YOLOv3-tiny at half its width."""

    def unit(*sizes):
        return lib.unit(*sizes, activation="LeakyReLU")

    def stages(*widths):
        pairs = itertools.pairwise(widths)
        return itertools.chain(*[(lib.nn.MaxPool2d(2), unit(*pair, 3)) for pair in pairs])

    def tiny_yolo(m, x):
        fine = m.early(x)
        coarse = m.late(fine)
        boxes = m.large(coarse), m.small(lib.concat([m.enlarge(coarse), fine], 1))
        return lib.concat([found.reshape(len(x), 75, -1) for found in boxes], 2)

    return lib.module(
        tiny_yolo,
        early=lib.chain(unit(3, 8, 3), *stages(8, 16, 32, 64, 128)),
        late=lib.chain(*stages(128, 256), unit(256, 512, 3), unit(512, 128)),
        large=lib.chain(unit(128, 256, 3), lib.nn.Conv2d(256, 75, 1)),
        enlarge=lib.chain(unit(128, 64), lib.nn.Upsample(scale_factor=2)),
        small=lib.chain(unit(192, 128, 3), lib.nn.Conv2d(128, 75, 1)),
    )


def face_detector(lib):
    """Separable 5×5 blocks and two heads of anchors, as in BlazeFace."""
    nn = lib.nn

    def block(inputs, outputs, stride=1):
        depthwise = lib.unit(inputs, inputs, 5, stride, inputs, None)
        body = lib.chain(depthwise, lib.unit(inputs, outputs, activation=None))
        halve = nn.MaxPool2d(2) if stride > 1 else None
        widen = nn.Conv2d(inputs, outputs, 1) if outputs > inputs else nn.Identity()
        return lib.residual(body, lib.chain(halve, widen), "ReLU")

    def stage(inputs, outputs):
        return block(inputs, outputs, 2), block(outputs, outputs), block(outputs, outputs)

    def face_detector(m, x):
        fine = m.early(x)
        found = m.small(fine), m.large(m.late(fine))
        anchors = [y.swapaxes(1, 2).swapaxes(2, 3).reshape(len(x), -1, 17) for y in found]
        return lib.concat(anchors, 1)

    first = lib.unit(3, 24, 5, 2), block(24, 24), block(24, 24)
    return lib.module(
        face_detector,
        early=lib.chain(*first, *stage(24, 48), *stage(48, 88)),
        late=lib.chain(*stage(88, 96)),
        small=nn.Conv2d(88, 2 * 17, 1),
        large=nn.Conv2d(96, 6 * 17, 1),
    )


def ghostnet(lib):
    def doubled(m, x):
        y = m.primary(x)
        return lib.concat([y, m.cheap(y)], 1)

    def ghost(inputs, outputs, activation):
        half = outputs // 2
        primary = lib.unit(inputs, half, activation=activation)
        cheap = lib.unit(half, half, 3, 1, half, activation)
        return lib.module(doubled, primary=primary, cheap=cheap)

    blocks, width = [lib.unit(3, 16, 3, 2)], 16
    for wide, out, kernel, stride, excites in [
        (16, 16, 3, 1, False),
        (48, 24, 3, 2, False),
        (72, 24, 3, 1, False),
        (72, 40, 5, 2, True),
        (120, 40, 5, 1, True),
        (240, 80, 3, 2, False),
        (200, 80, 3, 1, False),
        (480, 112, 3, 1, True),
        (672, 160, 5, 2, True),
        (960, 160, 5, 1, False),
    ]:
        body = lib.chain(
            ghost(width, wide, "ReLU"),
            lib.unit(wide, wide, kernel, stride, wide, None) if stride > 1 else None,
            lib.excitation(wide, wide // 4, "ReLU", "Hardsigmoid") if excites else None,
            ghost(wide, out, None),
        )
        shortcut = lib.chain(
            lib.unit(width, width, kernel, stride, width, None), lib.unit(width, out, 1, 1, 1, None)
        )
        blocks.append(lib.residual(body, None if (stride, width) == (1, out) else shortcut))
        width = out
    return lib.chain(*blocks, lib.unit(width, 960), lib.classifier(960, 1000))


def deblurrer(lib, width=24):
    """LayerNorm over channels, gates and a pixel shuffle, as in NAFNet."""
    nn = lib.nn

    def by_pixel(m, x):
        return m.norm(x.swapaxes(1, 2).swapaxes(2, 3)).swapaxes(2, 3).swapaxes(1, 2)

    def gate(m, x):
        half = x.shape[1] // 2
        return x[:, :half] * x[:, half:]

    def half_block(size, spatial):
        return lib.residual(
            lib.chain(
                lib.module(by_pixel, norm=nn.LayerNorm(size)),
                nn.Conv2d(size, 2 * size, 1),
                nn.Conv2d(2 * size, 2 * size, 3, padding=1, groups=2 * size) if spatial else None,
                lib.module(gate),
                lib.excitation(size, size, "Identity", "Identity") if spatial else None,
                nn.Conv2d(size, size, 1),
            )
        )

    def level(size, below):
        block = half_block(size, True), half_block(size, False)
        if not below:
            return lib.chain(*block)
        down, up = nn.Conv2d(size, 2 * size, 2, 2), nn.Conv2d(2 * size, 4 * size, 1, bias=False)
        inner = lib.chain(down, level(2 * size, below - 1), up, nn.PixelShuffle(2))
        return lib.chain(*block, lib.residual(inner), half_block(size, True))

    ends = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
    return lib.residual(lib.chain(ends[0], level(width, 2), ends[1]))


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
