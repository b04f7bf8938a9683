"""Attention over the purchase histories of The Complete Journey, which is read from the folder that
`BEVEL_DATA` names. A batch is some households at random, each with at most its last so many
purchases. torch gets it padded to its longest history, with a causal flag or a mask of the padding,
and its time leaves out that padding.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import scaled_dot_product_attention

import bevel
from bench import machine
from bench.examples import data_path
from bench.harness import Prepared, Values, relative_error
from bench.plan import Dice, Family, Plan
from bench.tables import Row, Table, figure
from bevel import jagged

ATTENTION = Table(
    "Jagged attention, forward and backward",
    peers=["torch"],
    unit="ms",
    columns=[figure("real", "Real tokens", "{:.0%}".format)],
)


@dataclass(frozen=True)
class Case:
    samples: int
    longest: int
    heads: int
    size: int
    causal: bool

    def __str__(self) -> str:
        shape = f"{self.samples} histories of up to {self.longest}, {self.heads} x {self.size}"
        return shape + ", causal" * self.causal

    def lengths(self) -> Values:
        bought = pd.read_csv(data_path("completejourney") / "transactions_sample.csv.gz")
        counts = bought.groupby("household_id").size().to_numpy()
        chosen: Values = np.random.default_rng(0).choice(counts, self.samples)
        return chosen.clip(max=self.longest)


def _step(side: str, case: Case, threads: int) -> Prepared:
    machine.limit_torch(threads)
    bevel.set_num_threads(threads)
    torch.set_grad_enabled(True)
    torch.manual_seed(0)
    lengths = torch.from_numpy(case.lengths())
    offsets, longest = jagged.lengths_to_offsets(lengths), int(lengths.max())
    operands = list(torch.randn(4, int(offsets[-1]), case.heads, case.size))
    attend: Any = partial(jagged.attention, offsets=offsets, causal=case.causal)
    if side == "torch":
        operands = [jagged.to_padded_dense(x, offsets, longest).transpose(1, 2) for x in operands]
        mask = None if case.causal else torch.arange(longest) < lengths[:, None, None, None]
        attend = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=case.causal)
    *inputs, gradient = operands
    inputs = [x.requires_grad_() for x in inputs]

    def rows(gradients: Any) -> Any:
        if side == "torch":
            gradients = [jagged.from_padded_dense(x.transpose(1, 2), offsets) for x in gradients]
        return torch.stack(gradients).numpy()

    return Prepared(lambda: torch.autograd.grad(attend(*inputs), inputs, gradient), rows)


def _draw(dice: Dice) -> Iterator[Case]:
    for causal in [False, True] * 3:
        yield Case(dice.odd(3, 300), dice.odd(10, 300), dice.odd(1, 8), dice.odd(8, 100), causal)


def run(plan: Plan) -> Iterator[Row]:
    shapes = [(128, 50, 1, 64), (128, 200, 2, 32), (32, 1000, 4, 64), (512, 100, 4, 16)]
    listed = [Case(*shape, causal) for shape, causal in itertools.product(shapes, [True, False])]
    contenders = {side: partial(_step, side) for side in ATTENTION.contenders}
    with plan.race(contenders, rounds=7) as race:
        for case in plan.cases(ATTENTION, listed, _draw):
            result, lengths = race.run(case), case.lengths()
            result.compare(ATTENTION.peers, relative_error, 1e-4)
            yield result.row(ATTENTION, case, real=lengths.mean() / lengths.max())


FAMILY = Family("Sequences", __doc__, [ATTENTION], run, ["torch"])
