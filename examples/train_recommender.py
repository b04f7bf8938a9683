"""Train a small DLRM on a table of who bought what, export it, and score it from C.

python examples/train_recommender.py purchases.csv --user household_id --item product_id

One purchase of each user is held out. The AUC is the chance that such a purchase scores above a
pair of a user and a random item.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import interactions
import numpy as np
import pandas as pd
import torch
from interactions import Ids
from numpy.typing import NDArray
from torch import Tensor, nn

import bevel
import bevel.torch
from bevel.embedding import RowwiseAdagrad, Table
from bevel.jagged import KeyedJagged

DIM, HIDDEN, BATCH = 16, 64, 1024
HISTORY = 20  # the most purchases that describe a user
TRAINING_DECOYS, TEST_DECOYS = 2, 20  # random items for each purchase
FEATURES = {"user": "users", "item": "items", "history": "items"}
MODES = {"history": "mean"}


class Samples(NamedTuple):
    dense: NDArray[np.float32]
    batch: KeyedJagged
    labels: NDArray[np.float32]


class Purchases:
    """Users and items as rows of their tables, with the purchases to train on sorted by user."""

    def __init__(self, found: interactions.Interactions, random: np.random.Generator) -> None:
        self.random = random
        self.raw_users, users = np.unique(found.users, return_inverse=True)
        self.raw_items, items = np.unique(found.items, return_inverse=True)
        order = np.lexsort((items, users))  # so that the table's order does not matter
        order = order[np.lexsort((random.random(len(order)), users[order]))]
        users, items, counts = users[order], items[order], np.bincount(users)
        held = (np.cumsum(counts) - 1)[counts > 1]
        self.held_users, self.held_items = users[held], items[held]
        self.users, self.items = np.delete(users, held), np.delete(items, held)
        self.user_counts = np.bincount(self.users, minlength=len(self.raw_users))
        self.user_starts = np.cumsum(self.user_counts) - self.user_counts

    def _samples(self, users: Ids, items: Ids, own: Ids | None, decoys: int) -> Samples:
        """Each purchase, and its user with random items. A purchase that is trained on lies at
        ``own``, and is kept out of its features, as a held-out one is."""
        trains, bought = own is not None, items
        after = np.tile(
            own + 1 - self.user_starts[users] if own is not None else 0 * users, 1 + decoys
        )
        users = np.tile(users, 1 + decoys)
        items = np.append(
            items, self.random.integers(len(self.raw_items), size=decoys * len(items))
        )
        is_bought = items == np.tile(bought, 1 + decoys)
        counts = self.user_counts[users]
        lengths = np.minimum(counts - trains, HISTORY)
        steps = np.arange(HISTORY)
        positions = self.user_starts[users, None] + (after[:, None] + steps) % counts[:, None]
        history = self.items[positions[steps < lengths[:, None]]]
        dense = np.log1p(counts[:, None] - trains) / 4
        batch = KeyedJagged(
            list(FEATURES),
            np.concatenate([users, items, history]),
            np.append(np.ones(2 * len(users), np.int64), lengths),
        )
        return Samples(dense.astype(np.float32), batch, is_bought.astype(np.float32))

    def to_train_on(self, positions: Ids) -> Samples:
        return self._samples(
            self.users[positions], self.items[positions], positions, TRAINING_DECOYS
        )

    def held_out(self) -> Samples:
        return self._samples(self.held_users, self.held_items, None, TEST_DECOYS)

    def with_raw_ids(self, batch: KeyedJagged) -> KeyedJagged:
        """As a server would get it."""
        raw = {"users": self.raw_users, "items": self.raw_items}
        ids = [raw[table][batch[key].values] for key, table in FEATURES.items()]
        return KeyedJagged(batch.keys, np.concatenate(ids), batch.lengths)


class Recommender(nn.Module):
    """The tables learn inside the backward pass, and the layers from torch's optimizer."""

    def __init__(self, users: int, items: int, seed: int) -> None:
        super().__init__()
        self.tables = {
            name: Table.random(rows, DIM, seed=seed, id=name, normal=(0, 0.03))
            for name, rows in (("users", users), ("items", items))
        }
        self.bags = bevel.torch.EmbeddingBagCollection(
            self.tables, FEATURES, MODES, optimizer=RowwiseAdagrad(0.02)
        )
        self.pairs = tuple(torch.triu_indices(1 + len(FEATURES), 1 + len(FEATURES), offset=1))
        self.bottom = nn.Sequential(
            nn.Linear(1, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, DIM), nn.ReLU()
        )
        self.top = nn.Sequential(
            nn.Linear(DIM + len(self.pairs[0]), HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
        )

    def forward(self, samples: Samples) -> Tensor:
        bottom = self.bottom(torch.from_numpy(samples.dense))
        x = torch.cat([bottom, self.bags(samples.batch)], 1).view(len(bottom), -1, DIM)
        logits: Tensor = self.top(torch.cat([bottom, (x @ x.mT)[:, *self.pairs]], 1))
        return logits[:, 0]


def train(model: Recommender, purchases: Purchases, epochs: int) -> None:
    optimizer = torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], 0.01)
    count = len(purchases.users)
    for epoch in range(epochs):
        total = 0.0
        for positions in np.array_split(purchases.random.permutation(count), -(-count // BATCH)):
            samples = purchases.to_train_on(positions)
            labels = torch.from_numpy(samples.labels)
            loss = nn.functional.binary_cross_entropy_with_logits(model(samples), labels)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            total += loss.item() * len(positions)
        print(f"epoch {epoch + 1}: loss {total / count:.4f}", flush=True)


def export(model: Recommender, purchases: Purchases, path: Path, dtype: str) -> None:
    def layers(steps: nn.Sequential) -> list[tuple[Tensor, Tensor]]:
        return [(s.weight.detach(), s.bias.detach()) for s in steps if isinstance(s, nn.Linear)]

    bevel.model.save(
        path,
        {name: table.rows for name, table in model.tables.items()},
        FEATURES,
        layers(model.bottom),
        layers(model.top),
        dtype=dtype,
        mode=MODES,
        id_maps={  # a new user or item gets a row of zeros
            "users": bevel.model.IdMap(purchases.raw_users, unknown=-1),
            "items": bevel.model.IdMap(purchases.raw_items, unknown=-1),
        },
    )


def score_from_c(program: str, model: Path, batch: Path) -> NDArray[np.float64]:
    command: list[Any] = [program, "score", model.resolve(), batch.resolve(), "--seconds", "0"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return np.array(result.stdout.split(), np.float64)


def auc(scores: Any, labels: Any) -> float:
    """Ties count half."""
    ranks, positives = pd.Series(scores).rank().to_numpy(), int(labels.sum())
    wins = ranks[labels == 1].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * (len(labels) - positives)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a recommender, and score it from C.")
    interactions.add_arguments(parser)
    parser.add_argument("--out", type=Path, default=Path("recommender"), help="a folder to write")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.epochs < 1 or not 0 <= arguments.seed < 2**63:
        parser.error("--epochs must be at least 1, and --seed from 0 to 2**63 - 1")
    program = shutil.which(Path(__file__).parents[1] / "build" / "bevel") or shutil.which("bevel")
    if not program:
        sys.exit("the bevel command is missing: run `make build`")
    purchases = Purchases(
        interactions.read_or_exit(arguments), np.random.default_rng(arguments.seed)
    )
    if len(purchases.held_users) == 0 or (held := purchases.held_out()).labels.all():
        sys.exit("there is too little to learn from: it needs a user with two rows, and two items")
    batch = arguments.out / "held_out.safetensors"
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        bevel.model.save_batch(batch, held.dense, purchases.with_raw_ids(held.batch))
    except OSError as error:
        sys.exit(f"cannot write to {arguments.out}: {error}")

    torch.manual_seed(arguments.seed)
    model = Recommender(len(purchases.raw_users), len(purchases.raw_items), arguments.seed)
    train(model, purchases, arguments.epochs)
    with torch.no_grad():
        exact = auc(model(held).numpy(), held.labels)
    print(f"\nAUC on {len(purchases.held_users):,} held-out purchases")
    print(f"float32, in torch   {exact:.4f}")
    for dtype in "int8", "int4":
        path = arguments.out / f"{dtype}.safetensors"
        export(model, purchases, path, dtype)
        result = auc(score_from_c(program, path, batch), held.labels)
        size = path.stat().st_size / 1024
        print(
            f"{dtype} tables, in C   {result:.4f}  {result - exact:+.4f}  {path}, {size:,.0f} KiB"
        )


if __name__ == "__main__":
    main()
