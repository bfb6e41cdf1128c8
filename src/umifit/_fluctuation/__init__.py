"""Mutation rates from Luria-Delbrück fluctuation assays."""
