"""Conditionally Gaussian PAC-Bayes (Clerico, Deligiannidis and Doucet, AISTATS 2022).

Every stochastic weight is an independent Gaussian: N(mu0, sigma0^2) under the prior and
N(mu, sigma^2) under the posterior. m is the size of the bound set, which the prior never sees.
"""
