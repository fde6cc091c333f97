"""The stress suite's cases. Each kernel meets every value of each of its axes, in seeded combinations."""

import contextlib
import itertools
import os
import random
from dataclasses import dataclass, replace
from unittest import mock

import torch

from caches import CACHES, QUANTISED_LATENT, in_pages, latent, over_cache
from dispatchers import changed, forcing, forcing_backward, of
from forms import (
    ABSORBED,
    FORMS,
    LEARNED,
    LONG_WINDOWS,
    NO_SOFTMAX,
    READOUTS,
    VOTED,
    with_jvp,
    with_readout,
    with_relative_shift,
)
from fuseattn.cost.gpus import GPUS
from fuseattn.kernels import devices
from fuseattn.passes import planning
from support import Recording, matmul_precision

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
PLANS = {
    "hopper": of("hopper", lambda config: config.loader == "tma"),
    "sharing": of("hopper", lambda config: config.loader == "tma" and config.keys < config.rows),
    "staged": of("hopper", lambda config: config.staged_stages > 0),
    "gathering": of("hopper", lambda config: config.loader != "tma"),
    "fp8": of("fp8"),
    "blackwell": of("blackwell"),
    "portable": of("portable"),
    "wide": of("wide"),
    "decode": of("decode", lambda config: config.splits == 1 and not config.stream_k),
    "split": of("decode", lambda config: config.splits > 1),
    "shared": of("decode", lambda config: config.stream_k > 0),
    "latent": of("latent"),
}


@dataclass(frozen=True)
class Case:
    forward: str  # a key of `PLANS`
    form: str  # of a mask, of a cache, or of how latent keys are stored
    heads: tuple[int, int, int] = (4, 16, 8)  # the batch, the heads of Q and those of K
    lengths: tuple[int, int] = (1101, 1203)
    sizes: tuple[int, int] = (128, 128)
    dtype: torch.dtype = BF16
    layout: str = "contiguous"
    data: str = "normal"
    rank: int = 0  # which of the forward plans that fit, counted round from the fastest
    backward: str | None = None
    learns: bool = False  # whether the form's own tensors take gradients
    residual: bool = False
    deterministic: bool = False
    carries: bool = False  # whether a backward program carries dQ through all of a head's keys
    pairs: int = 0  # if any, it takes its tiles of keys in pairs, with so many splits of their group
    lazy: bool = False  # whether a Blackwell or portable kernel makes a lazy walk
    tangents: bool = False  # whether the program gives its forward-mode derivative too
    tf32: bool = False  # whether torch's setting allows it
    gpu: str = ""  # one to plan for, with Hopper's matmuls turned off

    def __str__(self):
        words = [self.forward, self.form, "x".join(map(str, self.sizes)), str(self.dtype)[6:], self.layout, self.data]
        words += [f"backward_{self.backward}"] * bool(self.backward) + [self.gpu] * bool(self.gpu)
        flags = ("learns", "residual", "deterministic", "carries", "pairs", "lazy", "tangents", "tf32")
        return "-".join(words + [flag for flag in flags if getattr(self, flag)])

    def build(self, device):
        """The program, and its arguments. Q comes first."""
        (batch, heads, kv_heads), (queries, keys), (size, value_size) = self.heads, self.lengths, self.sizes
        shapes = (batch, heads, queries, size), (batch, kv_heads, keys, size), (batch, kv_heads, keys, value_size)
        q, k, v = (torch.randn(shape, device=device) for shape in shapes)
        DATA[self.data](q, k, v)
        q, k, v = (LAYOUTS[self.layout](x.to(self.dtype)) for x in (q, k, v))
        lengths = torch.randint(min(max(queries, 9), keys), keys + 1, (batch,), device=device)
        if self.forward == "latent":
            program, store = _LATENT[self.form]
            return program, (
                q,
                lengths[:1] if self.form.startswith("equal") else lengths,
                value_size,
                *store(k[:, 0], value_size),
            )
        if self.form == "relative_shift":
            return with_relative_shift, (
                q,
                k,
                v,
                torch.randn(heads, queries + keys - 1, size, device=device).to(q.dtype),
            )
        if self.form in READOUTS:
            return with_readout(self.form), (q, k, v)
        if self.form in CACHES:
            read, stored = CACHES[self.form](k, v)
            return over_cache(read), (q, lengths, *stored)
        program, extras = (FORMS | VOTED | LONG_WINDOWS | LEARNED | ABSORBED | NO_SOFTMAX)[self.form](q, k)
        return with_jvp(program) if self.tangents else program, (q, k, v, *extras)

    def backend(self):
        return Recording(fp8_prefill=self.forward == "fp8", is_for_inductor=self.form == "relative_shift")

    @contextlib.contextmanager
    def planned(self):
        """Makes the operators take this case's kernels, and checks that they did."""
        choices = {"pays_to_absorb": lambda *_: True, "pays_to_keep_residual": lambda *_: self.residual}
        choices["pays_to_read_in_place"] = lambda *_: True
        walk = {"lazy": self.lazy} if self.forward in ("blackwell", "portable") else {}
        pairs = {"pairs_tiles": True, "group_splits": self.pairs, "query_splits": 1} if self.pairs else {}
        with (
            mock.patch.multiple(planning, **choices),
            matmul_precision("high" if self.tf32 else "highest"),
            _standing_in_for(GPUS[self.gpu]) if self.gpu else contextlib.nullcontext(),
            forcing(PLANS[self.forward], self.rank, **walk) as forward,
            forcing_backward(self.backward, self.carries, **pairs) as backward,
        ):
            yield
        assert forward and {plan.family.name for plan in backward} == {self.backward} - {None}
        assert all(plan.config.carries_dq == self.carries for plan in backward)
        assert not self.gpu or self.deterministic or not any(plan.config.dq for plan in backward)


@contextlib.contextmanager
def _standing_in_for(gpu):
    try:
        with mock.patch.dict(os.environ, DISABLE_MMA_V3="1"), changed(gpu_of=lambda _: gpu):
            yield
    finally:
        devices.gpu_of.cache_clear()  # or it would go on taking the H100 for an Ampere


def _with_scores(heights):
    """Adds to every row's scores, through the first feature, a height for each key's place from zero to one."""

    def add(q, k, v):
        q[..., 0] = 4
        k[..., 0] = heights(torch.linspace(0, 1, k.shape[2], device=k.device)) * q.shape[3] ** 0.5 / 4

    return add


def _huge_rows(q, k, v):
    q[:, :, 5::97] *= 400


DATA = {
    "normal": lambda q, k, v: None,
    "sink": _with_scores(lambda place: (place == 0) * 9.0),
    # The kernels take the keys from the last to the first, and a lazy softmax must rescale several times on the way.
    "rising": _with_scores(lambda place: 40 - 80 * place),
    "falling": _with_scores(lambda place: 80 * place - 40),
    "huge": _huge_rows,
}


def _amid_nans(x, margin):
    """Whatever is read from outside the tensor spreads."""
    padded = torch.nn.functional.pad(x, (margin, margin, 3, 200), value=torch.nan)
    return padded[:, :, 3:-200, margin:-margin]


LAYOUTS = {
    "contiguous": lambda x: x,
    "heads_inner": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "amid_nans": lambda x: _amid_nans(x, 16),
    "unaligned": lambda x: _amid_nans(x, 1),
}


def _latent_dots(q, width, kv):
    return torch.einsum("bhid,bjd->bhij", q, kv) / 24, kv[..., :width]


_IN_ONE_PIECE = latent(_latent_dots), lambda kv, _: (kv,)
_LATENT = {
    "equal": _IN_ONE_PIECE,
    "unequal": _IN_ONE_PIECE,
    "finite_mask": (latent(_latent_dots, fill=-3e4), _IN_ONE_PIECE[1]),
    "pages": (
        latent(lambda q, width, pool, table: _latent_dots(q, width, pool[table].flatten(1, 3))),
        lambda kv, _: in_pages((kv[:, None],), 16),
    ),
    **QUANTISED_LATENT,
}
_LATENT |= {f"equal_{form}": _LATENT[form] for form in ("pages", "fp8_pages")}


def _crossed(base, **axes):
    """As many cases as the longest axis has values. The others repeat theirs, in a seeded order."""
    count, chance = max(map(len, axes.values())), random.Random(str(base))
    columns = {name: chance.sample((list(values) * count)[:count], count) for name, values in axes.items()}
    return [replace(base, **{name: column[n] for name, column in columns.items()}) for n in range(count)]


def _alike(*sizes):
    return [(size, size) for size in sizes]


_HALVES, _SIZES = (BF16, F16), [*_alike(64, 128, 256, 80, 32, 96), (192, 128)]
_SCORES, _ALIGNED = ("normal", "sink", "rising", "falling"), ("contiguous", "heads_inner", "amid_nans")
_RAGGED = [(1101, 1203), (1280, 1280), (1153, 1153), (1087, 1345)]
_ROWS_OF_16_BYTES = [(1101, 1296), (1280, 1280)]
_MATRICES = ("bias", "mask_tensor", "boolean_tensor", "float32_bias")
_MASKS = [form for form in FORMS if form not in _MATRICES]
_ANY = {"dtype": _HALVES, "layout": list(LAYOUTS), "data": _SCORES, "lengths": _RAGGED, "rank": (0, 1, 0, 2, 3)}
_FROM_MEMORY = _ANY | {"lengths": _ROWS_OF_16_BYTES, "rank": (0, 1)}
_PAGED = {"lengths": [(1101, 1296)], "dtype": _HALVES, "data": _SCORES, "rank": (0, 1)}
_TRAINING = {"residual": (True, False), "data": (*_SCORES, "huge"), "rank": (0,)}
_STEP = {"layout": list(LAYOUTS), "data": _SCORES, "rank": (0, 1, 2), "sizes": _SIZES[:3]}

GROUPS = {
    "prefill": [
        # No table fits in shared memory beside the widest tiles.
        replace(case, sizes=(128, 128)) if case.form in ("table", "log_buckets") and case.sizes[0] > 128 else case
        for case in _crossed(Case("hopper", ""), form=_MASKS, sizes=_SIZES, **_ANY)
    ],
    "matrices": [
        case
        for size, forms in ((64, _MATRICES), (128, _MATRICES), (256, _MATRICES[:3]))  # or no plan fits
        for case in _crossed(Case("staged", "", sizes=(size, size)), **_FROM_MEMORY, form=forms)
    ],
    "votes": _crossed(
        Case("hopper", ""), form=[*VOTED] * 2, sizes=_alike(64, 128, 256), **_ANY | {"data": ("normal", "sink")}
    ),
    "absorbed": _crossed(
        Case("hopper", ""),
        form=("rotary", "partial_rotary", "gate", "residual_after_the_merge"),
        sizes=_alike(64, 96, 128),
        layout=_ALIGNED,
        data=_SCORES,
    ),
    "gathering": _crossed(
        Case("gathering", ""),
        form=("paged", "pages_of_twelve", "slots", "fp8_per_token", "int8_per_token", "paged_fp8"),
        sizes=_alike(64, 128),
        **_PAGED,
    ),
    "fp8": _crossed(
        Case("fp8", ""),
        form=("causal", "steep_bias", "padded_with_lowest", "documents", "bias", "rotary", "fp8_per_token", "paged"),
        sizes=_alike(64, 128),
        lengths=_ROWS_OF_16_BYTES,
        layout=_ALIGNED,
    ),
    "blackwell": [
        *_crossed(
            Case("blackwell", "", heads=(2, 16, 8)),
            **_ANY,
            form=("causal", "padded_with_lowest", "documents", "softcap", "sink_and_logsumexp", "rotary"),
            sizes=[*_alike(64, 128, 256), (192, 128), (40, 24)],
        ),
        Case("blackwell", "bias", (2, 16, 8), sizes=(64, 64), backward="portable", data="sink"),
    ],
    # Rising scores and huge rows make a lazy walk start again.
    "lazy": [
        case
        for family in ("blackwell", "portable")
        for case in _crossed(
            Case(family, "", heads=(2, 16, 8), lazy=True),
            **_ANY | {"dtype": (BF16,), "data": (*_SCORES, "huge")},
            form=("dense", "causal", "window"),
            sizes=_alike(64, 128, 80),
        )
    ],
    "portable": _crossed(
        Case("portable", "", heads=(2, 16, 8)),
        **_ANY | {"dtype": (*_HALVES, F32)},
        form=("causal", "padded_with_lowest", "documents", "bias", "log_buckets", "rotary_keys"),
        sizes=[*_alike(64, 128, 256), (40, 24)],
    ),
    "float32": [
        *_crossed(
            Case("portable", "", heads=(2, 16, 8), dtype=F32, backward="portable"),
            **_ANY | _TRAINING | {"dtype": (F32,), "residual": (False,), "rank": (0, 1, 2)},
            form=("dense", "causal", "padded_with_lowest", "bias"),
            sizes=[*_alike(64, 128, 32, 256), (72, 32)],
        ),
        Case("portable", "table", (2, 16, 8), sizes=(64, 64), dtype=F32, backward="portable", learns=True),
        Case("split", "window", (3, 16, 4), (3, 9001), dtype=F32, data="sink"),
        Case("shared", "paged", (37, 8, 2), (2, 2064), (64, 64), F32),
    ],
    "decode": _crossed(Case("decode", "", (100, 8, 4), (1, 701)), form=("dense", "alibi", "rotary_keys"), **_STEP),
    "split": _crossed(
        Case("split", "", (3, 16, 4), (3, 9001)), form=("window", "table", "sink_and_logsumexp", "softcap"), **_STEP
    ),
    "shared": _crossed(
        Case("shared", "", (37, 8, 2), (2, 2064)),
        form=("cache_position", "padded_with_lowest", "paged", "fp8_per_token", "paged_fp8"),
        **_STEP | {"layout": _ALIGNED},
    ),
    "latent": [
        *_crossed(Case("latent", "", (150, 128, 1), (1, 1104), (576, 512)), form=list(_LATENT), data=_SCORES),
        *_crossed(Case("latent", "", (5, 40, 1), (2, 9001), (288, 264)), form=("equal", "unequal"), rank=(0, 1)),
        Case("latent", "pages", (5, 40, 1), (2, 9008), (384, 256), F16, "unaligned"),
        Case("latent", "fp8_pages", (5, 40, 1), (2, 9008), (320, 256), F16, rank=1),
    ],
    "backward": _crossed(
        Case("hopper", "", backward="hopper"),
        **_ANY | _TRAINING,
        form=("dense", "causal", "window", "padded_with_lowest", "padded_with_infinity", "documents", "alibi"),
        sizes=_SIZES,
    ),
    "backward of votes": _crossed(
        Case("hopper", "", backward="hopper"),
        form=list(VOTED),
        sizes=_alike(128, 64, 128, 256),
        lengths=_RAGGED[:2],
        data=("normal", "sink"),
    ),
    "deferred tiles": [
        Case("hopper", "documents", (1, 12, 12), (4200, 4200), backward="hopper"),
        Case("hopper", "causal", (1, 12, 6), (4096, 4096), (256, 256), F16),
    ],
    "paired tiles": _crossed(
        Case("hopper", "", backward="hopper"),
        form=("causal", "alibi", "padded_with_lowest", "softcap", "causal"),
        heads=[(4, 16, 8), (5, 24, 4)],
        sizes=_alike(128, 64, 256, 96),
        lengths=_RAGGED,
        pairs=(1, 2),
        data=("normal", "sink", "huge"),
    ),
    "turned routes": _crossed(
        Case("hopper", "", backward="hopper"),
        form=[*LONG_WINDOWS] * 2,
        sizes=_alike(128, 64, 256),
        lengths=[(1280, 1280), (1101, 1296)],
        data=("normal", "sink", "huge"),
    ),
    "packed heads": _crossed(
        Case("sharing", ""),
        heads=[(4, 24, 4), (4, 16, 4), (3, 28, 4), (6, 16, 8)],
        form=("window", "causal", "alibi", "rotary", "weights_dropped", "gate", "window_with_a_bias_for_each_head"),
        sizes=_alike(64, 128, 64),
        lengths=_RAGGED,
        rank=(0, 1, 2),
    ),
    "backward of unequal heads": _crossed(
        Case("hopper", "", (2, 16, 8), backward="hopper"), form=("causal", "dense"), sizes=[(88, 24), (56, 72)]
    ),
    "backward of other weights": _crossed(
        Case("hopper", "", backward="hopper"),
        form=("softcap", "weights_dropped", "sink_and_logsumexp", "documents"),
        sizes=_alike(256, 64, 128, 256),
        residual=(True, False),
        data=_SCORES,
    ),
    "backward of matrices": _crossed(
        Case("staged", "", backward="hopper"),
        form=_MATRICES,
        sizes=_alike(64, 128),
        lengths=_ROWS_OF_16_BYTES,
        deterministic=(False, True),
        data=_SCORES,
    ),
    "backward of few keys": [
        replace(case, lengths=(queries, keys), sizes=(size, size))
        for case, (queries, keys, size) in zip(
            _crossed(
                Case("hopper", "", (24, 16, 8), backward="hopper", deterministic=True),
                form=("dense", "padded_with_lowest", "dense", "alibi", "dense"),
                layout=_ALIGNED,
                dtype=_HALVES,
                data=("normal", "sink"),
            ),
            [(1301, 77, 40), (600, 128, 64), (256, 100, 72), (128, 128, 128), (333, 90, 96)],
            strict=True,
        )
    ],
    "backward of mostly empty tiles": [
        Case("portable", form, heads, lengths, (size, size), dtype, layout, data, backward="hopper")
        for form, heads, lengths, size, dtype, layout, data in [
            ("dense", (20, 16, 8), (1, 2100), 128, BF16, "heads_inner", "sink"),
            ("causal", (2, 8, 8), (5, 9001), 64, F16, "amid_nans", "normal"),
            ("padded_with_lowest", (12, 16, 4), (31, 700), 256, BF16, "amid_nans", "huge"),
            ("bias", (12, 16, 16), (17, 1040), 96, F16, "contiguous", "normal"),
            ("dense", (12, 16, 8), (1301, 3), 64, BF16, "amid_nans", "normal"),
            ("weights_dropped", (12, 16, 8), (600, 33), 160, BF16, "heads_inner", "sink"),
            ("padded_with_lowest", (12, 16, 16), (700, 64), 40, F16, "heads_inner", "normal"),
            ("causal", (60, 16, 8), (49, 49), 128, BF16, "amid_nans", "huge"),
            ("alibi", (60, 16, 16), (20, 40), 72, BF16, "contiguous", "rising"),
        ]
    ],
    "backward of short heads": _crossed(
        Case("hopper", "", (25, 16, 16), backward="hopper", carries=True),
        form=("dense", "padded_with_lowest", "causal", "bias", "weights_dropped"),
        heads=[(25, 16, 16), (3, 16, 2), (40, 8, 8)],
        lengths=[(197, 197), (256, 256), (250, 400), (130, 528)],
        sizes=_alike(64, 72, 128),
        layout=_ALIGNED,
        dtype=_HALVES,
        data=("normal", "sink", "huge"),
    ),
    "no softmax": [
        *(
            Case("hopper", form, lengths=lengths, sizes=(size, size), backward="hopper", learns=True)
            for form, size, lengths in zip(NO_SOFTMAX, (64, 128, 128, 256), _RAGGED, strict=True)
        ),
        Case("split", "normalised_squares", (3, 16, 4), (3, 9001)),
        Case("portable", "padded_silu", (2, 16, 8), sizes=(64, 64), dtype=F32, backward="portable"),
    ],
    "readouts": [
        Case("hopper", "key_mass", data="sink", layout="heads_inner"),
        Case("hopper", "entropy", sizes=(64, 64), dtype=F16),
        Case("hopper", "weights", (2, 8, 4), layout="amid_nans", data="rising"),
    ],
    "wide": [
        Case("split", "window", (3, 16, 2), (1, 9001), (512, 512), data="sink"),
        Case("shared", "paged", (37, 8, 2), (1, 2064), (1024, 1024)),
        Case("wide", "weights", (2, 4, 2), sizes=(512, 512)),
        *_crossed(
            Case("wide", "", (2, 8, 4), sizes=(512, 512)),
            form=("dense", "causal", "padded_with_lowest", "documents"),
            data=_SCORES,
            rank=(0, 1),
        ),
        Case("wide", "causal", (1, 16, 1), (4100, 4100), (512, 512), backward="wide"),  # several launches for a head
        Case("wide", "window", (1, 4, 2), sizes=(320, 264), dtype=F32, backward="wide"),
        *_crossed(
            Case("wide", "", (2, 8, 4), backward="wide", learns=True),
            **_ANY | _TRAINING | {"rank": (0, 1)},
            form=("dense", "padded_with_lowest", "documents", "bias", "weights_dropped"),
            sizes=[*_alike(512, 1024, 384), (576, 64)],
        ),
    ],
    "wide float32": [
        *_crossed(
            Case("wide", "", (2, 8, 4), dtype=F32, backward="wide", learns=True),
            form=("dense", "causal", "padded_with_lowest", "documents", "bias", "weights_dropped"),
            sizes=[*_alike(256, 160, 512), (192, 128)],
            layout=list(LAYOUTS),
            data=(*_SCORES, "huge"),
            lengths=_RAGGED,
            tf32=(False, True),
        ),
        # Other kernels must find the wide ones' scores.
        Case("split", "window", (3, 16, 4), (20, 9001), (256, 256), F32, data="huge", backward="wide"),
        Case("wide", "causal", (2, 8, 4), sizes=(160, 160), dtype=F32, data="huge", tangents=True),
        Case("wide", "weights", (2, 4, 2), sizes=(256, 256), dtype=F32, data="huge"),
        Case("wide", "dense", (16, 8, 4), (1, 2100), (256, 256), F32, "heads_inner"),
    ],
    "relative shift": _crossed(
        Case("staged", "relative_shift", (2, 8, 8)),
        sizes=_alike(64, 80),
        dtype=_HALVES,
        lengths=_RAGGED[:2],
        layout=_ALIGNED[1:],
    ),
    "tangents": _crossed(
        Case("hopper", "", (2, 16, 8), tangents=True),
        form=("dense", "causal", "documents"),
        sizes=_alike(64, 128, 80),
        data=("normal", "sink"),
    ),
    "deterministic": _crossed(
        Case("hopper", "", backward="hopper", deterministic=True), form=("causal", "dense"), sizes=_alike(64, 256)
    ),
    "learned": _crossed(
        Case("hopper", "", backward="hopper", learns=True),
        form=("table", "bias", "scale_for_each_head", "forgetting"),
        sizes=_alike(64, 128),
        data=("normal", "sink"),
    ),
    "portable backward": _crossed(
        Case("portable", "", heads=(2, 16, 8), backward="portable"),
        **_ANY | _TRAINING | {"dtype": (*_HALVES, F32)},
        form=("causal", "padded_with_lowest", "documents", "bias"),
        sizes=[*_alike(64, 128), (40, 24)],
    ),
    "backward on Ampere and Ada": [
        *_crossed(
            Case("portable", "", heads=(2, 16, 8), backward="portable"),
            **_ANY | _TRAINING,
            form=("dense", "causal", "window", "padded_with_lowest", "documents", "softcap"),
            sizes=[*_alike(64, 128, 128, 80), (40, 24)],
            gpu=("A100", "A100", "L4"),
        ),
        Case("portable", "causal", (2, 16, 8), backward="portable", deterministic=True, gpu="A100"),
    ],
}
# The slowest to compile come first, so that parallel workers end together.
CASES = sorted(itertools.chain(*GROUPS.values()), key=lambda case: not case.backward)
