"""Formulas, design matrices and negative binomial regression."""
