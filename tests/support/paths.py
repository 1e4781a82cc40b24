"""Where the checkout and the stored fixtures are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests"
SUPPORT = TESTS / "support"
STORED = TESTS / "stored"  # What earlier releases wrote. These files are never generated again.
