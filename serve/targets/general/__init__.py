"""Any family, through transformers' own modules with our kernels at their seams. Start with target.py."""
