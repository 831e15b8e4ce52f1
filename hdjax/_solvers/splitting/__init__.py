"""The solver for any loss and any ``Splitting``: damped Newton steps on working sets.

Its variable ``x`` has shape ``(p + 1, k)``: the coefficients of the operator's columns, and then
the intercept. It needs only products with the loss's Hessian and with the prox's Jacobian.
"""
