"""The general route, which runs any family through transformers' own modules on our kernels. Start with target.py."""
