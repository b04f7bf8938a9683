"""Train a two-tower model on grocery purchases, and recommend from C while a delta arrives.

python examples/train_two_tower.py completejourney/

The folder has transactions_sample.csv.gz and products.csv.gz of The Complete Journey. The model is
exported after 60% of the purchases. Its tables then learn from the next 30%, which become a delta,
and the last 10% measure both versions.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import bevel
import bevel.torch
from bevel.embedding import RowwiseAdagrad, Table
from bevel.jagged import KeyedJagged
from bevel.model import IdMap

Ids = NDArray[np.int64]

DIM, BATCH, HISTORY, TOP = 32, 1024, 20, 100


class Purchases:
    """In the order of time. Households and products get rows in the order of their first purchase,
    so new ones follow those that a model knows."""

    def __init__(self, folder: Path) -> None:
        bought = pd.read_csv(folder / "transactions_sample.csv.gz")
        bought = bought.sort_values("transaction_timestamp", kind="stable", ignore_index=True)
        self.households, self.household_ids = pd.factorize(bought["household_id"])
        self.products, self.product_ids = pd.factorize(bought["product_id"])
        about = pd.read_csv(folder / "products.csv.gz", index_col="product_id")
        self.names = about["product_type"].reindex(self.product_ids).fillna("UNKNOWN")
        self.kinds = pd.factorize(self.names)[0]
        earlier = pd.Series(self.products).groupby(self.households)
        steps = [earlier.shift(step, fill_value=-1) for step in range(1, HISTORY + 1)]
        self.histories = np.stack(steps, 1)  # padded with -1

    def requests(self, chosen: Ids, raw: bool = False) -> KeyedJagged:
        """What was known before each of these purchases: as rows, or as a server's raw ids."""
        households, histories = self.households[chosen], self.histories[chosen]
        seen = histories[histories >= 0]
        if raw:
            households, seen = self.household_ids[households], self.product_ids[seen]
        lengths = np.append(np.ones(len(chosen), np.int64), (histories >= 0).sum(1))
        return KeyedJagged(["household", "history"], np.append(households, seen), lengths)

    def id_maps(self, end: int) -> dict[str, IdMap]:
        """Of the first ``end`` purchases. Any other id adds nothing."""
        return {
            "households": IdMap(self.household_ids[: self.households[:end].max() + 1], unknown=-1),
            "history": IdMap(self.product_ids[: self.products[:end].max() + 1], unknown=-1),
        }


def bags(sizes: dict[str, int], features: dict[str, str]) -> bevel.torch.EmbeddingBagCollection:
    tables = {n: Table.random(r, DIM, seed=0, id=n, normal=(0, 0.01)) for n, r in sizes.items()}
    optimizer = RowwiseAdagrad(0.05)
    return bevel.torch.EmbeddingBagCollection(tables, features, "mean", optimizer=optimizer)


class HouseholdTower(nn.Module):
    def __init__(self, purchases: Purchases) -> None:
        super().__init__()
        sizes = {"households": len(purchases.household_ids), "history": len(purchases.product_ids)}
        self.bags = bags(sizes, {"household": "households", "history": "history"})
        self.layers = nn.Sequential(nn.Linear(2 * DIM, 128), nn.ReLU(), nn.Linear(128, DIM))

    def forward(self, batch: KeyedJagged) -> Tensor:
        rows = self.bags(batch)
        query: Tensor = rows[:, :DIM] + self.layers(rows)
        return query


class ProductTower(nn.Module):
    """Its outputs for all products are the catalogue that a server searches."""

    def __init__(self, purchases: Purchases) -> None:
        super().__init__()
        self.kinds = purchases.kinds
        sizes = {"products": len(self.kinds), "kinds": self.kinds.max() + 1}
        self.bags = bags(sizes, {"product": "products", "kind": "kinds"})

    def forward(self, products: Ids) -> Tensor:
        ids = np.append(products, self.kinds[products])
        rows: Tensor = self.bags(KeyedJagged(["product", "kind"], ids, np.ones_like(ids)))
        return rows[:, :DIM] + rows[:, DIM:]


def train(towers: nn.ModuleDict, purchases: Purchases, chosen: Ids, epochs: int) -> None:
    """A sampled softmax: the negatives are a batch's other products, less their log frequency."""
    optimizer = torch.optim.Adam(towers["household"].get_submodule("layers").parameters(), 0.003)
    counts = np.bincount(purchases.products[chosen])
    random = np.random.default_rng(0)
    for _ in range(epochs):
        for batch in np.array_split(random.permutation(chosen), -(-len(chosen) // BATCH)):
            products = purchases.products[batch]
            logits = towers["household"](purchases.requests(batch)) @ towers["product"](products).T
            logits = logits - torch.from_numpy(counts[products]).log()
            loss = nn.functional.cross_entropy(logits, torch.arange(len(batch)))
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()


@torch.no_grad()
def catalogue(towers: nn.ModuleDict, purchases: Purchases, end: int) -> dict[str, Any]:
    return {"catalogue": towers["product"](np.arange(purchases.products[:end].max() + 1))}


def report(name: str, model: bevel.Model, purchases: Purchases, chosen: Ids) -> None:
    queries = model.score(None, purchases.requests(chosen, raw=True))
    _, rows = model.search("catalogue", queries, TOP)
    recall = (rows == purchases.products[chosen, None]).any(1).mean()
    print(f"{name}: {recall:.1%} of later purchases are among the top {TOP}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of The Complete Journey")
    parser.add_argument("--out", type=Path, default=Path("two_tower"), help="a folder to write")
    parser.add_argument("--epochs", type=int, default=1)
    arguments = parser.parse_args()
    program = Path(__file__).parents[1] / "build" / "examples" / "recommend"
    if not program.exists():
        sys.exit(f"{program} is missing: run `make build`")
    try:
        purchases = Purchases(arguments.data)
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(str(error))
    path, delta, names = (arguments.out / x for x in ("model.safetensors", "1.delta", "names.tsv"))
    count = len(purchases.products)
    first, second, last = np.split(np.arange(count), [count * 6 // 10, count * 9 // 10])

    torch.manual_seed(0)
    household = HouseholdTower(purchases)
    towers = nn.ModuleDict({"household": household, "product": ProductTower(purchases)})
    train(towers, purchases, first, arguments.epochs)
    bevel.torch.export_recommender(
        household,
        (None, purchases.requests(first[-BATCH:])),
        path,
        id_maps=purchases.id_maps(second[0]),
        tables=catalogue(towers, purchases, second[0]),
    )

    writer = bevel.torch.DeltaWriter(household, path)
    household.layers.requires_grad_(False)  # a delta has only tables
    train(towers, purchases, second, arguments.epochs)
    rows = writer.write(delta, catalogue(towers, purchases, last[0]), purchases.id_maps(last[0]))
    print(f"{delta} has these rows: {rows}")

    popular = np.argsort(-np.bincount(purchases.products[: last[0]]), kind="stable")[:TOP]
    share = np.isin(purchases.products[last], popular).mean()
    print(f"best sellers: {share:.1%} of later purchases are among the top {TOP}")
    model = bevel.Model(path)
    report("as exported", model, purchases, last)
    model.apply(delta)
    report("with the delta", model, purchases, last)

    purchases.names.to_csv(names, sep="\t", header=False)  # a line for each row of the catalogue
    request = purchases.requests(last[-1:], raw=True)
    command = [str(x) for x in (program, path, delta, names, *request.values[:6])]
    print("\n$", *command, flush=True)
    sys.exit(subprocess.run(command, check=False).returncode)


if __name__ == "__main__":
    main()
