"""RaCO-DP: gradient descent on the parameters, and ascent on the constraints' Lagrange multipliers.

`published` is the paper's algorithm and `few_rounds` is the default variant. Both use `lagrangian`.
The other modules are parts of the default variant:

- `settings`: its defaults for each kind of model, and its division of the privacy budget;
- `whitening` and `geometry`: the whitening matrix, the clipping norm and the step sizes;
- `estimates`: running estimates of each stratum's rates and density at the decision threshold;
- `controllers`: predictions of how the rates respond to a change of the multipliers;
- `dual`: the update of the multipliers;
- `adjustments`: the penalties and logit offsets through which the multipliers act.

docs/algorithm.md describes the method.
"""
