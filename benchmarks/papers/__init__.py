"""The experiments behind docs/papers.md. lcnn.py, lbc.py and lccl.py each check the claims of one paper."""
