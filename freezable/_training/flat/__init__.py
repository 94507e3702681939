"""Many parameters as one vector, which shares its memory and its gradient with them.

The model keeps its own parameters. They are moved into one buffer, and the `FlatParameter` is
another tensor over that buffer.

Read in this order:

1. `flatten`: `flatten_params`, which chooses and checks the parameters.
2. `layout`: the buffer, and where each parameter lies in it.
3. `parameter`: `FlatParameter`, and its link to the model.
4. `gradients`: one gradient vector over the parameters' gradients.
5. `step`, with `runs`: an optimizer's step over a vector of which some parts are frozen.
"""
