"""Train a click model whose tables are spread over the ranks, on generated clicks.

torchrun --standalone --nproc-per-node 2 examples/train_sharded.py checkpoint/

Run it again with more --steps, and any number of ranks, to go on from the checkpoint.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import bevel
from bevel.embedding import RowwiseAdagrad
from bevel.jagged import KeyedJagged
from bevel.torch import ShardedEmbeddingBagCollection

USERS, ITEMS, DIM = 1000, 5000, 16
SAMPLES = 512  # for each rank
SAVE_EVERY = 50


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = ShardedEmbeddingBagCollection(
            {"users": (USERS, DIM), "items": (ITEMS, DIM)},
            {"user": "users", "item": "items", "history": "items"},
            mode={"history": "mean"},
            optimizer=RowwiseAdagrad(lr=0.05),
            average_gradients=True,  # as DistributedDataParallel does for the rest
            placement={"items": "row"},  # a table this small would stay whole
        )
        self.top = nn.Sequential(nn.Linear(self.tables.width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: KeyedJagged) -> Tensor:
        logits: Tensor = self.top(self.tables(batch))
        return logits[:, 0]


def clicks(step: int) -> tuple[KeyedJagged, Tensor]:
    """This rank's samples. Even users click more, and so does everyone on every third item."""
    random = np.random.default_rng([step, dist.get_rank()])
    users, items = random.integers(USERS, size=SAMPLES), random.integers(ITEMS, size=SAMPLES)
    seen = random.integers(10, size=SAMPLES)
    batch = KeyedJagged(
        ["user", "item", "history"],
        np.concatenate([users, items, random.integers(ITEMS, size=seen.sum())]),
        np.concatenate([np.ones(2 * SAMPLES, np.int64), seen]),
    )
    chance = 0.05 + 0.6 * (users % 2 == 0) + 0.3 * (items % 3 == 0)
    return batch, torch.from_numpy(random.random(SAMPLES) < chance).float()


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(folder: Path, steps: int) -> ClickModel:
    torch.manual_seed(0)
    model = ClickModel()
    say(model.tables.plan)
    optimizer, done = torch.optim.Adam(model.top.parameters(), lr=0.01), 0
    if (folder / "index.safetensors").exists():
        saved = model.tables.load(folder)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
        say(f"loaded step {done}")

    parallel = nn.parallel.DistributedDataParallel(model)
    for step in range(done + 1, steps + 1):
        batch, labels = clicks(step)
        loss = nn.functional.binary_cross_entropy_with_logits(parallel(batch), labels)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]  # this also updates the tables
        optimizer.step()
        if step % SAVE_EVERY == 0 or step == steps:
            rest = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            model.tables.save(folder, rest)
            say(f"saved step {step}, loss {loss.item():.3f}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of the checkpoint, which all ranks share")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop at")
    parser.add_argument("--export", type=Path, help="a model to write, for serving")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    bevel.set_num_threads(torch.get_num_threads())  # torchrun limits torch's on a shared host
    model = train(arguments.folder, arguments.steps)
    if arguments.export:
        bevel.torch.export_recommender(model, (None, clicks(0)[0]), arguments.export)
        say(f"exported {arguments.export}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
