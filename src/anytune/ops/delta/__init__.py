"""The gated delta rule on flat rows, which is Gated DeltaNet's linear attention.

Each value head has a state S, [key width, value width], that is zero at the start of a row. For each token,

    S <- exp(g) S;   S <- S + beta k (v - S' k)';   output = S' q / sqrt(key width)

where q and k are first scaled to length one. Consecutive value heads share a head of queries and keys.
Every back end keeps nothing but its inputs for backward.
"""
