"""Error-correcting output codes (Yu, Jing, Lyu, Wen and Yan, NeurIPS 2024).

C classes have codewords z_c in {-1, +1}^n, the rows of `code` (C, n). The network outputs f in R^n.
"""
