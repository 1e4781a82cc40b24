"""The forecast says, before any head exists, whether one would pay on some traffic. Start reading at run.py."""
