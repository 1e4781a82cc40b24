"""How often a lookup hint is right, by the length of its match: the source of `lookup.TRUST`.

python benchmarks/lookup_trust.py runs/demo/data/KEY
"""

import sys
from collections import Counter
from pathlib import Path

from drafthead.serve.drafting.lookup import NgramIndex
from drafthead.serve.options import EngineOptions
from drafthead.train.data.corpus import open_corpus
from drafthead.train.data.examples import REPLY


def main() -> None:
    tried, right = Counter[int](), Counter[int]()
    for example in open_corpus(Path(sys.argv[1])):
        tokens, index = example["tokens"], NgramIndex(EngineOptions.prompt_lookup_min, EngineOptions.prompt_lookup_max)
        for end in (at for at, mark in enumerate(example["marks"]) if mark == REPLY):
            length, start = index.match(tokens[:end])
            tried[length] += 1
            right[length] += tokens[start] == tokens[end]
    for length in sorted(tried.keys() - {0}):
        print(f"match of {length}: {right[length] / tried[length]:.2f} of {tried[length]}")


if __name__ == "__main__":
    main()
