"""`measure`: what one training step costs in memory and in arithmetic.

Read in this order:

1. `cost`: the figures that the user gets.
2. `measure`: the public function, and the dispatch mode that sees each operator.
3. `memory`: counts bytes. `workspace` corrects the count for a fake LSTM.
4. `work`: counts FLOPs, with the formula for each operator in `flops`.
5. `extension_points`: what other libraries add.
"""
