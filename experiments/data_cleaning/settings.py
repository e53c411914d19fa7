"""The options of both parts."""

import dataclasses

from experiments import harness
from experiments.data_cleaning.methods import METHODS


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    parts: tuple[str, ...] = harness.option(("mnist", "ijcnn1"), "data sets", swept=True)
    methods: tuple[str, ...] = harness.option(tuple(METHODS), "estimators to compare", quick=("saba", "soba"))
    corruptions: tuple[float, ...] = harness.option(
        (0.5, 0.7, 0.9), "chances that an MNIST label is redrawn", quick=(0.5,), swept=True, or_zero=True
    )
    seeds: int = harness.option(10, "runs of each method", quick=1)
    mnist_budget: int = harness.option(100_000, "batches that a run on MNIST may draw", quick=5000)
    ijcnn1_budget: int = harness.option(400_000, "batches that a run on ijcnn1 may draw", quick=50_000)
    mnist_gradients: int = harness.option(20, "full hypergradients after which minimize is stopped on MNIST", quick=2)
    ijcnn1_gradients: int = harness.option(100, "the same on ijcnn1", quick=5)
    records: int = harness.option(10, "scores along a run", quick=4)
    tune: bool = harness.option(True, "search each grid, or take its first entry", quick=False, swept=True)

    def __post_init__(self) -> None:
        if max(self.corruptions) > 1:
            raise ValueError(f"--corruptions are probabilities, so at most 1; got {max(self.corruptions)}")
