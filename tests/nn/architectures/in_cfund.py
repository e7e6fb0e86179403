"""Well-known models and losses, line for line as they are written in `in_torch`."""

import numpy as np

from cfund import nn
from cfund.nn import functional as F
from cfund.nn.utils import weight_norm

EPS = 1e-8


# ---- U-Net (Ronneberger, Fischer and Brox, 2015) ----


def double_conv(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class Up(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        self.conv = double_conv(inputs, outputs)

    def forward(self, x, skip):
        x = self.up(x)
        dy, dx = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
        x = F.pad(x, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])
        return self.conv(np.concatenate([skip, x], axis=1))


class UNet(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.first = double_conv(1, width)
        self.downs = [
            nn.Sequential(nn.MaxPool2d(2), double_conv(n * width, 2 * n * width)) for n in (1, 2)
        ]
        self.ups = [Up(3 * n * width, n * width) for n in (2, 1)]
        self.last = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        x, skips = self.first(x), []
        for down in self.downs:
            skips.append(x)
            x = down(x)
        for up in self.ups:
            x = up(x, skips.pop())
        return self.last(x)


def dice_loss(logits, labels):
    chances = F.softmax(logits, dim=1)
    truth = F.one_hot(labels, logits.shape[1]).transpose(0, 3, 1, 2).astype(logits.dtype)
    overlap = (chances * truth).sum(axis=(2, 3))
    dice = (2 * overlap + 1) / (chances.sum(axis=(2, 3)) + truth.sum(axis=(2, 3)) + 1)
    return 1 - dice.mean() + F.cross_entropy(logits, labels)


# ---- CRNN (Shi, Bai and Yao, 2015) ----


class CRNN(nn.Module):
    def __init__(self, height, width, classes):
        super().__init__()
        self.cnn = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2, 2),
            nn.Conv2d(width, 2 * width, 3, padding=1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.MaxPool2d((2, 2), (2, 1), (0, 1)),
        )
        self.rnn = nn.LSTM(2 * width * (height // 4), 2 * width, num_layers=2, bidirectional=True)
        self.out = nn.Linear(4 * width, classes)

    def forward(self, x):
        x = self.cnn(x)
        batch, channels, height, steps = x.shape
        x, _ = self.rnn(x.reshape(batch, channels * height, steps).transpose(2, 0, 1))
        return F.log_softmax(self.out(x), dim=2).swapaxes(0, 1)


def ctc_loss(log_chances, target):
    labels, label_lengths = target
    batch, steps, _ = log_chances.shape
    return F.ctc_loss(log_chances.swapaxes(0, 1), labels, np.full(batch, steps), label_lengths)


# ---- TCN (Bai, Kolter and Koltun, 2018) ----


class Chomp(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x[:, :, : -self.size].copy()


class TemporalBlock(nn.Module):
    def __init__(self, inputs, outputs, kernel, dilation):
        super().__init__()
        padding = (kernel - 1) * dilation
        options = {"padding": padding, "dilation": dilation}
        self.conv1 = weight_norm(nn.Conv1d(inputs, outputs, kernel, **options))
        self.conv2 = weight_norm(nn.Conv1d(outputs, outputs, kernel, **options))
        self.net = nn.Sequential(
            self.conv1, Chomp(padding), nn.ReLU(), self.conv2, Chomp(padding), nn.ReLU()
        )
        self.downsample = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x):
        residual = x if self.downsample is None else self.downsample(x)
        return F.relu(self.net(x) + residual)


class TCN(nn.Module):
    def __init__(self, inputs, width, levels):
        super().__init__()
        blocks = [TemporalBlock(width if i else inputs, width, 3, 2**i) for i in range(levels)]
        self.network = nn.Sequential(*blocks)
        self.linear = nn.Linear(width, 1)

    def forward(self, x):
        return self.linear(self.network(x).swapaxes(1, 2))


mse_loss = F.mse_loss


# ---- Conv-TasNet (Luo and Mesgarani, 2019) ----


class TasNorm(nn.Module):
    """Over channels and time (global layer norm), or if causal over channels alone."""

    def __init__(self, channels, causal):
        super().__init__()
        self.axes = (1,) if causal else (1, 2)
        self.gamma = np.ones((1, channels, 1), np.float32)
        self.beta = np.zeros((1, channels, 1), np.float32)

    def forward(self, x):
        mean = x.mean(axis=self.axes, keepdims=True)
        variance = ((x - mean) ** 2).mean(axis=self.axes, keepdims=True)
        return self.gamma * (x - mean) / (variance + EPS) ** 0.5 + self.beta


class TasBlock(nn.Module):
    def __init__(self, width, dilation, causal):
        super().__init__()
        hidden, padding = 2 * width, 2 * dilation if causal else dilation
        self.net = nn.Sequential(
            nn.Conv1d(width, hidden, 1),
            nn.PReLU(),
            TasNorm(hidden, causal),
            nn.Conv1d(hidden, hidden, 3, padding=padding, dilation=dilation, groups=hidden),
            Chomp(padding) if causal else nn.Identity(),
            nn.PReLU(),
            TasNorm(hidden, causal),
        )
        self.residual = nn.Conv1d(hidden, width, 1)
        self.skip = nn.Conv1d(hidden, width, 1)

    def forward(self, x):
        h = self.net(x)
        return x + self.residual(h), self.skip(h)


class ConvTasNet(nn.Module):
    def __init__(self, filters, width, levels, window, causal=False):
        super().__init__()
        self.filters, self.sources = filters, 2
        self.encoder = nn.Conv1d(1, filters, window, stride=window // 2, bias=False)
        self.bottleneck = nn.Sequential(TasNorm(filters, causal), nn.Conv1d(filters, width, 1))
        self.blocks = [TasBlock(width, 2**i, causal) for i in range(levels)]
        self.masks = nn.Sequential(nn.PReLU(), nn.Conv1d(width, self.sources * filters, 1))
        self.decoder = nn.ConvTranspose1d(filters, 1, window, stride=window // 2, bias=False)
        self.chomp = Chomp(window // 2) if causal else nn.Identity()

    def forward(self, mixture):
        batch = mixture.shape[0]
        encoded = F.relu(self.encoder(mixture[:, None]))
        x, skips = self.bottleneck(encoded), 0.0
        for block in self.blocks:
            x, skip = block(x)
            skips = skips + skip
        masks = F.sigmoid(self.masks(skips)).reshape(batch, self.sources, self.filters, -1)
        masked = masks * encoded[:, None]
        sources = [self.decoder(masked[:, i]) for i in range(self.sources)]
        return self.chomp(np.concatenate(sources, axis=1))


def si_snr(estimate, source):
    estimate = estimate - estimate.mean(axis=-1, keepdims=True)
    source = source - source.mean(axis=-1, keepdims=True)
    energy = np.sum(source**2, axis=-1, keepdims=True) + EPS
    signal = np.sum(estimate * source, axis=-1, keepdims=True) * source / energy
    ratio = np.sum(signal**2, axis=-1) / (np.sum((estimate - signal) ** 2, axis=-1) + EPS)
    return 10 * np.log10(ratio + EPS)


def si_snr_loss(estimates, sources):
    """For whichever order of the two sources fits better."""
    orders = [si_snr(estimates[:, order], sources).mean(axis=1) for order in ([0, 1], [1, 0])]
    return -np.stack(orders).max(axis=0).mean()


# ---- A GRU with attention pooling ----


class AttentionGRU(nn.Module):
    """It knows nothing of padding, which ``lengths=`` keeps out."""

    def __init__(self, inputs, hidden, classes):
        super().__init__()
        self.gru = nn.GRU(inputs, hidden, batch_first=True, bidirectional=True)
        self.score = nn.Sequential(
            nn.Linear(2 * hidden, hidden), nn.Tanh(), nn.Linear(hidden, 1, bias=False)
        )
        self.out = nn.Linear(2 * hidden, classes)

    def forward(self, x):
        h, _ = self.gru(x)
        weights = F.softmax(self.score(h), dim=1)
        return self.out((weights * h).sum(axis=1))


class MaskedAttentionGRU(AttentionGRU):
    def forward(self, x, lengths):
        h, _ = self.gru(x, lengths=lengths)
        is_padding = np.arange(x.shape[1])[None] >= lengths[:, None]
        scores = np.where(is_padding, -np.inf, self.score(h).squeeze(-1))
        weights = F.softmax(scores, dim=1)
        return self.out((weights[:, None] @ h).squeeze(1))


cross_entropy = F.cross_entropy


# ---- VAE (Kingma and Welling, 2013) ----


class VAE(nn.Module):
    def __init__(self, inputs, hidden, latent):
        super().__init__()
        self.encode = nn.Sequential(
            nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent)
        )
        self.decode = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, inputs))

    def forward(self, x, training=False):
        mean, log_var = np.split(self.encode(x), 2, -1)
        z = mean + np.exp(log_var / 2) * F.randn_like(mean) if training else mean
        return self.decode(z), mean, log_var


def elbo(output, target):
    y, mean, log_var = output
    return F.mse_loss(y, target) - np.mean(1 + log_var - mean**2 - np.exp(log_var)) / 2


# ---- Layer-norm LSTM (Ba, Kiros and Hinton, 2016) ----


class LayerNormLSTMCell(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        rng = np.random.default_rng()
        self.weight_ih = rng.standard_normal((4 * hidden, inputs), np.float32)
        self.weight_hh = rng.standard_normal((4 * hidden, hidden), np.float32)
        self.norm_i, self.norm_h = nn.LayerNorm(4 * hidden), nn.LayerNorm(4 * hidden)
        self.norm_c = nn.LayerNorm(hidden)

    def forward(self, x, state):
        h, c = state
        gates = self.norm_i(x @ self.weight_ih.T) + self.norm_h(h @ self.weight_hh.T)
        i, f, g, o = np.split(gates, 4, axis=1)
        c = self.norm_c(F.sigmoid(f) * c + F.sigmoid(i) * np.tanh(g))
        return F.sigmoid(o) * np.tanh(c), c


class LayerNormLSTM(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden = hidden
        self.cell = LayerNormLSTMCell(inputs, hidden)
        self.out = nn.Linear(hidden, 1)

    def forward(self, x):
        h = c = np.zeros((x.shape[0], self.hidden), x.dtype)
        outputs = []
        for t in range(x.shape[1]):
            h, c = self.cell(x[:, t], (h, c))
            outputs.append(h)
        return self.out(np.stack(outputs, axis=1))
