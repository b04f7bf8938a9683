"""Train a small transformer on purchase histories without padding, and score it from C.

python examples/train_sequences.py completejourney/

The folder has transactions_sample.csv.gz and products.csv.gz of The Complete Journey. The model
reads a household's purchases in order, and predicts the category of the next. Each household's last
purchase is held out.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import bevel
import bevel.torch
from bevel import jagged
from bevel.embedding import Adam, Table
from bevel.jagged import KeyedJagged

DIM, HEADS, LONGEST, BATCH, TOP = 32, 2, 200, 64, 10


def read_histories(folder: Path) -> list[Any]:
    """The categories that each household bought last, as numbers."""
    bought = pd.read_csv(folder / "transactions_sample.csv.gz")
    bought = bought.sort_values("transaction_timestamp", kind="stable")
    about = pd.read_csv(folder / "products.csv.gz", index_col="product_id")
    names = about["product_category"].reindex(bought["product_id"]).fillna("UNKNOWN")
    by_household = pd.Series(pd.factorize(names)[0]).groupby(bought["household_id"].to_numpy())
    return [history.to_numpy()[-LONGEST:] for _, history in by_household if len(history) > 2]


def batch_of(histories: list[Any]) -> KeyedJagged:
    lengths = torch.tensor([len(history) for history in histories])
    return KeyedJagged(["history"], torch.from_numpy(np.concatenate(histories)), lengths)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 3 * DIM))
        self.mix = nn.Linear(DIM, DIM)
        self.layers = nn.Sequential(
            nn.LayerNorm(DIM), nn.Linear(DIM, 2 * DIM), nn.ReLU(), nn.Linear(2 * DIM, DIM)
        )

    def forward(self, x: Tensor, offsets: Tensor) -> Any:
        """``x`` has a row for each purchase of all the households."""
        q, k, v = self.project(x).unflatten(1, (3, HEADS, DIM // HEADS)).unbind(1)
        x = x + self.mix(jagged.attention(q, k, v, offsets, causal=True).flatten(1))
        return x + self.layers(x)


class NextCategory(nn.Module):
    def __init__(self, categories: int) -> None:
        super().__init__()
        table = Table.random(categories, DIM, seed=0, normal=(0, 0.3))
        self.rows = bevel.torch.EmbeddingBagCollection(
            {"categories": table}, {"history": "categories"}, "none", optimizer=Adam(0.01)
        )
        self.positions = nn.Parameter(torch.zeros(LONGEST, DIM))
        self.block = Block()
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, categories))

    def states(self, batch: KeyedJagged, offsets: Tensor) -> Any:
        positions = self.positions.expand(batch.stride, LONGEST, DIM)
        return self.block(jagged.add_dense(self.rows(batch), offsets, positions), offsets)

    def forward(self, batch: KeyedJagged) -> Any:
        """The logits of the purchase after each history."""
        offsets = batch.offsets
        return self.head(self.states(batch, offsets)[offsets[1:] - 1])


def train(model: NextCategory, histories: list[Any], epochs: int) -> None:
    """Every purchase is predicted from those before it."""
    dense = [model.positions, *model.block.parameters(), *model.head.parameters()]
    optimizer, random = torch.optim.Adam(dense, 0.01), np.random.default_rng(0)
    for _ in range(epochs):
        for chosen in np.array_split(random.permutation(len(histories)), len(histories) // BATCH):
            batch = batch_of([histories[i][:-1] for i in chosen])
            following = batch_of([histories[i][1:] for i in chosen]).values
            logits = model.head(model.states(batch, batch.offsets))
            loss = nn.functional.cross_entropy(logits, following)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()


def report(name: str, scores: Any, answers: list[int]) -> None:
    hits = (np.argsort(-scores)[..., :TOP] == np.array(answers)[:, None]).any(1)
    print(f"{name}: {hits.mean():.1%} of last purchases are in the top {TOP} categories")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of The Complete Journey")
    parser.add_argument("--out", type=Path, default=Path("sequences"), help="a folder to write")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    program = Path(__file__).parents[1] / "build" / "bevel"
    if not program.exists():
        sys.exit(f"{program} is missing: run `make build`")
    try:
        histories = read_histories(arguments.data)
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(str(error))
    known, answers = [history[:-1] for history in histories], [history[-1] for history in histories]
    counts = np.bincount(np.concatenate(known), minlength=max(answers) + 1)
    report("best sellers", counts, answers)

    torch.manual_seed(0)
    model = NextCategory(len(counts))
    train(model, known, arguments.epochs)
    with torch.no_grad():
        report("torch", model(batch_of(known)).numpy(), answers)

    path, requests = arguments.out / "model.safetensors", arguments.out / "batch.safetensors"
    bevel.torch.export_recommender(model, (None, batch_of(known[:256])), path)
    bevel.model.save_batch(requests, None, batch_of(known))
    command = [str(x) for x in (program, "score", path, requests, "--seconds", 0)]
    scores = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    report("bevel score", np.loadtxt(scores.splitlines()), answers)


if __name__ == "__main__":
    main()
