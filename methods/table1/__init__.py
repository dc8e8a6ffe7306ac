"""The versions of ten methods behind Table 1 of You & Lee, ICML 2025. Each file says how its version differs.

They follow the QUB authors' experiment code, and have the same settings on all data and at every eps.
"""

from methods.table1 import fgsm_ckpt, fgsm_ga, fgsm_pgi, fgsm_rs, fgsm_uap, free_at, gat, nuat, pgd_at, trades

__all__ = ["fgsm_ckpt", "fgsm_ga", "fgsm_pgi", "fgsm_rs", "fgsm_uap", "free_at", "gat", "nuat", "pgd_at", "trades"]
