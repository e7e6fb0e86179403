"""Expressions that a model may hold, a row for each, grouped by what `lengths=` and streams allow.

`x` is (records, 4 channels, steps), with values between -1 and 1. `NAMES` has the other names.
A row that mentions the axis `a` runs along time, where its group applies, and along the channels,
where it must work everywhere.
"""

import numpy as np

from cfund import nn


class Doubler(nn.Module):
    stepwise = True

    def forward(self, x):
        return 2 * x

    def vjp(self, x):
        return 2 * x, lambda dy: (2 * dy, {})


def uniform(*shape):
    return np.random.default_rng(shape).uniform(0.2, 0.9, shape)


def at(axis, item):
    """The index that applies `item` to one axis."""
    return (*[slice(None)] * axis, item)


def written(array, key, value):
    array = array.copy()
    array[key] = value
    return array


def doubled_through(view, array):
    """Write into a view, and return what it is a view of."""
    array = array.copy()
    part = view(array)
    part *= 2
    return array


def ends(axis, before, after):
    """The widths that pad one of three axes."""
    return [(before, after) if i == axis else (0, 0) for i in range(3)]


# What makes each parameter and each layer, in a dtype.
NAMES = {
    "s": lambda dtype: np.array(0.7, dtype),
    "v": lambda dtype: uniform(4).astype(dtype),
    "w": lambda dtype: uniform(4, 1).astype(dtype),
    "m": lambda dtype: uniform(4, 4).astype(dtype) - 0.5,
    "k": lambda dtype: uniform(4, 4, 3).astype(dtype) - 0.5,
    "k2": lambda dtype: uniform(1, 1, 2, 3).astype(dtype) - 0.5,
    "batch_norm": lambda dtype: nn.BatchNorm1d(4, dtype=dtype),
    "gru": lambda dtype: nn.GRU(4, 3, batch_first=True, dtype=dtype),
    "both_ways": lambda dtype: nn.LSTM(4, 3, batch_first=True, bidirectional=True, dtype=dtype),
    "doubler": lambda dtype: Doubler(),
}


def rows(text):
    """Rows are separated by line ends and by semicolons."""
    return [row.strip() for row in text.replace(";", "\n").splitlines() if row.strip()]


UFUNCS = rows("""
    positive; negative; absolute; fabs; square; cbrt; exp; exp2; expm1; log1p; sin; cos; tan; arcsin
    arccos; arctan; sinh; cosh; tanh; arcsinh; arctanh; deg2rad; rad2deg; radians; degrees; sign
    floor; ceil; rint; trunc; real; copy; round; around; nan_to_num; zeros_like; ones_like; sinc
    atleast_1d; atleast_2d; conj
""")
OF_POSITIVES = rows("sqrt; reciprocal; log; log2; log10; arccosh")
OF_TWO = rows("""
    add; subtract; multiply; divide; remainder; fmod; floor_divide; power; hypot; logaddexp
    logaddexp2; arctan2; maximum; minimum; fmax; fmin; copysign; heaviside
""")
ACTIVATIONS = rows("""
    relu; relu6; leaky_relu; elu; sigmoid; tanh; silu; gelu; hardswish; hardsigmoid; hardtanh
    softplus; logsigmoid; mish
""")
REDUCTIONS = rows("sum; mean; prod; max; min; var; std; argmax; argmin")

EVERYWHERE = [
    *(f"np.{name}(x)" for name in UFUNCS),
    *(f"np.{name}(x * w + 2) * w" for name in OF_POSITIVES),
    *(f"np.{name}(x + 1.01, w) + np.{name}(w, x + 1.01)" for name in OF_TWO),
    *(f"F.{name}(8 * x * w)" for name in ACTIVATIONS),
    *rows("""
    x + 1; 1 - x; -x; +x; abs(x); x / 2; 2 / x; x**2; x**-1; 2**x; abs(x) ** 0.5; x % 0.3; x // 0.3
    x * s; s / x; x / x[:, :1]; x * np.float32(2); x * True; x * np.arange(4, dtype="f")[:, None]
    x > 0; x * (x <= w); x * ((x > 0) & (x < w) | ~(x >= -w)); x * ((x == 0) ^ (x != w))
    x * np.isfinite(x); x * np.logical_and(x > 0, x < w); x * np.isclose(x, w, atol=0.3)
    np.float_power(x + 2, w).astype(x.dtype); np.multiply(x, w, dtype=x.dtype); divmod(x, w)[1]
    special.expit(x); special.erf(x); special.logit(x / 2 + 0.5)
    np.where(x > 0, x, w); np.where(x > 0, 1, x); np.where(w > 0.5, x, -x); np.round(x, 1)
    np.clip(x, -0.3, 0.4); np.clip(x, -w, w); x.clip(0); x.clip(max=0.2); np.clip(w, x, None)
    np.select([x > w, x < 0], [x * x, w], 3)
    m @ F.softmax(np.where(abs(x) >= abs(x).max(1, keepdims=True) / 2, x, -np.inf), 1)
    m @ F.softmax(np.where(x * x.sum(1, keepdims=True) > 0, x, -np.inf), 1)
    w * np.where(x * x.sum(1, keepdims=True) > 0, x, -np.inf).max(1, keepdims=True)
    m @ np.exp(np.maximum(np.full_like(x, -np.inf), x))
    x.astype(np.float64).astype(x.dtype); np.astype(x, x.dtype); (3 * x).astype(int); x.copy()
    x.real; x.conj(); x.round(1); x.copy(order="C"); x * x.itemsize; x * np.ndim(x)
    x * np.shape(x)[1]; x * np.size(x, 1); x.astype(np.result_type(x, w)); x * np.iscomplexobj(x)
    np.full_like(x, 3) * x; np.full_like(x, s); np.zeros_like(x, dtype=bool); np.ones_like(w) * x
    written(np.empty_like(x), ..., x); x + np.zeros_like(x, shape=(4, 1)); F.detach(x * 0) + x
    written(x, at(1, 0), 0); written(x, at(1, slice(2)), x[:, 2:]); written(x, x < 0, 0)
    written(x, at(1, [0, 0, 2]), x[:, 1:]); written(x, ..., w); written(x, x < 0, s)
    elementwise(leak, x, w)
    doubled_through(lambda y: y[:, 1:3], x); doubled_through(lambda y: y.mT[..., 0], x)
    doubled_through(lambda y: y.reshape(len(y), 2, 2, y.shape[2])[:, 0], x)
    x[:, 0]; x[:, -1]; x[:, None]; x[..., None]; x[:, ::-1]; x[:, [3, 0, 0]]; x[:, v > 0.5]; x[...]
    x[:, np.array([[0, 1], [1, 3]])]; x[at(a, slice(1, None))]; x[at(a, slice(None, None, 2))]
    x[at(a, slice(1, None, 3))]; np.take(x, [1, 1, 2], 1); x.take(2, axis=1); np.fliplr(x)
    np.take_along_axis(x, x.argmax(1, keepdims=True), 1)
    F.nll_loss(x, x.argmin(1), np.arange(4.0), reduction="none")
    F.embedding(x.argmax(1), m); F.one_hot(x.argmax(1), 4); np.sort(x, 1); np.argsort(x, axis=1)
    np.sort(x, axis=1, kind="stable"); np.median(x, 1); np.median(x[:, :3], axis=1, keepdims=True)
    x.transpose(0, 2, 1); x.transpose((0, 2, 1)); np.transpose(x, (0, -1, 1)); x.T.T; x.mT
    x.swapaxes(1, 2); np.moveaxis(x, 1, -1); np.matrix_transpose(x); np.expand_dims(x, (1, -1))
    np.squeeze(x[:, :1], 1); x[:, None].squeeze(axis=1); np.broadcast_arrays(w, x)[0]
    x.reshape(len(x), 2, 2, x.shape[2]); np.reshape(x[:, None], x.shape); x.reshape(len(x), 4, -1)
    np.broadcast_to(x[:, :1], x.shape); np.broadcast_to(w, x.shape) * x
    m @ x; x.mT @ m; x.mT @ v; v @ x; np.matmul(m, x); np.linalg.matmul(m, x); np.dot(x.mT, m)
    x.mT.dot(v); np.dot(s, x); np.inner(x.mT, m); np.vecdot(x.mT, v)
    np.linalg.vecdot(x, x * w, axis=1); np.tensordot(x, m, (1, 0)); np.tensordot(x.mT, m, 1)
    np.einsum("nct,dc->ndt", x, m); np.einsum("nct,nct->nt", x, x); np.einsum("...ct,c", x, v)
    np.einsum("nct,ndt,cd->nt", x, x, m, optimize=True); np.einsum("nct,cc->nct", x, m)
    np.einsum("nct->ntc", x); x.mT[..., None] @ x.mT[..., None, :]
    np.outer(v, v) @ x; np.vdot(m, m) * x; np.trace(m) * x; np.diag(v) @ x; np.diag(m, 1).sum() * x
    np.tril(m) @ x; np.triu(m, 1) @ x; m.diagonal() @ x; m.ravel()[:4] @ x; m.flatten()[4:8] @ x
    np.ravel(w) @ x; np.flipud(m) @ x; np.vstack([v, m]) @ x; np.column_stack([v, m]).T @ x
    np.vsplit(m, 2)[1] @ x; np.roll(m, 1) @ x; np.flip(m) @ x; np.cumsum(m)[-4:] @ x
    np.rot90(m) @ x; np.rot90(m, -2) @ x; np.dstack([m, m])[..., 1] @ x; np.repeat(m, 2)[:4] @ x
    m[np.nonzero(m * (m > 0))].sum() * x; m[np.where(m > 0)].sum() * x; m[m > 0].sum() * x
    np.count_nonzero(m > 0, axis=1).astype("f") @ x; x * np.allclose(m, m) * np.array_equal(m, m)
    v[np.searchsorted([0.5], v)] @ x; v[np.digitize(v, [0.5])] @ x; m.flatten()[m.argmax()] * x
    np.linalg.norm(m) * x; np.linalg.norm(m, "fro") * x; sum(m) @ x; np.average(x, 1, v)
    np.concatenate([x, x * x], 1); np.concatenate((x, x), axis=-2, dtype=x.dtype); np.hstack([x, x])
    np.stack([x, -x], 1); np.stack([x, x * w], axis=-1); np.append(x, x, 1); np.split(x, 2, 1)[1]
    np.split(x, [1, 3], axis=1)[1]; np.array_split(x, 3, 1)[1]; np.hsplit(x, 2)[0]
    np.unstack(x, axis=1)[2]; np.tile(x, (2, 1)); np.repeat(x, 3, a); x.repeat([1, 0, 2, 1], axis=1)
    np.pad(x, ends(a, 2, 0)); np.pad(x, ends(a, 2, 0), constant_values=3)
    np.pad(x, ends(a, 3, 0), "edge"); np.pad(x, ends(a, 1, 2))[at(a, slice(-2))]
    np.cumsum(x, a); x.cumsum(axis=a); np.diff(x, axis=a); np.diff(x, 2, a)
    np.diff(x, axis=a, prepend=np.float32(0))
    np.concatenate([np.ones((len(x), 4, 2), x.dtype) * w, x], 2)
    cfund.conv(x, k); cfund.conv(x, k, v, padding="causal", dilation=2); cfund.conv(x, k, stride=2)
    cfund.conv(x, k[:, :1], groups=4, padding="causal"); cfund.conv(x, k, padding=2)[..., :-2]
    cfund.conv(x, k, padding="causal", padding_mode="replicate"); F.conv1d(F.pad(x, (2, 0)), k, v)
    cfund.conv_transpose(x, k, v, stride=2)[..., :-1]; cfund.conv_transpose(x, k, stride=3)
    F.conv2d(F.pad(x[:, None], (2, 0, 1, 0)), k2); F.conv2d(x.mT[:, None], k2)
    F.max_pool1d(x, 2); F.avg_pool1d(x, 3, 2); F.max_pool1d(x.mT, 2); F.max_pool2d(x[:, None], 2)
    F.interpolate(x, scale_factor=2); F.interpolate(x.mT, 7, mode="linear"); F.pad(x, (-1, 0))
    F.linear(x.mT, m, v); F.layer_norm(x.mT, 4, v, v); F.rms_norm(x.mT, 4, v); F.prelu(x, v)
    F.prelu(x, s); F.glu(x, 1); F.softplus(x, 2, 1); F.dropout(x, training=False)
    F.randn_like(x) * 0 + x; F.cosine_similarity(x, x * w); F.pixel_shuffle(x[:, :, None], 2)
    F.pixel_unshuffle(F.pixel_shuffle(x[:, :, None], 2), 2)
    F.mse_loss(x, x * w, reduction="none"); F.huber_loss(x, x * w, "none", 0.2)
    F.l1_loss(x, x * w, reduction="none"); F.cross_entropy(x * w, x.argmin(1), reduction="none")
    F.cross_entropy(x, F.softmax(x * w, 1), reduction="none", label_smoothing=0.1)
    F.nll_loss(x * w, x.argmin(1), reduction="none"); F.kl_div(x, abs(x * w), reduction="none")
    F.binary_cross_entropy(F.sigmoid(x), abs(x * w), reduction="none")
    F.binary_cross_entropy_with_logits(x, abs(x * w), reduction="none")
    F.gaussian_nll_loss(x, x * w, x * x + w, reduction="none")
    batch_norm(x); gru(x.mT)[0]; doubler(x); nn.add(x, x * w, nn.ReLU())
    """),
]

# These look ahead in time, so a stream refuses them.
NOT_IN_CHUNKS = [
    *(f"np.{name}(x, a)" for name in REDUCTIONS),
    *(f"x.{name}(axis=a, keepdims=True)" for name in REDUCTIONS),
    *rows("""
    np.amax(x, a); np.amin(x, a); np.ptp(x, a); (x > 0.5).any(a); np.all(x > -0.5, axis=a)
    x.sum((1, 2)); x.mean(axis=(-1, 1)); x.max((1, 2)); np.sum(x, a, x.dtype); (x > 0).sum(a)
    (x > 0).mean(a, x.dtype); x.var(a, ddof=1); np.std(x, a, correction=1); np.average(x, a)
    np.average(x, a, weights=x + 2); np.sum(x, a, where=x > 0); x.mean(a, where=x > -0.99)
    np.max(x, a, initial=0.5); x.min(a, initial=0.5, where=x > 0); np.sum(x, a, out=None)
    np.count_nonzero(x > 0, a)
    np.nansum(np.where(x > 0.9, np.nan, x), a); np.nanmean(np.where(x > 0.9, np.nan, x), a)
    np.linalg.norm(x, axis=a); np.linalg.norm(x, 1, a); np.linalg.norm(x, np.inf, a, True)
    np.linalg.norm(x, -np.inf, a); np.linalg.norm(x, 0, a); np.linalg.vector_norm(x, axis=a, ord=3)
    np.linalg.norm(x, axis=(1, 2)); x - x.mean(a, keepdims=True); x / x.std(a, keepdims=True)
    F.softmax(x, a); F.log_softmax(x, a); F.logsumexp(x, a); F.normalize(x, dim=a)
    (F.softmax(v @ x, 1)[:, None] * x).sum(2); x @ x.mT; np.einsum("nct,ndt->ncd", x, x * w)
    x @ F.softmax(v @ x, 1)[..., None]; np.einsum("nct->nc", x)
    x[at(a, 0)]; x[at(a, -1)]; x[at(a, x.shape[a] - 1)]; x[at(a, x.shape[a] // 2)]; x[at(a, -2)]
    x[at(a, slice(3))]; x[at(a, slice(-3, None))]; x[at(a, slice(-1))][at(a, slice(None, None, -1))]
    x[at(a, [0, 2, 1])]; x - x[at(a, slice(1))]; x - x[at(a, slice(-1, None))]; np.flip(x, a)
    np.flip(x, (1, 2)); np.roll(x, 2, a); np.roll(x, (1, -1), (1, 2)); np.concatenate([x, -x], a)
    np.tile(x, 2); np.pad(x, ends(a, 1, 2)); np.pad(x, ends(a, 1, 2), constant_values=(3, 4))
    np.pad(x, ends(a, 1, 2), "edge"); np.pad(x, ends(a, 2, 1), mode="reflect")
    np.pad(x, ends(a, 2, 1), "symmetric"); np.pad(x, ends(a, 2, 0), "wrap")
    np.diff(x, axis=a, append=np.float32(1)); np.array_split(x, 2, a)[0]; np.array_split(x, 2, a)[1]
    np.flip(np.cumsum(np.flip(x, a), a), a)
    np.take_along_axis(x, x.argmax(a, keepdims=True), a)
    cfund.conv(x, k, v, padding="same"); cfund.conv(x, k, padding="same", stride=2)
    cfund.conv(x, k, padding=1, padding_mode="reflect"); cfund.conv_transpose(x, k, v, stride=2)
    cfund.conv(x, k, padding=1, padding_mode="circular"); F.conv_transpose1d(x, k, v, 2, 1, 1)
    F.max_pool1d(x, 3, 2, 1); F.avg_pool1d(x, 2, ceil_mode=True); F.adaptive_avg_pool1d(x, 1)
    F.adaptive_max_pool1d(x, 3); F.interpolate(x, scale_factor=2, mode="linear")
    F.interpolate(x, 5); F.interpolate(x, scale_factor=1.5); F.group_norm(x, 2, v, v)
    F.max_pool1d(x, x.shape[2]); F.avg_pool2d(x[:, None], x.shape[1:])
    F.instance_norm(x, weight=v, bias=v); both_ways(x.mT)[0]; F.pad(x, (1, 2), "circular")
    """),
]

# With `lengths=`, these give one number for the steps of all records.
OVER_ALL_RECORDS = rows("""
    x.sum(); np.mean(x * w); x.max(); x.var(); x.std(ddof=1); np.linalg.norm(x); x.mean((0, 2))
    x.var((0, 2)); F.mse_loss(x, x * w); F.l1_loss(x, x * w); F.cross_entropy(x * w, x.argmin(1))
    F.nll_loss(x * w, x.argmin(1)); F.huber_loss(x, x * w); F.gaussian_nll_loss(x, x * w, x * x + w)
""")

# These would depend on the padding too.
ONLY_WHOLE = rows("""
    x.reshape(len(x), -1); x.ravel(); x.argmax(); x / x.shape[2]; x * np.sqrt(x.shape[2], dtype="f")
    np.sort(x, a); np.argsort(x, a); np.take_along_axis(x, np.full((1, 1, 1), -1), a)
    x.mT @ x; x[x > 0]; written(x, at(a, 1), 0); x.cumsum()
    np.roll(x, x.shape[2] // 2, 2); F.avg_pool1d(x, x.shape[2] // 2)
    F.interpolate(x[..., ::2], x.shape[2:]); F.adaptive_avg_pool1d(x, x.shape[2] - 1)
    np.median(x, a); F.glu(x[..., :2])
    F.ctc_loss(x.transpose(2, 0, 1), [[1, 2]] * 4, [3, 5, 2, 4], [2, 1, 2, 0], reduction="none")
""")

# Each of these raises, and the message holds the text beside it.
UNSUPPORTED = {
    "np.asarray(x)": "np.stack",
    "np.array([x, x])": "np.stack",
    "float(x.sum())": "detach",
    "x.sum().item()": "detach",
    "np.convolve(x[0, 0], v)": "cfund.conv",
    "np.fft.rfft(x)": "sines and cosines",
    "np.percentile(x, 30)": "np.sort",
    "np.cumprod(x, 1)": "np.cumsum",
    "np.linalg.inv(m)": "own vjp",
    "np.linalg.norm(m, 2)": "vector_norm",
    "np.pad(x, 1, 'mean')": "'edge'",
    "np.pad(x, 1, 'reflect', reflect_type='odd')": "without reflect_type=",
    "np.add.reduce(x)": "np.sum",
    "np.maximum.accumulate(x)": "np.cumsum",
    "np.add(x, x, where=x > 0)": "without where=",
    "np.take(x, [9], 1, mode='clip')": "without mode=",
    "np.concatenate([x, x], out=np.empty((8, 4, 11)))": "without out=",
    "np.nanmax(x)": "np.max",
    "x.sort()": "np.sort",
    "x.view(4, -1)": "reshape",
    "x.permute(0, 2, 1)": "transpose",
    "x.unsqueeze(0)": "np.expand_dims",
    "x.sum(dim=1)": "axis=",
    "x.mean(1, keepdim=True)": "keepdims=",
    "x.astype(complex)": "floats",
    "x * 1j": "own vjp",
    "special.gamma(x)": "own vjp",
}
